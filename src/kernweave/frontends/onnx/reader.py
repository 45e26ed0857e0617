"""Parsing an ONNX file, and reading its tensors."""

from __future__ import annotations

import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from kernweave.errors import ModelError, UnsupportedError, check
from kernweave.frontends.onnx.inlining import inlined
from kernweave.frontends.onnx.wiring import inner_graphs, with_inner_nodes
from kernweave.frontends.sources import Source
from kernweave.input_files import check_input
from kernweave.ir.builder import Builder
from kernweave.ir.graph import DType, Node
from kernweave.ir.narrow import bits_of
from kernweave.limits import LARGEST_ONNX_BYTES, check_shape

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
    def __init__(self, source: Source) -> None:
        self.source = source
        self._companions: dict[str, Path] = {}
        try:
            self.proto = onnx.ModelProto.FromString(source.read(most=LARGEST_ONNX_BYTES))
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

    def _tensors(self) -> Iterator[onnx.TensorProto]:
        yield from self.proto.graph.initializer
        for node in (x for outer in self.proto.graph.node for x in with_inner_nodes(outer)):
            yield from (tensor for graph in inner_graphs(node) for tensor in graph.initializer)
            yield from (attribute.t for attribute in node.attribute if attribute.HasField("t"))

    def contents(self) -> list[bytes | Path]:
        """Everything that decides what the model computes."""
        external = (t for t in self._tensors() if t.data_location == onnx.TensorProto.EXTERNAL)
        try:
            return [self.source.content, *dict.fromkeys(self._extent(t)[0] for t in external)]
        except ModelError as error:
            raise ModelError(f"{self.source.label}: {error}") from None

    def _extent(self, tensor: onnx.TensorProto) -> tuple[Path, int, int | None]:
        """An external tensor's file, offset and declared length."""
        fields = {entry.key: entry.value for entry in tensor.external_data}
        location = fields.get("location", "")
        try:
            if location not in self._companions:
                if not (path := self.source.companion(location)).exists():
                    raise ModelError(f"its data file {str(path)!r} is missing")
                if 0 in tensor.dims and path.is_file():
                    return path, 0, 0  # its own file is rightly empty
                check_input(path, ModelError)
                self._companions[location] = path
            path = self._companions[location]
            length = int(fields["length"]) if "length" in fields else None
            return path, int(fields.get("offset", 0)), length
        except (ModelError, TypeError, ValueError, OSError) as error:
            raise ModelError(f"tensor {tensor.name!r}: {error}") from None

    def constant(self, builder: Builder, tensor: onnx.TensorProto) -> Node:
        check(isinstance(tensor, onnx.TensorProto), "its value must be a tensor")
        dtype, shape = dtype_of(tensor.data_type), tuple(tensor.dims)
        if any(size < 0 for size in shape):
            raise ModelError(f"tensor {tensor.name!r} has the negative shape {list(shape)}")
        try:
            check_shape(shape)
        except ModelError as error:
            raise ModelError(f"tensor {tensor.name!r}: {error}") from None
        if tensor.data_location != onnx.TensorProto.EXTERNAL:
            return builder.weight(lambda: _inline(tensor), dtype, shape)
        path, offset, length = self._extent(tensor)
        needed, present = -(-math.prod(shape) * bits_of(dtype) // 8), path.stat().st_size
        if length not in (None, needed) or not 0 <= offset <= present - needed:
            raise ModelError(
                f"tensor {tensor.name!r} needs {needed} bytes at offset {offset} of {str(path)!r}, "
                f"which has {present}" + (f" and declares {length} for it" if length else "")
            )
        return builder.weight(
            lambda: _external(path, offset, dtype, math.prod(shape)), dtype, shape
        )


def _external(path: Path, offset: int, dtype: DType, count: int) -> np.ndarray:
    bits = bits_of(dtype)
    raw = np.fromfile(path, np.uint8, -(-count * bits // 8), offset=offset)
    if bits < 8:
        raw = np.stack([raw >> n & 2**bits - 1 for n in range(0, 8, bits)], -1).reshape(-1)[:count]
    return raw.view(dtype)


def _inline(tensor: onnx.TensorProto) -> np.ndarray:
    try:
        return onnx.numpy_helper.to_array(tensor)
    except (ValueError, TypeError) as error:
        raise ModelError(f"tensor {tensor.name!r} does not hold its shape: {error}") from None
