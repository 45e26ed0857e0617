"""Standard operators as steps of ONNX Runtime's own, which fuse or wrap them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from kernweave.frontends.onnx import arithmetic, normalisation, products, resize
from kernweave.frontends.onnx.site import Site
from kernweave.ir.graph import Node
from kernweave.support.errors import UnsupportedError, check

_OPSET = 21
_STEPS = arithmetic.CONVERTERS | normalisation.CONVERTERS | products.CONVERTERS | resize.CONVERTERS
# The activations that can follow a fused product, and the attributes that their parameters fill.
_ACTIVATIONS = {
    **dict.fromkeys(("Relu", "Tanh", "Sigmoid", "Softplus", "Softsign", "HardSwish"), ()),
    **dict.fromkeys(("LeakyRelu", "Elu", "ThresholdedRelu"), ("alpha",)),
    "HardSigmoid": ("alpha", "beta"),
    "Selu": ("alpha", "gamma"),
}


def step(
    s: Site,
    op: str,
    *inputs: Node | None,
    opset: int = _OPSET,
    attributes: dict[str, Any] | None = None,
) -> Node:
    """Applies a standard operator. Unless it is given `attributes`, it reads those of the node."""
    result = _STEPS[op](s.restated(op, inputs, opset, attributes))
    return result if isinstance(result, Node) else result[0]


def activated(s: Site, x: Node, parameters: dict[str, float] | Sequence[float]) -> Node:
    """Applies the node's `activation`, if it names one. Its parameters come by name or in order."""
    name = s.attr("activation", "")
    if not name:
        return x
    if name == "Clip" and not isinstance(parameters, dict):
        check(len(parameters) == 2, "Clip needs two parameters")
        return step(s, name, x, *(s.b.constant(limit, x.dtype) for limit in parameters))
    if name not in _ACTIVATIONS:
        raise UnsupportedError(f"the activation {name}")
    if not isinstance(parameters, dict):
        parameters = dict(zip(_ACTIVATIONS[name], parameters, strict=False))
    return step(s, name, x, attributes=parameters)


def fused_convolution(s: Site, x: Node, w: Node, addend: Node | None) -> Node:
    """Convolves, adds the bias in input 2 and then `addend`, and applies the activation."""
    y = step(s, "Conv", x, w, s.optional(2))
    y = step(s, "Add", y, addend) if addend else y
    return activated(s, y, s.attr("activation_params", []))
