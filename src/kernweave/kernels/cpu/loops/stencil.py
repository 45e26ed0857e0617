"""Depthwise convolution and pooling: a window slides over each channel on its own.

Channels lie along the lanes. A few neighbouring outputs are held in registers, so that an input
that several of their windows share is loaded once.
"""

from __future__ import annotations

import math
from functools import partial

from kernweave.contract.symbolic import Dim, ceil_div, product, unravel
from kernweave.fusion.groups import Group
from kernweave.ir.ops.elementwise import REDUCTIONS, identity_of
from kernweave.ir.ops.windows import Window
from kernweave.kernels import elementwise
from kernweave.kernels.cpu.denormals import flush_denormals
from kernweave.kernels.cpu.register_tile import even_sizes
from kernweave.kernels.cpu.schedule import task_count
from kernweave.kernels.emitter import Context, Emitter, Kernel
from kernweave.kernels.long_sums import Carries
from kernweave.loopir.function import F32, F64, Value
from kernweave.loopir.math import fma

_WIDEST_UNROLLED = 11


def generate_stencil(group: Group, context: Context) -> Kernel:
    node, e = group.anchor, Emitter(group, context)
    assert node is not None
    f, indices, x = e.f, e.indices, node.inputs[0]
    window: Window = node.attrs["window"]
    kind, vector = node.attrs.get("kind", "sum"), F32.of(indices.lanes)
    fill = identity_of(kind, node.dtype)
    *outer, width, channels = node.shape
    registers = context.target.registers
    most = context.knobs.choose("strip", 8 if registers >= 32 else 7, range(2, registers - 1, 2))
    strip = max(*even_sizes(width, most), 1)
    unrolled = window.sizes[-1] if window.sizes[-1] <= _WIDEST_UNROLLED else 1
    looped = (*window.sizes[:-1], window.sizes[-1] // unrolled)
    stride, dilation, limit = window.strides[-1], window.dilations[-1], x.shape[-2] - 1
    extents = (*outer, ceil_div(width, strip))
    work = node.size * math.prod(window.sizes)
    tasks = task_count(context.knobs, product(extents), 4 * work + 32 * node.size)
    results, totals = f.local(vector, strip), f.local(F64.of(indices.lanes), strip)
    carries = Carries(math.prod(window.sizes) if kind == "sum" else 0, unrolled)
    if node.op == "conv":
        flush_denormals(e)

    def strip_at(position: tuple[Dim, ...], channel: Dim, *_: object) -> None:
        image, *spatial = position
        sums = [f.variable(fill, vector) for _ in range(strip)]
        with indices.loop(math.prod(looped)) as flat:
            *line, left = window.source(tuple(spatial), unravel(flat, looped))
            ends = (n - 1 - i for n, i in zip(x.shape[1:], line, strict=False))

            def accumulate(checked: bool) -> None:
                taps = [(flat * unrolled + tap, channel) for tap in range(unrolled)]
                weights = [e.read(w, tap) for w in node.inputs[1:] for tap in taps]
                uses = [
                    (i * stride + t * dilation, i, t) for i in range(strip) for t in range(unrolled)
                ]
                for step in sorted({step for step, _, _ in uses}):
                    read = partial(e.read, x, (image, *line, left + step, channel))
                    inside = indices.holds(left + step, limit - left - step) if checked else None
                    value = e.choose(x, fill, [(inside, read)])
                    for i, tap in [(i, tap) for at, i, tap in uses if at == step]:
                        so_far = sums[i].get()
                        if weights:
                            sums[i].set(fma(value, weights[tap], so_far))
                        else:
                            sums[i].set(
                                elementwise.apply(REDUCTIONS[kind], e.target, so_far, value)
                            )

            with indices.only_where(indices.holds(*line, *ends)):
                reach = (strip - 1) * stride + (unrolled - 1) * dilation
                interior = indices.holds(left, limit - left - reach)
                with indices.only_where(interior):
                    accumulate(checked=False)
                if interior is not None:
                    with f.otherwise():
                        accumulate(checked=True)
            for carry in carries.after(indices.value(flat), math.prod(looped)):
                for i, total in enumerate(sums):
                    carry.move(total.address, totals.at(i * indices.lanes, F64), indices.lanes)
        for i, total in enumerate(sums):
            f.store(results.at(i, vector), total.get())
        first: Value = indices.value(spatial[-1])
        with f.loop(0, f.min(indices.value(width) - first, strip)) as pixel:
            point = (*position[:-1], indices.bind(first + pixel, width), channel)
            e.epilogue(point, f.load(results.at(pixel, vector), vector))

    with indices.share(product(extents), e.task, tasks) as unit:
        *row, number = unravel(unit, extents)
        indices.sweep(channels, partial(strip_at, (*row, number * strip)))
    return e.finish("depthwise" if node.op == "conv" else "pool", tasks, 2 * work)
