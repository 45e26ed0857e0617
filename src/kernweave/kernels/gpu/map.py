"""Element-wise kernels. Neighbouring threads take neighbouring vectors of the result.

`sweep` is also the outer loop of every other kernel whose threads need not work together.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence

from kernweave.contract.symbolic import Dim, Shape, ceil_div, estimate, product, unravel
from kernweave.fusion.groups import Group
from kernweave.kernels.emitter import Context, Kernel
from kernweave.kernels.gpu.emitter import GridEmitter
from kernweave.kernels.gpu.launch import choose_access_bytes, choose_block, dividing_lanes
from kernweave.kernels.knobs import Knobs, doublings
from kernweave.kernels.nest import Loop, Nest

_THREADS = 256
_BLOCKS_EACH = 32  # for each multiprocessor; with more tiles than that, a block takes several
_SECTOR = 32  # bytes that memory moves as one
_LARGEST_TILE = 1 << 20


def _choose_sides(knobs: Knobs, extents: Shape, default_tile: Sequence[int]) -> list[int]:
    """Returns a tile's side along each axis, innermost first, or 0 where none is set."""
    sides, room = [], _LARGEST_TILE
    for axis, extent in enumerate(reversed(extents)):
        name, most = f"tile_{axis}", min(extent if isinstance(extent, int) else room, room)
        default = min(default_tile[axis], most) if axis < len(default_tile) else 0
        options = [min(max(knobs.wanted.get(name, default), 0), most)]
        options += doublings(1, min(most, 256)) if default else []
        sides.append(knobs.choose(name, default, options, searched=bool(default)))
        room //= max(sides[-1], 1)
    return sides


def _each_point(e: GridEmitter, space: Shape, sides: Sequence[int]) -> Iterator[Shape]:
    """Cuts a space into tiles with these sides, and yields the thread's points of each tile."""
    indices = e.indices
    counts = [ceil_div(size, side) for size, side in zip(space, sides, strict=True)]
    with e.tiles(product(counts), _BLOCKS_EACH * e.target.multiprocessors) as tile:
        for place in e.each(math.prod(sides)):
            parts = zip(unravel(tile, counts), sides, unravel(place, sides), strict=True)
            point = [number * side + offset for number, side, offset in parts]
            axes = zip(point, space, sides, strict=True)
            limits = [size - 1 - i for i, size, side in axes if size % side != 0]
            with indices.only_where(indices.holds(*limits)):
                yield tuple(map(indices.within, point, space))


def sweep(
    group: Group,
    context: Context,
    extents: Shape,
    itemsize: int,
    body: Callable[[GridEmitter, Shape], None],
    default_tile: Sequence[int] = (),
) -> GridEmitter:
    """Starts a kernel that runs `body` at every point of `extents`, whose last index is a vector.

    A tile is a box whose sides the schedule gives, or else `default_tile`, innermost first. If
    neither gives any, the space is flattened and a tile has one vector for each thread.
    """
    knobs = context.knobs
    sides = _choose_sides(knobs, extents, default_tile)
    block = choose_block(knobs, (_THREADS, 1), (doublings(64, 1024), ()))
    is_flat, sides = not any(sides), [max(side, 1) for side in reversed(sides)]
    most_lanes = choose_access_bytes(knobs) // itemsize
    if is_flat:
        lanes = dividing_lanes(most_lanes, extents[-1])
    else:
        per_thread = math.prod(sides) // math.prod(block)
        lanes = dividing_lanes(min(most_lanes, per_thread), extents[-1], sides[-1])
    e = GridEmitter(group, context, block, lanes)
    # From here on, the last axis counts vectors.
    vectors = (*extents[:-1], extents[-1] // lanes)
    space: Shape = (product(vectors),) if is_flat else vectors
    sides = [e.threads] if is_flat else [*sides[:-1], sides[-1] // lanes]
    for point in _each_point(e, space, sides):
        *outer, last = e.indices.split(point[0], vectors) if is_flat else point
        body(e, (*outer, e.indices.lanes_from(last, extents[-1])))
    return e


def widest_item(nest: Nest, along: Loop) -> int:
    """Returns the bytes in an element of the largest tensor that the loop walks through."""
    moving = [x for x, step in zip(nest.tensors, along.steps, strict=True) if x and step != 0]
    return max(((estimate(x.size), x.dtype.itemsize) for x in moving), default=(0, 4))[1]


def by_stride(nest: Nest, access: int) -> list[Loop]:
    """Sorts the loops by their steps through one of the nest's accesses, with the shortest last."""

    def stride(loop: Loop) -> float:
        step: Dim | None = loop.steps[access]
        return math.inf if step == 0 else abs(estimate(step or 0))

    is_even = all(loop.steps[access] is not None for loop in nest.loops)
    return sorted(nest.loops, key=stride, reverse=True) if is_even else nest.loops


def generate_map(group: Group, context: Context) -> Kernel:
    nest = Nest(group, context)
    *outer, along = by_stride(nest, nest.tensors.index(group.stored[0]))
    itemsize, tile = widest_item(nest, along), []
    if (across := nest.crossing(along)) and along.length * itemsize >= 2 * _SECTOR:
        # A transpose. A warp that writes a sector of each row reads whole sectors too.
        tile = [_SECTOR // itemsize, *(128 if loop is across else 1 for loop in reversed(outer))]
    loops = [*outer, along]

    def body(e: GridEmitter, index: Shape) -> None:
        e.move_to(nest.point(dict(zip(loops, index, strict=True))))
        e.store(group.stored)

    e = sweep(group, context, tuple(loop.extent for loop in loops), itemsize, body, tile)
    return e.kernel(*group.kind_and_flops)
