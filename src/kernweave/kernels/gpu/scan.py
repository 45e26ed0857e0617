"""Scans, such as running totals. Each thread takes one line of the tensor from end to end."""

from __future__ import annotations

from kernweave.contract.symbolic import Shape
from kernweave.fusion.groups import Group
from kernweave.kernels.emitter import Context, Kernel
from kernweave.kernels.gpu.emitter import GridEmitter
from kernweave.kernels.gpu.map import sweep
from kernweave.kernels.scanning import Totals
from kernweave.loopir.grid import WIDEST_ACCESS


def generate_scan(group: Group, context: Context) -> Kernel:
    node = group.anchor
    assert node is not None
    axis, totals = node.attrs["axis"], Totals(node, context.target)

    def body(e: GridEmitter, line: Shape) -> None:
        total = e.f.variable(totals.start, totals.held)
        with e.indices.repeat(node.shape[axis]) as step:
            point = (*line[:axis], totals.place(step), *line[axis + 1 :])
            after, here = totals.advance(total.get(), e.read(node.inputs[0], point))
            total.set(after)
            e.epilogue(point, totals.result(here))

    lines = (*node.shape[:axis], 1, *node.shape[axis + 1 :])
    return sweep(group, context, lines, WIDEST_ACCESS, body).kernel("scan", node.size)
