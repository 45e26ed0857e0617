"""Decides how `int4` and `int8` round each layer of a graph, from its weights and its activations.

A channel whose activations are large needs finer weights. So its weights are multiplied by a
factor, and its activations divided by it, until both are equally large. The Hadamard transform that
follows gives all channels the same noise, and these factors then leave the least error.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from kernweave.contract.symbolic import estimate
from kernweave.ir.builder import Builder, scalar_of
from kernweave.ir.graph import FLOAT32, Graph, Node, ancestors
from kernweave.ir.ops.formats import HADAMARD_BLOCK, hadamard_matrix
from kernweave.ir.panels import UNIT
from kernweave.ir.registry import is_elementwise
from kernweave.passes.precision.bit_budget import mean_bits, sensitivities, shared_out
from kernweave.passes.precision.calibration import Moments, measure
from kernweave.passes.precision.request import BITS, Precision, Samples
from kernweave.passes.precision.scale_search import TINY, feedback_of
from kernweave.passes.precision.weight_rows import chunks, rows_of, weights_of
from kernweave.support.serial_blas import serial_blas

_MOST_OCTAVES = 6  # between a channel's factor and 1
_LEAST_DAMPING, _DAMPING = 0.03, 0.5  # The second is for as many rows as there are channels.


class WeightPlan(NamedTuple):
    """How a layer's weights are rounded. Layers that share their weights have equal plans."""

    rows: Node  # see `rows_of`
    bits: int
    in_blocks: bool  # whether `own_blocks.py` rounds them
    factors: np.ndarray | None = None  # for each channel
    feedback: Sequence[np.ndarray] = ()  # for the channels, after the factors and the transform


def _mean_squares(rows: Node) -> np.ndarray:
    """Returns the mean square of each channel's weights. It is not finite if any is huge."""
    with np.errstate(all="ignore"):
        sums = [np.einsum("rc,rc->c", part, part) for part in chunks(rows)]
        return np.asarray(np.sum(sums, 0, np.float64) / estimate(rows.shape[0]))


