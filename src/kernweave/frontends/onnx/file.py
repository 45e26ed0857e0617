"""An ONNX model as a `ModelFile`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from kernweave.contract.signature import TensorSpec
from kernweave.frontends.imported import Imported
from kernweave.frontends.model_file import AxisNames, ModelFile, SpecialisableFile
from kernweave.frontends.onnx.importer import declared_ports, import_onnx
from kernweave.frontends.onnx.reader import OnnxFile
from kernweave.frontends.sources import Content


class OnnxModelFile(SpecialisableFile):
    def __init__(
        self, file: OnnxFile, shown: Mapping[str, Any] | None = None, key: str | None = None
    ) -> None:
        self._file, self._shown, self._key = file, shown, key

    def axis_names(self) -> AxisNames:
        graph = self._file.proto.graph
        stored = {tensor.name for tensor in graph.initializer}
        types = {x.name: x.type.tensor_type for x in graph.input if x.name not in stored}
        return {
            name: [axis.dim_param for axis in kind.shape.dim] if kind.HasField("shape") else None
            for name, kind in types.items()
        }

    def contents(self) -> list[Content]:
        contents = self._file.contents()
        return contents if self._key is None else [*contents, self._key.encode()]

    def convert(self, shapes: Mapping[str, Any] | None) -> Imported:
        return import_onnx(self._file, shapes, self._shown)

    def declared_ports(self) -> tuple[list[TensorSpec], list[TensorSpec]]:
        return declared_ports(self._file)

    def specialised(self, shown: Mapping[str, Any], key: str) -> ModelFile:
        return OnnxModelFile(self._file, shown, key)
