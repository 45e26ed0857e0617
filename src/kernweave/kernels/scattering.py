"""What a scatter does to one element or vector. The generators supply the loops."""

from __future__ import annotations

from kernweave.contract.symbolic import Shape
from kernweave.ir.ops.elementwise import REDUCTIONS
from kernweave.kernels import elementwise
from kernweave.kernels.emitter import Emitter


def copy_data(e: Emitter, index: Shape) -> None:
    """Copies the data to each result. The results are the scatter and plain copies of it."""
    assert e.group.anchor is not None
    value = e.read(e.group.anchor.inputs[0], index)
    for result in e.group.stored:
        e.write(result, index, value)


def apply_update(e: Emitter, index: Shape) -> None:
    """Writes the update at `index` into each result, if its indices are in range."""
    node = e.group.anchor
    assert node is not None
    (_, updates, *tables), follows, kind = node.inputs, node.attrs["follows"], node.attrs["kind"]
    sizes = tuple(n for n, axis in zip(node.shape, follows, strict=True) if axis is None)
    valid, picked = e.checked_places(node, tables, index, sizes)
    place = tuple(picked.pop(0) if axis is None else index[axis] for axis in follows)
    with e.indices.only_where(valid):
        value = e.read(updates, index)
        if kind is not None:
            old = e.load(e.group.stored[0], place)
            value = elementwise.lower(REDUCTIONS[kind], node.dtype, e.target, old, value)
        for result in e.group.stored:
            e.write(result, place, value)
