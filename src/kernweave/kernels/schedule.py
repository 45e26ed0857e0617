"""Schedules are plain data. The functions here pick them from a model of the target.

A schedule fixes the order of every sum, and the thread count only decides who computes what, so
results are the same on any number of threads.
"""

from __future__ import annotations

from dataclasses import dataclass

from kernweave.kernels.indices import THREADS
from kernweave.symbolic import Dim, ceil_div, clamp, estimate, maximum, minimum
from kernweave.target import Target

# In multiply-adds or their equal in time. A shorter task costs more to hand out than it saves.
TASK_WORK = 1 << 17
_ROUNDS = 3  # product tasks for each thread, so that a slow one can be relieved
_TILES_PER_TASK = 3  # with fewer, a task waits for its weights longer than it uses them


def task_count(units: Dim, work: Dim, per_thread: int = 8) -> Dim:
    """Enough tasks to even out the workers' speeds, but none too small to be worth it."""
    return minimum(minimum(units, work // TASK_WORK + 1), per_thread * THREADS.expr)


@dataclass(frozen=True)
class RegisterTile:
    rows: int
    vectors: int


def register_tiles(target: Target) -> list[RegisterTile]:
    """Tiles whose sums, one row of the right operand and a broadcast fit the registers."""
    if target.registers >= 32:
        return [RegisterTile(6, 4), RegisterTile(8, 3), RegisterTile(8, 2), RegisterTile(8, 1)]
    return [RegisterTile(6, 2), RegisterTile(8, 1)]


def _tile_cycles(rows: int, vectors: int, rows_are_far: bool) -> float:
    """For one step of depth: bound by two FMA units, their latency, or by issuing instructions.

    Each operand that streams in from an outer cache adds a little.
    """
    busy = max(rows * vectors / 2, 4, (rows * vectors + rows + vectors + 2) / 3)
    return busy + 0.35 * vectors + 0.25 * rows * rows_are_far


@dataclass(frozen=True)
class ProductSchedule:
    tile: RegisterTile
    depth: int  # the most depth in one block
    block_rows: int  # the most rows in one task
    panels: int  # panels of columns in one task


def product_schedule(target: Target, rows: Dim, depth: Dim, columns: Dim) -> ProductSchedule:
    m, k, n = (max(estimate(size), 1) for size in (rows, depth, columns))
    vectors, far = -(-n // target.lanes), 4 * m * k > target.l2_bytes and k > 1024

    def cycles(tile: RegisterTile) -> float:
        count = -(-m // tile.rows)
        heights = [(m // count + 1, m % count), (m // count, count - m % count)]
        widths = [(tile.vectors, vectors // tile.vectors), (vectors % tile.vectors, 1)]
        return sum(_tile_cycles(h, w, far) * a * b for h, a in heights for w, b in widths if w)

    tile = min(register_tiles(target), key=lambda t: (cycles(t), t.vectors > vectors))
    width, floats = tile.vectors * target.lanes, target.l2_bytes // 4
    # The block being read and the one being fetched take a quarter of the cache together.
    block_depth = min(floats // 8 // width, 1024)
    all_panels = -(-n // width)
    if k * n <= floats // 4:
        # The right operand stays in cache, so finish whole rows while theirs are close at hand.
        return ProductSchedule(tile, block_depth, 20 * tile.rows, all_panels)
    resident = floats * 2 // 5
    if m * k <= resident or resident // k >= 96:
        # The left block stays in cache from one task to the next.
        return ProductSchedule(tile, block_depth, max(resident // k, tile.rows), 1)
    # Wider tasks read the left operand less often; narrower ones share out more evenly.
    panels = min(max(128 // width, 1), max(all_panels // 6, 1))
    return ProductSchedule(tile, block_depth, resident // (block_depth + panels * width), panels)


def panels_per_task(most: int, panels: Dim, tiles: Dim) -> Dim:
    """Fewer than `most` where splitting the rows alone would leave threads without work."""
    row_tasks = maximum(tiles // _TILES_PER_TASK, 1)
    return clamp(panels * row_tasks // (_ROUNDS * THREADS.expr), 1, most)


def row_blocks(tiles: Dim, most: int, other_tasks: Dim, work: Dim) -> Dim:
    """How many ways to split `tiles` row tiles: at most `most` to a task, and work for all."""
    threads = THREADS.expr
    rounds = clamp(tiles // _TILES_PER_TASK * other_tasks // threads, 1, _ROUNDS)
    wanted = minimum(work // TASK_WORK, rounds * threads)
    # With one task each, a single task too many would double the time, so that case rounds down.
    for_threads = (wanted + (other_tasks - 1) * minimum(rounds - 1, 1)) // other_tasks
    for_cache = ceil_div(tiles, most)
    for_cache += -for_cache % ceil_div(threads, other_tasks) * minimum(for_cache - 1, 1)
    return minimum(maximum(for_cache, for_threads), tiles)


@dataclass(frozen=True)
class AttentionSchedule:
    tile: RegisterTile  # keys or features by vectors of queries
    keys: int  # in one block


def attention_schedule(target: Target) -> AttentionSchedule:
    tile = register_tiles(target)[0]
    return AttentionSchedule(tile, 11 * tile.rows if target.lanes > 8 else 22 * tile.rows)
