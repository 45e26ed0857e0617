"""Chooses memory layouts: channels last around convolutions, and head by head for attention."""

from __future__ import annotations

from collections.abc import Container

from kernweave.contract.symbolic import estimate
from kernweave.ir.builder import Builder, rewrite, unbroadcast
from kernweave.ir.graph import Graph, Node
from kernweave.ir.indexing import base_of, element_steps
from kernweave.ir.registry import is_elementwise, is_view

_WIDEST_VECTOR = 16
_PER_AXIS = ("starts", "steps", "shape", "before", "after")


def _moves_last_axis(node: Node) -> bool:
    return node.op == "transpose" and node.attrs["perm"][-1] != node.rank - 1


def takes_any_layout(node: Node, first_is_transposed: bool) -> bool:
    """Tells whether a transpose of the node's operands can move to after the node."""
    if node.op == "gather":
        return first_is_transposed and [x.rank for x in node.inputs[1:]] == [1]
    return is_elementwise(node) or node.op in ("reduce", "concat", "pad", "slice")


def _keeps_last_axis(node: Node, laid_out: set[Node]) -> bool:
    """Tells whether the node only rearranges or adjusts the rows of one of these tensors."""
    if _moves_last_axis(node) or not (is_view(node) or is_elementwise(node) or node.op == "concat"):
        return False
    splits = node.op == "reshape"  # as when the filters of a convolution hold several pixels
    return any(x in laid_out and (splits or x.shape[-1:] == node.shape[-1:]) for x in node.inputs)


def _trims(x: Node) -> bool:
    """Tells whether `x` is a slice that drops little, such as a transposed convolution's edges."""
    if x.op != "slice" or x.static or set(x.attrs["steps"]) != {1}:
        return False
    return x.shape[-1] == x.inputs[0].shape[-1] and 4 * estimate(x.size) >= 3 * estimate(
        x.inputs[0].size
    )


def _ahead_of_trim(b: Builder, node: Node, operands: list[Node]) -> Node | None:
    """Moves an element-wise op before the slice that trims its operands.

    There it can join the epilogue of the kernel that produces them.
    """
    varying = [x for x in operands if unbroadcast(x).size != 1]
    if not is_elementwise(node) or not varying or not all(map(_trims, varying)):
        return None
    cut, shape = varying[0].attrs, varying[0].inputs[0].shape
    if any((x.attrs, x.inputs[0].shape) != (cut, shape) for x in varying):
        return None
    whole = [x.inputs[0] if x in varying else b.broadcast(unbroadcast(x), shape) for x in operands]
    return b.emit("slice", b.emit(node.op, *whole, **node.attrs), **cut)


def sink_transposes(graph: Graph, after: Container[str]) -> Graph:
    """Moves the transposes that follow these ops down the graph, until they cancel."""
    laid_out: set[Node] = set()  # the tensors that have those ops' layout

    def rule(b: Builder, node: Node, new: dict[Node, Node]) -> Node | None:
        inputs = [new[x] for x in node.inputs]
        pending = [x for x in inputs if x.op == "transpose" and x.inputs[0] in laid_out]
        if not pending or not takes_any_layout(node, pending[0] is inputs[0]):
            result = b.emit(node.op, *inputs, **node.attrs)
            if node.op in after or _keeps_last_axis(result, laid_out):
                laid_out.add(result)
            return result
        perm = pending[0].attrs["perm"]
        back = [perm.index(axis) for axis in range(node.rank)]
        attrs = {
            k: tuple(v[a] for a in back) if k in _PER_AXIS else v for k, v in node.attrs.items()
        }
        if node.op == "reduce":
            attrs["axes"] = tuple(sorted(perm[axis] for axis in attrs["axes"]))
        if node.op in ("concat", "gather"):
            attrs["axis"] = perm[attrs["axis"]]
        moved = [b.transpose(x, back) if x.rank == node.rank else x for x in inputs]
        result = _ahead_of_trim(b, node, moved) or b.emit(node.op, *moved, **attrs)
        laid_out.add(result)
        return b.transpose(result, perm)

    return rewrite(graph, rule) if any(x.op in after for x in graph.nodes) else graph


def keep_channels_last(graph: Graph) -> Graph:
    """Keeps the work between convolutions and pools in their layout."""
    return sink_transposes(graph, ("conv", "pool"))


def pointwise_to_matmul(graph: Graph) -> Graph:
    """Turns each 1x1 convolution into a matmul of the pixels that it visits."""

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
    """Has the producer of keys and values write each head's rows next to each other.

    The stores stay whole vectors, and attention then streams through memory instead of hopping.
    """
    head_size: dict[Node, int] = {}
    for node in graph.nodes:
        for x in node.inputs[1:3] if node.op == "attention" else ():
            base, size = base_of(x), x.shape[-1]
            computed = (
                (is_elementwise(base) or base.op == "matmul") and not base.static and base.rank > 1
            )
            if computed and isinstance(size, int) and size % _WIDEST_VECTOR == 0:
                row = base.shape[-1]
                if element_steps(x)[-2:] == [row, 1] and row != size and row % size == 0:
                    head_size[base] = size
    for node in graph.nodes:
        if not is_view(node) and node.op != "attention":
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
