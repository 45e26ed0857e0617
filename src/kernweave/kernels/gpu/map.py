"""Element-wise work. Neighbouring threads take neighbouring vectors of the result."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from kernweave.contract.symbolic import Dim, Shape, ceil_div, estimate, product, unravel
from kernweave.fusion.groups import Group
from kernweave.kernels.emitter import Context, Kernel
from kernweave.kernels.gpu.emitter import GridEmitter
from kernweave.kernels.gpu.launch import choose_access_bytes, choose_block, dividing_lanes
from kernweave.kernels.knobs import doublings
from kernweave.kernels.nest import Loop, Nest

_THREADS = 256
_BLOCKS_EACH = 32  # for a multiprocessor; beyond that, blocks loop
_SECTOR = 32  # bytes that memory moves as one
_LARGEST_TILE = 1 << 20


def sweep(
    group: Group,
    context: Context,
    extents: Shape,
    itemsize: int,
    body: Callable[[GridEmitter, Shape], None],
    default_tile: Sequence[int] = (),
) -> GridEmitter:
    """Run the body at every point, the last index being a vector.

    A tile is a box with these sides, innermost first. With none, it is a run of the whole.
    """
    knobs, sides, room = context.knobs, [], _LARGEST_TILE
    for axis, extent in enumerate(reversed(extents)):
        name, most = f"tile_{axis}", min(extent if isinstance(extent, int) else room, room)
        default = min(default_tile[axis], most) if axis < len(default_tile) else 0
        options = [min(max(knobs.wanted.get(name, default), 0), most)]
        options += doublings(1, min(most, 256)) if default else []
        sides.append(knobs.choose(name, default, options, searched=bool(default)))
        room //= max(sides[-1], 1)
    block = choose_block(knobs, (_THREADS, 1), (doublings(64, 1024), ()))
    is_flat, sides = not any(sides), [max(side, 1) for side in reversed(sides)]
    most = choose_access_bytes(knobs) // itemsize
    if is_flat:
        lanes = dividing_lanes(most, extents[-1])
    else:
        lanes = dividing_lanes(
            min(most, math.prod(sides) // math.prod(block)), extents[-1], sides[-1]
        )
    e = GridEmitter(group, context, block, lanes)
    indices, units = e.indices, (*extents[:-1], extents[-1] // lanes)
    space: Shape = (product(units),) if is_flat else units
    sides = [e.threads] if is_flat else [*sides[:-1], sides[-1] // lanes]
    counts = [ceil_div(n, side) for n, side in zip(space, sides, strict=True)]
    with e.tiles(product(counts), _BLOCKS_EACH * context.target.multiprocessors) as tile:
        for place in e.each(math.prod(sides)):
            parts = zip(unravel(tile, counts), sides, unravel(place, sides), space, strict=True)
            position = [(number * side + within, n, side) for number, side, within, n in parts]
            with indices.only_where(
                indices.holds(*(n - 1 - i for i, n, side in position if n % side != 0))
            ):
                index = tuple(indices.within(i, n) for i, n, _ in position)
                *outer, last = indices.split(index[0], units) if is_flat else index
                body(e, (*outer, indices.lanes_from(last, extents[-1])))
    return e


def widest_item(nest: Nest, along: Loop) -> int:
    """The bytes in an element, among the largest tensors that the loop walks through."""
    moving = [x for x, step in zip(nest.tensors, along.steps, strict=True) if x and step != 0]
    return max(((estimate(x.size), x.dtype.itemsize) for x in moving), default=(0, 4))[1]


def by_stride(nest: Nest, access: int) -> list[Loop]:
    """The loops, with the one that takes the shortest steps through a tensor last."""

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
