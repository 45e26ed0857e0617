"""The knobs that every GPU kernel has: its launch sizes, and the width of its accesses."""

from __future__ import annotations

import math
from collections.abc import Sequence

from kernweave.contract.symbolic import Dim
from kernweave.kernels.knobs import Knobs
from kernweave.loopir.grid import WIDEST_ACCESS, Triple

THREADS = ("threads_x", "threads_y", "threads_z")
BLOCKS = ("blocks_x", "blocks_y", "blocks_z")
MOST_THREADS = 1024
_DEEPEST_BLOCK, _MOST_BLOCKS, _WIDEST_GRID = 64, 1 << 30, 65535


def power_above(count: float) -> int:
    """Returns the least power of two that is at least `count`."""
    return 1 << max(math.ceil(count) - 1, 0).bit_length()


def choose_block(
    knobs: Knobs,
    default: tuple[int, int],
    options: tuple[Sequence[int], Sequence[int]],
    totals: Sequence[int] = range(1, MOST_THREADS + 1),
) -> Triple:
    """Chooses the threads of a block along x, y and z.

    A schedule may ask for any sizes whose product is among the `totals`. The `options` along x and
    y are what the tuner tries.
    """
    wanted = [knobs.wanted.get(name, n) for name, n in zip(THREADS, (*default, 1), strict=True)]
    if min(wanted) < 1 or wanted[2] > _DEEPEST_BLOCK or math.prod(wanted) not in totals:
        wanted = []
    x = knobs.choose(THREADS[0], default[0], [*options[0], *wanted[:1]])
    fitting = [n for n in options[1] if n * x in totals]
    usual = default[1] if default[1] * x in totals or not fitting else max(fitting)
    y = knobs.choose(THREADS[1], usual if not wanted else default[1], [*fitting, *wanted[1:2]])
    return x, y, knobs.choose(THREADS[2], 1, wanted[2:], searched=False)


def choose_grid(knobs: Knobs) -> Triple | None:
    """Returns the grid that the schedule fixes, or None. Any grid is right, as blocks loop."""
    room, sizes = _MOST_BLOCKS, []
    for name, limit in zip(BLOCKS, (_MOST_BLOCKS, _WIDEST_GRID, _WIDEST_GRID), strict=True):
        nearest = min(max(knobs.wanted.get(name, 0), 0), limit, room)
        sizes.append(knobs.choose(name, 0, [nearest], searched=False))
        room //= max(sizes[-1], 1)
    x, y, z = (max(size, 1) for size in sizes)
    return (x, y, z) if any(sizes) else None


def choose_access_bytes(knobs: Knobs) -> int:
    return knobs.choose("vector_bytes", WIDEST_ACCESS, (4, 8, WIDEST_ACCESS))


def dividing_lanes(most: int, *extents: Dim) -> int:
    """Returns the widest vector of at most `most` lanes that divides each extent.

    A GPU's vectors are never masked, so they have to divide an axis whatever its size at run time.
    """
    return next(n for n in (8, 4, 2, 1) if n <= max(most, 1) and all(x % n == 0 for x in extents))
