"""Runs a float graph on samples, and measures the activations that reach its layers."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np

from kernweave.contract.symbolic import estimate
from kernweave.ir.builder import Builder
from kernweave.ir.graph import FLOAT32, Graph, Node, ancestors
from kernweave.ir.interpreter import apply_op, static_value
from kernweave.ir.panels import UNIT
from kernweave.passes.precision.request import Samples
from kernweave.passes.precision.weight_rows import chunks, picked_rows, rows_of, weights_of
from kernweave.support.errors import InputError
from kernweave.support.streaming import in_order

Feeds = Mapping[str, Any]
_LONGEST_SPAN = 1024  # channels whose products are kept, which bounds their memory
_MADE_UP_TOKENS = 128
_COMMONEST = 100  # A token's odds are inverse to its number plus this.


class Moments:
    """Sums over the rows of a tensor: of each channel's squares, and perhaps of their products."""

    def __init__(self, channels: int, has_products: bool) -> None:
        self.rows, self.squares = 0, np.zeros(channels)
        units = np.arange(-(-channels // UNIT))
        spans = np.array_split(units, -(-channels // _LONGEST_SPAN)) if has_products else []
        # Each holds the products within one span of neighbouring channels.
        self.products = [np.zeros((len(span) * UNIT,) * 2, FLOAT32) for span in spans]

    def add(self, values: np.ndarray) -> None:
        """Rows that hold a NaN, an infinity or a huge number say nothing, and are left out."""
        rows = values.reshape(-1, len(self.squares))
        rows = rows[np.abs(rows).max(1) < 1e12]
        self.rows += len(rows)
        self.squares += np.einsum("rc,rc->c", rows, rows)
        first = 0
        for products in self.products:
            span = rows[:, first : first + len(products)]
            products[: span.shape[1], : span.shape[1]] += span.T @ span
            first += len(products)


def _multiplied(x: np.ndarray, rows: np.ndarray) -> np.ndarray:
    with np.errstate(all="ignore"):
        return np.asarray(x @ rows.T)


def _streamed(node: Node, given: Mapping[Node, np.ndarray]) -> np.ndarray | None:
    """Computes a product or a lookup in float32, from a few rows of its weights at a time."""
    if node.op not in ("matmul", "routed_matmul", "gather") or node.dtype != FLOAT32:
        return None
    weights, is_routed = weights_of(node), node.op == "routed_matmul"
    if not weights.static or weights.rank != 2 + is_routed or not estimate(weights.size):
        return None
    rows, columns = rows_of(Builder(), node, weights), estimate(node.shape[-1])
    if node.op == "gather":
        if node.attrs["axis"] or len(node.inputs) > 2:
            return None
        count, indices = estimate(rows.shape[0]), given[node.inputs[1]]
        if len(wrong := indices[(indices < -count) | (indices >= count)]):
            raise InputError.out_of_range(node.where, int(wrong[0]), count)
        wanted, places = np.unique(indices % count, return_inverse=True)
        return picked_rows(rows, wanted)[places].reshape(*indices.shape, columns)

    def product(x: np.ndarray, matrix: int) -> np.ndarray:
        parts = chunks(rows, matrix * columns, (matrix + 1) * columns)
        results = in_order(partial(_multiplied, x), parts, lambda part: part.nbytes)
        return np.concatenate([*results], -1)

    x = given[node.inputs[0]]
    result = np.empty((*x.shape[:-1], columns), FLOAT32)
    if not is_routed:
        return product(x.reshape(-1, x.shape[-1]), 0).reshape(result.shape)
    picks = given[node.inputs[2]]
    for pick in np.unique(picks).tolist():
        result[picks == pick] = product(x[picks == pick], pick)
    return result


def _run(graph: Graph, feeds: Feeds, moments: Mapping[Node, Moments]) -> None:
    arrays = graph.signature.arrays(feeds)
    sizes, inputs = graph.signature.bind(arrays), dict(zip(graph.inputs, arrays, strict=True))
    nodes = [x for x in ancestors(moments, lambda x: x.static) if not x.static]
    uses, values = Counter(x for node in nodes for x in node.inputs), dict[Node, np.ndarray]()
    for node in nodes:
        if (value := _streamed(node, values)) is None:
            operands = [static_value(x) if x.static else values[x] for x in node.inputs]
            value = apply_op(node, operands, sizes, inputs)
        if node in moments:
            moments[node].add(value)
        values[node] = value
        uses.subtract(node.inputs)
        for x in (node, *node.inputs):
            if not uses[x]:
                values.pop(x, None)


def _made_up_tokens(graph: Graph) -> np.ndarray:
    """Draws tokens by Zipf's law, since most vocabularies list their common tokens first.

    Which channels are large depends on the model far more than on the text.
    """
    lookups = (x for x in graph.users.get(graph.inputs["tokens"], ()) if x and x.op == "gather")
    count = min((estimate(x.inputs[0].shape[0]) for x in lookups), default=1)
    shares = np.arange(1, _MADE_UP_TOKENS + 1) * (5**0.5 - 1) / 2 % 1  # even, and in no order
    return np.asarray(_COMMONEST * ((1 + count / _COMMONEST) ** shares - 1), np.int64)


def _feeds(graph: Graph, samples: Samples | None) -> Iterator[Feeds]:
    if graph.first_step is None:
        yield from samples.split([x.spec for x in graph.signature.inputs]) if samples else ()
    elif samples is None:
        yield graph.first_step(graph, _made_up_tokens(graph))
    else:
        for sample in samples.split([x.spec for x in graph.signature.inputs if x.name == "tokens"]):
            tokens = np.asarray(sample.get("tokens", ()))
            if len(sample) > 1 or tokens.ndim != 1 or tokens.dtype.kind not in "iu":
                raise InputError("a language model's sample holds only 'tokens', a row of integers")
            yield graph.first_step(graph, tokens.astype(np.int64))


def measure(
    graph: Graph, activations: Collection[Node], samples: Samples | None
) -> dict[Node, Moments]:
    """Returns the moments of those `activations` that any sample gives a row.

    Without samples a language model reads made-up tokens, and any other model is not run.
    """
    moments = {x: Moments(estimate(x.shape[-1]), samples is not None) for x in activations}
    for number, feeds in enumerate(_feeds(graph, samples), 1):
        try:
            with np.errstate(all="ignore"):
                _run(graph, feeds, moments)
        except InputError as error:
            raise error.within(f"sample {number}") from None
    return {x: found for x, found in moments.items() if found.squares.any()}
