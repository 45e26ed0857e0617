"""What every generator builds on: a kernel's arguments and scratch, and the ops fused into it.

A generator writes the loops of a group's main op, and leaves all else to the `Emitter`:

- `read` returns any element of any node, which makes a fused prologue. It follows views, computes
  what the group fuses and loads the rest. The address expression decides whether a load is a
  scalar, a contiguous vector or a gather.
- `epilogue` takes the main op's value at one point, and computes and stores all that follows.

Generators name the emitter `e` and its loop-IR function `f`. Its `indices` turn symbolic sizes and
indices into values. Every call on those appends code, so the order of the calls matters.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from kernweave.contract.abi import Frame
from kernweave.contract.symbolic import (
    Atom,
    Call,
    Dim,
    Shape,
    Symbol,
    ceil_div,
    dense_strides,
    is_nonnegative,
    ravel,
    substitute,
    symbols_of,
)
from kernweave.fusion.groups import Group, is_free
from kernweave.ir.graph import Node
from kernweave.ir.indexing import index_symbols, offset_of, resolve
from kernweave.ir.interpreter import static_value
from kernweave.ir.op import replace_axis
from kernweave.ir.registry import is_elementwise
from kernweave.kernels import elementwise
from kernweave.kernels.hadamard import transformed
from kernweave.kernels.idioms import find_idioms
from kernweave.kernels.knobs import Knobs
from kernweave.kernels.packing import Packing
from kernweave.loopir.function import I64, POINTER, U8, U64, Function, Operand, Type, Value
from kernweave.loopir.indices import Indices
from kernweave.loopir.shuffles import LONGEST_SHUFFLED_STEP, load_spread
from kernweave.machine.target import Target

ALIGNMENT = 64
_ANY_EXTENT = 1 << 62


def aligned(size: Dim) -> Dim:
    """Rounds a size in bytes up to the alignment of tensors and scratch."""
    return ceil_div(size, ALIGNMENT) * ALIGNMENT


def report_index(frame: Value, code: Operand, index: Value) -> None:
    """Records in the frame that an index check has failed. Only a call's first report is kept."""
    f = frame.function
    with f.when(f.atomic("compare_swap", frame.at(Frame.CHECK, I64), 0, code).eq(0)):
        f.store(frame.at(Frame.INDEX, I64), index)


@dataclass(frozen=True)
class Context:
    """What the kernels of one program have in common."""

    target: Target
    symbols: Sequence[str]
    strides: Mapping[Node, Shape]  # for tensors that are not stored densely
    helpers: dict[object, Function]  # shared inner loops, by their description
    overwriting: frozenset[Node] = frozenset()  # tensors that are stored over an updated input
    knobs: Knobs = field(default_factory=Knobs)  # of the one kernel that is being generated
    long_sizes: dict[Call, int] = field(default_factory=dict)  # numbered as kernels ask for them

    def strides_of(self, node: Node) -> Shape:
        return self.strides.get(node) or dense_strides(node.shape)


@dataclass(frozen=True)
class Launch:
    """How a GPU runs `function(status, step, *scalars, *arguments)`. A task is a thread block."""

    grid: Shape
    block: tuple[int, int, int]
    shared_bytes: int
    scalars: list[Dim]
    extents: list[Dim]  # every range that its indices run over


@dataclass(frozen=True)
class Kernel:
    """A generated kernel, with all that is needed to run it.

    `function(frame, arguments, scratch, task)` is called once for each task, in any order.
    """

    kind: str  # its name in profiles and reports
    function: Function
    arguments: list[tuple[Node, Packing | None]]  # each tensor, and its packing if it has one
    checks: list[tuple[Node, Dim]]  # for each run-time index check, the op and the axis's size
    tasks: Dim
    scratch_bytes: Dim  # for each worker
    flops: Dim
    launch: Launch | None = None  # only on a GPU
    long_sizes: Mapping[Call, int] = field(default_factory=dict)  # see `KernelIndices`
    is_used: Dim = 1  # 0 at the sizes for which another kernel of the group does its work


