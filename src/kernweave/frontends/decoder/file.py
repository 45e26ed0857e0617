"""A language model's config and checkpoint as a `ModelFile`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

from kernweave.frontends.decoder.importer import import_decoder
from kernweave.frontends.decoder.model import DecoderModel
from kernweave.frontends.decoder.multi_token_head import TABLES, has_head, import_head
from kernweave.frontends.file_digests import hash_and_note, noted_digest
from kernweave.frontends.imported import Imported
from kernweave.frontends.model_file import AxisNames, ModelFile
from kernweave.frontends.sources import Content, Source
from kernweave.ir.builder import Builder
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

    def check_digest(self) -> None:
        """Hashes the files, since no compile's key may rest on a note."""
        if self.digest != self._digest(hash_and_note):
            raise ModelError(f"{self.model.label}: it changed while it was being read; try again")

    @cached_property
    def has_head(self) -> bool:
        """Whether the checkpoint has a multi-token head."""
        return has_head(self.model.config, self.model.weights(Builder()))

    @property
    def shared_parts(self) -> frozenset[str]:
        return TABLES if self.has_head else frozenset()

    def axis_names(self) -> AxisNames:
        return {}

    def contents(self) -> list[Content]:
        return [self.digest.encode()]

    def convert(self, shapes: Mapping[str, Any] | None) -> Imported:
        imported = import_decoder(self.model, shapes)
        self.check_digest()
        return imported


class HeadFile(ModelFile):
    """A checkpoint's multi-token head. It is compiled apart, and links to the model's tables."""

    is_language_model = True

    def __init__(self, whole: DecoderFile) -> None:
        self._whole = whole

    @property
    def shared_parts(self) -> frozenset[str]:
        return TABLES

    def axis_names(self) -> AxisNames:
        return {}

    def contents(self) -> list[Content]:
        return [*self._whole.contents(), b"multi-token head"]

    def convert(self, shapes: Mapping[str, Any] | None) -> Imported:
        self._whole.check_digest()
        return import_head(self._whole.model)
