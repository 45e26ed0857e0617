"""Parsing an ONNX file, and reading its tensors."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from copy import copy
from functools import partial
from itertools import islice
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from kernweave.frontends.onnx.inlining import inlined
from kernweave.frontends.onnx.skeleton import TOKEN_BYTES, skeleton_of
from kernweave.frontends.onnx.string_codes import StringCodes
from kernweave.frontends.onnx.wiring import inner_graphs, with_inner_nodes
from kernweave.frontends.sources import Content, Source
from kernweave.ir.builder import EAGER_ELEMENTS, Builder
from kernweave.ir.dtypes import bits_of
from kernweave.ir.graph import DType, Node, Weight
from kernweave.support.errors import ModelError, UnsupportedError, check
from kernweave.support.limits import LARGEST_ONNX_BYTES, check_shape
from kernweave.support.pinned_file import PinnedFile, digest_of

_TYPE_NAMES = "FLOAT DOUBLE FLOAT16 BOOL INT8 INT16 INT32 INT64 UINT8 UINT16 UINT32 UINT64"
_TYPE_NAMES += " BFLOAT16 FLOAT8E4M3FN FLOAT8E4M3FNUZ FLOAT8E5M2 FLOAT8E5M2FNUZ INT4 UINT4"
_TYPE_NAMES += " INT2 UINT2 FLOAT4E2M1 FLOAT8E8M0"
_DTYPES = {
    code: np.dtype(onnx.helper.tensor_dtype_to_np_dtype(code))
    for code in (getattr(onnx.TensorProto, name) for name in _TYPE_NAMES.split())
}


def dtype_of(code: int) -> DType:
    if code in _DTYPES:
        return _DTYPES[code]
    if code and code in onnx.TensorProto.DataType.values():
        raise UnsupportedError(f"element type {onnx.TensorProto.DataType.Name(code)}")
    raise ModelError(f"{code} is not an element type")


class OnnxFile:
    """A parsed model, with its functions inlined. External tensors are read only on demand.

    In `proto`, the `raw_data` of a large initializer may be a token; see `skeleton.py`.
    """

    _cut: Mapping[bytes, np.ndarray] = MappingProxyType({})  # for older pickles

    def __init__(self, source: Source) -> None:
        self.source, self.codes = source, StringCodes()
        self._edits: list[bytes] = []  # what has been changed since the file was parsed
        # Every conversion gets the same `Weight` for a tensor, so an artifact stores it once. The
        # tensor is kept beside it, so that no other takes its `id`.
        self._weights: dict[int, tuple[onnx.TensorProto, Weight]] = {}
        skeleton, self._cut = skeleton_of(source.whole(LARGEST_ONNX_BYTES))
        try:
            self.proto = onnx.ModelProto.FromString(skeleton)
        except DecodeError:
            self.proto = onnx.ModelProto()
        if not self.proto.graph.output:
            raise ModelError(f"{source.label}: not an ONNX model with outputs, or a truncated one")
        for port in (*self.proto.graph.input, *self.proto.graph.output):
            for name in (port.name, *(x.dim_param for x in port.type.tensor_type.shape.dim)):
                # Protobuf gives bytes for a name that is not UTF-8.
                check(isinstance(name, str), f"{source.label}: the name {name!r} is not UTF-8")
        if self.proto.functions:
            try:
                self.proto = inlined(self.proto)
            except ModelError as error:
                raise ModelError(f"{source.label}: cannot inline its functions: {error}") from None

    def serialised(self) -> bytes:
        """Returns the model as it now is, with all of its data."""
        for tensor in self.proto.graph.initializer:
            if (data := self._cut.get(tensor.raw_data)) is not None:
                tensor.raw_data = data.tobytes()
        serialised: bytes = self.proto.SerializeToString()
        return serialised

    def _nodes(self) -> Iterator[onnx.NodeProto]:
        return (x for outer in self.proto.graph.node for x in with_inner_nodes(outer))

    def has_more_nodes_than(self, count: int) -> bool:
        return next(islice(self._nodes(), count, None), None) is not None

    def _named_tensors(self) -> Iterator[tuple[str, onnx.TensorProto]]:
        """Yields every stored tensor, with the name that the graph knows it by, or else ""."""
        yield from ((tensor.name, tensor) for tensor in self.proto.graph.initializer)
        for node in self._nodes():
            yield from ((x.name, x) for graph in inner_graphs(node) for x in graph.initializer)
            name = node.output[0] if node.op_type == "Constant" and node.output else ""
            yield from ((name, x.t) for x in node.attribute if x.HasField("t"))

    @property
    def weight_names(self) -> set[str]:
        """The names of the initializers and constants, including those of subgraphs."""
        constants = (x for node in self._nodes() if node.op_type == "Constant" for x in node.output)
        names = {*constants, *(name for name, _ in self._named_tensors())}
        return {name for name in names if name and isinstance(name, str)}

    def external_tensors(self) -> dict[str, onnx.TensorProto]:
        return {name: x for name, x in self._named_tensors() if name and has_external_data(x)}

    def replace_weights(self, values: Mapping[str, np.ndarray]) -> None:
        """Gives other values to some of `weight_names`."""
        if not values:
            return
        self._weights.clear()
        if others := values.keys() - {name for name, _ in self._named_tensors()}:
            raise UnsupportedError(
                f"{self.source.label}: the constant {min(others)!r} is not stored as a tensor, "
                "so no initializer can replace it"
            )
        for name, tensor in self._named_tensors():
            if (value := values.get(name)) is None:
                continue
            dtype, shape = dtype_of(tensor.data_type), tuple(tensor.dims)
            if (value.dtype, value.shape) != (dtype, shape):
                raise ModelError(
                    f"{self.source.label}: the initializer {name!r} is {dtype}{list(shape)}, "
                    f"so {value.dtype}{list(value.shape)} cannot replace it"
                )
            tensor.CopyFrom(onnx.numpy_helper.from_array(value, tensor.name))
            self._edits += [repr(("replaced", name)).encode(), digest_of(tensor.raw_data)]

    def make_inputs(self, names: Collection[str]) -> None:
        """Drops the values of initializers that are listed as inputs too, so that they are fed."""
        stored = self.proto.graph.initializer
        for position in reversed(range(len(stored))):
            if stored[position].name in names:
                self._edits.append(repr(("input", stored[position].name)).encode())
                del stored[position]

    def keep_outputs(self, names: Collection[str]) -> None:
        """Drops the other outputs, so that nothing is computed for them."""
        outputs = self.proto.graph.output
        for position in reversed(range(len(outputs))):
            if outputs[position].name not in names:
                del outputs[position]
        self._edits.append(repr(("outputs", sorted(names))).encode())

    def declare_shapes(self, shapes: Mapping[str, Sequence[int | None]]) -> None:
        """Gives other shapes to some inputs. None is an open size."""
        for info in self.proto.graph.input:
            if (shape := shapes.get(info.name)) is not None:
                code = info.type.tensor_type.elem_type
                info.type.CopyFrom(onnx.helper.make_tensor_type_proto(code, shape))
                self._edits.append(repr(("shape", info.name, list(shape))).encode())

    def fix_sizes(self, by_name: Mapping[str, int], by_denotation: Mapping[str, int]) -> None:
        """Fixes the inputs' axes that have these names, or these denotations in lower case."""
        for info in self.proto.graph.input if by_name or by_denotation else ():
            for number, axis in enumerate(info.type.tensor_type.shape.dim):
                sizes = {by_name.get(axis.dim_param), by_denotation.get(axis.denotation.lower())}
                if not (given := {x for x in sizes if x is not None}):
                    continue
                if axis.HasField("dim_value") and axis.dim_value >= 0:
                    given.add(axis.dim_value)
                where = f"{self.source.label}: axis {number} of input {info.name!r}"
                check(len(given) == 1, f"{where} cannot have each of the sizes {sorted(given)}")
                check_shape(tuple(given))
                axis.dim_value = given.pop()
                self._edits.append(repr(("size", info.name, number, axis.dim_value)).encode())

    def external_extents(self) -> list[tuple[PinnedFile, Extent]]:
        """Returns where each tensor with external data lies."""
        external = (tensor for _, tensor in self._named_tensors() if has_external_data(tensor))
        return [(self._data_file(tensor), Extent.of(tensor)) for tensor in external]

    def contents(self) -> list[Content]:
        """Returns everything that decides what the model computes."""
        external = (tensor for _, tensor in self._named_tensors() if has_external_data(tensor))
        try:
            files = dict.fromkeys(self._data_file(tensor) for tensor in external)
        except ModelError as error:
            raise ModelError(f"{self.source.label}: {error}") from None
        return [self.source.pinned, *files, *self._edits]

    def _data_file(self, tensor: onnx.TensorProto) -> PinnedFile:
        location = Extent.of(tensor).location
        try:
            return self.source.companion(location)
        except (ModelError, TypeError, ValueError, OSError) as error:
            raise ModelError(f"tensor {tensor.name!r}: {error}") from None

    def constant(self, builder: Builder, tensor: onnx.TensorProto) -> Node:
        check(isinstance(tensor, onnx.TensorProto), "its value must be a tensor")
        if tensor.data_type == onnx.TensorProto.STRING:
            return builder.constant(self.codes.of_tensor(tensor, _shape_of(tensor)))
        dtype, shape = dtype_of(tensor.data_type), _shape_of(tensor)
        load = self._loader(tensor, dtype, shape)
        if math.prod(shape) <= EAGER_ELEMENTS:
            return builder.weight(load, dtype, shape)
        _, weight = self._weights.setdefault(id(tensor), (tensor, Weight(load)))
        return builder.emit("constant", data=weight, dtype=dtype, shape=shape)

    def _loader(
        self, tensor: onnx.TensorProto, dtype: DType, shape: tuple[int, ...]
    ) -> Callable[[], np.ndarray]:
        if 0 in shape and tensor.data_location == onnx.TensorProto.EXTERNAL:
            return lambda: np.empty(shape, dtype)
        if not has_external_data(tensor):
            return partial(_inline, tensor, dtype, shape, self._cut)
        file, extent = self._data_file(tensor), Extent.of(tensor)
        extent.check_within(file.size, file.label)
        return lambda: from_raw(file.read(extent.offset, extent.size), dtype, shape)


