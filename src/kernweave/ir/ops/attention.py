"""Attention over whole tensors."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from kernweave.ir.graph import FLOAT32, Node
from kernweave.ir.op import Array, Kind, Op, Sizes, Typed, replace_axis, widened
from kernweave.ir.ops.elementwise import ELEMENTWISE
from kernweave.ir.ops.products import HALF_FLOATS
from kernweave.support.errors import check


def _attention_rule(q: Node, k: Node, v: Node, *extras: Node, steps: Any, **_: Any) -> Typed:
    """The result is `softmax(steps(scale * q @ k.T)) @ v`.

    A step is an element-wise op and the place of the scores among its operands. Its other
    operands are the next `extras`, each laid out [..., keys, queries]. With `zero_nan`, a row
    whose softmax is NaN gives zeros.
    """
    fits = k.shape[:-1] == v.shape[:-1] and replace_axis(q.shape, q.rank - 2) == replace_axis(
        k.shape, q.rank - 2
    )
    check(
        fits and q.dtype == k.dtype == v.dtype in (FLOAT32, *HALF_FLOATS),
        f"queries {q}, keys {k} and values {v} do not fit",
    )
    check(all(x.shape == (*k.shape[:-1], q.shape[-2]) for x in extras), "a mask does not fit")
    check(len(extras) == sum(ELEMENTWISE[op].arity - 1 for op, _ in steps), "steps lack operands")
    return FLOAT32, (*q.shape[:-1], v.shape[-1])


def apply_steps(steps: Any, scores: Any, extras: list[Any], apply: Callable[..., Any]) -> Any:
    """Runs an attention's score steps, with `apply(op, *operands)` doing the arithmetic."""
    remaining = iter(extras)
    for op, place in steps:
        operands = [scores if i == place else next(remaining) for i in range(ELEMENTWISE[op].arity)]
        scores = apply(op, *operands)
    return scores


def _attention(
    out: Sizes,
    q: Array,
    k: Array,
    v: Array,
    *extras: Array,
    scale: float,
    steps: Any,
    zero_nan: bool,
) -> Array:
    scores = (widened(k) @ widened(q).swapaxes(-1, -2) * scale).astype(FLOAT32)
    scores = apply_steps(steps, scores, list(extras), lambda op, *x: ELEMENTWISE[op].reference(*x))
    weights = np.exp(widened(scores) - scores.max(-2, keepdims=True, initial=-np.inf))
    weights /= weights.sum(-2, keepdims=True)
    if zero_nan:
        weights[np.isnan(weights)] = 0
    return np.asarray(weights.swapaxes(-1, -2) @ v)


OPS = [Op("attention", Kind.STRUCTURED, _attention_rule, _attention)]
