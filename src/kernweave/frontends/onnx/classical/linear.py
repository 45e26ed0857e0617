"""Linear classifiers and regressors."""

from __future__ import annotations

import numpy as np

from kernweave.frontends.onnx import fields
from kernweave.frontends.onnx.classical.transforms import (
    best_label,
    label_of,
    transform_of,
    transformed,
    two_classes,
)
from kernweave.frontends.onnx.site import Converter, Site
from kernweave.ir.graph import FLOAT32, FLOAT64, Node
from kernweave.ir.op import Array
from kernweave.lowerings.products import matmul
from kernweave.lowerings.terms import Term
from kernweave.support.errors import check


def columns_of(values: Array, count: int, what: str) -> Array:
    """Returns a matrix with a column for each of the `count` vectors that a list holds."""
    fits = 0 < count <= values.size and values.size % count == 0
    check(fits, f"its {values.size} {what} do not make {count} vectors")
    return np.ascontiguousarray(values.reshape(count, -1).T)


def weighted(s: Site, x: Node, weights: Array) -> Term:
    return Term(s.b, matmul(s.b, x, s.b.constant(weights, x.dtype)))


def _scores(s: Site, x: Node, count: int) -> Term:
    scores = weighted(s, x, columns_of(fields.floats(s, "coefficients"), count, "coefficients"))
    intercepts = fields.floats(s, "intercepts")
    check(intercepts.size in (0, count), f"it has {intercepts.size} intercepts for {count} scores")
    return scores + s.b.constant(intercepts, x.dtype) if intercepts.size else scores


def _classifier(s: Site) -> list[Node]:
    labels, transform = fields.class_labels(s, "classlabels_ints"), transform_of(s)
    count = fields.floats(s, "intercepts").size or labels.size
    fields.integer(s, "multi_class", 0)  # It tells only how the model was trained.
    scores = _scores(s, fields.rows(s), count)
    check(labels.size == max(count, 2), f"it has {labels.size} labels for {count} scores")
    if count == 1:
        return [label_of(labels, scores > 0), two_classes(scores, transform, True).node]
    return [best_label(labels, scores), transformed(scores, transform).node]


def _regressor(s: Site) -> Node:
    x = fields.rows(s, FLOAT64 if s[0].dtype == FLOAT64 else FLOAT32)
    scores = _scores(s, x, fields.integer(s, "targets", 1))
    return transformed(scores, transform_of(s)).to(FLOAT32).node


CONVERTERS: dict[str, Converter] = {
    "ai.onnx.ml.LinearClassifier": _classifier,
    "ai.onnx.ml.LinearRegressor": _regressor,
}
