"""Decides which kernels treat denormals as zero, since x86 processors multiply denormals slowly.

The mode holds for every op that is fused into the kernel. It changes a result by less than 2**-126,
unless a fused op magnifies the difference, as a logarithm or a comparison with zero does.
"""

from __future__ import annotations

from collections import defaultdict

from kernweave.fusion.groups import Group
from kernweave.ir.builder import scalar_of
from kernweave.ir.graph import Node
from kernweave.ir.indexing import base_of
from kernweave.kernels.emitter import Emitter
from kernweave.passes.sensitivity import own_use

# Ops whose result can be denormal when an operand is.
_KEEP_TINY = ("add", "sub", "mul", "div", "neg", "abs", "max", "min", "select", "cast", "copy")


def _is_offset(node: Node) -> bool:
    """Tells whether the node adds a constant, beside which a denormal would vanish anyway."""
    return node.op in ("add", "sub") and any(map(scalar_of, node.inputs))


def _needs_denormals(group: Group) -> bool:
    """Tells whether the group stores an exponential, or has an op that magnifies tiny values."""
    nodes = group.nodes
    users: dict[Node, list[Node | None]] = defaultdict(list, {x: [None] for x in group.stored})
    # An exponential makes denormals of ordinary numbers, and a later kernel may need those.
    exponentials: set[Node] = set()
    for node in nodes:
        for operand in map(base_of, node.inputs):
            users[operand].append(node)
            if operand in exponentials and node.op in _KEEP_TINY and not _is_offset(node):
                exponentials.add(node)
        if node.op == "exp":
            exponentials.add(node)
    return not exponentials.isdisjoint(group.stored) or any(
        own_use(node, place, users) and x.dtype.kind == "f" and not (x.static or _is_offset(x))
        for node in nodes
        for place, x in enumerate(map(base_of, node.inputs))
    )


def flush_denormals(e: Emitter) -> None:
    """Treats denormals as zero until the kernel returns, unless an op fused into it needs them."""
    if not _needs_denormals(e.group):
        e.f.effect("flush_denormals")
