"""Changes to an ONNX model that leave it a protobuf message."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from functools import cache
from random import Random
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from fuzz.values import other_bytes, other_float, other_integer, other_text
from kernweave.frontends.onnx.importer import STRUCTURES
from kernweave.frontends.onnx.registry import CONVERTERS

_IGNORED = ("doc_string", "producer_name", "ir_version")
_MODES = [b"VALID", b"SAME_UPPER", b"SAME_LOWER", b"reflect", b"edge", b"linear", b"cubic", b"max"]


def _messages(message: Any) -> Iterator[Any]:
    yield message
    for field, value in message.ListFields():
        if field.message_type and field.name not in ("output", "value_info"):  # types unread
            for inner in [value] if hasattr(value, "ListFields") else value:
                yield from _messages(inner)


def _other_scalar(rng: Random, old: Any, names: list[str]) -> Any:
    if isinstance(old, str):
        return other_text(rng, old, names)
    if isinstance(old, bytes):
        return rng.choice([other_bytes(rng, old), other_bytes(rng, old), rng.choice(_MODES)])
    return other_float(rng) if isinstance(old, float) else other_integer(rng, old)


def _mutate_field(rng: Random, message: Any, names: list[str], only: str | None = None) -> None:
    fields = [x for x in message.ListFields() if x[0].name not in (*_IGNORED, only)]
    if not fields:
        return
    field, old = rng.choice(fields)
    if isinstance(old, str | bytes | int | float):
        setattr(message, field.name, _other_scalar(rng, old, names))
    elif hasattr(old, "ListFields") or rng.random() < 0.05:
        message.ClearField(field.name)
    elif (kind := rng.randrange(6)) == 0:
        del old[rng.randrange(len(old))]
    elif kind == 1 or field.message_type:
        old.extend([rng.choice(old)] * rng.choice([1, 1, 1, 40]))
    else:
        places = range(len(old)) if kind == 2 else [rng.randrange(len(old))]
        new = _other_scalar(rng, old[places[0]], names)
        for place in places:
            old[place] = new


def _mutate_tensor(rng: Random, tensor: onnx.TensorProto) -> None:
    """It still holds its shape afterwards."""
    array, kind = numpy_helper.to_array(tensor).copy(), rng.randrange(8)
    if kind == 0:
        array = array.astype(rng.choice(["f2", "f4", "f8", "i1", "u1", "i4", "i8", "u8", "bool"]))
    elif kind < 3:
        shape = [rng.choice([n, n, n, 0, 1, 2, n + 1]) for n in array.shape]
        array = np.resize(array, rng.choice([shape, shape, shape[1:], [1, *shape]]))
    elif array.size:
        new = other_integer(rng, 1) if array.dtype.kind in "iu" else other_float(rng)
        where = slice(None) if kind == 3 else rng.randrange(array.size)
        array.reshape(-1)[where] = np.array(new).astype(array.dtype)
    tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))


@cache
def _attributes_of(op_type: str) -> list[tuple[str, int]]:
    if not onnx.defs.has(op_type):
        return []
    attributes: dict[str, Any] = onnx.defs.get_schema(op_type).attributes
    return [(name, int(x.type)) for name, x in attributes.items()]


def _add_attribute(rng: Random, node: onnx.NodeProto) -> None:
    if not (known := _attributes_of(str(node.op_type))):
        return
    name, kind = rng.choice(known)
    count, kinds = rng.choice([1, 2, 2, 4]), onnx.AttributeProto
    values: dict[int, Any] = {
        kinds.INT: other_integer(rng, 1),
        kinds.INTS: [rng.choice([1, 2, other_integer(rng, 1)]) for _ in range(count)],
        kinds.FLOAT: other_float(rng),
        kinds.STRING: rng.choice(_MODES),
    }
    value = (
        values[kind] if kind in values and rng.random() < 0.9 else rng.choice([*values.values()])
    )
    node.attribute.append(helper.make_attribute(name, value))


def _mutate(rng: Random, model: onnx.ModelProto) -> None:
    messages = list(_messages(model))

    def any_of(kind: type) -> Any:
        return rng.choice([x for x in messages if isinstance(x, kind)] or [kind()])

    nodes = [x for x in messages if isinstance(x, onnx.NodeProto)]
    names = [x for node in nodes for x in (*node.input, *node.output) if isinstance(x, str)]
    match rng.randrange(16):
        case 0 | 1 | 2:
            tensor = any_of(onnx.TensorProto)
            if tensor.data_location == onnx.TensorProto.EXTERNAL:
                _mutate_field(rng, rng.choice([tensor, *tensor.external_data]), [], "key")
            else:
                _mutate_tensor(rng, tensor)
        case 3 | 4:
            _mutate_field(rng, any_of(onnx.AttributeProto), names, "name")
        case 5 | 6:
            _add_attribute(rng, any_of(onnx.NodeProto))
        case 7 | 8:
            axes = [x for x in messages if isinstance(x, onnx.TensorShapeProto.Dimension)]
            old = rng.choice(axes).dim_value
            new = other_integer(rng, old)
            for axis in rng.choice([[rng.choice(axes)], [x for x in axes if x.dim_value == old]]):
                axis.dim_value = new
        case 9:
            any_of(onnx.TensorShapeProto.Dimension).dim_param = other_text(rng, "n", ["n", "m"])
        case 10:
            code = rng.randrange(27)
            for tensor in [x for x in messages if isinstance(x, onnx.TypeProto.Tensor)]:
                tensor.elem_type = code if rng.random() < 0.8 else tensor.elem_type
        case 11:
            node = any_of(onnx.NodeProto)
            node.domain, _, node.op_type = rng.choice([*CONVERTERS, *STRUCTURES]).rpartition(".")
        case 12:
            any_of(onnx.OperatorSetIdProto).version = rng.randrange(31)
        case 13:
            _mutate_field(rng, any_of(onnx.TensorShapeProto), names)
        case _:
            _mutate_field(rng, rng.choice(messages), names)


def mutate_onnx(rng: Random, data: bytes) -> bytes:
    model = onnx.ModelProto.FromString(data)
    for _ in range(20):
        # Protobuf and NumPy refuse values that a field cannot hold; another is then drawn.
        with contextlib.suppress(ValueError, TypeError, LookupError, OverflowError):
            _mutate(rng, model)
        if (changed := model.SerializeToString()) != data:
            break
    return bytes(changed)
