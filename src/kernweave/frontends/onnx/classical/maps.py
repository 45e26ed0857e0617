"""The operators that turn a map into a row. A map is a vector of keys and a vector of values."""

from __future__ import annotations

import numpy as np
from onnx import TensorProto

from kernweave.frontends.onnx import fields, text
from kernweave.frontends.onnx.contents import Map
from kernweave.frontends.onnx.scope import Scope, Structure
from kernweave.frontends.onnx.site import Site
from kernweave.frontends.onnx.values import Value
from kernweave.ir.graph import FLOAT32, INT64, Node
from kernweave.lowerings.lookup import looked_up
from kernweave.lowerings.scatters import scatter
from kernweave.lowerings.terms import Term
from kernweave.support.errors import ModelError, check


def _map(s: Site, operands: list[Value]) -> tuple[Map, Node, Node]:
    if not (isinstance(kind := s.contents[0], Map) and isinstance(parts := operands[0], list)):
        raise ModelError("it takes a map")
    return kind, parts[0], parts[1]


def _row(s: Site, places: Node, values: Node, length: int, fill: int) -> Node:
    """Places the values in a row. Those whose place is `length` are dropped."""
    empty = s.b.broadcast(s.b.constant(fill, values.dtype), (length + 1,))
    return s.b.reshape(s.b.narrow(scatter(s.b, empty, [places], values), 0, 0, length), (1, length))


def _dict_vectorizer(scope: Scope, s: Site, operands: list[Value]) -> list[Node]:
    (kind, keys, values), strings = _map(s, operands), fields.strings(s, "string_vocabulary")
    words = fields.one_of(fields.integers(s, "int64_vocabulary"), strings)
    check((kind.keys == TensorProto.STRING) == bool(strings.size), "its vocabulary has other keys")
    distinct, numbers = np.unique(words, return_inverse=True)
    places = looked_up(Term(s.b, keys), distinct, np.arange(distinct.size), distinct.size)
    row = _row(s, places, values, distinct.size, 0)
    return [s.b.emit("gather", row, s.b.constant(numbers), axis=1)]


def _cast_map(scope: Scope, s: Site, operands: list[Value]) -> list[Node]:
    b, (kind, keys, values) = s.b, _map(s, operands)
    to, form = s.attr("cast_to", "TO_FLOAT"), s.attr("map_form", "DENSE")
    check(to in ("TO_FLOAT", "TO_INT64", "TO_STRING"), f"{to!r} is not a type")
    check(form in ("DENSE", "SPARSE"), f"{form!r} is not a form")
    check(kind.keys != TensorProto.STRING, "its keys must be integers")
    dtype, length = FLOAT32 if to == "TO_FLOAT" else INT64, fields.integer(s, "max_map", 1)
    if kind.values == TensorProto.STRING and not s.gives_strings:
        values = text.parsed(s, values, dtype)
    elif kind.values != TensorProto.STRING and s.gives_strings:
        values = text.formatted(s, values, ".6f")
    values = b.cast(values, dtype)
    if form == "DENSE":
        order = b.emit("row_order", b.reshape(keys, (keys.size, 1)))
        return [b.reshape(b.emit("gather", values, order, axis=0), (1, keys.size))]
    check(length > 0, "max_map must be positive")
    key, zero = Term(b, keys), int(s.file.codes.of(["0.f"])[0]) if s.gives_strings else 0
    return [_row(s, ((key >= 0) & (key < length)).select(key, length).node, values, length, zero)]


STRUCTURES: dict[str, Structure] = {
    "ai.onnx.ml.CastMap": _cast_map,
    "ai.onnx.ml.DictVectorizer": _dict_vectorizer,
}
