"""The kernels for each group, generated only once for groups that are alike."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, replace
from typing import TypeAlias

from kernweave.fusion.description import describe_group, digest_of
from kernweave.fusion.groups import Group
from kernweave.ir.graph import Node
from kernweave.ir.ops import slides
from kernweave.kernels.cpu.attention.block_scores import generate_block_scores
from kernweave.kernels.cpu.attention.causal import generate_causal_attention
from kernweave.kernels.cpu.attention.delta_scan import generate_delta_scan
from kernweave.kernels.cpu.attention.fused import generate_attention
from kernweave.kernels.cpu.loops.map import generate_map
from kernweave.kernels.cpu.loops.reduction import generate_reduction
from kernweave.kernels.cpu.loops.scan import generate_scan
from kernweave.kernels.cpu.loops.scatter import generate_scatter
from kernweave.kernels.cpu.loops.stencil import generate_stencil
from kernweave.kernels.cpu.order.sorting import generate_row_order
from kernweave.kernels.cpu.order.suppression import generate_suppress
from kernweave.kernels.cpu.order.top_k import generate_top_k
from kernweave.kernels.cpu.product.blocked import generate_product
from kernweave.kernels.cpu.product.recurrence import generate_recurrence
from kernweave.kernels.cpu.product.winograd import generate_tile_transform
from kernweave.kernels.emitter import Context, Kernel
from kernweave.kernels.gpu.generate import generate_for_gpu
from kernweave.kernels.knobs import Knob, Knobs, Schedule

# Gives the knobs to override, for a group and its digest.
Scheduler: TypeAlias = Callable[[Group, str], Schedule]

_ONE_KERNEL = {
    "attention": generate_attention,
    "to_tiles": generate_tile_transform,
    "from_tiles": generate_tile_transform,
    "scan": generate_scan,
    "row_order": generate_row_order,
    "suppress": generate_suppress,
    "top_k": generate_top_k,
    "block_scores": generate_block_scores,
    "delta_scan": generate_delta_scan,
}
_SEVERAL_KERNELS = {
    "causal_attention": generate_causal_attention,
    "recurrence": generate_recurrence,
    "scatter": generate_scatter,
}


@dataclass(frozen=True)
class Generated:
    digest: str  # equal for groups that are alike, in any model
    kernels: list[Kernel]  # to be run in this order
    wanted: Schedule
    knobs: Mapping[str, Knob]

    @property
    def kind(self) -> str:
        return next(kernel.kind for kernel in self.kernels if kernel.kind not in ("pack", "fill"))


def _generate(group: Group, context: Context) -> list[Kernel]:
    if context.target.is_gpu:
        return generate_for_gpu(group, context)
    anchor = group.anchor
    if anchor is None:
        return generate_reduction(group, context) if group.axes else [generate_map(group, context)]
    if anchor.op in _ONE_KERNEL:
        return [_ONE_KERNEL[anchor.op](group, context)]
    if anchor.op in _SEVERAL_KERNELS:
        return _SEVERAL_KERNELS[anchor.op](group, context)
    return (
        [generate_stencil(group, context)] if slides(anchor) else generate_product(group, context)
    )


class KernelLibrary:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._known: dict[Hashable, tuple[list[Kernel], Knobs, list[Node]]] = {}

    def kernels_for(self, group: Group, scheduler: Scheduler | None = None) -> Generated:
        description, nodes = describe_group(group, self._context.strides, self._context.overwriting)
        digest = digest_of(description)
        wanted = scheduler(group, digest) if scheduler else {}
        key = description, frozenset(wanted.items())
        if key not in self._known:
            knobs = Knobs(wanted)
            self._known[key] = _generate(group, replace(self._context, knobs=knobs)), knobs, nodes
        kernels, knobs, originals = self._known[key]
        own = dict(zip(originals, nodes, strict=True))
        # Tensors that pass between a group's kernels are no part of the graph, and are not shared.
        own |= {x: replace(x) for k in kernels for x, _ in k.arguments if x not in own}
        kernels = [
            replace(
                kernel,
                arguments=[(own[node], packing) for node, packing in kernel.arguments],
                checks=[(own[node], limit) for node, limit in kernel.checks],
            )
            for kernel in kernels
        ]
        return Generated(digest, kernels, wanted, knobs.chosen)
