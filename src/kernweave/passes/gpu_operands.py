"""Prepares the operands of a GPU's products: their 16-bit types, and their layout in memory."""

from __future__ import annotations

from dataclasses import replace

from kernweave.contract.symbolic import estimate
from kernweave.ir.builder import Builder, rewrite
from kernweave.ir.formats.quantised import pad_axis
from kernweave.ir.graph import FLOAT32, Graph, Node
from kernweave.ir.indexing import element_steps
from kernweave.ir.ops.windows import is_stencil
from kernweave.lowerings.selections import scattered_places
from kernweave.passes.attention import in_stages
from kernweave.passes.operands import copy_of, with_stored_results, within_code_limits
from kernweave.passes.precision.halves import (
    HALVES,
    exact_half,
    halved_operands,
    multiplied_operands,
)
from kernweave.passes.precision.layer_kinds import check_kept_layers
from kernweave.passes.precision.request import Precision
from kernweave.support.errors import UnsupportedError

_PRODUCTS = ("matmul", "conv", "attention")
_WIDEST_HEAD = 128  # whose sums fit a warp's registers
_CHANNEL_MULTIPLE = 4


def split_wide_attention(graph: Graph) -> Graph:
    """Spells out attention whose heads are too wide for a warp's registers."""

    def rule(b: Builder, node: Node, new: dict[Node, Node]) -> Node | None:
        widths = (estimate(x.shape[-1]) for x in node.inputs[:3] if node.op == "attention")
        return in_stages(b, node, new) if max(widths, default=0) > _WIDEST_HEAD else None

    return rewrite(graph, rule)


def spell_out_true_places(graph: Graph) -> Graph:
    """Has a scan and a scatter list a mask's true places, since a GPU has no kernel for that."""

    def rule(b: Builder, node: Node, new: dict[Node, Node]) -> Node | None:
        if node.op != "true_places" or node.static:
            return None
        return scattered_places(b, new[node.inputs[0]], node.attrs["count"])

    return rewrite(graph, rule)


def use_tensor_cores(graph: Graph, precision: Precision) -> Graph:
    """Makes operands 16-bit if they are so already, or if the model or the caller asks for it."""
    if precision.name not in ("f32", *HALVES):
        raise UnsupportedError(
            f"a GPU takes the precisions f32, f16 and bf16, not {precision.name}"
        )
    check_kept_layers([node for node in graph.nodes if node.op in _PRODUCTS], precision)

    def rule(b: Builder, node: Node, new: dict[Node, Node]) -> Node | None:
        if node.op not in _PRODUCTS or node.static or node.dtype != FLOAT32 or is_stencil(node):
            return None
        node = replace(node, inputs=tuple(new[x] for x in node.inputs))
        # Attention rounds its weights too, so exact operands are not enough there.
        exact = {node.op != "attention" and exact_half(b, x) for x in multiplied_operands(node)}
        wanted = [exact.pop()] if len(exact) == 1 else []
        if not precision.patterns_for(node):
            wanted += [*map(graph.narrow_origins.get, node.origins), HALVES.get(precision.name)]
        dtype = next((x for x in wanted if x and x in HALVES.values()), None)
        operands = halved_operands(b, node, dtype) if dtype else None
        return b.emit(node.op, *operands, **node.attrs) if operands else None

    return rewrite(graph, rule)


def _is_dense(x: Node, axes: int) -> bool:
    """Tells whether neighbours lie side by side along one of the last `axes` axes."""
    steps = zip(element_steps(x)[-axes:], x.shape[-axes:], strict=True)
    return x.static or any(step in (0, 1) or size == 1 for step, size in steps)


def _with_whole_vectors(b: Builder, node: Node, x: Node, w: Node) -> Node | None:
    """Pads an image's three channels to four, so that each pixel is one aligned copy."""
    channels = x.shape[-1]
    if node.attrs["groups"] != 1 or not isinstance(channels, int) or not w.static:
        return None
    if channels % _CHANNEL_MULTIPLE == 0 or node.dtype != FLOAT32:
        return None
    taps = pad_axis(
        b, b.reshape(w, (w.shape[0] // channels, channels, w.shape[1])), 1, _CHANNEL_MULTIPLE
    )
    padded = copy_of(b, pad_axis(b, x, x.rank - 1, _CHANNEL_MULTIPLE))
    return b.emit(
        "conv", padded, b.reshape(taps, (taps.shape[0] * taps.shape[1], w.shape[1])), **node.attrs
    )


def place_gpu_operands(graph: Graph) -> Graph:
    """Inserts a `copy` wherever a GPU kernel needs a dense operand."""

    def rule(b: Builder, node: Node, new: dict[Node, Node]) -> Node | None:
        inputs = [new[x] for x in node.inputs]
        if node.static or node.op not in (*_PRODUCTS, "pool"):
            return within_code_limits(b, node, inputs)
        if node.op == "conv" and (padded := _with_whole_vectors(b, node, *inputs)):
            return padded
        count, axes = (1, 1) if node.op in ("conv", "pool") else (len(multiplied_operands(node)), 2)
        placed = (x if _is_dense(x, axes) else copy_of(b, x) for x in inputs[:count])
        return b.emit(node.op, *placed, *inputs[count:], **node.attrs)

    return with_stored_results(rewrite(graph, rule))
