"""Layout choice: what a convolution or pool yields stays channels-last for as long as it can."""

from __future__ import annotations

from kernweave.ir.builder import Builder, rewrite
from kernweave.ir.elementwise import ELEMENTWISE
from kernweave.ir.graph import Graph, Node

_PER_AXIS = ("starts", "steps", "shape", "before", "after")


def keep_channels_last(graph: Graph) -> Graph:
    """Sink the transposes that follow windowed ops, until they meet their inverses."""
    channels_last: set[Node] = set()

    def rule(b: Builder, node: Node, new: dict[Node, Node]) -> Node | None:
        inputs = [new[x] for x in node.inputs]
        if node.op in ("conv", "pool"):
            result = b.emit(node.op, *inputs, **node.attrs)
            channels_last.add(result)
            return result
        pending = [x for x in inputs if x.op == "transpose" and x.inputs[0] in channels_last]
        if not pending or not (
            node.op in ELEMENTWISE or node.op in ("reduce", "concat", "pad", "slice")
        ):
            return None
        perm = pending[0].attrs["perm"]
        back = [perm.index(axis) for axis in range(node.rank)]
        attrs = {
            k: tuple(v[a] for a in back) if k in _PER_AXIS else v for k, v in node.attrs.items()
        }
        if node.op == "reduce":
            attrs["axes"] = tuple(sorted(perm[axis] for axis in attrs["axes"]))
        if node.op == "concat":
            attrs["axis"] = perm[attrs["axis"]]
        result = b.emit(node.op, *(b.transpose(x, back) if x.rank else x for x in inputs), **attrs)
        channels_last.add(result)
        return b.transpose(result, perm)

    return rewrite(graph, rule) if any(x.op in ("conv", "pool") for x in graph.nodes) else graph
