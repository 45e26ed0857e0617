"""Describes a model as ONNX Runtime does, from its outline: the model without its large weights."""

from __future__ import annotations

import math
from collections.abc import Mapping
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import Message
from onnx import helper

from kernweave.contract.signature import TensorSpec
from kernweave.frontends.onnx.reader import metadata_of
from kernweave.onnxruntime_api.devices import PROVIDER
from kernweave.onnxruntime_api.element_types import code_of, text_of
from kernweave.runtime.base import RuntimeModel

_NO_VERSION = 2**63 - 1  # what ONNX Runtime reports for a model without one
_LARGEST_SHAPE_TENSOR = 1024  # elements


@dataclass(frozen=True)
class NodeArg:
    """Describes an input or output of a session, as ONNX Runtime's class of this name does.

    Attributes:
        name: Its name in the model.
        type: Its ONNX type, such as `"tensor(float)"`.
        shape: For each axis a number, the name of an open size, or `None` if it has neither.
    """

    name: str
    type: str
    shape: list[int | str | None]

    def __getattribute__(self, name: str) -> Any:
        """Each read of `shape` gives a new list, since programs fill in its open sizes."""
        value = object.__getattribute__(self, name)
        return list(value) if name == "shape" else value


@dataclass(frozen=True)
class ModelMetadata:
    """What an ONNX file says about itself, as in ONNX Runtime's class of this name.

    Attributes:
        producer_name: The tool that wrote the model.
        graph_name: The name of the main graph.
        domain: The model's namespace.
        description: The model's doc string.
        graph_description: The main graph's doc string.
        version: The model's version. If it has none this is `2**63 - 1`, as in ONNX Runtime.
        custom_metadata_map: The model's `metadata_props`.
    """

    producer_name: str = ""
    graph_name: str = ""
    domain: str = ""
    description: str = ""
    graph_description: str = ""
    version: int = _NO_VERSION
    custom_metadata_map: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class OrtEpAssignedNode:
    name: str
    op_type: str
    domain: str


@dataclass(frozen=True)
class OrtEpAssignedSubgraph:
    """The nodes that one provider runs."""

    ep_name: str
    _nodes: list[OrtEpAssignedNode]

    def get_nodes(self) -> list[OrtEpAssignedNode]:
        return self._nodes


def _type_name(kind: onnx.TypeProto) -> str:
    if kind.HasField("sequence_type"):
        return f"seq({_type_name(kind.sequence_type.elem_type)})"
    if kind.HasField("map_type"):
        return f"map({text_of(kind.map_type.key_type)},{_type_name(kind.map_type.value_type)})"
    if kind.HasField("optional_type"):
        return f"optional({_type_name(kind.optional_type.elem_type)})"
    return f"tensor({text_of(kind.tensor_type.elem_type)})"


def _described(info: onnx.ValueInfoProto, names: set[str]) -> NodeArg:
    """Describes a port. Only size names in `names` show, since shape inference invents others."""
    kind = info.type.optional_type.elem_type if info.type.HasField("optional_type") else info.type
    shape: list[int | str | None] = []
    for axis in kind.tensor_type.shape.dim:
        fixed = axis.HasField("dim_value") and axis.dim_value >= 0
        shape.append(
            axis.dim_value if fixed else axis.dim_param if axis.dim_param in names else None
        )
    return NodeArg(info.name, _type_name(info.type), shape)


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


def describe(whole: onnx.ModelProto) -> Description:
    _copy_outline(whole, outline := onnx.ModelProto())
    return Description(outline, metadata_of(whole))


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


def describe_compiled(model: RuntimeModel) -> Description:
    """Describes an artifact, whose outline has only the inputs and the outputs."""
    manifest = model.artifact.manifest

    def ports(specs: list[TensorSpec], layout: str, side: str) -> list[onnx.ValueInfoProto]:
        entries = manifest.get("script", manifest).get(layout) or {}
        edges = (manifest.get("edges") or {}).get(side, {})
        return [_port(x, entries.get(x.name), edges.get(x.name)) for x in specs]

    inputs = ports(model.inputs, "input_layout", "inputs")
    outputs = ports(model.outputs, "layout", "outputs")
    outline = helper.make_model(helper.make_graph([], "", inputs, outputs))
    return Description(outline, manifest.get("metadata", {}))


class Description:
    """What a session tells of its model."""

    def __init__(self, outline: onnx.ModelProto, metadata: Mapping[str, Any]) -> None:
        self.outline, self._metadata, graph = outline, metadata, outline.graph
        self.output_names = [info.name for info in graph.output]
        stored = {tensor.name for tensor in graph.initializer}
        # Before version 4 of the format, every initializer had to be listed as an input.
        listed = (info.name for info in graph.input if outline.ir_version >= 4)
        self.overridable = frozenset(stored.intersection(listed))
        # The type of all that a call may feed.
        self.types = {x.name: x.type for x in graph.input if x.name not in stored}
        self.input_names = list(self.types)
        self.optional = [name for name, x in self.types.items() if x.HasField("optional_type")]
        self.types |= {x.name: x.type for x in graph.input if x.name in self.overridable}
        self.scalars = [name for name in self.input_names if self.declared_shape(name) == []]

    def __reduce__(self) -> tuple[Any, ...]:
        return Description, (self.outline, self._metadata)

    def declared_shape(self, name: str) -> list[int | None] | None:
        """Returns an input's fixed sizes, or None if it is no tensor or has no declared rank."""
        if not (tensor := self.types[name].tensor_type).HasField("shape"):
            return None
        axes = tensor.shape.dim
        return [x.dim_value if x.HasField("dim_value") and x.dim_value >= 0 else None for x in axes]

    @cached_property
    def _size_names(self) -> set[str]:
        graph = self.outline.graph
        kinds = [info.type for info in (*graph.input, *graph.output, *graph.value_info)]
        kinds += [kind.optional_type.elem_type for kind in kinds]
        return {axis.dim_param for kind in kinds for axis in kind.tensor_type.shape.dim} - {""}

    @cached_property
    def fed(self) -> dict[str, NodeArg]:
        """Everything that is listed as an input, in the model's order."""
        return {x.name: _described(x, self._size_names) for x in self.outline.graph.input}

    @cached_property
    def outputs(self) -> list[NodeArg]:
        infos = self.outline.graph.output
        with suppress(onnx.shape_inference.InferenceError):
            infos = onnx.shape_inference.infer_shapes(self.outline).graph.output
        return [_described(info, self._size_names) for info in infos]

    @property
    def assignment(self) -> OrtEpAssignedSubgraph:
        nodes = [OrtEpAssignedNode(x.name, x.op_type, x.domain) for x in self.outline.graph.node]
        return OrtEpAssignedSubgraph(PROVIDER, nodes)

    @property
    def metadata(self) -> ModelMetadata:
        return ModelMetadata(**deepcopy(self._metadata))