def metadata_of(model: onnx.ModelProto) -> dict[str, Any]:
    """Returns what a model says about itself, under ONNX Runtime's names. Blanks are left out."""

    def text(value: str | bytes) -> str:  # Protobuf gives bytes for what is not UTF-8.
        return value if isinstance(value, str) else value.decode(errors="replace")

    found = {
        "producer_name": text(model.producer_name),
        "graph_name": text(model.graph.name),
        "domain": text(model.domain),
        "description": text(model.doc_string),
        "graph_description": text(model.graph.doc_string),
        "custom_metadata_map": {text(x.key): text(x.value) for x in model.metadata_props},
    }
    version = {"version": model.model_version} if model.HasField("model_version") else {}
    return {name: value for name, value in found.items() if value} | version


def _shape_of(tensor: onnx.TensorProto) -> tuple[int, ...]:
    shape = tuple(tensor.dims)
    if any(size < 0 for size in shape):
        raise ModelError(f"tensor {tensor.name!r} has the negative shape {list(shape)}")
    try:
        check_shape(shape)
    except ModelError as error:
        raise ModelError(f"tensor {tensor.name!r}: {error}") from None
    return shape


def has_external_data(tensor: onnx.TensorProto) -> bool:
    """Returns whether the data is in another file. An empty tensor has none, whatever it names."""
    return tensor.data_location == onnx.TensorProto.EXTERNAL and 0 not in tensor.dims


