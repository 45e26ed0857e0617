"""Schedules are plain data. The functions here pick their defaults from a model of the target.

A schedule fixes the order of every sum, and the thread count only decides who computes what, so
results are the same on any number of threads.
"""

from __future__ import annotations

from dataclasses import dataclass

from kernweave.contract.symbolic import Dim, ceil_div, clamp, estimate, maximum, minimum
from kernweave.fusion.groups import Group
from kernweave.ir.graph import Node
from kernweave.kernels.emitter import Context
from kernweave.kernels.knobs import Knobs, doublings
from kernweave.kernels.nest import Loop
from kernweave.loopir.indices import THREADS
from kernweave.machine.target import Target
from kernweave.support.splitting import even_blocks

# In multiply-adds or their equal in time. A shorter task costs more to hand out than it saves.
TASK_WORK = 1 << 17
_MOST_TASK_WORK = 1 << 30  # Ctrl-C waits for the tasks that are running
_ROUNDS = 3  # product tasks for each thread, so that a slow one can be relieved
_TILES_PER_TASK = 3  # with fewer, a task waits for its weights longer than it uses them
# Up to this depth a tile is over so soon that waiting for its results' lines would show.
_SHALLOW = 512
# Bytes of one result. From the first a table may have it skip the caches; from the second it does.
_MAY_STREAM, _STREAM = 1 << 20, 12 << 20


