"""A language model's config and checkpoint as a `ModelFile`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

from kernweave.frontends.decoder.importer import import_decoder
from kernweave.frontends.decoder.model import DecoderModel
from kernweave.frontends.file_digests import hash_and_note, noted_digest
from kernweave.frontends.imported import Imported
from kernweave.frontends.model_file import AxisNames, ModelFile
from kernweave.frontends.sources import Content, Source
from kernweave.support.errors import ModelError
from kernweave.support.pinned_file import PinnedFile, digest_of, joined_digest


class DecoderFile(ModelFile):
    is_language_model = True

    def __init__(self, config: Source) -> None:
        self.model = DecoderModel(config)

    @cached_property
    def digest(self) -> str:
        """A hash of the config and the weights, which snapshots and the cache key share.

        A file that has not changed since its digest was noted is hashed only if it is compiled.
        """
        return self._digest(lambda file: noted_digest(file) or hash_and_note(file))

    def _digest(self, of_file: Callable[[PinnedFile], bytes]) -> str:
        contents = self.model.contents()
        return joined_digest(digest_of(x) if isinstance(x, bytes) else of_file(x) for x in contents)

    def axis_names(self) -> AxisNames:
        return {}

    def contents(self) -> list[Content]:
        return [self.digest.encode()]

    def convert(self, shapes: Mapping[str, Any] | None) -> Imported:
        imported = import_decoder(self.model, shapes)
        if self.digest != self._digest(hash_and_note):  # No compile's key may rest on a note.
            raise ModelError(f"{self.model.label}: it changed while it was being read; try again")
        return imported
