"""Attention on a matrix engine. It replaces the two products of `fused`, and keeps its softmax.

The queries are the right operand of the first product, and are packed once for all the keys. The
weights are the right operand of the second, whose rows are the features of the transposed values.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from kernweave.contract.symbolic import Dim, estimate
from kernweave.fusion.groups import Group
from kernweave.ir.indexing import base_of, element_steps
from kernweave.kernels.cpu.attention.fused import AttentionGenerator, KeyBlock
from kernweave.kernels.cpu.attention.schedule import attention_schedule, engine_schedule
from kernweave.kernels.cpu.engine.choice import by_rows, engine_for
from kernweave.kernels.cpu.engine.multiplier import Multiplier, RowPacker
from kernweave.kernels.cpu.engine.operands import LeftBlock
from kernweave.kernels.cpu.register_tile import TileCall
from kernweave.kernels.emitter import Context, Kernel
from kernweave.kernels.packing import Packing
from kernweave.loopir.function import BIT, POINTER, U8, Value, Variable
from kernweave.loopir.shuffles import transposed
from kernweave.machine.micro_kernels import MatrixKernel


class _EngineGenerator(AttentionGenerator):
    def __init__(self, group: Group, context: Context, engine: MatrixKernel) -> None:
        super().__init__(group, context, engine_schedule(context.target, context.knobs, engine))
        e, self.engine, held = self.e, engine, self.kernel.right
        source = Packing(self.pitch, 1, self.lanes, held, held)
        self.multiplier = Multiplier(e, engine, self.kernel, source, self.pitch)
        self.panel_vectors = engine.columns // self.lanes
        self.key_steps = self.plan.keys // self.dot
        steps = max(self.depth // self.dot, self.key_steps)
        self.packer, self.table = RowPacker(e, engine, steps), e.scratch(8 * engine.rows)
        self.packed_rows = e.scratch(LeftBlock(engine).bytes_for(steps))
        self.panel_bytes = estimate(self.multiplier.right.bytes_for(steps))
        panels = self.plan.tile.vectors // self.panel_vectors
        self.packed_queries = e.scratch(panels * self.panel_bytes)
        self.packed_weights = e.scratch(panels * self.panel_bytes)
        self.sums_stayed_on_engine = self.f.variable(1, BIT)

    def _run_units(self, blocks: Dim, tasks: Dim) -> None:
        with self.multiplier.configured():
            super()._run_units(blocks, tasks)

    def _has_few_queries(self) -> bool:
        return False

    @contextmanager
    def _panels(self, vectors: Value, packed: Value) -> Iterator[tuple[Value, Value]]:
        """Loops over the panels of so many vectors. Yields each one's first column and block."""
        with self.f.loop(0, (vectors + (self.panel_vectors - 1)) / self.panel_vectors) as panel:
            yield panel * self.engine.columns, packed.at(panel * self.panel_bytes, U8)

    def _pack(self, packed: Value, source: Value, steps: Value | int, vectors: Value) -> None:
        with self._panels(vectors, packed) as (column, block):
            self.multiplier.pack_panel(block, source.at(column), steps)

    def _multiply_rows(
        self,
        whole: TileCall,
        rows: tuple[Value, int],
        panels: tuple[Value, Value],
        stayed_on_engine: Variable | None = None,
    ) -> None:
        """Computes a `whole` product, tile by tile.

        `rows` pairs their number with the words between them. `panels` pairs the number of vectors
        in the right operand with its packed form.
        """
        f, (count, stride) = self.f, rows
        with f.loop(0, count, self.engine.rows) as top:
            height = f.min(count - top, self.engine.rows)
            with f.loop(0, height) as row:
                f.store(self.table.at(row, POINTER), whole.a.at((top + row) * stride))
            with f.when(self.multiplier.is_granted):
                self.packer.pack(self.packed_rows, height, replace(whole, a=self.table))
            with self._panels(*panels) as (column, block):
                sums = whole.c.at(top * self.pitch + column)
                call = replace(whole, a=self.table, b=whole.b.at(column), c=sums)
                is_allowed = stayed_on_engine.get() if stayed_on_engine else None
                used = self.multiplier.multiply(call, height, (self.packed_rows, block), is_allowed)
                if stayed_on_engine:
                    stayed_on_engine.set(used)

    def _score_keys(self, block: KeyBlock, vectors: Value) -> None:
        f, steps = self.f, self.depth // self.dot
        with f.when(block.start.eq(0)):
            # Zeros fill the last panel, since whatever lay there would sway the guard.
            end = (vectors + (self.panel_vectors - 1)) & -self.panel_vectors
            with f.loop(vectors, end) as column, f.loop(0, steps) as step:
                f.store(self._at(self.scaled_queries, step, column), f.value(0.0, self.vector))
            self._pack(self.packed_queries, self.scaled_queries, steps, vectors)
            self.sums_stayed_on_engine.set(1)
        whole = TileCall(self._first_row(self.k, block), self.scaled_queries, self.scores, steps, 0)
        rows = block.count, self._strides(self.k)[0] // self.dot
        self._multiply_rows(whole, rows, (vectors, self.packed_queries))

    def _transposed_values(self, block: KeyBlock) -> Value:
        """Returns scratch that has a row of `key_steps` words for each feature."""
        e, f, indices, lanes = self.e, self.f, self.indices, self.lanes
        result, steps = e.scratch(4 * self.padded_features * self.key_steps), self._steps(block)
        pairs = self._pair_values(block) if self.dot > 1 else None

        def words(step: Value, part: Value, feature: Dim) -> Value:
            if pairs is not None:
                return f.load(pairs.at(step * self.padded_features + part * lanes), self.vector)
            key = indices.bind(block.start + step, self.keys)
            return f.value(e.read(self.v, (*block.head, key, feature)), self.vector)

        with f.loop(0, steps, lanes) as first, f.loop(0, self.padded_features // lanes) as part:
            with indices.vector(part, self.features) as feature:
                square = [words(f.min(first + n, steps - 1), part, feature) for n in range(lanes)]
            for n, line in enumerate(transposed(f, square)):
                f.store(result.at((part * lanes + n) * self.key_steps + first), line)
        return result

    def _add_values(self, block: KeyBlock, vectors: Value) -> None:
        steps = self._steps(block)
        self._pack(self.packed_weights, self.scores, steps, vectors)
        whole = TileCall(self._transposed_values(block), self.scores, self.sums, steps, block.start)
        rows = self.indices.value(self.features), self.key_steps
        self._multiply_rows(whole, rows, (vectors, self.packed_weights), self.sums_stayed_on_engine)


def generate_attention(group: Group, context: Context) -> list[Kernel]:
    """Returns attention's kernels: on the target's matrix engine if that pays, or on vectors."""
    assert group.anchor is not None
    queries, keys = group.anchor.inputs[:2]

    def on_vectors() -> list[Kernel]:
        plan = attention_schedule(context.target, context.knobs)
        return [AttentionGenerator(group, context, plan).generate()]

    steps = queries.shape[-1] * queries.dtype.itemsize // 4
    has_dense_keys = element_steps(keys, context.strides_of(base_of(keys)))[-1] == 1
    engine = engine_for(context, queries.dtype, steps, keys.shape[-2]) if has_dense_keys else None
    if engine is None:
        return on_vectors()

    def on_engine() -> list[Kernel]:
        return [_EngineGenerator(group, context, engine).generate()]

    fewest = max(engine.fewest_rows(), engine.columns // 2)  # Queries fill panels.
    return by_rows(queries.shape[-2], fewest, on_engine, on_vectors)
