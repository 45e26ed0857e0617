"""The passes that rewrite a graph into the ops that a mesh computes."""

from __future__ import annotations

import math

import numpy as np

from kernweave.contract.edges import refuse_edges
from kernweave.contract.symbolic import estimate
from kernweave.frontends.imported import refusal
from kernweave.ir.builder import Builder, rewrite
from kernweave.ir.control import need_one_segment
from kernweave.ir.graph import FLOAT32, Graph, Node, labels_of
from kernweave.ir.ops.elementwise import identity_of
from kernweave.ir.ops.windows import Window
from kernweave.ir.registry import is_elementwise, is_view
from kernweave.passes.attention import in_stages
from kernweave.passes.operands import with_stored_results
from kernweave.passes.pipeline import STRUCTURE
from kernweave.support.errors import UnsupportedError

# Beside element-wise ops and views, the planner knows these.
_KNOWN = {"input", "pad", "concat", "gather", "reduce"}
_KNOWN |= {"matmul", "conv", "pool", "attention"}


def _refuse_unsupported(graph: Graph) -> None:
    places: dict[str, list[str]] = {}
    for node in (node for node in graph.nodes if not node.static):
        is_product = node.op in ("matmul", "conv")
        is_known = node.op in _KNOWN or is_elementwise(node) or is_view(node)
        if not is_known or (is_product and node.dtype != FLOAT32):
            what = "integer products" if is_product else node.op
        elif node.size == 0:
            what = "empty tensors"
        else:
            continue
        places.setdefault(f"{what} on a tile machine", []).extend(labels_of([node]) or ["an input"])
    for name, node in graph.outputs.items():
        if node.static and node.size == 0:
            places.setdefault("empty tensors on a tile machine", []).append(name)
    if places:
        raise UnsupportedError(refusal(places))


def _patches(b: Builder, x: Node, window: Window, fill: float) -> Node:
    """Gathers what each tap of a window sees, as [images, positions, taps, channels]."""
    padded = b.emit("pad", x, b.constant(fill, x.dtype), **window.margins)
    sides = [estimate(side) for side in padded.shape[1:-1]]
    positions = np.indices([estimate(n) for n in window.output(x.shape[1:-1])])
    corners = np.ravel_multi_index(
        tuple((positions.reshape(len(sides), -1).T * window.strides).T), sides
    )
    taps = np.ravel_multi_index(tuple((np.array(window.taps) * window.dilations).T), sides)
    pixels = b.reshape(padded, (x.shape[0], math.prod(sides), x.shape[-1]))
    return b.emit("gather", pixels, b.constant(corners[:, None] + taps), axis=1)


def _without_windows(b: Builder, node: Node, new: dict[Node, Node]) -> Node | None:
    """Rewrites a convolution as a matmul of patches, and pooling as a reduction of them."""
    if node.op not in ("conv", "pool") or node.static:
        return None
    x, window = new[node.inputs[0]], node.attrs["window"]
    if node.op == "pool":
        patches = _patches(b, x, window, identity_of(node.attrs["kind"], x.dtype))
        return b.reshape(b.reduce(node.attrs["kind"], patches, [2]), node.shape)
    w, groups, patches = new[node.inputs[1]], node.attrs["groups"], _patches(b, x, window, 0)
    rows, (depth, filters) = patches.shape[0] * patches.shape[1], w.shape
    if groups == 1:
        return b.emit("matmul", b.reshape(patches, (*node.shape[:-1], depth)), w)
    apart = b.reshape(patches, (rows, patches.shape[2], groups, x.shape[-1] // groups))
    left = b.reshape(b.transpose(apart, (2, 0, 1, 3)), (groups, rows, depth))
    right = b.transpose(b.reshape(w, (depth, groups, filters // groups)), (1, 0, 2))
    return b.reshape(b.transpose(b.emit("matmul", left, right), (1, 0, 2)), node.shape)


def is_dense(node: Node) -> bool:
    """Whether the node is a dense layer: a matmul of a run-time value by constant weights."""
    return node.op == "matmul" and node.inputs[1].static and not node.static


def _with_operand_copies(b: Builder, node: Node, new: dict[Node, Node]) -> Node | None:
    """Copies a dense layer's input, so that the copy can be held in the narrow operand type.

    Fusion makes the copy the last op of the kernel that produces the input.
    """
    if not is_dense(node):
        return None
    left, right = (new[x] for x in node.inputs)
    return b.emit("matmul", b.emit("copy", left, operand=True), right)


def prepared_forms(graph: Graph, narrows_operands: bool) -> list[Graph]:
    """Returns the forms of the graph that the planner chooses between.

    The first runs attention in separate stages. A graph with attention has a second form, in which
    attention stays fused.
    """
    refuse_edges(graph.edges)
    need_one_segment(graph)
    _refuse_unsupported(graph)
    for transform in STRUCTURE:
        graph = transform(graph)
    graph = rewrite(graph, _without_windows)
    graph = rewrite(graph, _with_operand_copies) if narrows_operands else graph
    has_attention = any(node.op == "attention" for node in graph.nodes)
    forms = [rewrite(graph, in_stages), graph] if has_attention else [graph]
    return [with_stored_results(form) for form in forms]
