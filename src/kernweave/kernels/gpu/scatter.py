"""Scatters. One kernel copies the data, and a second applies the updates.

Updates that could land on the same element are applied by one thread, in order.
"""

from __future__ import annotations

from contextlib import ExitStack

from kernweave.contract.symbolic import Shape
from kernweave.fusion.groups import Group
from kernweave.kernels.emitter import Context, Kernel
from kernweave.kernels.gpu.emitter import GridEmitter
from kernweave.kernels.gpu.map import sweep
from kernweave.kernels.scattering import apply_update, copy_data
from kernweave.loopir.grid import WIDEST_ACCESS


def generate_scatter(group: Group, context: Context) -> list[Kernel]:
    node = group.anchor
    assert node is not None
    updates, follows = node.inputs[1], node.attrs["follows"]

    def update(e: GridEmitter, thread_index: Shape) -> None:
        with ExitStack() as loops:
            index = [
                thread_index[axis]
                if axis in follows
                else loops.enter_context(e.indices.repeat(size))
                for axis, size in enumerate(updates.shape)
            ]
            apply_update(e, tuple(index))

    parallel = tuple(size if axis in follows else 1 for axis, size in enumerate(updates.shape))
    copying = sweep(group, context, node.shape, node.dtype.itemsize, copy_data)
    updating = sweep(group, context, parallel or (1,), WIDEST_ACCESS, update)
    return [copying.kernel("fill", 0), updating.kernel("scatter", updates.size)]
