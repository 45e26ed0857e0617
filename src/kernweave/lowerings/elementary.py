"""Elementary functions of float32 and float64 that are not primitives, accurate to a few ulp.

They are formulas over the primitives, so they fuse, and every target has them.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from kernweave.ir.builder import Builder
from kernweave.ir.graph import Node
from kernweave.lowerings.terms import Term


def _epsilon(x: Term) -> float:
    return float(np.finfo(x.node.dtype.name).eps)


def series(x: Term, coefficient: Callable[[int], float], reach: float) -> Term:
    """Evaluates a power series whose first coefficient is 1.

    It takes as many terms as matter in the type of `x`, for |x| up to `reach`.
    """
    count = 2
    while abs(coefficient(count)) * reach**count > _epsilon(x) / 4:
        count += 1
    return x.polynomial([coefficient(n) for n in range(count)])


def _odd(x: Term, of_magnitude: Term) -> Node:
    """Returns an odd function of `x`, given its value at |x|. A zero keeps its sign."""
    return (x > 0).select(of_magnitude, x.eq(0).select(x, -of_magnitude)).node


def _log1p(x: Term) -> Term:
    """Returns log(1 + x). The quotient undoes the rounding of 1 + x."""
    near = x + 1
    return (near.eq(1) | x.eq(math.inf)).select(x, near.apply("log") * (x / (near - 1)))


def log1p(b: Builder, x: Node) -> Node:
    return _log1p(Term(b, x)).node


def expm1(b: Builder, x: Node) -> Node:
    t = Term(b, x)
    small = t * series(t, lambda n: 1 / math.factorial(n + 1), 0.7)
    return (abs(t) < 0.7).select(small, t.apply("exp") - 1).node


def _half_exponentials(x: Term) -> tuple[Term, Term]:
    """Returns exp(|x|) / 2 and exp(-|x|) / 2. The first stays finite just after exp overflows."""
    root = (abs(x) * 0.5).apply("exp")
    rising = root * 0.5 * root
    return rising, 0.25 / rising


def sinh(b: Builder, x: Node) -> Node:
    t = Term(b, x)
    rising, falling = _half_exponentials(t)
    small = t * series(t * t, lambda n: 1 / math.factorial(2 * n + 1), 1)
    return (abs(t) < 1).select(small, _odd(t, rising - falling)).node


def cosh(b: Builder, x: Node) -> Node:
    rising, falling = _half_exponentials(Term(b, x))
    return (rising + falling).apply("max", 1).node


def _area(size: Term, less_one: Term) -> Term:
    """Returns log(1 + less_one), the form that asinh and acosh share.

    For a large `size` that tends to log(2 * size), which takes over before any square overflows.
    """
    far = size > 1 / _epsilon(size)
    logarithm = _log1p(far.select(size, less_one))
    return far.select(logarithm + math.log(2), logarithm)


def asinh(b: Builder, x: Node) -> Node:
    size = abs(Term(b, x))
    square = size * size
    return _odd(Term(b, x), _area(size, size + square / ((square + 1).apply("sqrt") + 1)))


def acosh(b: Builder, x: Node) -> Node:
    t = Term(b, x)
    return (t < 1).select(math.nan, _area(t, t - 1 + ((t - 1) * (t + 1)).apply("sqrt"))).node


def atanh(b: Builder, x: Node) -> Node:
    size = abs(Term(b, x))
    return _odd(Term(b, x), _log1p((size + size) / (1 - size)) * 0.5)


def _angle(rise: Term, run: Term) -> Term:
    """Returns the angle of a point in the first quadrant.

    The series measures the angle from the nearest multiple of 45 degrees, so it converges fast.
    """
    slope = math.tan(math.pi / 8)
    steep, middle = rise * slope > run, rise > run * slope
    top = steep.select(-run, middle.select(rise - run, rise))
    ratio = top / steep.select(rise, middle.select(rise + run, run))
    rest = ratio * series(ratio * ratio, lambda n: (-1) ** n / (2 * n + 1), slope**2)
    return steep.select(rest + math.pi / 2, middle.select(rest + math.pi / 4, rest))


def atan(b: Builder, x: Node) -> Node:
    return _odd(Term(b, x), _angle(abs(Term(b, x)), Term(b, b.constant(1, x.dtype))))


def asin(b: Builder, x: Node) -> Node:
    t = Term(b, x)
    return _odd(t, _angle(abs(t), ((1 - t) * (1 + t)).apply("sqrt")))


def acos(b: Builder, x: Node) -> Node:
    t = Term(b, x)
    return (_angle((1 - t).apply("sqrt"), (1 + t).apply("sqrt")) * 2).node


def tan(b: Builder, x: Node) -> Node:
    return b.apply("div", b.apply("sin", x), b.apply("cos", x))


FUNCTIONS: dict[str, Callable[[Builder, Node], Node]] = {
    function.__name__: function
    for function in (log1p, expm1, tan, asin, acos, atan, sinh, cosh, asinh, acosh, atanh)
}
