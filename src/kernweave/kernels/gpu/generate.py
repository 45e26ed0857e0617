"""Which generator a group goes to."""

from __future__ import annotations

from kernweave.fusion.groups import Group
from kernweave.ir.ops import slides
from kernweave.kernels.emitter import Context, Kernel
from kernweave.kernels.gpu.attention import generate_attention
from kernweave.kernels.gpu.map import generate_map
from kernweave.kernels.gpu.product import generate_product
from kernweave.kernels.gpu.reduction import generate_reduction
from kernweave.kernels.gpu.scan import generate_scan
from kernweave.kernels.gpu.scatter import generate_scatter
from kernweave.kernels.gpu.stencil import generate_stencil
from kernweave.support.errors import UnsupportedError


def generate_for_gpu(group: Group, context: Context) -> list[Kernel]:
    anchor = group.anchor
    if anchor is None:
        return generate_reduction(group, context) if group.axes else [generate_map(group, context)]
    if anchor.op == "attention":
        return [generate_attention(group, context)]
    if anchor.op == "scan":
        return [generate_scan(group, context)]
    if anchor.op == "scatter":
        return generate_scatter(group, context)
    if slides(anchor):
        return [generate_stencil(group, context)]
    if anchor.op in ("matmul", "conv"):
        return generate_product(group, context)
    raise UnsupportedError(f"{anchor.where}: {anchor.op} is not supported on a GPU")