@serial_blas()
def rotated(values: np.ndarray) -> np.ndarray:
    """Applies the inverse of the op `hadamard` to the columns of [..., depth, columns]."""
    *batch, depth, columns = values.shape
    blocks = values.reshape(*batch, depth // HADAMARD_BLOCK, HADAMARD_BLOCK, columns)
    with np.errstate(all="ignore"):
        return np.asarray(hadamard_matrix() / HADAMARD_BLOCK @ blocks).reshape(values.shape)


def without_factor(weights: Node) -> tuple[Node, float | None]:
    """Takes off a factor that was folded into all the weights, as it would untie a table."""
    factor = scalar_of(weights.inputs[1]) if weights.op == "mul" else None
    return (weights, None) if factor is None else (weights.inputs[0], factor)


def _factors(activations: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Takes each channel's mean squares. One that seems idle may not be so on other inputs."""
    x, w = (v / max(v.mean(), TINY) for v in (activations, weights))
    octaves = np.log2((x + 0.3 * np.median(x) + 1e-6) / (w + 0.05 * np.median(w) + 1e-6)) / 4
    # Coarse factors lose nothing, and seldom depend on the last bits of a machine's sums.
    octaves = np.rint(4 * (octaves - np.median(octaves))) / 4
    return np.asarray(np.exp2(np.clip(octaves, -_MOST_OCTAVES, _MOST_OCTAVES)), FLOAT32)


def _feedback(moments: Moments, factors: np.ndarray) -> list[np.ndarray]:
    """Uses the products up. The fewer rows they were summed over, the less they are trusted."""
    matrices, factors = [], np.pad(factors, (0, -len(factors) % UNIT), constant_values=1)
    while moments.products:
        products = moments.products.pop(0)
        own, factors = np.split(factors, [len(products)])
        products = rotated(rotated(products / own / own[:, None]).T).astype(np.float64)
        damping = _LEAST_DAMPING + _DAMPING * len(products) / moments.rows
        matrices.append(feedback_of(products, damping, UNIT))
    return matrices


def _takes_blocks(layer: Node, is_language_model: bool, name: str) -> bool:
    """Otherwise a product has one scale for each row of its activations, and a faster kernel.

    Rows that are shorter than a block would be padded to one, and could outgrow their floats.
    """
    weights = weights_of(layer)
    is_plain = weights.rank == 2 + (layer.op == "routed_matmul") and layer.op != "conv"
    depth = estimate(weights.shape[-1 if layer.op == "gather" else -2])
    return is_plain and (is_language_model or (name == "int4" and depth >= UNIT))


def _head_of(graph: Graph, layers: Sequence[Node]) -> Node | None:
    """Returns the layer that gives a language model's logits, if it is one of these."""
    logits = [graph.outputs["logits"]] if graph.first_step and "logits" in graph.outputs else []
    last = ancestors(logits, lambda x: not is_elementwise(x))
    return next((x for x in layers if x in last), None)


def _shared_bits(graph: Graph, plans: Mapping[Node, WeightPlan]) -> dict[Node, int]:
    """Returns the width of the codes of each tensor of rows, for `int4`."""
    harm: dict[Node, float] = defaultdict(float)
    for layer, its_harm in sensitivities([*plans], _head_of(graph, [*plans])).items():
        harm[plans[layer].rows] += its_harm
    widths = {x.rows: (4, 5, 6) if x.in_blocks else (4, 8) for x in plans.values()}
    mean = mean_bits(sum(estimate(x.size) for x in harm), graph.first_step is not None)
    return shared_out(harm, widths, mean)


def _balanced(
    graph: Graph,
    plans: Mapping[Node, WeightPlan],
    squares: Mapping[Node, np.ndarray],
    samples: Samples | None,
) -> dict[Node, tuple[np.ndarray, Sequence[np.ndarray]]]:
    """Returns the factors and the feedback for each tensor of rows whose activations are known.

    The layers that read one tensor get the same factors, so that it is rounded only once.
    """
    readers: dict[Node, list[Node]] = defaultdict(list)
    for layer, plan in plans.items():
        if layer.op != "gather" and layer.attrs.get("groups", 1) == 1:
            readers[layer.inputs[0]].append(plan.rows)
    found: dict[Node, tuple[np.ndarray, Sequence[np.ndarray]]] = {}
    for x, moments in measure(graph, readers, samples).items():
        by_tap = [squares[rows].reshape(-1, len(moments.squares)) for rows in readers[x]]
        factors = _factors(moments.squares, np.concatenate(by_tap).sum(0))
        found |= dict.fromkeys(readers[x], (factors, _feedback(moments, factors)))
    return found


@serial_blas()
def plan_rounding(
    graph: Graph, layers: Sequence[Node], precision: Precision
) -> dict[Node, WeightPlan]:
    """Plans those of the layers whose weights are finite. They come in the graph's order."""
    b, name, is_language_model = Builder(), precision.name, graph.first_step is not None
    plans, squares = {}, dict[Node, np.ndarray]()
    for layer in layers:
        in_blocks, weights = _takes_blocks(layer, is_language_model, name), weights_of(layer)
        rows = rows_of(b, layer, without_factor(weights)[0] if in_blocks else weights)
        if rows not in squares:
            squares[rows] = _mean_squares(rows)
        if np.isfinite(squares[rows]).all():
            plans[layer] = WeightPlan(rows, BITS[name], in_blocks)
    bits = _shared_bits(graph, plans) if plans and name == "int4" else {}
    balanced = _balanced(graph, plans, squares, precision.samples)
    multiplied = {plan.rows for layer, plan in plans.items() if layer.op != "gather"}
    for layer, (rows, usual, in_blocks, *_) in plans.items():
        width = bits.get(rows, usual)
        # A table that is only looked up is slower in blocks, and gains little at 4 bits.
        in_blocks = in_blocks and (is_language_model or rows in multiplied or width > 4)
        plans[layer] = WeightPlan(rows, width, in_blocks, *balanced.get(rows, (None, ())))
    return plans
