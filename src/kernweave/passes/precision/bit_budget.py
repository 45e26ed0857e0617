"""Shares a model's bits out among its layers, for `int4`.

The estimates of sensitivity use only a layer's shape and its place in the graph. In the language
models measured, they gained nearly as much as sensitivities from gradients did.
"""

from __future__ import annotations

import heapq
from collections.abc import Mapping, Sequence

from kernweave.contract.symbolic import estimate
from kernweave.ir.graph import Node
from kernweave.passes.precision.weight_rows import weights_of

# Codes get so many bits on average, and share some spare bits, which matter only to a small model.
_USUAL_BITS, _SPARE_BITS = 4.35, 8 * 30e6
_MOST_BITS, _MOST_LANGUAGE_BITS = 4.75, 5.25
# Whatever their size, these cause about so much error, as a share of what the other layers cause.
_HEAD_SHARE, _LOOKUP_SHARE = 0.45, 0.05


def _sensitivity(layer: Node, place: float) -> float:
    """Estimates the harm in one weight's error. `place` runs from 0 to 1 through the products."""
    *matrices, depth, columns = map(estimate, weights_of(layer).shape)
    harm = (1 + 8 * (place - 0.5) ** 2) * (1.5 if columns < depth else 1)
    is_routed = layer.op == "routed_matmul"  # An expert sees only the rows that pick it.
    return harm * estimate(layer.inputs[2].shape[-1]) / matrices[0] if is_routed else harm


def sensitivities(layers: Sequence[Node], head: Node | None) -> dict[Node, float]:
    """Estimates the harm that each layer does. They come in the graph's order."""
    products = [x for x in layers if x.op != "gather" and x is not head]
    harm = {
        x: _sensitivity(x, (n + 0.5) / len(products)) * estimate(weights_of(x).size)
        for n, x in enumerate(products)
    }
    total = sum(harm.values()) or 1
    return {x: harm.get(x, total * (_HEAD_SHARE if x is head else _LOOKUP_SHARE)) for x in layers}


def mean_bits(weights: int, is_language_model: bool) -> float:
    """Returns the most bits that the codes of so many weights may have on average."""
    most = _MOST_LANGUAGE_BITS if is_language_model else _MOST_BITS
    return min(_USUAL_BITS + _SPARE_BITS / weights, most)


def shared_out(
    harm: Mapping[Node, float], widths: Mapping[Node, Sequence[int]], mean: float
) -> dict[Node, int]:
    """Gives each weight tensor one of its rising `widths`, so that their mean is at most `mean`.

    A bit quarters a tensor's harm. The next bits always go where they remove the most for their
    number.
    """
    tensors, bits = list(harm), {x: widths[x][0] for x in harm}
    spare = sum((mean - bits[x]) * estimate(x.size) for x in tensors)

    def offer(number: int) -> None:
        x = tensors[number]
        if more := next((n - bits[x] for n in widths[x] if n > bits[x]), 0):
            removed = harm[x] / 4 ** bits[x] * (1 - 4**-more)
            heapq.heappush(offers, (-removed / (more * estimate(x.size)), number, more))

    offers: list[tuple[float, int, int]] = []
    for number in range(len(tensors)):
        offer(number)
    while offers:
        _, number, more = heapq.heappop(offers)
        if (cost := more * estimate(tensors[number].size)) <= spare:
            spare -= cost
            bits[tensors[number]] += more
            offer(number)
    return bits
