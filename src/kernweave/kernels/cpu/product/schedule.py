"""Chooses a product's register tile and cache blocks, and how many tasks share the product."""

from __future__ import annotations

from dataclasses import dataclass

from kernweave.contract.symbolic import Dim, ceil_div, clamp, estimate, maximum, minimum
from kernweave.kernels.cpu.schedule import (
    TASK_WORK,
    TileShape,
    tile_of_width,
    tile_shapes,
    tuned_tile_shape,
)
from kernweave.kernels.knobs import Knobs, doublings
from kernweave.loopir.indices import THREADS
from kernweave.machine.micro_kernels import MatrixKernel, MicroKernel
from kernweave.machine.target import Target
from kernweave.support.splitting import even_blocks

_TASKS_PER_THREAD = 3  # so that other threads can relieve a slow one
_TASK_COUNTS = (1, 2, 4, 6, 8, 16)  # for each thread, which the tuner tries
_TILES_PER_TASK = 3  # with fewer, a task waits for its weights longer than it uses them
# Up to this depth a tile ends so soon that waiting for the cache lines of its results would show.
_SHALLOW = 512
# Shared weights are packed for so many rows. That matters most to few rows, and suits many too.
_SHARED_ROWS = 3
# Up to so many rows, reading a right operand that is not packed yet takes much of the time.
_PACKING_ROWS, _PACKED_DEPTH, _PACKED_COLUMNS = 128, 256, 128


@dataclass(frozen=True)
class ProductSchedule:
    tile: TileShape
    depth: int  # the most steps in one block
    block_rows: int  # the most rows in one task
    panels: int  # the most panels of columns in one task
    tasks_per_thread: int
    fetches_results: bool  # whether to prefetch the memory that the epilogue touches


def _step_cycles(kernel: MicroKernel, rows: int, vectors: int, rows_are_far: bool) -> float:
    """Estimates the cycles that a tile takes for one step of depth.

    A step is bound by two multipliers, by their latency, or by issuing instructions. Each operand
    that streams in from an outer cache adds a little.
    """
    busy = max(rows * vectors / 2, kernel.latency, (rows * vectors + rows + vectors + 2) / 3)
    if not kernel.is_fused:  # Each product is added apart, and four instructions start in a cycle.
        busy = max(busy, (2 * rows * vectors + rows + min(vectors, 2)) / 3.9)
    return busy + 0.35 * vectors + 0.25 * rows * rows_are_far


