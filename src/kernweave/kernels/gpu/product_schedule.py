"""Chooses the tiles of a product on a GPU. The rates here are rough, and only rank the choices."""

from __future__ import annotations

import itertools
from dataclasses import dataclass

from kernweave.kernels.emitter import Context
from kernweave.kernels.gpu.launch import choose_block, power_above
from kernweave.kernels.gpu.staging import tile_bytes
from kernweave.kernels.gpu.sums import SIDE
from kernweave.kernels.knobs import Knobs, doublings
from kernweave.loopir.grid import MOST_SHARED_BYTES, WARP, Triple

_SIDES, _MOST_PARTS, _MOST_WARPS = (16, 32, 64, 128), 16, 8
_MOST_SUMS = 64 * WARP  # of one warp
# What a multiprocessor does in a cycle. The products depend on the bytes in an operand's element.
_PRODUCTS, _FETCHED_BYTES, _SHARED_BYTES, _RESULTS = {2: 1024, 4: 64}, 40, 128, 8
_START_CYCLES, _KERNEL_CYCLES = 1500, 4000


@dataclass(frozen=True)
class ProductSchedule:
    """How a product is cut up. A block computes a tile of `rows` by `columns` results."""

    rows: int
    columns: int
    depth: int  # of one step
    stages: int  # the steps whose operands shared memory holds at once
    parts: int  # that the depth is split into, for separate blocks
    block: Triple
    warp_sides: tuple[int, int]  # the rows and columns that one warp computes


def _warp_counts(rows: int, columns: int) -> list[int]:
    """Returns the numbers of warps that can share a tile."""
    return doublings(-(-rows * columns // _MOST_SUMS), min(rows * columns // SIDE**2, _MOST_WARPS))


def _default_warps(rows: int, columns: int) -> int:
    return min(_warp_counts(rows, columns), key=lambda count: abs(count - 4))


def _warp_sides(rows: int, columns: int, warps: int) -> tuple[int, int]:
    """Shares a tile among warps by halving its longer side, so that each part is near square."""
    for _ in range(warps.bit_length() - 1):
        rows, columns = (rows // 2, columns) if rows > columns else (rows, columns // 2)
    return rows, columns


def _choose_tile(
    context: Context, batch: int, m: int, n: int, k: int, itemsize: int
) -> tuple[int, int, int]:
    """Chooses a tile's rows and columns, and the parts of the depth, by their estimated cycles."""
    knobs, processors = context.knobs, context.target.multiprocessors
    splits = doublings(1, min(power_above(k // 512), _MOST_PARTS))

    def cycles(rows: int, columns: int, parts: int) -> float:
        warps, blocks = _default_warps(rows, columns), batch * -(-m // rows) * -(-n // columns)
        computing = rows * columns / _PRODUCTS[itemsize] * 4 / min(warps, 4)
        computing += sum(_warp_sides(rows, columns, warps)) * warps * itemsize / _SHARED_BYTES
        each_step = max(computing, (rows + columns) * itemsize / _FETCHED_BYTES)
        waves = -(-blocks * parts // processors)
        working = waves * (k / parts * each_step + rows * columns / _RESULTS)
        return working + -(-waves // 2) * _START_CYCLES + (parts > 1) * _KERNEL_CYCLES

    best = min(itertools.product(_SIDES, _SIDES, splits), key=lambda x: cycles(*x))
    rows, columns = knobs.choose("rows", best[0], _SIDES), knobs.choose("columns", best[1], _SIDES)
    parts = min(splits, key=lambda count: cycles(rows, columns, count))
    return rows, columns, knobs.choose("parts", parts, splits)


def _choose_staging(
    knobs: Knobs, rows: int, columns: int, parts: int, k: int, itemsize: int
) -> tuple[int, int]:
    """Chooses the depth of a step and the number of stages, such that they fit in shared memory."""

    def fitting_stages(depth: int) -> int:
        return MOST_SHARED_BYTES // sum(tile_bytes(x, depth, itemsize) for x in (rows, columns))

    is_small = rows + columns <= 128
    depths = [x for x in _SIDES if fitting_stages(x) >= 2]
    depth = (128 if is_small else 64) // itemsize
    depth = knobs.choose("depth", max(min(depth, power_above(k)), SIDE), depths)
    most_stages = min(fitting_stages(depth), 6)
    stages = min(4 if is_small else 3, most_stages, max(-(-k // (depth * parts)), 2))
    return depth, knobs.choose("stages", stages, range(2, most_stages + 1))


def product_schedule(
    context: Context, batch: int, m: int, n: int, k: int, itemsize: int
) -> ProductSchedule:
    """Chooses the schedule for a batch of products of an m x k and a k x n matrix."""
    knobs = context.knobs
    rows, columns, parts = _choose_tile(context, batch, m, n, k, itemsize)
    depth, stages = _choose_staging(knobs, rows, columns, parts, k, itemsize)
    totals = [WARP * count for count in _warp_counts(rows, columns)]
    block = choose_block(knobs, (WARP * _default_warps(rows, columns), 1), (totals, ()), totals)
    sides = _warp_sides(rows, columns, block[0] * block[1] * block[2] // WARP)
    return ProductSchedule(rows, columns, depth, stages, parts, block, sides)
