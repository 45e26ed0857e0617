"""One kernel for each group, generated only once for groups that are alike."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import replace

from kernweave.ir.graph import Node
from kernweave.ir.interpreter import static_value
from kernweave.ir.ops import is_depthwise
from kernweave.kernels.attention import generate_attention
from kernweave.kernels.emitter import Context, Kernel
from kernweave.kernels.map_reduce import generate_map_reduce
from kernweave.kernels.product import generate_product
from kernweave.kernels.stencil import generate_stencil
from kernweave.kernels.winograd import generate_tile_transform
from kernweave.passes.fusion import Group


def _generate(group: Group, context: Context) -> Kernel:
    anchor = group.anchor
    if anchor is None:
        return generate_map_reduce(group, context)
    if anchor.op == "attention":
        return generate_attention(group, context)
    if anchor.op in ("to_tiles", "from_tiles"):
        return generate_tile_transform(group, context)
    depthwise = anchor.op == "conv" and is_depthwise(
        anchor.inputs[0], anchor.inputs[1], anchor.attrs["groups"]
    )
    return (generate_stencil if depthwise or anchor.op == "pool" else generate_product)(
        group, context
    )


def _describe(group: Group, context: Context) -> tuple[Hashable, list[Node]]:
    """All that a group's code depends on, and its nodes as the description numbers them."""
    nodes = list(group.stored)
    numbers = {node: number for number, node in enumerate(nodes)}
    entries: list[Hashable] = [group.domain, group.axes, len(nodes)]
    for node in nodes:  # grows as operands are found
        entries.append((node.dtype, node.shape, node.static, context.strides.get(node)))
        if node.static and node.size == 1:
            entries.append(static_value(node).tobytes())
        elif group.computes(node):
            for operand in node.inputs:
                if numbers.setdefault(operand, len(nodes)) == len(nodes):
                    nodes.append(operand)
            operands = tuple(numbers[operand] for operand in node.inputs)
            entries.append((node.op, tuple(node.attrs.items()), operands, group.members.get(node)))
    return tuple(entries), nodes


class KernelLibrary:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._known: dict[Hashable, tuple[Kernel, list[Node]]] = {}

    def kernel_for(self, group: Group) -> Kernel:
        description, nodes = _describe(group, self._context)
        if description not in self._known:
            self._known[description] = _generate(group, self._context), nodes
        kernel, originals = self._known[description]
        own = dict(zip(originals, nodes, strict=True))
        arguments = [(own[node], packing) for node, packing in kernel.arguments]
        return replace(kernel, arguments=arguments, checks=[(own[x], n) for x, n in kernel.checks])
