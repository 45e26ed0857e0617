"""An AKG kernel description as a `ModelFile`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from kernweave.frontends.akg.description import Description, read_description
from kernweave.frontends.imported import Imported
from kernweave.frontends.model_file import AxisNames, ModelFile
from kernweave.frontends.sources import Content, Source


class DescriptionFile(ModelFile):
    def __init__(self, source: Source) -> None:
        self._source, self.description = source, read_description(source)

    def axis_names(self) -> AxisNames:
        return {tensor.name: [""] * len(tensor.shape) for tensor in self.description.inputs or ()}

    def contents(self) -> list[Content]:
        return [self._source.pinned]

    def convert(self, shapes: Mapping[str, Any] | None) -> Imported:
        # Every compile imports this module for `description_of`, but few need the importer.
        from kernweave.frontends.akg.importer import import_description

        return import_description(self.description, shapes)


def description_of(model: ModelFile) -> Description | None:
    """Returns None for other formats. Tuning tables file a description's kernels as AKG does."""
    return model.description if isinstance(model, DescriptionFile) else None
