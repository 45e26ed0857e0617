"""Reads the inputs and attributes of the operators that keep their weights or strings in lists."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from onnx import AttributeProto, TensorProto

from kernweave.frontends.onnx.site import Site
from kernweave.ir.graph import FLOAT32, DType, Node
from kernweave.ir.interpreter import static_value
from kernweave.ir.op import Array
from kernweave.support.errors import check


def integer(s: Site, name: str, default: int) -> int:
    found = s.raw(name, AttributeProto.INT)
    return default if found is None else int(found.i)


def integers(s: Site, name: str) -> Array:
    """Like the functions below, this returns an empty list for an attribute that is absent."""
    found = s.raw(name, AttributeProto.INTS)
    return np.array(() if found is None else found.ints, np.int64)


def floats(s: Site, name: str) -> Array:
    found = s.raw(name, AttributeProto.FLOATS, AttributeProto.INTS)
    return np.array(() if found is None else found.floats or found.ints, np.float32)


def raw_strings(s: Site, name: str) -> Sequence[bytes]:
    found = s.raw(name, AttributeProto.STRINGS)
    return () if found is None else found.strings


def strings(s: Site, name: str) -> Array:
    """Returns the strings' codes."""
    return s.file.codes.of(raw_strings(s, name))


def tensor(s: Site, name: str) -> Array:
    """Returns a tensor's elements in a vector."""
    found = s.raw(name, AttributeProto.TENSOR)
    if found is None or found.t.data_type == TensorProto.UNDEFINED:
        return np.zeros(0, np.float32)
    return static_value(s.file.constant(s.b, found.t)).ravel()


def one_of(*lists: Array) -> Array:
    """Returns the only list that is not empty, of attributes that are alternatives."""
    given = [x for x in lists if x.size]
    check(len(given) <= 1, "it has two attributes where only one is allowed")
    return given[0] if given else lists[0]


def check_lengths(**lists: Array) -> None:
    lengths = {name: len(x) for name, x in lists.items()}
    check(len(set(lengths.values())) == 1, f"these lists must have one length: {lengths}")


def need_strings(s: Site, position: int, wanted: bool = True) -> Node:
    """Returns an input, after checking that it holds strings or, if not `wanted`, numbers."""
    x, kind = s[position], "strings" if wanted else "numbers"
    check(s.are_strings[position] == wanted, f"input {position} must hold {kind}")
    return x


def rows(s: Site, dtype: DType | None = FLOAT32) -> Node:
    """Returns the first input as a matrix. A vector is one row."""
    x = s[0]
    check(x.rank in (1, 2), f"the features must be a vector or a matrix, not {x}")
    return s.b.cast(s.b.reshape(x, (1, *x.shape)[-2:]), x.dtype if dtype is None else dtype)


def class_labels(s: Site, integer_name: str) -> Array:
    labels = one_of(integers(s, integer_name), strings(s, "classlabels_strings"))
    check(labels.size > 0, "it has no class labels")
    return labels
