"""Decides what a product prefetches while it multiplies.

A block of weights is read by each of a task's tiles in turn. Meanwhile those tiles fetch the next
block into the L2 cache, each taking an equal share, so that the next block's first tile need not
wait for memory. The register tile issues the prefetches; this module gives it their range and rate.
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass, replace

from kernweave.contract.symbolic import estimate, unravel
from kernweave.kernels.cpu.product.blocking import Blocking, DepthBlock, Task
from kernweave.kernels.cpu.register_tile import UNROLL, TileCall
from kernweave.kernels.cpu.schedule import CACHE_LINE
from kernweave.loopir.function import I64, POINTER, U8, U64, Value


@dataclass(frozen=True, eq=False)
class Fetch:
    """A range of memory for one tile to prefetch."""

    start: Value
    size: Value  # in bytes

    def shifted(self, tiles: Value) -> Fetch:
        """Returns the range of the tile that comes so many tiles later."""
        return Fetch(self.start.at(tiles * self.size, U8), self.size)


class Prefetcher:
    """Plans the prefetches of one task, which has `tile_count` tiles."""

    def __init__(
        self, blocking: Blocking, task: Task, last_block: Value, tile_count: Value
    ) -> None:
        self._blocking, self._task = blocking, task
        self._last_block, self._tile_count = last_block, tile_count
        self._f, self._indices = blocking.e.f, blocking.e.indices

    def next_weights(self, block: DepthBlock, panel: Value) -> tuple[DepthBlock, Value]:
        """Returns the block of weights that will be read after this one, and its address.

        That is the task's next panel, else the first panel of its next block of depth, else the
        first weights of the next task.
        """
        f, indices, blocking, task = self._f, self._indices, self._blocking, self._task
        has_next_panel = panel + 1 < task.end_panel
        has_next_block = block.number < self._last_block
        next_block = blocking.depth_block(
            f.select(has_next_panel, block.number, f.select(has_next_block, block.number + 1, 0))
        )
        next_panel = f.select(has_next_panel | ~has_next_block, panel + 1, task.first_panel)
        # After a matrix's last panel, the next block of rows starts again at its first panel.
        is_past_the_end = next_panel.eq(indices.value(blocking.panels))
        has_next_rows = indices.value(task.row_block + 1 - task.row_blocks).ne(0)
        next_panel = f.select(is_past_the_end & has_next_rows, 0, next_panel)
        return next_block, blocking.right.address(task.matrix, next_panel, next_block.start)

    def first_share(self, block: DepthBlock, address: Value) -> Fetch:
        """Returns the first tile's share of fetching the block of weights at `address`."""
        return Fetch(address, self._blocking.right.bytes_in(block.steps()) / self._tile_count)

    @property
    def streams_rows(self) -> bool:
        """Whether the left operand is the larger, and each of its rows is read in one go.

        The weights then stay in cache, and it is the rows that come from memory.
        """
        blocking, view = self._blocking, self._blocking.view
        is_one_block = blocking.depth_blocks == view.runs == 1
        reads_rows_once = is_one_block and blocking.plan.panels == blocking.panels
        is_tall = estimate(blocking.rows) >= 2 * estimate(view.columns)
        return reads_rows_once and is_tall and blocking.right.are_ready and not blocking.is_routed

    def next_rows_or(
        self, weights: Fetch, call: TileCall, panel: Value, top: Value, bottom: Value
    ) -> Fetch:
        """Returns the next tile's rows during the task's first panel, and `weights` otherwise.

        The rows are fetched only if they lie close together in memory.
        """
        f, size = self._f, self._blocking.view.kernel.word_bytes
        first_row, second_row = (f.load(call.a.at(i, POINTER), I64) for i in (0, 1))
        tile_bytes = (second_row - first_row) * (bottom - top)
        are_close = (second_row - first_row).to(U64) <= (2 * size * f.value(call.depth, I64)).to(
            U64
        )
        takes_rows = panel.eq(self._task.first_panel) & are_close
        return Fetch(
            f.select(takes_rows, (first_row + tile_bytes).to(POINTER), weights.start),
            f.select(takes_rows, tile_bytes, weights.size),
        )

    def rates(self) -> list[int]:
        """Returns the prefetch rates to generate tiles for, in lines for every `UNROLL` steps.

        They rise to the rate at which a lone tile fetches a whole block.
        """
        blocking = self._blocking
        if not blocking.right.are_ready:
            return [1]
        fastest = -(-UNROLL * blocking.right.packing.step_bytes // CACHE_LINE)
        rates = {max(fastest // 6, 1), max(fastest // 2, 1)}
        if isinstance(tiles := self._task.product_tiles, int) and tiles:
            blocks = -(-tiles // estimate(blocking.most_task_tiles))
            needed = -(-fastest // (tiles // blocks))
            rates = {needed + needed % 2 * (needed > 4)}  # a count that splits into streams
        for_rows = -(
            -blocking.plan.tile.rows * UNROLL * blocking.view.kernel.word_bytes // CACHE_LINE
        )
        least = for_rows if self.streams_rows else 0
        return sorted({fastest, *(min(max(rate, least), fastest) for rate in rates)})

    def choose_rate(self, rates: list[int]) -> Value:
        """Returns the slowest rate at which the task's tiles together fetch a whole block."""
        rate = self._f.value(rates[0], I64)
        for slower, faster in itertools.pairwise(rates):
            rate = self._f.select(self._tile_count * slower < rates[-1], faster, rate)
        return rate

    def add_to(self, call: TileCall, fetch: Fetch, rate: Value) -> TileCall:
        """Returns the call with its prefetches spread over `fetch`, at most a cache line apart."""
        f = self._f
        count = f.max(f.value(call.depth, I64) / UNROLL * call.runs * rate, 1)
        step = f.min((fetch.size + count - 1) / count, CACHE_LINE)
        return replace(call, prefetch_from=fetch.start, prefetch_step=step)

    def fetch_results(self, top: Value, bottom: Value, panel: Value) -> None:
        """Prefetches the memory that the epilogue of one tile will read and write."""
        f, indices, blocking, view = self._f, self._indices, self._blocking, self._blocking.view
        last_column = indices.value(view.columns - 1)
        with f.loop(top, bottom) as number:
            row = unravel(indices.bind(number, blocking.rows), view.rows)
            for offset in range(0, blocking.width, CACHE_LINE // view.kernel.word_bytes):
                column = f.min(panel * blocking.width + offset, last_column)
                point = view.result_index(self._task.batch, row, indices.bind(column, view.columns))
                blocking.e.fetch_for_epilogue(point)
