"""An ONNX model as a `ModelFile`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from kernweave.contract.signature import TensorSpec
from kernweave.frontends.imported import Imported
from kernweave.frontends.model_file import AxisNames, ModelFile, SpecialisableFile
from kernweave.frontends.onnx.importer import declared_ports, import_onnx
from kernweave.frontends.onnx.reader import OnnxFile, metadata_of
from kernweave.frontends.sources import Content
from kernweave.ir.broadcasting import Broadcasting
from kernweave.ir.stretching import lets_sizes_stretch
from kernweave.support.errors import ModelError, UnsupportedError

_MOST_QUICK_NODES = 256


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

    def structured_inputs(self) -> set[str]:
        """Returns the names of the inputs that are sequences or optional."""
        return {x.name for x in self._file.proto.graph.input if not x.type.HasField("tensor_type")}

    def metadata(self) -> Mapping[str, Any]:
        return metadata_of(self._file.proto)

    def contents(self) -> list[Content]:
        contents = self._file.contents()
        return contents if self._key is None else [*contents, self._key.encode()]

    @property
    def is_slow_to_compile(self) -> bool:
        return self._file.has_more_nodes_than(_MOST_QUICK_NODES)

    def convert_without_general(self, shapes: Mapping[str, Any] | None) -> Imported:
        equal = Broadcasting()
        try:
            imported = import_onnx(self._file, shapes, self._shown, equal)
        except ModelError:  # Perhaps the sizes cannot be equal, and one has to be 1.
            if equal.assumed_equal and (general := self._stretching(shapes)):
                return general
            raise
        imported.is_general_deferred = equal.assumed_equal
        return imported

    def convert(self, shapes: Mapping[str, Any] | None) -> Imported:
        """Converts the model for equal sizes and, where a size of 1 may grow, for that too."""
        imported = self.convert_without_general(shapes)
        if imported.is_general_deferred and (general := self._stretching(shapes)):
            imported.general = lambda: general.graph
        imported.is_general_deferred = False
        return imported

    def _stretching(self, shapes: Mapping[str, Any] | None) -> Imported | None:
        """Converts the model so that sizes of 1 grow. Returns None if that fails, or none can."""
        broadcasting = Broadcasting(stretches=True)
        try:
            imported = import_onnx(self._file, shapes, self._shown, broadcasting)
            if broadcasting.settled:
                imported = import_onnx(self._file, shapes, self._shown, broadcasting)
        except (ModelError, UnsupportedError):
            return None
        return imported if broadcasting.copies_zero or lets_sizes_stretch(imported.graph) else None

    def declared_ports(self) -> tuple[list[TensorSpec], list[TensorSpec]]:
        return declared_ports(self._file)

    def specialised(self, shown: Mapping[str, Any], key: str) -> ModelFile:
        return OnnxModelFile(self._file, shown, key)
