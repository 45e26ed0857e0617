"""Makes and reads a model's outline, which is the ONNX model without its large weights.

The readers return JSON, which the cache keeps so that a later session need not import onnx.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import Message
from onnx import helper

from kernweave.contract.signature import TensorSpec
from kernweave.frontends.onnx.wiring import needed_nodes, reads_of
from kernweave.onnxruntime_api.element_types import code_of, text_of

Port = tuple[str, str, list[int | str | None]]  # the fields of a `NodeArg`
Declared = tuple[TensorSpec, Any, Any]  # a compiled port, and its entries in the layout and edges

_LARGEST_SHAPE_TENSOR = 1024  # elements


def _type_name(kind: onnx.TypeProto) -> str:
    if kind.HasField("sequence_type"):
        return f"seq({_type_name(kind.sequence_type.elem_type)})"
    if kind.HasField("map_type"):
        return f"map({text_of(kind.map_type.key_type)},{_type_name(kind.map_type.value_type)})"
    if kind.HasField("optional_type"):
        return f"optional({_type_name(kind.optional_type.elem_type)})"
    return f"tensor({text_of(kind.tensor_type.elem_type)})"


def _described(info: onnx.ValueInfoProto, names: set[str]) -> Port:
    """Describes a port. Only size names in `names` show, since shape inference invents others."""
    kind = info.type.optional_type.elem_type if info.type.HasField("optional_type") else info.type
    shape: list[int | str | None] = []
    for axis in kind.tensor_type.shape.dim:
        fixed = axis.HasField("dim_value") and axis.dim_value >= 0
        shape.append(
            axis.dim_value if fixed else axis.dim_param if axis.dim_param in names else None
        )
    return info.name, _type_name(info.type), shape


def _is_large(tensor: onnx.TensorProto) -> bool:
    return math.prod(tensor.dims) > _LARGEST_SHAPE_TENSOR


def _may_hold_weights(message: Any) -> bool:
    if isinstance(message, onnx.NodeProto):
        return any(map(_may_hold_weights, message.attribute))
    if isinstance(message, onnx.AttributeProto):
        return message.HasField("g") or (message.HasField("t") and _is_large(message.t))
    is_tensor = isinstance(message, onnx.TensorProto)
    return _is_large(message) if is_tensor else isinstance(message, onnx.GraphProto)


def _copy_outline(whole: Any, outline: Any) -> None:
    """Copies a message field by field, so that no large weight is ever copied."""
    if isinstance(whole, onnx.TensorProto):
        outline.data_type = whole.data_type
        outline.dims.extend(whole.dims)
        # Protobuf gives bytes for a name that is not UTF-8, and refuses to take those back.
        outline.name = whole.name if isinstance(whole.name, str) else repr(whole.name)
        return
    for member, value in whole.ListFields():
        is_one = isinstance(value, Message | str | bytes | int | float)
        if member.message_type is None:
            with suppress(ValueError):
                outline.MergeFrom(type(whole)(**{member.name: value}))
            continue
        for item in [value] if is_one else value:
            copy = getattr(outline, member.name) if is_one else getattr(outline, member.name).add()
            if _may_hold_weights(item):
                _copy_outline(item, copy)
            else:
                copy.CopyFrom(item)


def outline_of(whole: onnx.ModelProto) -> bytes:
    _copy_outline(whole, outline := onnx.ModelProto())
    return bytes(outline.SerializeToString(deterministic=True))


def _port(spec: TensorSpec, entry: Any, edge: Any) -> onnx.ValueInfoProto:
    """Declares a compiled model's input or output, from its entries in the layout and the edges."""
    shape = [x if isinstance(x, int) or x.isidentifier() else None for x in spec.shape]
    kind = helper.make_tensor_type_proto(code_of(spec.dtype), shape)
    if isinstance(edge, Mapping):  # A map, or with `labels` a map for each row of scores.
        labels = edge.get("labels")
        keys = edge.get("keys") or ("strings" if labels and isinstance(labels[0], str) else "int64")
        key, value = (
            code_of(np.dtype(object if x == "strings" else x))
            for x in (keys, edge.get("values", "float32"))
        )
        kind = helper.make_map_type_proto(key, helper.make_tensor_type_proto(value, None))
        kind = kind if labels is None else helper.make_sequence_type_proto(kind)
    fields = entry if isinstance(entry, Mapping) else {}
    if isinstance(entry, list) or "data" in fields:
        kind = helper.make_sequence_type_proto(kind)
    if "present" in fields:
        kind = helper.make_optional_type_proto(kind)
    return helper.make_value_info(spec.name, kind)


def outline_of_ports(inputs: Sequence[Declared], outputs: Sequence[Declared]) -> bytes:
    """Returns an artifact's outline, which has only the inputs and the outputs."""
    fed, given = ([_port(*port) for port in side] for side in (inputs, outputs))
    return outline_of(helper.make_model(helper.make_graph([], "", fed, given)))


def parsed(outline: bytes) -> onnx.ModelProto:
    model: onnx.ModelProto = onnx.ModelProto.FromString(outline)
    return model


def _size_names(graph: onnx.GraphProto) -> set[str]:
    kinds = [info.type for info in (*graph.input, *graph.output, *graph.value_info)]
    kinds += [kind.optional_type.elem_type for kind in kinds]
    return {axis.dim_param for kind in kinds for axis in kind.tensor_type.shape.dim} - {""}


def _fixed_sizes(kind: onnx.TypeProto) -> list[int | None] | None:
    if not kind.tensor_type.HasField("shape"):
        return None
    axes = kind.tensor_type.shape.dim
    return [x.dim_value if x.HasField("dim_value") and x.dim_value >= 0 else None for x in axes]


def declarations(outline: onnx.ModelProto) -> dict[str, Any]:
    """Returns what the model declares of its inputs, and the names of its outputs."""
    graph, names = outline.graph, _size_names(outline.graph)
    stored = {tensor.name for tensor in graph.initializer}
    inputs = {x.name: x.type for x in graph.input if x.name not in stored}
    # Before version 4 of the format, every initializer had to be listed as an input.
    listed = graph.input if outline.ir_version >= 4 else ()
    overridable = {x.name: x.type for x in listed if x.name in stored}
    return {
        "inputs": list(inputs),
        "outputs": [info.name for info in graph.output],
        "overridable": list(overridable),
        "optional": [name for name, x in inputs.items() if x.HasField("optional_type")],
        "types": {name: x.tensor_type.elem_type for name, x in (inputs | overridable).items()},
        "shapes": {name: _fixed_sizes(x) for name, x in (inputs | overridable).items()},
        "listed": [_described(info, names) for info in graph.input],
    }


def inferred_outputs(outline: onnx.ModelProto) -> list[Port]:
    infos, names = outline.graph.output, _size_names(outline.graph)
    with suppress(onnx.shape_inference.InferenceError):
        infos = onnx.shape_inference.infer_shapes(outline).graph.output
    return [_described(info, names) for info in infos]


def work_for_outputs(outline: onnx.ModelProto) -> dict[str, str]:
    """Returns the tensors that each output needs computed, as a hexadecimal set of bits."""
    outputs, count = [info.name for info in outline.graph.output], 0
    works: dict[str, int] = {}
    for node in needed_nodes(outline.graph.node, outputs):
        work = 0
        for name in reads_of(node):
            work |= works.get(name, 0)
        for _ in () if node.op_type in ("Identity", "Constant") else node.output:
            work, count = work | 1 << count, count + 1
        works |= dict.fromkeys(node.output, work)
    return {name: f"{works.get(name, 0):x}" for name in outputs}