class KernelIndices(Indices):
    """Reads the sizes that have long formulas, which the caller works out once for all kernels.

    They lie before the first of the `arguments`, in falling order of their numbers.
    """

    def __init__(self, frame: Value, arguments: Value, context: Context, lanes: int) -> None:
        super().__init__(frame.function, frame, context.symbols, lanes)
        self._arguments, self._numbers = arguments, context.long_sizes
        self._loaded: dict[Call, Value] = {}

    @property
    def long_sizes(self) -> dict[Call, int]:
        """The number of each size that has been read."""
        return {atom: self._numbers[atom] for atom in self._loaded}

    def _atom(self, atom: Atom) -> Value:
        if not isinstance(atom, Call) or not atom.is_long or atom.nesting:
            return super()._atom(atom)
        if atom not in self._loaded:
            number = self._numbers.setdefault(atom, len(self._numbers))
            with self.f.inside(self.f.entry):
                self._loaded[atom] = self._arguments.word(-1 - number)
        return self._loaded[atom]


class Emitter:
    """Builds one kernel for a group. `lanes` is its vector width, by default the target's."""

    def __init__(self, group: Group, context: Context, lanes: int | None = None) -> None:
        self.group, self.context, self.target = group, context, context.target
        self.f = Function("kernel", [POINTER, POINTER, POINTER, I64])
        frame, self._table, self._scratch, self.task = self.f.parameters
        self.indices: Indices = KernelIndices(
            frame, self._table, context, lanes or self.target.lanes
        )
        # Each access's tensor and offset. None stands for an index that is used as a number or
        # in a bounds check, and not as an address.
        self.accesses: list[tuple[Node | None, Dim]] = []
        self.limits: set[int] = set()  # the accesses that are bounds checks, by their numbers
        self.idioms = find_idioms(group)
        self.is_probe = False  # whether only the accesses are wanted, and the code is thrown away
        self.redirected: dict[Node, Value] = {}  # tensors whose current vector lies in a buffer
        # The tensors whose stores skip the caches, each with the condition for that if it has one.
        self.streamed: dict[Node, Value | None] = {}
        self._arguments: dict[tuple[Node, Packing | None], Value] = {}
        self._checks: dict[tuple[Node, Dim], int] = {}
        self._scratch_bytes: Dim = 0
        self._position: Shape = ()  # the current point of the domain
        self._point: dict[Node, Shape] = {}  # each member's index there

    def finish(self, kind: str, tasks: Dim, flops: Dim) -> Kernel:
        """Returns the kernel, once all its code has been emitted."""
        arguments, checks = list(self._arguments), list(self._checks)
        long = self.indices.long_sizes if isinstance(self.indices, KernelIndices) else {}
        return Kernel(
            kind, self.f, arguments, checks, tasks, self._scratch_bytes, flops, None, long
        )

    def scratch(self, size: Dim) -> Value:
        """Reserves `size` bytes that belong to the worker for the length of a task."""
        start, self._scratch_bytes = self._scratch_bytes, self._scratch_bytes + aligned(size)
        return self._scratch.at(self.indices.value(start), U8)

    def argument(self, node: Node, packing: Packing | None = None) -> Value:
        """Returns a tensor's address, and makes the tensor an argument on first use."""
        if (node, packing) not in self._arguments:
            with self.f.inside(self.f.entry):
                slot = self._table.at(len(self._arguments), POINTER)
                self._arguments[node, packing] = self.f.load(slot, POINTER)
        return self._arguments[node, packing]

    def address(self, node: Node, index: Shape) -> Value:
        """Returns the address of one element of a stored tensor, or of a view of one."""
        base, index = resolve(node, index)
        offset = self.indices.value(offset_of(index, self.context.strides_of(base)))
        return self.argument(base).at(offset, elementwise.memory_type(base.dtype))

    def _access(self, node: Node, index: Shape) -> tuple[Value, int]:
        """Returns the address or addresses of an element or a vector, and its number of lanes."""
        if node in self.redirected:
            return self.redirected[node], self.indices.lanes
        offset = offset_of(index, self.context.strides_of(node))
        self.accesses.append((node, offset))
        start = self.indices.run_start(offset)
        steps = self.indices.value(offset if start is None else start)
        address = self.argument(node).at(steps, elementwise.memory_type(node.dtype))
        return address, steps.type.lanes if start is None else self.indices.lanes

    def load(self, node: Node, index: Shape) -> Value:
        """Loads an element or a vector of a stored tensor, as registers hold it."""
        address, lanes = self._access(node, index)
        type = elementwise.memory_type(node.dtype).of(lanes)
        raw = self._load_spread(node, index, type) if address.type.lanes > 1 else None
        if raw is None:
            raw = self.f.load(address, type, self.indices.mask if lanes > 1 else None)
        return elementwise.from_memory(raw, node.dtype, self.target)

    def _load_spread(self, node: Node, index: Shape, type: Type) -> Value | None:
        """Loads a vector by runs and shuffles, if its elements lie near each other in a pattern."""
        offset = offset_of(index, self.context.strides_of(node))
        if self.target.is_gpu or not (pattern := self.indices.lane_steps(offset)):
            return None
        start, steps = pattern
        if max(steps) - min(steps) >= LONGEST_SHUFFLED_STEP * type.lanes:
            return None
        return load_spread(
            self.argument(node).at(self.indices.value(start), type.of(1)), type, steps
        )

    def move_to(self, point: Shape) -> None:
        """Makes `point` of the group's domain the one at which members are computed."""
        self._position, self._point = point, self._indices_at(point)

    def _indices_at(self, point: Shape) -> dict[Node, Shape]:
        mapping = dict(zip(index_symbols(self.group.domain), point, strict=True))
        return {
            node: tuple(substitute(i, mapping) for i in index)
            for node, index in self.group.members.items()
        }

    def provide(self, member: Node, compute: Callable[[], Value]) -> None:
        """Supplies the value, at the current point, of a member that the generator computes."""
        self.f.cached((member, self._point[member]), compute)

    def index_of(self, member: Node) -> Shape:
        """Returns a member's index at the current point."""
        return self._point[member]

    def member(self, node: Node) -> Value:
        """Returns a member's value at the current point."""
        return self.read(node, self._point[node])

    def store(self, members: Iterable[Node]) -> None:
        """Computes and stores these members at the current point."""
        # All loads come first, since a store may overwrite an input that is updated in place.
        for node, value in [(node, self.member(node)) for node in members]:
            self.write(node, self._point[node], value)

    def write(self, node: Node, index: Shape, value: Value) -> None:
        """Stores a value in an element or a vector of a tensor."""
        raw = elementwise.to_memory(value, node.dtype, self.target)
        address, lanes = self._access(node, index)
        if raw.type.lanes > lanes:  # an axis of one element: only the first lane is real
            raw = self.f.shuffle(raw, raw, [0])
        spread = self.f.value(raw, raw.type.of(lanes))
        is_whole_vector = lanes > 1 and address.type.lanes == 1 and self.indices.mask is None
        if is_whole_vector and node in self.streamed:
            self.f.stream(address, spread, self.streamed[node])
        else:
            self.f.store(address, spread, self.indices.mask if lanes > 1 else None)

    def read_what_is_fixed_along(self, axes: Sequence[int]) -> None:
        """Loads the operands, and checks the indices, that do not change along these axes.

        LLVM would not hoist them out of a loop itself, since it cannot know that no store changes
        them.
        """
        if not self.context.knobs.switch("hoist", True, searched=False):
            return
        moving = Symbol("moving", extent=_ANY_EXTENT)

        def is_fixed(index: Shape) -> bool:
            return all(moving not in symbols_of(i) for i in index)

        def visit(operand: Node, index: Shape) -> None:
            node, index = resolve(operand, index)
            if node in self.group.members or (node, index) in seen:
                return
            seen.add((node, index))
            if is_fixed(index):
                self.read(node, index)
            elif node in self.group.inlined:
                visit_operands(node, index)

        def visit_operands(node: Node, index: Shape) -> None:
            """Follows only the operands that are read whatever the index."""
            if is_elementwise(node):
                for operand in node.inputs:
                    visit(operand, index)
            elif node.op == "gather":
                axis, (x, table, *_) = node.attrs["axis"], node.inputs
                if is_fixed(index[axis : axis + table.rank]):
                    self._picks(node, index)
                if "margin" in node.attrs:
                    visit(x, replace_axis(index, axis, moving.expr))

        seen: set[tuple[Node, Shape]] = set()
        point = tuple(moving.expr if a in axes else i for a, i in enumerate(self._position))
        for node, index in self._indices_at(point).items():
            visit_operands(node, index)

    def epilogue(self, point: Shape, value: Value) -> None:
        """Computes and stores everything that follows from the anchor's value at `point`."""
        assert self.group.anchor is not None
        with self.f.inside(self.f.effect("block").body):
            self.move_to(point)
            self.provide(self.group.anchor, lambda: value)
            self.store(self.group.stored)

    def fetch_for_epilogue(self, point: Shape, claims: bool = False) -> None:
        """Prefetches the cache lines that the epilogue at `point` will read and write.

        With `claims`, the latter are fetched for writing, which suits a point that comes soon.
        """
        self.move_to(point)
        members = [node for node in self.group.members if node is not self.group.anchor]
        wanted = [resolve(x, self._point[node]) for node in members for x in node.inputs]
        wanted = [(x, index) for x, index in wanted if not (x.static or self.group.computes(x))]
        for node, index in dict.fromkeys(
            [*wanted, *((x, self._point[x]) for x in self.group.stored)]
        ):
            if claims and node in self.group.stored:
                self.f.claim(self.address(node, index))
            else:
                self.f.prefetch(self.address(node, index), level=2)

    def read(self, node: Node, index: Shape) -> Value:
        """Returns an element or a vector of any node, which it loads or computes as need be.

        A member of the group is always taken at the current point.
        """
        base, index = resolve(node, index)
        index = self._point.get(base, index)
        return self.f.cached((base, index), lambda: self._compute(base, index))

    def _compute(self, node: Node, index: Shape) -> Value:
        if not self.group.computes(node):
            return self.load(node, index)
        if is_free(node):
            return self._generated(node, index)
        if node.op == "pad":
            return self._padded(node, index)
        if node.op == "concat":
            return self._joined(node, index)
        if node.op == "gather":
            return self._gathered(node, index)
        if node.op == "hadamard":
            (x,), (*row, place) = node.inputs, index
            if self.is_probe:
                return self.read(x, index)  # its other reads lie in the same vector or the next
            return transformed(self.indices, place, lambda column: self.read(x, (*row, column)))
        if idiom := self.idioms.get(node):
            value = idiom.function(self.read(idiom.operand, index))
            return elementwise.rounded(value, node.dtype, self.target)
        operands = [self.read(x, index) for x in node.inputs]
        return elementwise.lower(node.op, node.dtype, self.target, *operands)

    def _generated(self, node: Node, index: Shape) -> Value:
        """Returns an element that needs no memory: a single constant, an iota or a size."""
        type = elementwise.register_type(node.dtype)
        if node.static:
            number = np.asarray(static_value(node))
            return self.f.value(
                (number.view("u8") if node.dtype.kind == "c" else number).item(), type
            )
        self.accesses.append((None, ravel(index, node.shape)))
        result = place = self.indices.value(ravel(index, node.shape))
        for position, size in enumerate(node.attrs.get("values", ())):
            result = self.f.select(place.eq(position), self.indices.value(size), result)
        return result.to(type)

    def choose(
        self,
        node: Node,
        default: Operand,
        cases: Iterable[tuple[Value | None, Callable[[], Value]]],
    ) -> Value:
        """Returns, for each lane, the case whose condition it meets, or else `default`.

        A case is computed only in the lanes that meet its condition. None always holds.
        """
        f, type = self.f, elementwise.register_type(node.dtype)
        # Whether the result is a vector shows only once the cases have been generated, so both a
        # scalar and a vector are kept. LLVM removes the one that goes unused.
        scalar = f.variable(0 if isinstance(default, Value) else default, type)
        vector = f.variable(default, type.of(self.indices.lanes))
        varies = isinstance(default, Value) and default.type.lanes > 1
        if isinstance(default, Value) and not varies:
            scalar.set(default)
        for condition, compute in cases:
            with self.indices.only_where(condition):
                value = compute()
                if condition is not None and condition.type.lanes > 1:
                    value = f.select(condition, value, vector.get())
                vector.set(value)
                if value.type.lanes == 1:
                    scalar.set(value)
                varies |= value.type.lanes > 1
        return vector.get() if varies else scalar.get()

    def _record_limits(self, *limits: Dim) -> None:
        """Notes indices that a bounds check compares with 0."""
        self.limits.update(range(len(self.accesses), len(self.accesses) + len(limits)))
        self.accesses += [(None, limit) for limit in limits]

    def _within(
        self, x: Node, index: Shape, axes: Sequence[int]
    ) -> list[tuple[Value | None, Callable[[], Value]]]:
        """Returns the case for `choose` that reads `x` where `index` is in range on these axes.

        The list is empty if the index never is.
        """
        limits = [limit for a in axes for limit in (index[a], x.shape[a] - 1 - index[a])]
        if x.size == 0 or any(is_nonnegative(-1 - limit) for limit in limits):
            return []
        self._record_limits(*(index[axis] for axis in axes))
        return [(self.indices.holds(*limits), lambda: self.read(x, index))]

    def _padded(self, node: Node, index: Shape) -> Value:
        x, fill = node.inputs
        inner = tuple(i - low for i, low in zip(index, node.attrs["before"], strict=True))
        axes = [axis for axis in range(x.rank) if x.shape[axis] != node.shape[axis]]
        self._record_limits(*(inner[axis] - x.shape[axis] for axis in axes))
        return self.choose(node, self.read(fill, ()), self._within(x, inner, axes))

    def _joined(self, node: Node, index: Shape) -> Value:
        axis, cases = node.attrs["axis"], []
        for part in node.inputs:
            cases += self._within(part, index, [axis])
            index = replace_axis(index, axis, index[axis] - part.shape[axis])
        return self.choose(node, 0, cases)

    def _gathered(self, node: Node, index: Shape) -> Value:
        (x, *tables), axis = node.inputs, node.attrs["axis"]
        if "margin" in node.attrs:
            inner, size = index[axis] - node.attrs["margin"], x.shape[axis]
            self._record_limits(inner, inner - size)
            if self.is_probe or (is_nonnegative(inner) and is_nonnegative(size - 1 - inner)):
                return self.read(x, replace_axis(index, axis, inner))
        where = (*index[:axis], *self._picks(node, index), *index[axis + tables[0].rank :])
        # A bad index has been replaced by 0, so only an empty axis has to keep the read back.
        has_any = self.indices.holds(*(size - 1 for size in x.shape[axis : axis + len(tables)]))
        return self.choose(node, 0, [(has_any, lambda: self.read(x, where))] * (x.size != 0))

    def _picks(self, gather: Node, index: Shape) -> list[Dim]:
        (x, *tables), axis = gather.inputs, gather.attrs["axis"]
        place, size = index[axis : axis + tables[0].rank], x.shape[axis]
        if "margin" not in gather.attrs:
            return self.checked_places(gather, tables, place, x.shape[axis:])[1]

        def look_up() -> Value:
            """Reads the table only in the margins."""
            inner = self.indices.value(place[0] - gather.attrs["margin"])
            is_outside = (inner < 0) | (inner >= self.indices.value(size))
            return self.choose(
                tables[0], inner, [(is_outside, lambda: self.read(tables[0], place))]
            )

        return [self.indices.bind(self.f.cached((gather, "picks", place), look_up), size)]

    def checked_places(
        self, node: Node, tables: Sequence[Node], index: Shape, sizes: Shape
    ) -> tuple[Value | None, list[Dim]]:
        """Reads indices from `tables`, and checks each against its axis's size in `sizes`.

        Returns whether all are in range, and the indices. Negative ones are counted from the end,
        and those out of range become 0.
        """
        f, valid, picked = self.f, None, []
        for table, size in zip(tables, sizes, strict=False):
            given, limit = self.read(table, index).to(I64), self.indices.value(size)
            place = f.select(given < 0, given + limit, given)
            inside = place.to(U64) < limit.to(U64)
            check = partial(self._checked, node, size, given, inside, place)
            picked.append(self.indices.bind(f.cached((node, size, given), check), size))
            valid = inside if valid is None else valid & inside
        return valid, picked

    def _checked(self, node: Node, size: Dim, given: Value, inside: Value, place: Value) -> Value:
        safe = self.f.variable(place)
        with self.indices.only_where(~inside):
            self._report(node, size, given)
            safe.set(self.f.select(inside, place, 0))
        return safe.get()

    def _check_code(self, number: int) -> Operand:
        """Returns the code by which the runtime identifies the kernel's check of this number."""
        return number

    def _report(self, gather: Node, size: Dim, given: Value) -> None:
        """Records an index that is out of range, in any lane that is not masked off."""
        f, frame = self.f, self.indices.frame
        code = self._check_code(self._checks.setdefault((gather, size), len(self._checks) + 1))
        if given.type.lanes > 1:
            assert self.indices.mask is not None
            given = f.across(f.select(self.indices.mask, given, -(2**63)), f.max)
        report_index(frame, code, given)
