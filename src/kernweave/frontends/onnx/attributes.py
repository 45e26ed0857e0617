"""Reads an attribute's value, after checking that its type is one that its name can have."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection
from functools import cache
from typing import Any

import onnx
from onnx import AttributeProto

from kernweave.support.errors import ModelError, UnsupportedError

_KINDS: dict[type, int] = {float: AttributeProto.FLOAT, str: AttributeProto.STRING}
_INTEGER_FORM: dict[int, int] = {
    AttributeProto.FLOAT: AttributeProto.INT,
    AttributeProto.FLOATS: AttributeProto.INTS,
}

# Pairs that `_kinds_by_name` would allow. Most models have no others, and so need not wait for
# onnx to register all of its schemas.
COMMON = frozenset(
    (name, kind)
    for kind, names in {
        AttributeProto.INT: "allowzero axis ceil_mode count_include_pad end group keepdims "
        "noop_with_empty_axes num_outputs start stash_type to transA transB upper",
        AttributeProto.INTS: "axes dilations kernel_shape output_padding pads perm split strides",
        AttributeProto.TENSOR: "value",
    }.items()
    for name in names.split()
)


@cache
def _kinds_by_name() -> dict[str, set[int]]:
    """Returns the types that each attribute name has, over all the standard's operators.

    A name has the same type in nearly all of them, and ONNX Runtime's own operators follow suit.
    """
    kinds: dict[str, set[int]] = defaultdict(set, qkv_hidden_sizes={AttributeProto.INTS})
    kinds["activation_params"] = {AttributeProto.FLOATS}
    for schema in onnx.defs.get_all_schemas_with_history():
        for name, attribute in schema.attributes.items() if schema.domain != "ai.onnx.ml" else ():
            kinds[name].add(int(attribute.type))  # type: ignore[call-overload]
    return dict(kinds)


def check_kind(attribute: AttributeProto, kinds: Collection[int]) -> None:
    if attribute.type not in kinds:
        name_of = AttributeProto.AttributeType.Name
        found, wanted = name_of(attribute.type), " or ".join(map(name_of, sorted(kinds)))
        raise ModelError(f"attribute {attribute.name!r} is {found}, but the schema has {wanted}")


def refuse_attributes(names: Collection[str]) -> None:
    """Refuses the named attributes, if there are any."""
    if names:
        listed = " and ".join(sorted(map(repr, names)))
        raise UnsupportedError(f"the attribute{'s' * (len(names) > 1)} {listed}")


def value_of(attribute: AttributeProto, default: Any) -> Any:
    """Returns an attribute's value. An integer is accepted where a float belongs.

    A float or string `default` sets the expected type. Otherwise the standard's use of the name
    does, and a name that the standard lacks must be an integer.
    """
    of_default = _KINDS.get(type(default))
    if of_default or (attribute.name, attribute.type) not in COMMON:
        usual = {AttributeProto.INT}
        kinds = {of_default} if of_default else _kinds_by_name().get(attribute.name, usual)
        if attribute.type not in map(_INTEGER_FORM.get, kinds):
            check_kind(attribute, kinds)
    value = onnx.helper.get_attribute_value(attribute)
    return value.decode() if isinstance(value, bytes) else value