def task_count(knobs: Knobs | None, units: Dim, work: Dim, per_thread: int = 8) -> Dim:
    """Enough tasks to even out the workers' speeds, but none too small to be worth it."""
    if knobs is not None:
        per_thread = knobs.choose("tasks", per_thread, doublings(1, 64))
    enough = per_thread * THREADS.expr + work // _MOST_TASK_WORK
    return minimum(minimum(units, work // TASK_WORK + 1), enough)


def vector_lanes(context: Context, group: Group, loop: Loop) -> int:
    """Several registers' worth at once interleaves their instructions, which hides latency."""
    lanes = context.target.lanes
    dense = all(step in (0, 1) for step in loop.steps)
    plain = all(x.op != "gather" for x in (*group.members, *group.inlined))
    options = [n for n in (1, 2, 4) if n == 1 or (dense and plain and loop.length >= n * lanes)]
    long = isinstance(loop.extent, int) and (
        loop.extent % (2 * lanes) == 0 or loop.extent > 16 * lanes
    )
    return lanes * context.knobs.choose("vectors", 2 if long and 2 in options else 1, options)


def streamed_stores(context: Context, group: Group) -> set[Node]:
    """Results too large to stay in any cache need not have their old lines read first."""
    fresh = [node for node in group.stored if node not in context.overwriting]
    size = sum(estimate(node.size) * node.dtype.itemsize for node in fresh)
    streams = size >= _MAY_STREAM and context.knobs.switch("stream", size >= _STREAM)
    return set(fresh if streams else ())


@dataclass(frozen=True)
class RegisterTile:
    rows: int
    vectors: int


def _highest(target: Target, vectors: int, unfused: int) -> int:
    """The most rows whose sums fit the registers, beside the operands of a step.

    `unfused` is the number of steps that are multiplied into temporaries before they are added.
    """
    return (target.registers - max(unfused, 1) * (vectors + 1) - unfused) // vectors


def register_tiles(target: Target, unfused: int = 0) -> list[RegisterTile]:
    shapes = [(6, 4), (8, 3), (8, 2), (8, 1)] if target.registers >= 32 else [(6, 2), (8, 1)]
    return [RegisterTile(min(rows, _highest(target, n, unfused)), n) for rows, n in shapes]


def _tuned_tile(
    target: Target, knobs: Knobs, default: RegisterTile, widest: int, unfused: int = 0
) -> RegisterTile:
    widths = [n for n in range(1, min(widest, 4) + 1) if _highest(target, n, unfused) > 1]
    vectors = knobs.choose("tile_vectors", default.vectors, widths)
    highest = min(_highest(target, vectors, unfused), 12)
    rows = default.rows if vectors == default.vectors else min(highest, 8)
    return RegisterTile(knobs.choose("tile_rows", rows, range(3, highest + 1)), vectors)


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
    rounds: int  # tasks for each thread
    fetches_results: bool


def _blocking(
    target: Target, tile: RegisterTile, m: int, k: int, n: int, staged: bool
) -> tuple[int, int, int]:
    """The depth, rows and panels of one block."""
    width, floats = tile.vectors * target.lanes, target.l2_bytes // 4
    # The block being read and the one being fetched take a quarter of the cache together.
    depth = min(floats // 8 // width, 1024)
    all_panels = -(-n // width)
    if k * n <= floats // 4:
        # The right operand stays in cache, so finish whole rows while theirs are close at hand.
        return depth, 20 * tile.rows, all_panels
    resident = floats * 2 // 5
    if m * k <= resident or resident // k >= 96:
        # The left block stays in cache from one task to the next.
        return depth, max(resident // k, tile.rows), 1
    if staged:
        # Each block of rows widens the weights afresh, so blocks are high and shallow.
        depth, panels = min(depth, 384), min(max(64 // width, 1), max(all_panels // 6, 1))
        return depth, floats * 3 // 4 // (depth + panels * width), panels
    # Wider tasks read the left operand less often; narrower ones share out more evenly.
    panels = min(max(128 // width, 1), max(all_panels // 6, 1))
    return depth, resident // (depth + panels * width), panels


def product_schedule(
    target: Target, knobs: Knobs, extents: tuple[Dim, Dim, Dim], unfused: int, staged: bool
) -> ProductSchedule:
    rows, depth, columns = extents
    m, k, n = (max(estimate(size), 1) for size in extents)
    vectors, far = -(-n // target.lanes), 4 * m * k > target.l2_bytes and k > 1024

    def cycles(tile: RegisterTile) -> float:
        heights = even_blocks(m, -(-m // tile.rows))
        widths = [(tile.vectors, vectors // tile.vectors), (vectors % tile.vectors, 1)]
        return sum(_tile_cycles(h, w, far) * a * b for h, a in heights for w, b in widths if w)

    tile = min(register_tiles(target, unfused), key=lambda t: (cycles(t), t.vectors > vectors))
    tile = _tuned_tile(target, knobs, tile, vectors, unfused)
    deep, high, panels = _blocking(target, tile, m, k, n, staged)
    width = tile.vectors * target.lanes

    def sizes(extent: Dim, least: int, most: int) -> list[int]:
        """Blocks of 2**n and 1.5 * 2**n, up to the first that holds the whole extent."""
        whole = min(max(extent, least), most) if isinstance(extent, int) else most
        return [
            size
            for size in (*doublings(least, whole), *doublings(least * 3 // 2, whole))
            if size >= least
        ]

    widths = [count * width for count in sizes(ceil_div(columns, width), 1, 64)]
    return ProductSchedule(
        tile,
        knobs.choose("depth", deep, sizes(depth, 64, 4096)),
        knobs.choose("rows", high, sizes(rows, 4 * tile.rows, 1536)),
        knobs.choose("columns", panels * width, widths) // width,
        knobs.choose("tasks", _ROUNDS, (1, 2, 4, 6, 8, 16)),
        knobs.switch("fetch_results", k <= _SHALLOW),
    )


def panels_per_task(plan: ProductSchedule, panels: Dim, tiles: Dim) -> Dim:
    """Fewer than planned where splitting the rows alone would leave threads without work."""
    row_tasks = maximum(tiles // _TILES_PER_TASK, 1)
    return clamp(panels * row_tasks // (plan.rounds * THREADS.expr), 1, plan.panels)


def row_blocks(plan: ProductSchedule, tiles: Dim, most: Dim, other_tasks: Dim, work: Dim) -> Dim:
    """How many ways to split `tiles` row tiles: at most `most` to a task, and work for all."""
    threads = THREADS.expr
    rounds = clamp(tiles // _TILES_PER_TASK * other_tasks // threads, 1, plan.rounds)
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


def attention_schedule(target: Target, knobs: Knobs) -> AttentionSchedule:
    tile = _tuned_tile(target, knobs, register_tiles(target)[0], 4)
    keys = (11 if target.lanes > 8 else 22) * tile.rows
    options = (tiles * tile.rows for tiles in (4, 6, 8, 11, 16, 22, 32, 44, 64))
    return AttentionSchedule(tile, knobs.choose("keys", keys, options))


@dataclass(frozen=True)
class CachedSchedule:
    tokens: int  # whose queries meet a block of keys together
    keys: int  # in one block


def cached_schedule(
    target: Target, knobs: Knobs, heads: int, features: int, shares_keys: bool
) -> CachedSchedule:
    """For `heads` queries a token. Without `shares_keys`, each token has keys of its own."""
    width = register_tiles(target)[0].vectors * target.lanes
    # A block of keys or values, widened, should stay in the nearest cache.
    keys = min(max(8192 // features // width, 1) * width, 128)
    rows = knobs.choose("rows", 96, doublings(24, 384)) if shares_keys else heads
    return CachedSchedule(max(rows // heads, 1), knobs.choose("keys", keys, doublings(width, 512)))


def key_parts(keys: Dim, units: Dim) -> Dim:
    """How many ways each of so many units splits its keys, so that threads have enough to share."""
    return maximum(minimum(keys // 48, (24 + keys // 1024) // units), 1)
