"""A DynamicDispatch graph as a `ModelFile`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from kernweave.frontends.dynamic_dispatch.importer import import_dispatch
from kernweave.frontends.dynamic_dispatch.metadata import Metadata
from kernweave.frontends.dynamic_dispatch.model import DispatchModel
from kernweave.frontends.imported import Imported
from kernweave.frontends.model_file import AxisNames, ModelFile
from kernweave.frontends.sources import Content, Source


class DispatchFile(ModelFile):
    def __init__(self, source: Source, metadata: Metadata) -> None:
        self.model = DispatchModel(source, metadata)

    def axis_names(self) -> AxisNames:
        return {name: [""] * len(shape) for name, shape in self.model.input_shapes.items()}

    def contents(self) -> list[Content]:
        return self.model.contents()

    def convert(self, shapes: Mapping[str, Any] | None) -> Imported:
        return import_dispatch(self.model, shapes)
