"""Reductions, together with all that is fused into them, such as a softmax or a normalisation.

A *row* is whatever reduces to one result. The lanes lie along a row, or across rows where those are
columns in memory. An *item* is one row in the first case, and a vector of rows in the second. A
unit of work is a *block* of neighbouring items, whose results so far are held in scratch:

    for each pass (a softmax has three: the maximum, the sum and the division):
        for each piece of the rows:
            for each item of the block:
                reduce the piece in registers, and store what this pass stores
                combine that into the item's held results
    store the results that have one value for each row

A block's items advance together, one *piece* at a time, so that memory is read in order even when
the rows are columns. Where rows are too few to share among threads, each is split into *parts*, and
a second kernel combines the parts in a fixed order.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial, reduce

from kernweave.contract.symbolic import Dim, ceil_div, product, ravel, unravel
from kernweave.fusion.groups import Group
from kernweave.ir.graph import Node
from kernweave.ir.indexing import base_of
from kernweave.ir.ops.elementwise import REDUCTIONS, identity_of
from kernweave.ir.registry import op_of
from kernweave.kernels import elementwise
from kernweave.kernels.cpu.loops.reduction_plan import ReductionPlan, plan_reduction
from kernweave.kernels.cpu.schedule import CACHE_LINE, element_work, task_count
from kernweave.kernels.emitter import Context, Emitter, Kernel
from kernweave.kernels.long_sums import Carries
from kernweave.kernels.nest import Counters
from kernweave.kernels.partials import accumulator_dtype, is_float32_sum, partials_of
from kernweave.loopir.function import F32, F64, U8, Operand, Type, Value, Variable
from kernweave.loopir.shuffles import transposed

# For each reduction, the running results of one piece.
Chains = dict[Node, list[Variable]]


class _Generator:
    """Generates one kernel. `partials` are the tensors in which the parts of split rows meet."""

    def __init__(
        self, group: Group, context: Context, plan: ReductionPlan, partials: dict[Node, Node]
    ) -> None:
        self.group, self.plan, self.partials = group, plan, partials
        self.e = e = Emitter(group, context, plan.lanes)
        self.f, self.indices = e.f, e.indices
        self.is_along_rows = plan.vectorised.reduced
        self.item_rows = 1 if self.is_along_rows else plan.lanes
        self.reductions = [node for node in group.members if node.op == "reduce"]
        self.held = {x: e.scratch(plan.block * self.item_rows * 8) for x in self.reductions}
        # For these, each item leaves a vector, and a transpose combines several items' lanes.
        side, is_tall = e.target.lanes, self.is_along_rows and plan.block % e.target.lanes == 0
        squared = (x for x in self.reductions if is_tall and self._type(x, 1) == F32)
        self.squares = {x: e.scratch(plan.block * side * 4) for x in squared}
        self.block_grid = [loop.extent for loop in plan.outer]
        self.block_grid.append(ceil_div(plan.blocked.extent, plan.block * self.item_rows))
        self.row_vectors = ceil_div(plan.vectorised.extent, plan.lanes) if self.is_along_rows else 1
        self.piece_grid = [loop.extent for loop in plan.inner[:-1]]
        self.piece_grid += [ceil_div(plan.inner[-1].extent, plan.depth)]
        self.piece_grid += [ceil_div(self.row_vectors, plan.run)]
        self.saved = self._rows_to_save()
        self.fetching_pass = self._pass_that_hides_fetches()
        self.carries = Carries(ceil_div(product(self.piece_grid), plan.parts))
        sums = [x for x in self.reductions if is_float32_sum(x) and self.carries.are_possible]
        self.totals = {x: e.scratch(plan.block * self.item_rows * 8) for x in sums}

    def reducing_kernel(self) -> Kernel:
        """Returns the kernel that makes the passes. Split rows leave their results in partials."""
        group, e, indices, plan = self.group, self.e, self.indices, self.plan
        units, pieces = product(self.block_grid) * plan.parts, product(self.piece_grid)
        tasks = task_count(e.context.knobs, units, product(group.domain) * element_work(group))
        with indices.share(units, e.task, tasks) as unit:
            part, block = unravel(unit, (plan.parts, product(self.block_grid)))
            self._clear()
            for stage in range(group.passes):
                with indices.share(pieces, indices.value(part), plan.parts) as piece:
                    self._each_item(block, stage, partial(self._reduce_piece, stage, piece))
                    self._combine_squares(stage)
                    self._carry(stage, part, piece)
            if self.partials:
                self._write_partials(unit)
            else:
                self._store_results(block)
        return e.finish("reduce", tasks, product(group.domain) * len(group))

    def combining_kernel(self) -> Kernel:
        """Returns the kernel that combines the parts of split rows, and stores the results."""
        e, f, indices, plan = self.e, self.f, self.indices, self.plan
        blocks = product(self.block_grid)
        work = blocks * plan.block * self.item_rows * plan.parts * len(self.partials)
        tasks = task_count(None, blocks, 8 * work)
        with indices.share(blocks, e.task, tasks) as block:
            self._clear()
            with indices.loop(plan.parts) as part, f.loop(0, plan.block) as slot:
                place = indices.value((part * blocks + block) * plan.block) + slot
                for node, tensor in self.partials.items():
                    found = self._get(node, e.argument(tensor), place, self.item_rows)
                    self._accumulate(node, slot, found)
            self._store_results(block)
        return e.finish("combine", tasks, work)

    def _rows_to_save(self) -> dict[Node, Value]:
        """Returns scratch rows for the costly members that a later pass would compute again."""
        group, plan, idioms = self.group, self.plan, self.e.idioms
        last_pass = {x: group.pass_of(x) for x in group.stored}  # in which each value is needed
        saved = []
        for node in filter(last_pass.__contains__, reversed(group.members)):
            needed = group.pass_of(node)
            if node not in group.per_row and last_pass[node] > needed:
                if node in idioms or op_of(node).is_costly or elementwise.rounds(node):
                    saved.append(node)
                else:
                    needed = last_pass[node]
            for base in map(base_of, [idioms[node].operand] if node in idioms else node.inputs):
                last_pass[base] = max(last_pass.get(base, 0), needed)
        vectors = product(loop.extent for loop in plan.inner) * self.row_vectors * plan.block
        sizes = {x: vectors * plan.lanes * accumulator_dtype(x).itemsize for x in saved[::-1]}
        return {node: self.e.scratch(size) for node, size in sizes.items()}

    def _pass_that_hides_fetches(self) -> int | None:
        """Returns the pass along rows that has the arithmetic to hide the others' fetches."""
        group = self.group
        has_next_block = self.plan.blocked.length > self.plan.block
        # A row's operands, saved values and results have to fit the cache, with the next operands.
        fits = 4 * 4 * self.plan.vectorised.length <= self.e.target.l2_bytes
        if not self.is_along_rows or group.passes == 1 or not has_next_block or not fits:
            return None
        costly = (x for x in group.members if op_of(x).is_costly and x not in group.per_row)
        return next((group.stage[x] for x in costly), None)

    def _type(self, node: Node, lanes: int) -> Type:
        return elementwise.register_type(node.dtype).of(lanes)

    def _get(self, node: Node, buffer: Value, slot: Operand, lanes: int) -> Value:
        """Loads one of a node's unrounded values from scratch or from the partials."""
        type = elementwise.memory_type(accumulator_dtype(node)).of(lanes)
        raw = self.f.load(buffer.at(slot, type), type)
        return elementwise.from_memory(raw, accumulator_dtype(node), self.e.target)

    def _put(self, node: Node, buffer: Value, slot: Operand, value: Value) -> None:
        raw = elementwise.to_memory(value, accumulator_dtype(node), self.e.target)
        self.f.store(buffer.at(slot, raw.type), raw)

    def _identity(self, node: Node, lanes: int) -> Value:
        return self.f.value(identity_of(node.attrs["kind"], node.dtype), self._type(node, lanes))

    def _combine(self, node: Node) -> Callable[[Value, Value], Value]:
        op = REDUCTIONS[node.attrs["kind"]]
        if op in ("max", "min") and self._type(node, 1).kind == "f":
            return partial(elementwise.running_extreme, op)
        return partial(elementwise.apply, op, self.e.target)

    def _clear(self) -> None:
        with self.f.loop(0, self.plan.block) as slot:
            for node in self.reductions:
                self._put(node, self.held[node], slot, self._identity(node, self.item_rows))

    def _accumulate(self, node: Node, slot: Value, value: Value) -> None:
        so_far = self._get(node, self.held[node], slot, max(self.item_rows, value.type.lanes))
        self._put(node, self.held[node], slot, self._combine(node)(so_far, value))

    def _each_item(self, block: Dim, stage: int, body: Callable[[Counters, Value], None]) -> None:
        """Calls `body(counters, slot)` for each item, with the results up to `stage` provided."""
        e, f, indices, plan = self.e, self.f, self.indices, self.plan
        *position, number = unravel(block, self.block_grid)
        first = indices.value(number * plan.block)

        def item(index: Dim, place: Value, _: int = 0) -> None:
            counters = {**dict(zip(plan.outer, position, strict=True)), plan.blocked: index}
            e.move_to(plan.nest.point(counters))
            for node in self.reductions:
                if self.group.stage[node] <= stage:
                    result = self._get(node, self.held[node], place - first, self.item_rows)
                    e.provide(node, partial(elementwise.rounded, result, node.dtype, e.target))
            body(counters, place - first)

        if not self.is_along_rows:
            indices.sweep(plan.blocked.extent, item, first, first + plan.block)
            return
        with f.loop(first, f.min(first + plan.block, indices.value(plan.blocked.extent))) as row:
            item(indices.bind(row, plan.blocked.extent), row)

    def _reduce_piece(self, stage: int, piece: Dim, counters: Counters, slot: Value) -> None:
        """Takes one piece of one item through a pass, and adds it to the item's held results."""
        group, e, f, plan = self.group, self.e, self.f, self.plan
        chains = {
            node: [f.variable(self._identity(node, plan.lanes)) for _ in range(plan.chains)]
            for node in self.reductions
            if group.pass_of(node) == stage
        }
        # What is the same along the whole row is computed here, ahead of the loops.
        for node in group.members:
            if node in group.per_row and group.stage[node] <= stage:
                e.member(node)
        e.read_what_is_fixed_along(group.axes)

        unroll = plan.chains if chains else 1
        self._each_vector(piece, counters, slot, unroll, partial(self._visit, stage, chains))

        for node, running in chains.items():
            result = reduce(self._combine(node), [chain.get() for chain in running])
            if node in self.squares:
                side = e.target.lanes
                parts = [
                    f.shuffle(result, result, range(n, n + side))
                    for n in range(0, plan.lanes, side)
                ]
                self._put(node, self.squares[node], slot, reduce(self._combine(node), parts))
            elif self.is_along_rows:
                self._accumulate(node, slot, f.across(result, self._combine(node)))
            else:
                self._accumulate(node, slot, result)

    def _combine_squares(self, stage: int) -> None:
        """Adds the vectors that a pass has left to the held results. Unused items do no harm."""
        side = self.e.target.lanes
        for node, vectors in self.squares.items():
            if self.group.pass_of(node) == stage:
                with self.f.loop(0, self.plan.block // side) as square:
                    rows = [self._get(node, vectors, square * side + n, side) for n in range(side)]
                    self._accumulate(
                        node, square, reduce(self._combine(node), transposed(self.f, rows))
                    )

    def _each_vector(
        self,
        piece: Dim,
        counters: Counters,
        slot: Value,
        unroll: int,
        visit: Callable[[Counters, Value, int], None],
    ) -> None:
        """Calls `visit(counters, slot in the saved rows, chain)` for each vector of a piece."""
        f, indices, plan = self.f, self.indices, self.plan
        *position, depth_block, run = unravel(piece, self.piece_grid)
        top, extent = indices.value(depth_block * plan.depth), plan.inner[-1].extent
        stop = top + indices.value(plan.depth)
        if extent % plan.depth != 0:
            stop = f.min(stop, indices.value(extent))
        with f.loop(top, stop) as k:
            steps = (*position, indices.bind(k, extent))
            where = {**counters, **dict(zip(plan.inner, steps, strict=True))}
            flat_step = ravel(steps, [loop.extent for loop in plan.inner])
            line = indices.value(flat_step) * plan.block + slot
            if self.is_along_rows:
                start, first = line * indices.value(self.row_vectors), indices.value(run * plan.run)

                def body(index: Dim, number: Value, chain: int) -> None:
                    visit({**where, plan.vectorised: index}, start + number, chain)

                indices.sweep(plan.vectorised.extent, body, first, first + plan.run, unroll=unroll)
            else:
                visit(where, line, 0)

    def _visit(
        self, stage: int, chains: Chains, counters: Counters, saved_slot: Value, chain: int
    ) -> None:
        """Does one pass's work on one vector: it adds to the chains, and stores the results."""
        group, e, f, lanes = self.group, self.e, self.f, self.plan.lanes
        point = self.plan.nest.point(counters)
        e.move_to(point)
        if stage == self.fetching_pass and self.indices.mask is None:
            self._fetch_ahead(counters)
        for node, row in self.saved.items():
            if group.stage[node] < stage:
                e.provide(node, partial(self._get, node, row, saved_slot, lanes))
            elif group.stage[node] == stage:
                self._put(node, row, saved_slot, f.value(e.member(node), self._type(node, lanes)))
        for node, running in chains.items():
            # Across rows, the lanes that are masked off hold rows that are never stored.
            so_far, mask = running[chain].get(), self.indices.mask if self.is_along_rows else None
            combined = self._combine(node)(so_far, e.read(node.inputs[0], point))
            running[chain].set(combined if mask is None else f.select(mask, combined, so_far))
        e.store(x for x in group.stored if group.stage[x] == stage and x not in group.per_row)

    def _fetch_ahead(self, counters: Counters) -> None:
        """Prefetches a vector of this row's results, and of a row's operands in the next block."""
        e, plan, nest = self.e, self.plan, self.plan.nest
        for node, access in nest.streams(plan.vectorised):
            start = self.indices.run_start(nest.offset(access, counters))
            if start is not None and (step := plan.blocked.steps[access]):
                ahead = 0 if node in self.group.stored else step * plan.block
                first = (start + ahead) * node.dtype.itemsize
                for line in range(0, plan.lanes * node.dtype.itemsize, CACHE_LINE):
                    self.f.prefetch(e.argument(node).at(self.indices.value(first + line), U8), 2)

    def _carry(self, stage: int, part: Dim, piece: Dim) -> None:
        """Moves held float32 sums into float64 totals. Each piece counts as one term of them."""
        indices, parts, pieces = self.indices, self.plan.parts, product(self.piece_grid)
        if sums := [x for x in self.totals if self.group.pass_of(x) == stage]:
            first, end = (indices.value(pieces) * indices.value(part + n) / parts for n in (0, 1))
            for carry in self.carries.after(indices.value(piece) - first, end - first):
                with self.f.loop(0, self.plan.block * self.item_rows, self.item_rows) as n:
                    for x in sums:
                        held, totals = self.held[x].at(n, F32), self.totals[x].at(n, F64)
                        carry.move(held, totals, self.item_rows)

    def _write_partials(self, unit: Dim) -> None:
        for node, tensor in self.partials.items():
            with self.f.loop(0, self.plan.block) as slot:
                result = self._get(node, self.held[node], slot, self.item_rows)
                start = self.e.argument(tensor)
                self._put(node, start, self.indices.value(unit * self.plan.block) + slot, result)

    def _store_results(self, block: Dim) -> None:
        results = [node for node in self.group.stored if node in self.group.per_row]
        self._each_item(block, self.group.passes, lambda *_: self.e.store(results))


def generate_reduction(group: Group, context: Context) -> list[Kernel]:
    plan = plan_reduction(group, context)
    partials: dict[Node, Node] = {}
    main = _Generator(group, context, plan, partials)
    if plan.parts == 1:
        return [main.reducing_kernel()]
    shape = (plan.parts, product(main.block_grid) * plan.block * main.item_rows)
    for node in main.reductions:
        partials[node] = partials_of(node, shape)
    return [main.reducing_kernel(), _Generator(group, context, plan, partials).combining_kernel()]