class Extent(NamedTuple):
    """Where an external tensor's bytes lie."""

    tensor: onnx.TensorProto
    location: str
    offset: int
    declared_size: int | None

    @staticmethod
    def of(tensor: onnx.TensorProto) -> Extent:
        fields = {entry.key: entry.value for entry in tensor.external_data}
        try:
            declared = int(fields["length"]) if "length" in fields else None
            return Extent(
                tensor, fields.get("location", ""), int(fields.get("offset", 0)), declared
            )
        except ValueError as error:
            raise ModelError(f"tensor {tensor.name!r}: {error}") from None

    @property
    def size(self) -> int:
        return -(-math.prod(_shape_of(self.tensor)) * bits_of(dtype_of(self.tensor.data_type)) // 8)

    def check_within(self, present: int, label: str) -> None:
        size, declared = self.size, self.declared_size
        if declared not in (None, size) or not 0 <= self.offset <= present - size:
            raise ModelError(
                f"tensor {self.tensor.name!r} needs {size} bytes at offset {self.offset} of "
                f"{label!r}, which has {present}"
                + (f" and declares {declared} for it" if declared else "")
            )


def from_raw(raw: np.ndarray, dtype: DType, shape: Sequence[int]) -> np.ndarray:
    """Returns the array for a tensor's bytes, in which ONNX packs types of under 8 bits."""
    if (bits := bits_of(dtype)) < 8:
        raw = np.stack([raw >> n & 2**bits - 1 for n in range(0, 8, bits)], -1).reshape(-1)
    return raw.view(dtype)[: math.prod(shape)].reshape(shape)


def _inline(
    tensor: onnx.TensorProto, dtype: DType, shape: tuple[int, ...], cut: Mapping[bytes, np.ndarray]
) -> np.ndarray:
    raw = tensor.raw_data
    data = cut.get(raw) if len(raw) == TOKEN_BYTES else None
    held = np.frombuffer(raw, np.uint8) if data is None else data
    if raw and 8 * held.size == math.prod(shape) * bits_of(dtype):
        return from_raw(held, dtype, shape)
    if data is not None:
        tensor = copy(tensor)
        tensor.raw_data = data.tobytes()
    try:
        return onnx.numpy_helper.to_array(tensor)
    except (ValueError, TypeError) as error:
        raise ModelError(f"tensor {tensor.name!r} does not hold its shape: {error}") from None
