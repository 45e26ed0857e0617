"""The tiles of a product on a GPU. The rates are rough, and serve only to rank them."""

from __future__ import annotations

import itertools
from dataclasses import dataclass

from kernweave.kernels.emitter import Context
from kernweave.kernels.gpu.launch import choose_block, power_above
from kernweave.kernels.gpu.staging import tile_bytes
from kernweave.kernels.gpu.sums import SIDE
from kernweave.kernels.knobs import doublings
from kernweave.loopir.grid import MOST_SHARED_BYTES, WARP, Triple

_SIDES, _MOST_PARTS, _MOST_WARPS = (16, 32, 64, 128), 16, 8
_MOST_SUMS = 64 * WARP  # of one warp
# For a multiprocessor, in a cycle. Products are by the operands' size.
_PRODUCTS, _FETCHED_BYTES, _SHARED_BYTES, _RESULTS = {2: 1024, 4: 64}, 40, 128, 8
_START_CYCLES, _KERNEL_CYCLES = 1500, 4000


@dataclass(frozen=True)
class ProductSchedule:
    rows: int
    columns: int
    depth: int
    stages: int
    parts: int
    block: Triple
    warp_sides: tuple[int, int]


def _warp_counts(rows: int, columns: int) -> list[int]:
    return doublings(-(-rows * columns // _MOST_SUMS), min(rows * columns // SIDE**2, _MOST_WARPS))


def _default_warps(rows: int, columns: int) -> int:
    return min(_warp_counts(rows, columns), key=lambda count: abs(count - 4))


def _warp_sides(rows: int, columns: int, warps: int) -> tuple[int, int]:
    for _ in range(warps.bit_length() - 1):
        rows, columns = (rows // 2, columns) if rows > columns else (rows, columns // 2)
    return rows, columns


def product_schedule(
    context: Context, batch: int, m: int, n: int, k: int, itemsize: int
) -> ProductSchedule:
    knobs, processors = context.knobs, context.target.multiprocessors
    splits = doublings(1, min(power_above(k // 512), _MOST_PARTS))

    def cycles(rows: int, columns: int, parts: int) -> float:
        warps, blocks = _default_warps(rows, columns), batch * -(-m // rows) * -(-n // columns)
        computing = rows * columns / _PRODUCTS[itemsize] * 4 / min(warps, 4)
        computing += sum(_warp_sides(rows, columns, warps)) * warps * itemsize / _SHARED_BYTES
        each_step = max(computing, (rows + columns) * itemsize / _FETCHED_BYTES)
        waves = -(-blocks * parts // processors)
        own = waves * (k / parts * each_step + rows * columns / _RESULTS)
        return own + -(-waves // 2) * _START_CYCLES + (parts > 1) * _KERNEL_CYCLES

    best = min(itertools.product(_SIDES, _SIDES, splits), key=lambda x: cycles(*x))
    rows, columns = knobs.choose("rows", best[0], _SIDES), knobs.choose("columns", best[1], _SIDES)
    parts = min(splits, key=lambda count: cycles(rows, columns, count))
    parts = knobs.choose("parts", parts, splits)

    def fitting(depth: int) -> int:
        return MOST_SHARED_BYTES // sum(tile_bytes(x, depth, itemsize) for x in (rows, columns))

    depths = [x for x in _SIDES if fitting(x) >= 2]
    depth = (128 if rows + columns <= 128 else 64) // itemsize
    depth = knobs.choose("depth", max(min(depth, power_above(k)), SIDE), depths)
    most = min(fitting(depth), 6)
    stages = min(4 if rows + columns <= 128 else 3, most, max(-(-k // (depth * parts)), 2))
    stages = knobs.choose("stages", stages, range(2, most + 1))
    totals = [WARP * count for count in _warp_counts(rows, columns)]
    block = choose_block(knobs, (WARP * _default_warps(rows, columns), 1), (totals, ()), totals)
    sides = _warp_sides(rows, columns, block[0] * block[1] * block[2] // WARP)
    return ProductSchedule(rows, columns, depth, stages, parts, block, sides)
