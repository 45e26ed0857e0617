"""Depthwise convolution and pooling: each thread takes a vector of one pixel's channels."""

from __future__ import annotations

import math

from kernweave.contract.symbolic import Shape
from kernweave.fusion.groups import Group
from kernweave.ir.graph import FLOAT32
from kernweave.ir.ops.elementwise import REDUCTIONS, identity_of
from kernweave.kernels import elementwise
from kernweave.kernels.emitter import Context, Kernel
from kernweave.kernels.gpu.emitter import GridEmitter
from kernweave.kernels.gpu.map import sweep
from kernweave.kernels.gpu.product import seen_by
from kernweave.kernels.long_sums import Carries
from kernweave.loopir.function import F64
from kernweave.loopir.math import fma

_UNROLLED_TAPS = 9


def generate_stencil(group: Group, context: Context) -> Kernel:
    node = group.anchor
    assert node is not None
    sizes, kind = node.attrs["window"].sizes, node.attrs.get("kind", "sum")
    taps, identity = math.prod(sizes), identity_of(kind, node.dtype)
    unrolled = next(n for n in (taps, sizes[-1], 1) if n <= _UNROLLED_TAPS)
    carries = Carries(taps if kind == "sum" and node.dtype == FLOAT32 else 0, unrolled)

    def body(e: GridEmitter, point: Shape) -> None:
        type = elementwise.register_type(node.dtype).of(e.indices.lanes)
        result, carried = e.f.variable(identity, type), e.f.local(F64.of(type.lanes))
        with e.indices.repeat(taps // unrolled) as turn:
            for tap in (turn * unrolled + n for n in range(unrolled)):
                x, place, limits = seen_by(node, point[:-1], tap, point[-1])
                seen = e.f.variable(identity, type)
                with e.indices.only_where(e.indices.holds(*limits)):
                    seen.set(e.read(x, place).to(type))
                a, so_far = seen.get(), result.get()
                if node.op == "pool":
                    result.set(elementwise.apply(REDUCTIONS[kind], e.target, so_far, a))
                else:
                    b = e.read(node.inputs[1], (tap, point[-1])).to(type)
                    result.set(fma(a, b, so_far) if type.kind == "f" else a * b + so_far)
            for carry in carries.after(e.indices.short(turn), taps // unrolled):
                carry.move(result.address, carried, type.lanes)
        e.epilogue(point, result.get())

    e = sweep(group, context, group.domain, 4, body)
    return e.kernel("depthwise" if node.op == "conv" else "pool", 2 * taps * node.size)
