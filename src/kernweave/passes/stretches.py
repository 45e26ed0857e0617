"""Moves stretches up the graph, so that the layers below them are those of equal sizes.

A stretch in the middle of a layer would keep its ops from fusing, and give it kernels of its own.
Ahead of the layer it costs at most the work that a call with equal sizes does anyway.
"""

from __future__ import annotations

from collections import defaultdict

from kernweave.contract.symbolic import Shape, product
from kernweave.ir.builder import Builder, rewrite, unbroadcast
from kernweave.ir.graph import Graph, Node
from kernweave.ir.registry import is_elementwise
from kernweave.ir.stretching import stretch_view


def _operand_axes(node: Node, axis: int) -> list[int | None] | None:
    """Returns the axis of each operand that runs along an axis of the result, if it has one.

    The result is None unless the op treats all positions along that axis alike and apart.
    """
    if is_elementwise(node) or node.op in ("stretch", "reduce"):  # A reduced axis is not open.
        return [axis] * len(node.inputs)
    if node.op == "broadcast":
        return [None if node.inputs[0].shape[axis] == 1 else axis]
    if node.op == "transpose":
        return [node.attrs["perm"][axis]]
    if node.op == "reshape":
        shape, place = node.inputs[0].shape, (product(node.shape[:axis]), node.shape[axis])
        same = [a for a, size in enumerate(shape) if (product(shape[:a]), size) == place]
        return [same[0]] if same else None
    if node.op == "matmul" and axis < node.rank - 1:
        return [axis, axis if node.inputs[1].rank > 2 and axis < node.rank - 2 else None]
    if node.op == "gather" and 0 <= (inner := axis - node.attrs["axis"]) < node.inputs[1].rank:
        return [None, *[inner] * len(node.inputs[1:])]
    return None


def _operand_shapes(node: Node, shape: Shape) -> list[Shape]:
    """Returns the shapes from which the node's op gives a result of this shape."""
    if node.op == "stretch":
        return [shape]
    shapes = [list(x.shape) for x in node.inputs]
    for axis in (a for a in range(node.rank) if shape[a] != node.shape[a]):
        for sizes, along in zip(shapes, _operand_axes(node, axis) or (), strict=True):
            if along is not None:
                sizes[along] = shape[axis]
    return list(map(tuple, shapes))


def _grown_shapes(graph: Graph) -> dict[Node, Shape]:
    """Finds the nodes that can be computed stretched, because all their users want them so."""
    wanted: dict[Node, list[Shape]] = defaultdict(list)
    grown = {}
    for node in reversed(graph.nodes):
        shapes = wanted[node] + [node.shape] * (None in graph.users[node])
        shape = tuple(
            sizes[0] if size != sizes[0] and len({*sizes}) == 1 and _operand_axes(node, a) else size
            for a, (size, *sizes) in enumerate(zip(node.shape, *shapes, strict=True))
        )
        if shape != node.shape:
            grown[node] = shape
        for operand, needed in zip(node.inputs, _operand_shapes(node, shape), strict=True):
            wanted[operand].append(needed)
    return grown


def _stored(b: Builder, x: Node, shape: Shape) -> Node:
    """Stretches a small tensor such as a mask in memory, so that its readers see no stretch."""
    if x.shape == shape:
        return x
    small = unbroadcast(view := stretch_view(b, x, shape))
    return b.broadcast(b.emit("copy", small), shape) if small.op == "stretch" else view


def raise_stretches(graph: Graph) -> Graph:
    if not any(node.op == "stretch" for node in graph.nodes):
        return graph
    shapes = _grown_shapes(graph)
    grown: dict[Node, Node] = {}

    def rule(b: Builder, node: Node, new: dict[Node, Node]) -> Node | None:
        if node not in shapes and node.op != "stretch":
            return None
        shape = shapes.get(node, node.shape)
        needed = zip(node.inputs, _operand_shapes(node, shape), strict=True)
        readers = graph.users[node] if node.op == "stretch" else [node]
        stretch = _stored if any(x and x.op == "broadcast" for x in readers) else stretch_view
        operands = [stretch(b, grown.get(x, new[x]), sizes) for x, sizes in needed]
        attrs = node.attrs | ({"shape": shape} if "shape" in node.attrs else {})
        result = operands[0] if node.op == "stretch" else b.emit(node.op, *operands, **attrs)
        if node not in shapes:
            return result
        grown[node] = result
        return None  # The node keeps its old form too, which nothing uses in the end.

    return rewrite(graph, rule)
