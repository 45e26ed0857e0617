"""Recognises activations and norms in a graph, where a frontend has lowered them to primitives."""

from __future__ import annotations

from functools import cache
from typing import NamedTuple

import numpy as np

from kernweave.contract.symbolic import estimate
from kernweave.ir.builder import Builder, scalar_of, unbroadcast
from kernweave.ir.graph import FLOAT32, Node
from kernweave.ir.interpreter import static_value
from kernweave.ir.ops.elementwise import ELEMENTWISE
from kernweave.ir.registry import is_elementwise
from kernweave.lowerings.activations import gelu, silu

_SIZES = np.concatenate([np.linspace(0, 12, 769), np.geomspace(1e-6, 1e9, 200)])
_PROBE = np.concatenate([-_SIZES, _SIZES]).astype(FLOAT32)
_CLOSE = 1e-6  # relative to the input; the two forms of GELU are 200 times as far apart


class Activation(NamedTuple):
    x: Node
    kind: str
    attrs: dict[str, str]


@cache
def _known_curves() -> list[tuple[str, dict[str, str], np.ndarray]]:
    b = Builder()
    x = b.constant(_PROBE)
    return [
        ("SILU", {}, static_value(silu(b, x))),
        ("GELU", {}, static_value(gelu(b, x, "none"))),
        ("GELU", {"approximate": "tanh"}, static_value(gelu(b, x, "tanh"))),
    ]


class Curves:
    """Recognises activations by their values at probe points, however they are spelt.

    Exporters write one activation in many ways, so no single pattern of ops would find them all.
    """

    def __init__(self) -> None:
        # For each node, and each root of which it is an element-wise function: the node's values
        # when the root is the probe.
        self._curves: dict[Node, dict[Node, np.ndarray]] = {}

    def visit(self, node: Node) -> Activation | None:
        """Returns the activation that the node completes, if any. Visit nodes in graph order."""
        curves = self._curves[node] = {}
        varying = [x for x in node.inputs if scalar_of(x) is None]
        if is_elementwise(node) and node.dtype == FLOAT32 and varying:
            known = [self._curves.get(x, {}) for x in varying]
            for root in (root for root in known[0] if all(root in x for x in known)):
                operands = (
                    self._curves[x][root] if x in varying else np.asarray(scalar_of(x), x.dtype)
                    for x in node.inputs
                )
                with np.errstate(all="ignore"):
                    curves[root] = ELEMENTWISE[node.op].reference(*operands).astype(FLOAT32)
        matches = [
            Activation(root, kind, attrs)
            for root, values in curves.items()
            for kind, attrs, expected in _known_curves()
            if (np.abs(values - expected) <= _CLOSE * np.abs(_PROBE)).all()
        ]
        if node.dtype == FLOAT32:
            curves[node] = _PROBE
        return next(iter(matches), None)


class Norm(NamedTuple):
    x: Node
    axes: tuple[int, ...]
    epsilon: float


def _mean(node: Node) -> Node | None:
    """If the node is a mean, returns the sum that it divides."""
    if node.op not in ("mul", "div") or node.inputs[0].attrs.get("kind") != "sum":
        return None
    total, number = node.inputs[0], scalar_of(node.inputs[1])
    count = estimate(total.inputs[0].size) // estimate(total.size)
    wanted = count if node.op == "div" else 1 / count
    return total if total.op == "reduce" and number == np.float32(wanted) else None


def find_norm(node: Node) -> Norm | None:
    """Matches `(x - mean) * (1 / sqrt(variance + epsilon))`, the form after `use_reciprocals`."""
    if node.op != "mul" or node.inputs[0].op != "sub":
        return None
    centred, inverse = node.inputs[0], unbroadcast(node.inputs[1])
    if inverse.op != "div" or scalar_of(inverse.inputs[0]) != 1 or inverse.inputs[1].op != "sqrt":
        return None
    shifted = inverse.inputs[1].inputs[0]
    epsilon = scalar_of(shifted.inputs[1]) if shifted.op == "add" else None
    if epsilon is None or epsilon < 0:
        return None
    x, squares = centred.inputs[0], _mean(shifted.inputs[0])
    total = _mean(unbroadcast(centred.inputs[1]))
    if not total or not squares or total.inputs[0] is not x or total.attrs != squares.attrs:
        return None
    square = squares.inputs[0]
    fits = square.op == "mul" and square.inputs == (centred, centred)
    return Norm(x, total.attrs["axes"], epsilon) if fits else None
