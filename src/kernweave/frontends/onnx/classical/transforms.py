"""What classifiers and regressors do with their scores. The corner cases are ONNX Runtime's."""

from __future__ import annotations

import math

from kernweave.frontends.onnx.site import Site
from kernweave.ir.graph import INT64, Node
from kernweave.ir.op import Array
from kernweave.lowerings.activations import sigmoid, softmax
from kernweave.lowerings.lookup import picked
from kernweave.lowerings.reductions import arg_extreme
from kernweave.lowerings.shapes import flat
from kernweave.lowerings.terms import Term
from kernweave.support.errors import check

# In the order in which TreeEnsemble numbers them.
TRANSFORMS = ("NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT")


def transform_of(s: Site) -> str:
    name: str = s.attr("post_transform", "NONE")
    check(name in TRANSFORMS, f"{name!r} is not a post transform")
    return name


def _probit(x: Term) -> Term:
    """Uses Winitzki's approximation of the inverse error function, which is good to 0.2%."""
    centred, shape = x * 2 - 1, 0.147
    logarithm = ((1 - centred) * (1 + centred)).apply("log")
    middle = logarithm * 0.5 + 2 / (3.14159 * shape)
    size = ((middle * middle - logarithm / shape).apply("sqrt") - middle).apply("sqrt")
    return (centred < 0).select(-size, size) * math.sqrt(2)


def _softmax_of_nonzero(x: Term) -> Term:
    top = x.reduce("max", [1])
    counts = abs(x) > 1e-7
    powers = (x - top).apply("exp")
    return counts.select(powers, x * (-top).apply("exp")) / counts.select(powers, 0).reduce(
        "sum", [1]
    )


def transformed(scores: Term, name: str) -> Term:
    """Transforms a matrix of scores. A single column is changed only by PROBIT."""
    b, x = scores.b, scores.node
    if name == "PROBIT":
        return _probit(scores)
    if name == "NONE" or x.shape[1] == 1:
        return scores
    if name == "SOFTMAX_ZERO":
        return _softmax_of_nonzero(scores)
    return Term(b, sigmoid(b, x) if name == "LOGISTIC" else softmax(b, x, [1]))


def beside(first: Term, second: Term) -> Term:
    return Term(first.b, first.b.concat([first.node, second.node], 1))


def two_classes(score: Term, name: str, is_probability: bool) -> Term:
    """Returns the scores of two classes, given a column with that of the second."""
    if name == "LOGISTIC":
        return transformed(beside(-score, score), name)
    if name == "PROBIT":
        return transformed(beside(1 - score, score), name)
    return beside(1 - score if is_probability else -score, score)


def label_of(labels: Array, number: Term) -> Node:
    """Returns a vector of labels, given a column with their numbers or with truth values."""
    return flat(number.b, picked(labels, number.to(INT64)).node)


def best_label(labels: Array, scores: Term) -> Node:
    return label_of(labels, Term(scores.b, arg_extreme(scores.b, "max", scores.node, 1)))
