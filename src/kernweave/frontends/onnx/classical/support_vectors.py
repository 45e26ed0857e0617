"""Support vector machines. A classifier has a machine for each pair of classes, and those vote."""

from __future__ import annotations

import numpy as np

from kernweave.frontends.onnx import fields
from kernweave.frontends.onnx.classical.coupling import coupled
from kernweave.frontends.onnx.classical.features import squared_distances
from kernweave.frontends.onnx.classical.linear import columns_of, weighted
from kernweave.frontends.onnx.classical.transforms import (
    best_label,
    label_of,
    transform_of,
    transformed,
    two_classes,
)
from kernweave.frontends.onnx.scope import Scope, Structure
from kernweave.frontends.onnx.site import Site
from kernweave.frontends.onnx.values import Value
from kernweave.ir.graph import FLOAT32, Node
from kernweave.ir.op import Array
from kernweave.lowerings.activations import sigmoid
from kernweave.lowerings.terms import Term
from kernweave.support.errors import check
from kernweave.support.limits import MOST_FOLDED_ELEMENTS, check_limit

_LEAST_PROBABILITY = 1e-7


def _kernel_values(s: Site, count: int) -> Term:
    """Returns the kernel's value for each row and each of the `count` support vectors."""
    x, vectors = fields.rows(s), columns_of(fields.floats(s, "support_vectors"), count, "values")
    kind, parameters = s.attr("kernel_type", "LINEAR"), fields.floats(s, "kernel_params")
    check(kind in ("LINEAR", "POLY", "RBF", "SIGMOID"), f"{kind!r} is not a kernel")
    check(parameters.size in (0, 3), "kernel_params must have three numbers")
    gamma, offset, degree = parameters.tolist() or (0, 0, 0)
    if kind == "RBF":
        return (squared_distances(s.b, x, s.b.constant(vectors)) * -gamma).apply("exp")
    products = weighted(s, x, vectors)
    if kind == "LINEAR":
        return products
    inner = products * gamma + offset
    if kind == "SIGMOID":
        return inner.apply("tanh")
    return inner * inner * inner if degree == 3 else inner.apply("pow", degree)


def _linear_scores(s: Site, count: int) -> Term:
    """Returns the scores of a machine that has weights in place of support vectors."""
    s.unread -= {"kernel_type", "kernel_params", "support_vectors"}
    weights = columns_of(fields.floats(s, "coefficients"), count, "coefficients")
    return weighted(s, fields.rows(s), weights) + float(_at_least(s, "rho", 1)[0])


def _at_least(s: Site, name: str, count: int) -> Array:
    values = fields.floats(s, name)
    check(values.size >= count, f"{name} has {values.size} numbers, but needs {count}")
    return values[:count]


def _regressor(scope: Scope, s: Site, operands: list[Value]) -> list[Node]:
    if count := fields.integer(s, "n_supports", 0):
        values = _kernel_values(s, count).node
        scores = weighted(s, values, _at_least(s, "coefficients", count)[:, None])
        scores += float(_at_least(s, "rho", 1)[0])
    else:
        scores = _linear_scores(s, 1)
    transform_of(s)  # ONNX Runtime applies none.
    if fields.integer(s, "one_class", 0):
        scores = (scores > 0).to(FLOAT32) * 2 - 1
    return [scores.node]


def _pair_scores(s: Site, counts: Array) -> Term:
    """Returns the decision of each pair of classes, which is positive for the first of the two."""
    classes, total = len(counts), sum(counts.tolist())
    values = _kernel_values(s, total).node
    coefficients = _at_least(s, "coefficients", (classes - 1) * total).reshape(-1, total)
    rho = _at_least(s, "rho", classes * (classes - 1) // 2)
    check_limit(total * rho.size, MOST_FOLDED_ELEMENTS, "its pairs of classes take {} weights")
    weights, ends = np.zeros((total, rho.size), np.float32), np.cumsum(counts)
    for pair, (first, second) in enumerate(zip(*np.triu_indices(classes, 1), strict=True)):
        for own, row in ((first, second - 1), (second, first)):
            vectors = slice(ends[own] - counts[own], ends[own])
            weights[vectors, pair] = coefficients[row, vectors]
    return weighted(s, values, weights) + s.b.constant(rho)


def _votes(s: Site, scores: Term, classes: int) -> Term:
    (firsts, seconds), identity = np.triu_indices(classes, 1), np.eye(classes, dtype=np.float32)
    changes = weighted(s, (scores > 0).to(FLOAT32).node, identity[firsts] - identity[seconds])
    return changes + s.b.constant(np.arange(classes), FLOAT32)


def _classifier(scope: Scope, s: Site, operands: list[Value]) -> list[Node]:
    b, labels, transform = s.b, fields.class_labels(s, "classlabels_ints"), transform_of(s)
    counts, classes = fields.integers(s, "vectors_per_class"), labels.size
    has_probabilities = fields.floats(s, "prob_a").size + fields.floats(s, "prob_b").size > 0
    if not counts.any():
        scores = _linear_scores(s, classes)
        label = best_label(labels, scores)
        if classes == 2 and not has_probabilities:
            top, is_positive = (
                scores.reduce("max", [1]),
                fields.floats(s, "coefficients").min() >= 0,
            )
            is_sure = top >= 0.5 if is_positive else top > 0
            label = label_of(labels, is_sure | (Term(b, b.narrow(scores.node, 1, 0, 1)) < top))
        return [label, transformed(scores, transform).node]
    fits = len(counts) == classes > 1 and counts.min() >= 0
    check(fits, "vectors_per_class needs a count for each of two or more classes")
    scores = _pair_scores(s, counts)
    label = best_label(labels, _votes(s, scores, classes))
    if has_probabilities:
        pairs = classes * (classes - 1) // 2
        slope, offset = (b.constant(_at_least(s, name, pairs)) for name in ("prob_a", "prob_b"))
        odds = Term(b, sigmoid(b, (-(scores * slope + offset)).node))
        odds = odds.apply("max", _LEAST_PROBABILITY).apply("min", 1 - _LEAST_PROBABILITY)
        scores = coupled(scope, odds, classes)
    elif classes == 2:
        return [label, two_classes(scores, transform, transform != "NONE").node]
    return [label, transformed(scores, transform).node]


STRUCTURES: dict[str, Structure] = {
    "ai.onnx.ml.SVMClassifier": _classifier,
    "ai.onnx.ml.SVMRegressor": _regressor,
}
