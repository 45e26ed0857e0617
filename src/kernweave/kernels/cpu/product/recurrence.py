"""A recurrent layer's steps, all in one kernel.

Each direction and block of rows is a chain of its own. Spare threads join a chain, and each keeps
to its own panels of hidden units, so that those weights stay in its cache. Every other step takes
the panels backwards: if they do not all fit, it then starts with those that are still there.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from kernweave.contract.symbolic import (
    Dim,
    Shape,
    ceil_div,
    clamp,
    estimate,
    maximum,
    minimum,
    unravel,
)
from kernweave.fusion.groups import Group
from kernweave.ir.cells import Cell
from kernweave.ir.graph import FLOAT32, INT64, Node
from kernweave.kernels import elementwise
from kernweave.kernels.cpu.denormals import flush_denormals
from kernweave.kernels.cpu.register_tile import (
    UNROLL,
    Tile,
    TileCall,
    even_start,
    for_each_case,
    run_tile,
)
from kernweave.kernels.cpu.rounds import COUNTER_WORDS, shared_rounds
from kernweave.kernels.cpu.schedule import register_tiles, task_count
from kernweave.kernels.emitter import Context, Emitter, Kernel
from kernweave.kernels.packing import Packing
from kernweave.loopir.function import F32, I64, Operand, Value
from kernweave.loopir.indices import THREADS

# The planes of the state. The hidden state alternates between the first two.
_MEMORY, _BETWEEN_PHASES, _PLANES = 2, 3, 4
_MOST_ROWS = 48  # in one chain
_LINE = 64
# In multiply-adds: a part of a step that is worth the wait for it, and the loading of a weight.
_PART_WORK, _LOAD_WORK = 1 << 17, 3


def _tensor(name: str, shape: Shape, counts: bool = False) -> Node:
    return Node(name, (), {}, INT64 if counts else FLOAT32, shape, (), False)


@dataclass(frozen=True)
class _Chain:
    side: Dim
    top: Value
    rows: Value


class _Generator:
    def __init__(self, group: Group, context: Context) -> None:
        assert group.anchor is not None
        self.group, self.context, self.node = group, context, group.anchor
        self.given, self.weights, self.initial, self.lengths, *self.vectors = self.node.inputs
        self.cells: tuple[Cell, ...] = self.node.attrs["cells"]
        self.steps, self.batch = self.given.shape[:2]
        self.sides, self.gates, self.hidden = map(estimate, self.given.shape[2:])
        self.lanes = lanes = context.target.lanes

        def padded(vectors: int) -> int:
            return -(-self.hidden // (vectors * lanes)) * vectors * lanes

        # A narrow tile waits for its own sums, which costs about as much as some padding.
        tiles = register_tiles(context.target)
        self.tile = min(tiles, key=lambda tile: padded(tile.vectors) * (1 + 1 / tile.vectors))
        self.width = self.tile.vectors * lanes
        self.panels = -(-self.hidden // self.width)
        self.pitch = self.panels * self.width + _LINE // 4
        self.panel_floats = self.hidden * self.width

        matrix = self.gates * self.hidden**2
        least_blocks = ceil_div(self.batch, _MOST_ROWS)
        # Weights that outgrow a cache are better split than read whole by several threads.
        spilling = min(-(-8 * matrix // context.target.l2_bytes), self.panels)
        wanted = THREADS.expr // (self.sides * spilling)
        self.blocks = maximum(minimum(wanted, self.batch // self.tile.rows), least_blocks)
        self.chains = self.sides * self.blocks
        work = matrix * (self.batch // maximum(self.blocks, 1) + _LOAD_WORK)
        spare = THREADS.expr // maximum(self.chains, 1)
        self.parts = clamp(minimum(spare, work // _PART_WORK), 1, self.panels)
        self.spills = 4 * matrix > context.target.l2_bytes

        self.state = _tensor("state", (_PLANES * self.sides * self.batch * self.pitch,))
        self.chain_words = (self.panels + 1) * COUNTER_WORDS
        self.counters = _tensor("counters", (self.sides * self.batch * self.chain_words,), True)
        self.all_panels = self.sides * self.gates * self.panels
        self.packed = _tensor("panels", (self.all_panels * self.panel_floats,))

    def _row(self, e: Emitter, plane: Operand, side: Dim, row: Value) -> Value:
        number = (
            e.indices.value(side * self.batch)
            + e.indices.value(self.sides * self.batch) * plane
            + row
        )
        return e.argument(self.state).at(number * self.pitch)

    def _panel(self, e: Emitter, number: Value) -> Value:
        if self.weights.static:
            start = e.argument(self.weights, Packing(self.width, 1, self.lanes))
        else:
            start = e.argument(self.packed)
        return start.at(number * self.panel_floats)

    def packing(self) -> Kernel:
        e = Emitter(self.group, self.context)
        f, indices, vector = e.f, e.indices, F32.of(self.lanes)
        tasks = task_count(None, self.all_panels, 16 * self.weights.size)
        with (
            indices.share(self.all_panels, e.task, tasks) as unit,
            indices.loop(self.hidden) as row,
        ):
            side, gate, panel = unravel(unit, (self.sides, self.gates, self.panels))
            line = self._panel(e, indices.value(unit)).at(indices.value(row * self.width))
            first = indices.value(panel * self.tile.vectors)
            f.store(line, f.value(0, F32.of(self.width)))

            def copy(column: Dim, number: Value, _: int) -> None:
                values = f.value(e.read(self.weights, (side, gate, row, column)), vector)
                f.store(line.at((number - first) * self.lanes), values, indices.mask)

            indices.sweep(self.hidden, copy, first, first + self.tile.vectors)
        return e.finish("pack", tasks, 0)

    def _each_state(
        self, e: Emitter, last: Operand, body: Callable[[Shape, Value], None]
    ) -> Kernel:
        """Visit each vector of the states, given the plane that the hidden one is in."""
        indices, rows = e.indices, self.sides * self.batch
        tasks = task_count(None, rows, 16 * self.initial.size)
        with indices.share(rows, e.task, tasks) as unit:
            side, row = unravel(unit, (self.sides, self.batch))
            for state, plane in enumerate([last, _MEMORY][: self.cells[0].states]):
                start = self._row(e, plane, side, indices.value(row))
                with e.f.loop(0, -(-self.hidden // self.lanes)) as number:
                    with indices.vector(number, self.hidden) as column:
                        body((state, side, row, column), start.at(number * self.lanes))
        return e.finish("fill", tasks, 0)

    def starting(self) -> Kernel:
        e = Emitter(self.group, self.context)
        f = e.f
        with f.when(e.task.eq(0)):
            with f.loop(0, e.indices.value(self.chains * self.chain_words), COUNTER_WORDS) as word:
                f.store(e.argument(self.counters).at(word, I64), f.value(0, I64))

        def copy(index: Shape, slot: Value) -> None:
            f.store(slot, f.value(e.read(self.initial, index), F32.of(self.lanes)))

        return self._each_state(e, 0, copy)

    def ending(self) -> Kernel:
        e = Emitter(self.group, self.context)

        def copy(index: Shape, slot: Value) -> None:
            e.epilogue((self.steps + index[0], *index[1:]), e.f.load(slot, F32.of(self.lanes)))

        return self._each_state(e, e.indices.value(self.steps) & 1, copy)

    def _multiply(self, e: Emitter, chain: _Chain, call: TileCall) -> None:
        """All of a chain's rows times one panel, while the next is fetched."""
        f, count = e.f, (chain.rows + (self.tile.rows - 1)) / self.tile.rows
        lines = UNROLL * self.width * 4 // _LINE
        assert call.ahead is not None
        with f.loop(0, count) as number:
            top = even_start(number, chain.rows, count)
            height = even_start(number + 1, chain.rows, count) - top
            ahead = call.ahead.at(number * self.panel_floats / count)

            def with_height(rows: int) -> None:
                rate = 0 if rows <= 2 else -(-lines // 3) if self.spills else 1
                tile = Tile(rows, self.tile.vectors, self.width, (self.pitch, 1), rate)
                a, c = call.a.at(top * self.pitch), call.c.at(top * self.width)
                own = TileCall(a, call.b, c, self.hidden, 0, ahead=ahead, ahead_step=_LINE)
                run_tile(f, self.context, tile, own)

            for_each_case(height, range(1, min(self.tile.rows, self.most_rows) + 1), with_height)

    @property
    def most_rows(self) -> int:
        return min(self.batch, _MOST_ROWS) if isinstance(self.batch, int) else _MOST_ROWS

    def _apply(self, op: str, *operands: Operand) -> Value:
        f = next(x for x in operands if isinstance(x, Value)).function
        return elementwise.apply(op, self.context.target, *(f.value(x, F32) for x in operands))

    def _update(
        self,
        e: Emitter,
        chain: _Chain,
        cell: Cell,
        gates: range,
        turn: Value,
        panel: Value,
        sums: Value,
    ) -> None:
        """Turn one panel's products into its part of the next state."""
        f, indices, side, vector = e.f, e.indices, chain.side, F32.of(self.lanes)
        backwards = sum(x << n for n, x in enumerate(self.node.attrs["reverse"]))
        is_reversed = ((f.value(backwards, I64) >> indices.value(side)) & 1).ne(0)
        step = f.select(is_reversed, indices.value(self.steps - 1) - turn, turn)
        time, first = indices.bind(step, self.steps), panel * self.tile.vectors
        end = f.min(first + self.tile.vectors, -(-self.hidden // self.lanes))
        with f.loop(0, chain.rows) as own:
            row = indices.bind(chain.top + own, self.batch)
            live = step < e.read(self.lengths, (row,))
            planes = (turn & 1, ~turn & 1, _MEMORY, _BETWEEN_PHASES)
            starts = [self._row(e, plane, side, chain.top + own) for plane in planes]
            with f.loop(first, end) as number, indices.vector(number, self.hidden) as column:
                old, new, noted, between = (x.at(number * self.lanes) for x in starts)
                place = sums.at(own * self.width + (number - first) * self.lanes)
                products = {
                    n: f.load(place.at(n * self.most_rows * self.width), vector) for n in gates
                }
                given = {n: e.read(self.given, (time, row, side, n, column)) for n in gates}
                vectors = [e.read(x, (side, column)) for x in self.vectors]
                before = f.load(old, vector), f.load(noted, vector)
                hidden, memory = cell.advance(self._apply, given, products, vectors, before)
                if memory is not before[1]:
                    f.store(noted, f.select(live, memory, before[1]))
                if gates != cell.phases[-1]:
                    f.store(between, hidden)
                    return
                f.store(new, f.select(live, hidden, before[0]))
                e.epilogue((time, side, row, column), f.select(live, hidden, 0.0))

    def _phase(
        self, e: Emitter, chain: _Chain, gates: range, turn: Value, part: Value, sums: Value
    ) -> None:
        f, indices, backwards = e.f, e.indices, (turn & 1).ne(0)
        first, end = ((part + n) * self.panels / indices.value(self.parts) for n in (0, 1))
        operand = self._row(e, _BETWEEN_PHASES if gates[0] else turn & 1, chain.side, chain.top)
        count = (end - first) * len(gates)

        def locate(number: Value) -> tuple[Value, Value, Value]:
            number = f.select(backwards, count - 1 - number, number)
            panel, gate = first + number / len(gates), gates[0] + number % len(gates)
            matrix = indices.value(chain.side * self.gates) + gate
            return panel, gate, self._panel(e, matrix * self.panels + panel)

        with f.loop(0, count) as number:
            (panel, gate, weights), (*_, ahead) = (
                locate(number),
                locate(f.min(number + 1, count - 1)),
            )
            c = sums.at(gate * (self.most_rows * self.width))
            self._multiply(e, chain, TileCall(operand, weights, c, self.hidden, 0, ahead=ahead))
            with f.when(((number + 1) % len(gates)).eq(0)):
                is_first = indices.value(chain.side).eq(0)
                distinct = list(dict.fromkeys(self.cells))
                for cell, applies in zip(distinct, (is_first, ~is_first), strict=False):
                    with indices.only_where(applies if distinct[1:] else None):
                        self._update(e, chain, cell, gates, turn, panel, sums)

    def stepping(self) -> Kernel:
        e = Emitter(self.group, self.context)
        f, indices, phases = e.f, e.indices, self.cells[0].phases
        sums = e.scratch(4 * self.gates * self.most_rows * self.width)
        parts, blocks = indices.value(self.parts), indices.value(self.blocks)
        number = e.task / parts
        top, bottom = (
            even_start(number % blocks + n, indices.value(self.batch), blocks) for n in (0, 1)
        )
        chain = _Chain(indices.bind(number / blocks, self.sides), top, bottom - top)
        counters = e.argument(self.counters).at(number * self.chain_words, I64)
        flush_denormals(e)
        rounds = indices.value(self.steps * len(phases))
        with shared_rounds(indices, counters, rounds, parts, e.task % parts) as (lap, part):
            for place, gates in enumerate(phases):
                with f.when((lap % len(phases)).eq(place)):
                    self._phase(e, chain, gates, lap / len(phases), part, sums)
        return e.finish("recurrence", self.chains * self.parts, 2 * self.given.size * self.hidden)


def generate_recurrence(group: Group, context: Context) -> list[Kernel]:
    generator = _Generator(group, context)
    packing = [] if generator.weights.static else [generator.packing()]
    return [*packing, generator.starting(), generator.stepping(), generator.ending()]
