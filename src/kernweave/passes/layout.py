"""Layout choice: channels last around convolutions, and head by head before attention."""

from __future__ import annotations

from kernweave.ir.builder import Builder, rewrite
from kernweave.ir.elementwise import ELEMENTWISE
from kernweave.ir.graph import Graph, Node
from kernweave.ir.indexing import base_of, element_steps
from kernweave.ir.ops import VIEWS

_WIDEST_VECTOR = 16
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


def pointwise_to_matmul(graph: Graph) -> Graph:
    """With channels last, a 1x1 convolution is a product of the pixels that it visits."""

    def rule(b: Builder, node: Node, new: dict[Node, Node]) -> Node | None:
        if node.op != "conv" or node.attrs["groups"] != 1:
            return None
        (x, w), window = (new[x] for x in node.inputs), node.attrs["window"]
        if set(window.sizes) != {1} or any(pad != 0 for pad in window.before + window.after):
            return None
        shape, steps = (*node.shape[:-1], x.shape[-1]), (1, *window.strides, 1)
        return b.emit(
            "matmul", b.emit("slice", x, starts=(0,) * x.rank, steps=steps, shape=shape), w
        )

    return rewrite(graph, rule) if any(node.op == "conv" for node in graph.nodes) else graph


def store_heads_apart(graph: Graph) -> Graph:
    """Have the producer of keys and values write each head's rows next to each other.

    The stores stay whole vectors, and attention then streams through memory instead of hopping.
    """
    head_size: dict[Node, int] = {}
    for node in graph.nodes:
        for x in node.inputs[1:3] if node.op == "attention" else ():
            base, size = base_of(x), x.shape[-1]
            computed = base.op in (*ELEMENTWISE, "matmul") and not base.static and base.rank > 1
            if computed and isinstance(size, int) and size % _WIDEST_VECTOR == 0:
                row = base.shape[-1]
                if element_steps(x)[-2:] == [row, 1] and row != size and row % size == 0:
                    head_size[base] = size
    for node in graph.nodes:
        if node.op not in VIEWS and node.op != "attention":
            for operand in node.inputs:
                head_size.pop(base_of(operand), None)

    def rule(b: Builder, node: Node, new: dict[Node, Node]) -> Node | None:
        if node not in head_size:
            return None
        result = b.emit(node.op, *(new[x] for x in node.inputs), **node.attrs)
        *outer, rows, row = node.shape
        swap = [*range(len(outer)), len(outer) + 1, len(outer), len(outer) + 2]
        heads = b.reshape(result, (*outer, rows, row // head_size[node], head_size[node]))
        return b.reshape(b.transpose(b.emit("copy", b.transpose(heads, swap)), swap), node.shape)

    return rewrite(graph, rule) if head_size else graph