def _fastest_tile(
    target: Target, kernel: MicroKernel, m: int, k: int, vectors: int, unfused: int
) -> TileShape:
    """Returns the shape that covers `m` rows by so many vectors in the fewest estimated cycles."""
    rows_are_far = 4 * m * k > target.l2_bytes and k > 1024

    def cycles(tile: TileShape) -> float:
        widths = [(tile.vectors, vectors // tile.vectors), (vectors % tile.vectors, 1)]
        return sum(
            _step_cycles(kernel, height, width, rows_are_far) * tiles_down * tiles_across
            for height, tiles_down in even_blocks(m, -(-m // tile.rows))
            for width, tiles_across in widths
            if width
        )

    shapes = tile_shapes(target, unfused)
    if vectors == 3 and all(x.vectors != 3 for x in shapes):  # One panel then holds all columns.
        shapes.append(tile_of_width(target, 3, unfused))
    return min(shapes, key=lambda x: (cycles(x), x.vectors > vectors))


def _cache_block(
    target: Target, tile: TileShape, m: int, k: int, n: int, staged: bool
) -> tuple[int, int, int]:
    """Returns the depth, rows and panels of a block of an [m, k] @ [k, n] product."""
    width, cache_floats = tile.vectors * target.lanes, target.l2_bytes // 4
    # The block being read and the one being fetched take a quarter of the cache together.
    depth = min(cache_floats // 8 // width, 1024)
    all_panels = -(-n // width)
    if k * n <= cache_floats // 4:
        # The right operand stays in cache, so each row is finished while it is close at hand.
        return depth, 20 * tile.rows, all_panels
    resident = cache_floats * 2 // 5
    if m * k <= resident or resident // k >= 96:
        # The left block stays in cache from one task to the next.
        return depth, max(resident // k, tile.rows), 1
    if staged:
        # Each block of rows widens the weights afresh, so blocks are high and shallow.
        depth, panels = min(depth, 384), min(max(64 // width, 1), max(all_panels // 6, 1))
        return depth, cache_floats * 3 // 4 // (depth + panels * width), panels
    # Wider tasks read the left operand less often; narrower ones share out more evenly.
    panels = min(max(128 // width, 1), max(all_panels // 6, 1))
    return depth, resident // (depth + panels * width), panels


def _block_sizes(extent: Dim, least: int, most: int) -> list[int]:
    """Returns `least` times each 2**n and 1.5 * 2**n, up to the size that holds the extent."""
    whole = min(max(extent, least), most) if isinstance(extent, int) else most
    sizes = (*doublings(least, whole), *doublings(least * 3 // 2, whole))
    return [size for size in sizes if size >= least]


def product_schedule(
    target: Target,
    knobs: Knobs,
    extents: tuple[Dim, Dim, Dim],
    kernel: MicroKernel,
    headroom: int,
    staged: bool,
    is_packed: bool,
    given_width: int | None,
) -> ProductSchedule:
    """Returns the schedule for a product whose `extents` are its rows, depth and columns.

    `headroom` is the number of steps that share a 16-bit sum, and `staged` says whether narrow
    weights are widened into scratch. `is_packed` says whether the right operand is a constant,
    and `given_width` is the width of its panels if that is settled already.
    """
    unfused = 0 if kernel.is_fused else max(headroom, 1)
    rows, depth, columns = extents
    m, k, n = (max(estimate(size), 1) for size in extents)
    vectors = -(-n // target.lanes)
    tiled_rows = _SHARED_ROWS if is_packed and target.shares_weights else m
    if given_width:
        tile = tile_of_width(target, given_width // target.lanes, unfused)
    else:
        fastest = _fastest_tile(target, kernel, tiled_rows, k, vectors, unfused)
        tile = tuned_tile_shape(target, knobs, fastest, vectors, unfused)
    block_depth, block_rows, panels = _cache_block(target, tile, m, k, n, staged)
    if not is_packed and m <= _PACKING_ROWS:
        # One task takes all the rows, and packs wide, shallow blocks, whose rows are long runs.
        block_depth, block_rows = min(block_depth, _PACKED_DEPTH), _PACKING_ROWS + tile.rows
        widening = _PACKED_DEPTH // min(k, _PACKED_DEPTH) if isinstance(depth, int) else 1
        panels = max(_PACKED_COLUMNS * min(widening, 8) // (tile.vectors * target.lanes), 1)
    width = tile.vectors * target.lanes
    widths = [count * width for count in _block_sizes(ceil_div(columns, width), 1, 64)]
    return ProductSchedule(
        tile,
        knobs.choose("depth", block_depth, _block_sizes(depth, 64, 4096)),
        knobs.choose("rows", block_rows, _block_sizes(rows, 4 * tile.rows, 1536)),
        knobs.choose("columns", panels * width, widths) // width,
        knobs.choose("tasks", _TASKS_PER_THREAD, _TASK_COUNTS),
        knobs.switch("fetch_results", k <= _SHALLOW),
    )


def engine_schedule(
    target: Target,
    knobs: Knobs,
    extents: tuple[Dim, Dim, Dim],
    kernel: MatrixKernel,
    rows_are_packed: bool,
) -> ProductSchedule:
    """Returns the schedule for a matrix engine. `rows_are_packed` by an earlier kernel, or not.

    A block of a panel is about as large as the L1 cache. A task's packed rows for one block take
    three eighths of the L2 cache, and its sums at most as much.
    """
    rows, depth, columns = extents
    steps = knobs.choose("matrix_depth", 256, (64, 128, 512, 1024))
    budget, all_panels = target.l2_bytes * 3 // 8, -(-max(estimate(columns), 1) // kernel.columns)
    row_bytes = 4 * kernel.parts * kernel.side * -(-steps // kernel.chunk)
    most_rows = max(min(budget // row_bytes, 256), kernel.rows)
    panels = max(budget // (4 * most_rows * kernel.columns), 1)
    # A task that packs its own rows should use them often. Otherwise narrow tasks share out better.
    panels = min(panels, max(all_panels // 6, 1) if rows_are_packed else all_panels)
    widths = [n * kernel.columns for n in _block_sizes(ceil_div(columns, kernel.columns), 1, 64)]
    return ProductSchedule(
        TileShape(kernel.rows, kernel.columns // target.lanes),
        steps,
        knobs.choose("matrix_rows", most_rows, _block_sizes(rows, 2 * kernel.rows, 1536)),
        knobs.choose("matrix_columns", panels * kernel.columns, widths) // kernel.columns,
        knobs.choose("tasks", _TASKS_PER_THREAD, _TASK_COUNTS),
        knobs.switch("fetch_results", estimate(depth) <= _SHALLOW),
    )


def row_shares(tiles: Dim) -> Dim:
    """Returns the most tasks that so many tiles of rows should be shared between."""
    return maximum(tiles // _TILES_PER_TASK, 1)


def panels_per_task(plan: ProductSchedule, panels: Dim, row_tasks: Dim) -> Dim:
    """Returns the planned panels, or fewer if splitting only the rows would leave threads idle."""
    return clamp(panels * row_tasks // (plan.tasks_per_thread * THREADS.expr), 1, plan.panels)


def row_blocks(plan: ProductSchedule, tiles: Dim, most: Dim, other_tasks: Dim, work: Dim) -> Dim:
    """Returns the number of blocks into which `tiles` row tiles are split.

    A block holds at most `most` tiles, and there are enough blocks to keep all threads busy. The
    batch and the columns already give `other_tasks` tasks for each block.
    """
    threads = THREADS.expr
    per_thread = clamp(tiles // _TILES_PER_TASK * other_tasks // threads, 1, plan.tasks_per_thread)
    wanted = minimum(work // TASK_WORK, per_thread * threads)
    # With one task each, a single task too many would double the time, so that case rounds down.
    for_threads = (wanted + (other_tasks - 1) * minimum(per_thread - 1, 1)) // other_tasks
    for_cache = ceil_div(tiles, most)
    # If the cache needs several blocks, their number is rounded up so that threads share them well.
    for_cache += -for_cache % ceil_div(threads, other_tasks) * minimum(for_cache - 1, 1)
    return minimum(maximum(for_cache, for_threads), tiles)
