"""An RNN, a GRU or an LSTM, with all of its time steps in one kernel.

Each direction and block of rows is a *chain*, which depends on no other:

    for each time step:
        for each phase (a GRU can have two, since its last product needs the reset gate):
            for each panel of hidden units:
                multiply the hidden state by the panel of each of the phase's gates
                apply the cell to those products, and write the panel's next state

Spare threads join a chain, and split each phase into *parts* by panels (see `rounds`). Each thread
keeps to its own panels, so that those weights stay in its cache. Every other step takes the panels
backwards: if they do not all fit, it then starts with those that are still there.

With int8 weights, a part first rounds the state to bytes (see `recurrence_codes`).

Small kernels around that one pack weights that are not constant, set the initial state, and write
out the last.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from kernweave.contract.symbolic import Dim, Shape, unravel
from kernweave.fusion.groups import Group
from kernweave.ir.cells import Cell
from kernweave.ir.indexing import base_of
from kernweave.kernels import elementwise
from kernweave.kernels.cpu.denormals import flush_denormals
from kernweave.kernels.cpu.even_splits import each_case, even_parts, even_start
from kernweave.kernels.cpu.product.recurrence_codes import StateCodes
from kernweave.kernels.cpu.product.recurrence_layout import BETWEEN_PHASES, MEMORY, Layout
from kernweave.kernels.cpu.register_tile import UNROLL, Tile, TileCall, run_tile
from kernweave.kernels.cpu.rounds import COUNTER_WORDS, shared_rounds
from kernweave.kernels.cpu.schedule import CACHE_LINE, task_count
from kernweave.kernels.emitter import Context, Emitter, Kernel
from kernweave.loopir.function import F32, I64, Operand, Value


@dataclass(frozen=True, eq=False)
class _Phase:
    """The gates whose products are taken together, in one step of a chain."""

    gates: range
    turn: Value  # steps that the chain has finished; a reversed direction counts from the end


class _Stepper:
    """Generates the main kernel. The constructor emits the code that finds a task's chain."""

    def __init__(self, e: Emitter, layout: Layout) -> None:
        self.e, self.f, self.indices, self.layout = e, e.f, e.indices, layout
        # The products of one panel: [gates, rows, width].
        self.sums = e.scratch(4 * layout.gates * layout.most_rows * layout.width)
        self.codes = StateCodes(e, layout) if layout.factors else None
        self.gate_floats = layout.most_rows * layout.width
        self.parts, blocks = e.indices.value(layout.parts), e.indices.value(layout.row_blocks)
        chain = e.task / self.parts
        self.top, bottom = (
            even_start(chain % blocks + n, e.indices.value(layout.batch), blocks) for n in (0, 1)
        )
        self.direction = e.indices.bind(chain / blocks, layout.directions)
        self.rows = bottom - self.top
        self.counters = e.argument(layout.counters).at(chain * layout.chain_words, I64)

    def generate(self) -> Kernel:
        e, layout, phases = self.e, self.layout, self.layout.cells[0].phases
        flush_denormals(e)
        rounds, own_part = e.indices.value(layout.steps * len(phases)), e.task % self.parts
        with shared_rounds(e.indices, self.counters, rounds, self.parts, own_part) as (lap, part):
            for place, gates in enumerate(phases):
                with self.f.when((lap % len(phases)).eq(place)):
                    self._run_part(_Phase(gates, lap / len(phases)), part)
        flops = 2 * layout.given.size * layout.hidden
        return e.finish("recurrence", layout.chains * layout.parts, flops)

    def _run_part(self, phase: _Phase, part: Value) -> None:
        """Takes one part's panels through a phase."""
        e, f, indices, layout, gates = self.e, self.f, self.indices, self.layout, phase.gates
        is_backwards = (phase.turn & 1).ne(0)
        first, end = ((part + n) * layout.panels / indices.value(layout.parts) for n in (0, 1))
        plane = BETWEEN_PHASES if gates[0] else phase.turn & 1
        state = layout.state_row(e, plane, self.direction, self.top)
        if self.codes:
            self.codes.make(state, self.rows)
            state = self.codes.start
        count = (end - first) * len(gates)

        def locate(number: Value) -> tuple[Value, Value, Value]:
            """Returns the panel, the gate and the weights of one of the part's products."""
            number = f.select(is_backwards, count - 1 - number, number)
            panel, gate = first + number / len(gates), gates[0] + number % len(gates)
            matrix = indices.value(self.direction * layout.gates) + gate
            return panel, gate, layout.panel(e, matrix * layout.panels + panel)

        with f.loop(0, count) as number:
            panel, gate, weights = locate(number)
            *_, next_weights = locate(f.min(number + 1, count - 1))
            self._fetch_given(phase, panel, gate)
            self._multiply(state, weights, self.sums.at(gate * self.gate_floats), next_weights)
            with f.when(((number + 1) % len(gates)).eq(0)):  # the panel has all its gates
                for cell in self._each_cell():
                    self._update_panel(cell, phase, panel)

    def _fetch_given(self, phase: _Phase, panel: Value, gate: Value) -> None:
        """Prefetches the input's share of one gate of a panel, whose rows lie far apart."""
        e, f, indices, layout = self.e, self.f, self.indices, self.layout
        if layout.batch == 1 or e.group.computes(base_of(layout.given)):
            return
        time = indices.bind(self._time_step(phase.turn), layout.steps)
        with indices.loop(layout.batch, self.top, self.top + self.rows) as row:
            line = (time, row, self.direction, indices.bind(gate, layout.gates))
            for offset in range(0, layout.width, CACHE_LINE // 4):
                column = f.min(panel * layout.width + offset, layout.hidden - 1)
                f.prefetch(e.address(layout.given, (*line, indices.bind(column, layout.hidden))), 2)

    def _multiply(self, state: Value, weights: Value, sums: Value, next_weights: Value) -> None:
        """Multiplies all the chain's rows by one panel, while the tiles prefetch the next."""
        layout, highest = self.layout, min(self.layout.tile.rows, self.layout.most_rows)
        lines = UNROLL * layout.packing.step_bytes // CACHE_LINE  # in `UNROLL` steps of a panel
        rate = -(-lines // 3) if layout.outgrows_cache else 1
        with even_parts(self.rows, layout.tile.rows) as rows:
            share = next_weights.at(rows.number * layout.panel_floats / rows.count)
            for height in each_case(rows.size, range(1, highest + 1)):
                prefetches = 0 if height <= 2 else rate
                shape = (height, layout.tile.vectors, layout.width, (layout.pitch, 1))
                tile = Tile(*shape, prefetches, layout.packing, layout.kernel)
                call = TileCall(
                    a=state.at(rows.start * layout.pitch),
                    b=weights,
                    c=sums.at(rows.start * layout.width),
                    depth=layout.depth,
                    accumulate=0,
                    prefetch_from=share,
                    prefetch_step=CACHE_LINE,
                )
                run_tile(self.f, self.e.context, tile, call)

    def _each_cell(self) -> Iterator[Cell]:
        """Yields the chain's cell. If the two directions' cells differ, each gets a branch."""
        is_first = self.indices.value(self.direction).eq(0)
        distinct = list(dict.fromkeys(self.layout.cells))
        for cell, applies in zip(distinct, (is_first, ~is_first), strict=False):
            with self.indices.only_where(applies if len(distinct) > 1 else None):
                yield cell

    def _time_step(self, turn: Value) -> Value:
        """Returns the position in the sequence that the chain's direction takes in this turn."""
        f, indices, layout = self.f, self.indices, self.layout
        reversed_bits = sum(x << n for n, x in enumerate(layout.node.attrs["reverse"]))
        is_reversed = ((f.value(reversed_bits, I64) >> indices.value(self.direction)) & 1).ne(0)
        return f.select(is_reversed, indices.value(layout.steps - 1) - turn, turn)

    def _each_vector(self, first: Value) -> Iterator[tuple[Value, Dim]]:
        """Loops over a panel's vectors, and yields each one's number and index.

        A cell is a long chain of instructions, so whole vectors are interleaved in pairs.
        """
        f, indices, layout, vectors = self.f, self.indices, self.layout, self.layout.tile.vectors
        whole = f.min(layout.hidden // layout.lanes - first, vectors)
        rest = first + (whole & -2)
        if vectors > 1:
            with f.loop(first, rest, 2) as pair:
                for place in f.interleaved(2):
                    with indices.vector(pair + place, layout.hidden, partial=False) as column:
                        yield pair + place, column
        if vectors % 2 or layout.hidden % (2 * layout.lanes):
            with f.loop(rest, f.min(first + vectors, layout.hidden_vectors)) as number:
                with indices.vector(number, layout.hidden) as column:
                    yield number, column

    def _update_panel(self, cell: Cell, phase: _Phase, panel: Value) -> None:
        """Turns one panel's products into its share of the next state."""
        e, f, indices, layout = self.e, self.f, self.indices, self.layout
        direction, vector = self.direction, F32.of(layout.lanes)
        step = self._time_step(phase.turn)
        time, first = indices.bind(step, layout.steps), panel * layout.tile.vectors
        with f.loop(0, self.rows) as chain_row:
            row = indices.bind(self.top + chain_row, layout.batch)
            is_live = step < e.read(layout.lengths, (row,))  # a finished row keeps its state
            planes = (phase.turn & 1, ~phase.turn & 1, MEMORY, BETWEEN_PHASES)
            starts = [layout.state_row(e, x, direction, self.top + chain_row) for x in planes]
            for number, column in self._each_vector(first):
                old_at, new_at, memory_at, between_at = (
                    x.at(number * layout.lanes) for x in starts
                )
                sums = self.sums.at(chain_row * layout.width + (number - first) * layout.lanes)
                products = {n: self._product(sums, chain_row, n, column) for n in phase.gates}
                given = {
                    n: e.read(layout.given, (time, row, direction, n, column)) for n in products
                }
                vectors = [e.read(x, (direction, column)) for x in layout.vectors]
                old_hidden, old_memory = old = f.load(old_at, vector), f.load(memory_at, vector)
                hidden, memory = cell.advance(self._apply, given, products, vectors, old)
                if memory is not old_memory:
                    f.store(memory_at, f.select(is_live, memory, old_memory))
                if phase.gates == cell.phases[-1]:
                    f.store(new_at, f.select(is_live, hidden, old_hidden))
                    e.epilogue((time, direction, row, column), f.select(is_live, hidden, 0.0))
                else:
                    f.store(between_at, hidden)

    def _product(self, sums: Value, row: Value, gate: int, column: Dim) -> Value:
        """Returns a vector of one gate's recurrent product."""
        sums = sums.at(gate * self.gate_floats)
        if self.codes:
            return self.codes.product(sums, row, (self.direction, gate, 0, column))
        return self.f.load(sums, F32.of(self.layout.lanes))

    def _apply(self, op: str, *operands: Operand) -> Value:
        return elementwise.apply(op, self.e.target, *(self.f.value(x, F32) for x in operands))


def _packing_kernel(e: Emitter, layout: Layout) -> Kernel:
    """Returns the kernel that packs weights which are known only at run time."""
    f, indices, vectors = e.f, e.indices, layout.tile.vectors
    tasks = task_count(None, layout.all_panels, 16 * layout.weights.size)
    with indices.share(layout.all_panels, e.task, tasks) as unit:
        direction, gate, panel = unravel(unit, (layout.directions, layout.gates, layout.panels))
        with indices.loop(layout.hidden) as row:
            line = layout.panel(e, indices.value(unit)).at(indices.value(row * layout.width))
            first = indices.value(panel * vectors)
            f.store(line, f.value(0, F32.of(layout.width)))

            def copy(column: Dim, number: Value, _: int) -> None:
                values = e.read(layout.weights, (direction, gate, row, column))
                values = f.value(values, F32.of(layout.lanes))
                f.store(line.at((number - first) * layout.lanes), values, indices.mask)

            indices.sweep(layout.hidden, copy, first, first + vectors)
    return e.finish("pack", tasks, 0)


def _copying_tasks(layout: Layout) -> Dim:
    return task_count(None, layout.directions * layout.batch, 16 * layout.initial.size)


def _each_state_vector(
    e: Emitter, layout: Layout, hidden_plane: Operand
) -> Iterator[tuple[Shape, Value]]:
    """Loops over a task's share of the states, and yields each vector's index and address."""
    indices, grid = e.indices, (layout.directions, layout.batch)
    with indices.share(layout.directions * layout.batch, e.task, _copying_tasks(layout)) as unit:
        direction, row = unravel(unit, grid)
        for state, plane in enumerate([hidden_plane, MEMORY][: layout.cells[0].states]):
            start = layout.state_row(e, plane, direction, indices.value(row))
            with e.f.loop(0, layout.hidden_vectors) as number:
                with indices.vector(number, layout.hidden) as column:
                    yield (state, direction, row, column), start.at(number * layout.lanes)


def _starting_kernel(e: Emitter, layout: Layout) -> Kernel:
    """Returns the kernel that clears the chains' counters and copies in the initial state."""
    f = e.f
    with f.when(e.task.eq(0)):
        with f.loop(0, e.indices.value(layout.chains * layout.chain_words), COUNTER_WORDS) as word:
            f.store(e.argument(layout.counters).at(word, I64), f.value(0, I64))
    for index, address in _each_state_vector(e, layout, hidden_plane=0):
        f.store(address, f.value(e.read(layout.initial, index), F32.of(layout.lanes)))
    return e.finish("fill", _copying_tasks(layout), 0)


def _ending_kernel(e: Emitter, layout: Layout) -> Kernel:
    """Returns the kernel that writes out the last state, which follows the steps in the result."""
    last_plane = e.indices.value(layout.steps) & 1
    for (state, *index), address in _each_state_vector(e, layout, last_plane):
        e.epilogue((layout.steps + state, *index), e.f.load(address, F32.of(layout.lanes)))
    return e.finish("fill", _copying_tasks(layout), 0)


def generate_recurrence(group: Group, context: Context) -> list[Kernel]:
    assert group.anchor is not None
    layout = Layout(group.anchor, context.target)
    packing = [] if layout.weights.static else [_packing_kernel(Emitter(group, context), layout)]
    return [
        *packing,
        _starting_kernel(Emitter(group, context), layout),
        _Stepper(Emitter(group, context), layout).generate(),
        _ending_kernel(Emitter(group, context), layout),
    ]
