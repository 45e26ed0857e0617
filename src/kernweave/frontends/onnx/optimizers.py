"""The optimizer steps of the training domain."""

from __future__ import annotations

from collections.abc import Callable

from kernweave.frontends.onnx.site import Converter, Site
from kernweave.ir.graph import Node
from kernweave.lowerings.terms import Term
from kernweave.support.errors import check


def _adagrad(
    s: Site, rate: Term, count: Term, x: Term, gradient: Term, squares: Term
) -> list[Term]:
    squares = squares + gradient * gradient
    rate = rate / (count * s.attr("decay_factor", 0.0) + 1)
    return [x - rate * gradient / (squares.apply("sqrt") + s.attr("epsilon", 1e-6)), squares]


def _momentum(
    s: Site, rate: Term, count: Term, x: Term, gradient: Term, velocity: Term
) -> list[Term]:
    alpha, mode = s.attr("alpha"), s.attr("mode")
    check(mode in ("standard", "nesterov"), f"{mode!r} is not a mode")
    velocity = velocity * alpha + (count > 0).select(gradient * s.attr("beta"), gradient)
    return [x - rate * (velocity if mode == "standard" else gradient + velocity * alpha), velocity]


def _adam(
    s: Site, rate: Term, count: Term, x: Term, gradient: Term, velocity: Term, squares: Term
) -> list[Term]:
    alpha, beta = (
        Term(s.b, s.b.constant(s.attr(name, default), x.node.dtype))
        for name, default in (("alpha", 0.9), ("beta", 0.999))
    )
    velocity = alpha * velocity + (1 - alpha) * gradient
    squares = beta * squares + (1 - beta) * gradient * gradient
    correction = (1 - beta.apply("pow", count)).apply("sqrt") / (1 - alpha.apply("pow", count))
    rate = (count > 0).select(rate * correction, rate)
    x = x - rate * velocity / (squares.apply("sqrt") + s.attr("epsilon", 1e-6))
    return [x * (1 - s.attr("norm_coefficient_post", 0.0)), velocity, squares]


def _for_each_tensor(step: Callable[..., list[Term]], kinds: int) -> Converter:
    """Returns a converter that applies an optimizer's step to each tensor.

    After the rate and the count, the inputs are all the tensors, then all their gradients, then
    each kind of state: `kinds` groups in all.
    """

    def convert(s: Site) -> list[Node]:
        rate, count, *rest = (Term(s.b, x) for x in s.operands)
        tensors, spare = divmod(len(rest), kinds)
        check(tensors > 0 == spare, f"each tensor needs {kinds} inputs")
        results = []
        for first in range(tensors):
            x, gradient, *state = rest[first::tensors]
            gradient = x * s.attr("norm_coefficient", 0.0) + gradient
            results.append(
                step(s, rate.to(x.node.dtype), count.to(x.node.dtype), x, gradient, *state)
            )
        return [x.node for kind in zip(*results, strict=True) for x in kind]

    return convert


CONVERTERS: dict[str, Converter] = {
    "ai.onnx.preview.training.Adagrad": _for_each_tensor(_adagrad, 3),
    "ai.onnx.preview.training.Momentum": _for_each_tensor(_momentum, 3),
    "ai.onnx.preview.training.Adam": _for_each_tensor(_adam, 4),
}
