"""The operators that prepare numeric features, and ZipMap."""

from __future__ import annotations

import math

from kernweave.contract.symbolic import minimum, product
from kernweave.frontends.onnx import fields
from kernweave.frontends.onnx.site import Converter, Site
from kernweave.ir.builder import Builder
from kernweave.ir.graph import FLOAT32, FLOAT64, Node
from kernweave.ir.op import Array
from kernweave.lowerings.indices import checked_indices
from kernweave.lowerings.shapes import flat
from kernweave.lowerings.terms import Term
from kernweave.support.errors import UnsupportedError, check


def _by_feature(s: Site, x: Node, values: Array, what: str) -> Node:
    """Returns a list that has one value for all features or one for each, to broadcast with `x`."""
    check(x.rank > 0 and values.size > 0, f"it needs {what} and an input with features")
    if values.size > 1:
        s.b.require(x.shape[min(x.rank - 1, 1)], "==", values.size, f"each feature needs {what}")
    return s.b.constant(values.reshape(-1, *[1] * (x.rank - 2)), x.dtype)


def _scaler(s: Site) -> Node:
    x = Term(s.b, s[0]).to(FLOAT64 if s[0].dtype == FLOAT64 else FLOAT32)
    offset = _by_feature(s, x.node, fields.floats(s, "offset"), "an offset")
    scale = _by_feature(s, x.node, fields.floats(s, "scale"), "a scale")
    return ((x - offset) * scale).to(FLOAT32).node


def _imputer(s: Site) -> Node:
    x, is_float = Term(s.b, s[0]), s[0].dtype.kind == "f"
    lists = fields.integers(s, "imputed_value_int64s"), fields.floats(s, "imputed_value_floats")
    replaced = fields.integer(s, "replaced_value_int64", 0), s.attr("replaced_value_float", 0.0)
    values = lists[is_float]
    if x.node.rank and isinstance(count := x.node.shape[min(x.node.rank - 1, 1)], int):
        values = values if values.size == count else values[:1]  # as ONNX Runtime does
    fill = _by_feature(s, x.node, values, "an imputed value")
    if math.isnan(replaced[is_float]):
        return x.eq(x).select(x, fill).node
    return x.eq(replaced[is_float]).select(fill, x).node


def _normalizer(s: Site) -> Node:
    x, norm = Term(s.b, s[0]).to(FLOAT32), s.attr("norm", "MAX")
    check(norm in ("MAX", "L1", "L2"), f"{norm!r} is not a norm")
    check(x.node.rank in (1, 2), f"it takes a vector or a matrix, not {x.node}")
    last = [x.node.rank - 1]
    if norm == "MAX":
        size = x.eq(x).select(x, -math.inf).reduce("max", last)
    else:
        size = (
            abs(x).reduce("sum", last)
            if norm == "L1"
            else (x * x).reduce("sum", last).apply("sqrt")
        )
    return (x / size.eq(0).select(1, size)).node


def _binarizer(s: Site) -> Node:
    x = Term(s.b, s[0])
    wide = x if x.node.dtype.kind == "f" else x.to(FLOAT64)
    return (wide > float(s.attr("threshold", 0.0))).to(x.node.dtype).node


def _extractor(s: Site) -> Node:
    b, x = s.b, s[0]
    check(x.rank > 0 and s[1].dtype.kind == "i", f"cannot pick {s[1]} from {x}")
    x, picks = b.reshape(x, (1, *x.shape)) if x.rank == 1 else x, flat(b, s[1])
    return b.emit("gather", x, checked_indices(b, picks, x.shape[-1]), axis=x.rank - 1)


def _vectorizer(s: Site) -> Node:
    """Each input is cut or filled with zeros to its declared number of features."""
    b, widths, parts = s.b, fields.integers(s, "inputdimensions").tolist(), []
    check(len(widths) == len(s.operands) and min(widths) >= 0, "each input needs a dimension")
    for x, width in zip(s.operands, widths, strict=True):
        shape = (x.shape[0], product(x.shape[1:])) if x.rank > 1 else (1, x.size)
        kept = b.narrow(b.reshape(b.cast(x, FLOAT32), shape), 1, 0, minimum(shape[1], width))
        margins = {"before": (0, 0), "after": (0, width - kept.shape[1])}
        parts.append(b.emit("pad", kept, b.constant(0, FLOAT32), **margins))
    return b.concat(parts, 1)


def _zip_map(s: Site) -> Node:
    """Only checks the matrix. The model's edge makes the dictionaries."""
    x = fields.rows(s)
    count = fields.integers(s, "classlabels_int64s").size + len(
        fields.raw_strings(s, "classlabels_strings")
    )
    s.b.require(x.shape[1], "==", count, "each column needs a label")
    return x


def squared_distances(b: Builder, rows: Node, columns: Node) -> Term:
    """Returns [rows, columns]. A product would be faster, but would lose digits to cancellation."""
    depth = b.agree([rows.shape[1], columns.shape[0]], "the vectors must have one length")
    left = b.reshape(rows, (rows.shape[0], depth, 1))
    difference = Term(b, left) - b.conform(columns, (depth, columns.shape[1]))
    sums = (difference * difference).reduce("sum", [1])
    return Term(b, b.reshape(sums.node, (rows.shape[0], columns.shape[1])))


def _distances(s: Site) -> Node:
    if (metric := s.attr("metric", "sqeuclidean")) not in ("sqeuclidean", "euclidean"):
        raise UnsupportedError(f"the metric {metric!r}")
    check(s[0].rank == s[1].rank == 2, f"it takes two matrices, not {s[0]} and {s[1]}")
    squares = squared_distances(s.b, s[0], s.b.swap_last(s[1]))
    return (squares.apply("sqrt") if metric == "euclidean" else squares).node


CONVERTERS: dict[str, Converter] = {
    "ai.onnx.ml.ArrayFeatureExtractor": _extractor,
    "ai.onnx.ml.Binarizer": _binarizer,
    "ai.onnx.ml.FeatureVectorizer": _vectorizer,
    "ai.onnx.ml.Imputer": _imputer,
    "ai.onnx.ml.Normalizer": _normalizer,
    "ai.onnx.ml.Scaler": _scaler,
    "ai.onnx.ml.ZipMap": _zip_map,
    "com.microsoft.CDist": _distances,
}
