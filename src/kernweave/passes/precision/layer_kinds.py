"""Tells which nodes are layers, and which of them a precision rounds."""

from __future__ import annotations

from kernweave.contract.symbolic import estimate
from kernweave.ir.builder import FEWEST_WEIGHTS, Builder
from kernweave.ir.dtypes import bits_of
from kernweave.ir.formats.blocks import BlockWeight
from kernweave.ir.graph import FLOAT32, Graph, Node, ancestors
from kernweave.ir.ops.windows import has_narrow_groups
from kernweave.ir.registry import op_of
from kernweave.passes.precision.block_rows import has_blocks
from kernweave.passes.precision.coded import as_coded
from kernweave.passes.precision.request import BITS, CALIBRATED, Precision
from kernweave.passes.precision.weight_rows import weights_of
from kernweave.support.errors import ModelError

_FIRST_CHANNELS = 64  # an image network's first layers are small, and sensitive to short formats
_FEWEST_OUTPUTS = 32  # of a language model's layer that is not taken for a gate


def is_layer(node: Node) -> bool:
    """Tells whether the node applies float weights that could be stored narrow."""
    applies_weights = op_of(node).is_product or node.op == "gather"
    if node.static or node.dtype != FLOAT32 or not applies_weights:
        return False
    weights = node.inputs[node.op != "gather"]
    if not weights.static or estimate(weights.size) < FEWEST_WEIGHTS:
        return False
    if node.op == "gather":
        return weights.rank == len(node.inputs) == 2 and node.attrs["axis"] == 0
    return node.op != "conv" or not has_narrow_groups(weights.shape[1], node.attrs["groups"])


def can_be_kept(node: Node) -> bool:
    """Tells whether `keep_float` may name the node. Attention may still be two plain matmuls."""
    return is_layer(node) or (node.op in ("attention", "matmul") and not node.static)


def check_kept_layers(layers: list[Node], precision: Precision) -> None:
    """Refuses a `keep_float` pattern that matches no layer, since it is probably a mistake."""
    used = {pattern for node in layers for pattern in precision.patterns_for(node)}
    if unused := [pattern for pattern in precision.keep_float if pattern not in used]:
        raise ModelError(
            f"no layer with weights is named {unused[0]!r}; `verify --precision` lists them"
        )


def bits_stored(b: Builder, weights: Node) -> int:
    stored = as_coded(b, weights)
    return bits_of(stored.codes.dtype) if stored else BITS["f32"]


def is_early_on_images(node: Node) -> bool:
    x = node.inputs[0]
    on_images = node.op == "conv" or (node.op != "gather" and x.rank > 3)
    return on_images and estimate(x.shape[-1]) <= _FIRST_CHANNELS


def deciding_layers(graph: Graph, precision: Precision) -> set[Node]:
    """Returns the small layers that steer a language model, and so are not rounded.

    A router or an indexer would pick other experts or blocks. A layer with few outputs is a gate,
    whose error scales a whole head or stream. A table that the router's picks index holds the
    experts' biases.
    """
    choosers = (x for x in graph.nodes if x.op in ("routed_matmul", "causal_attention"))
    choices = {x for node in choosers for x in node.inputs if x.op == "top_k"}
    products = graph.nodes if graph.first_step and precision.name in CALIBRATED else ()
    gates = (x for x in products if x.op == "matmul" and estimate(x.shape[-1]) < _FEWEST_OUTPUTS)
    biases = (x for x in graph.nodes if x.op == "gather" and x.inputs[1] in choices)
    return {*ancestors(choices, is_layer), *gates, *biases}


def layers_to_plan(graph: Graph, precision: Precision) -> list[Node]:
    """Returns the layers that `int4` or `int8` rounds, unless each is simply rounded by itself."""
    name, b, deciding = precision.name, Builder(), deciding_layers(graph, precision)
    if name != "int4" and not (name == "int8" and (graph.first_step or precision.samples)):
        return []
    # A file with short blocks already has its widths chosen, so none is rounded a second time.
    stored = (x.attrs.get("data") for x in graph.nodes)
    block_bits = min((x.format.bits for x in stored if isinstance(x, BlockWeight)), default=8)

    def is_wider(weights: Node) -> bool:
        if has_blocks(weights):
            return block_bits == 8 > BITS[name]
        return bits_stored(b, b.adopt(weights)) > BITS[name]

    layers = (x for x in graph.nodes if is_layer(x) and precision.format_for(x) == name)
    free = (x for x in layers if x not in deciding and not is_early_on_images(x))
    return [x for x in free if is_wider(weights_of(x))]
