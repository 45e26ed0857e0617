"""The operators that look categories up. A string is looked up by its code, like an integer."""

from __future__ import annotations

import numpy as np
from onnx import AttributeProto, TensorProto

from kernweave.frontends.onnx import fields
from kernweave.frontends.onnx.site import Converter, Site
from kernweave.ir.graph import FLOAT32, INT64, Node
from kernweave.ir.op import Array
from kernweave.lowerings.indices import checked_indices
from kernweave.lowerings.lookup import looked_up
from kernweave.lowerings.terms import Term
from kernweave.support.errors import check


def _default(s: Site, values: Array) -> float:
    """Returns what a key that is not listed gives, which depends on the type of the values."""
    string = s.file.codes.of([s.attr("default_string", "_Unused")])[0]
    integer, real = fields.integer(s, "default_int64", -1), s.attr("default_float", -0.0)
    if (given := fields.tensor(s, "default_tensor")).size:
        check(given.size == 1 and given.dtype == values.dtype, "the default must be one such value")
        return given[0]  # type: ignore[no-any-return]
    return int(string) if s.gives_strings else real if values.dtype.kind == "f" else integer


def _both_ways(s: Site, strings: Array, numbers: Array) -> Node:
    """Maps strings to numbers or numbers to strings, whichever it is given. The last key wins."""
    fields.check_lengths(strings=strings, numbers=numbers)
    check(s[0].dtype == INT64 and strings.size > 0, "it needs categories, and strings or int64")
    keys, values = (strings, numbers) if s.are_strings[0] else (numbers, strings)
    return looked_up(Term(s.b, s[0]), keys[::-1], values[::-1], _default(s, values))


def _category_mapper(s: Site) -> Node:
    return _both_ways(s, fields.strings(s, "cats_strings"), fields.integers(s, "cats_int64s"))


def _listed(s: Site, side: str) -> Array:
    lists = [fields.integers(s, f"{side}_int64s"), fields.floats(s, f"{side}_floats")]
    return fields.one_of(
        *lists, fields.strings(s, f"{side}_strings"), fields.tensor(s, f"{side}_tensor")
    )


def _label_encoder(s: Site) -> Node:
    if (classes := fields.strings(s, "classes_strings")).size:
        return _both_ways(s, classes, np.arange(classes.size))
    keys, values, whole = (
        _listed(s, "keys"),
        _listed(s, "values"),
        s.raw("keys_tensor", AttributeProto.TENSOR),
    )
    fields.check_lengths(keys=keys, values=values)
    is_text = whole is not None and whole.t.data_type == TensorProto.STRING
    x = fields.need_strings(s, 0, is_text or bool(fields.raw_strings(s, "keys_strings")))
    check(keys.dtype.kind == x.dtype.kind, f"its keys are {keys.dtype}, but its input is {x}")
    return looked_up(
        Term(s.b, x),
        keys.astype(x.dtype if x.dtype.kind == "f" else INT64),
        values,
        _default(s, values),
    )


def _one_hot_encoder(s: Site) -> Node:
    b, strings = s.b, fields.strings(s, "cats_strings")
    categories = fields.one_of(fields.integers(s, "cats_int64s"), strings)
    check(categories.size > 0, "it has no categories")
    x, count = Term(b, fields.need_strings(s, 0, strings.size > 0)), categories.size
    places = looked_up(x.to(INT64), categories[::-1], np.arange(count)[::-1], count)
    if x.node.dtype.kind == "f":  # NaN and huge numbers have no integer that they truncate to.
        places = (abs(x) < 2.0**63).select(places, count).node
    if not fields.integer(s, "zeros", 1):
        places = checked_indices(b, places, count)
    column = Term(b, b.reshape(places, (*places.shape, 1)))
    return column.eq(b.iota((count,), 0)).to(FLOAT32).node


CONVERTERS: dict[str, Converter] = {
    "ai.onnx.ml.CategoryMapper": _category_mapper,
    "ai.onnx.ml.LabelEncoder": _label_encoder,
    "ai.onnx.ml.OneHotEncoder": _one_hot_encoder,
}
