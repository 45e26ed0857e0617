"""A language model's config and checkpoint as a `ModelFile`."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property
from typing import Any

from kernweave.frontends.decoder.importer import import_decoder
from kernweave.frontends.decoder.model import DecoderModel
from kernweave.frontends.imported import Imported
from kernweave.frontends.model_file import AxisNames, ModelFile
from kernweave.frontends.sources import Content, Source
from kernweave.support.pinned_file import content_digest


class DecoderFile(ModelFile):
    is_language_model = True

    def __init__(self, config: Source) -> None:
        self.model = DecoderModel(config)

    @cached_property
    def digest(self) -> str:
        """A hash of the config and the weights, which snapshots and the cache key share."""
        return content_digest(self.model.contents())

    def axis_names(self) -> AxisNames:
        return {}

    def contents(self) -> list[Content]:
        return [self.digest.encode()]

    def convert(self, shapes: Mapping[str, Any] | None) -> Imported:
        return import_decoder(self.model, shapes)
