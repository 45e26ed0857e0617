"""A language model in one GGUF file, or in the parts of a split one."""

from __future__ import annotations

from pathlib import Path

import gguf

from kernweave.frontends.gguf.architectures import ARCHITECTURES
from kernweave.frontends.gguf.container import Container, StoredTensor, read_container
from kernweave.frontends.gguf.metadata import Metadata
from kernweave.frontends.gguf.parts import part_names
from kernweave.frontends.sources import NotBeside, Source
from kernweave.support.errors import ModelError, UnsupportedError
from kernweave.support.json_fields import Field
from kernweave.support.pinned_file import PinnedFile

_SPLIT = gguf.Keys.Split


def _keys(part: Container) -> Field:
    return Field(part.metadata, part.file.label, ModelError)


def _parts(source: Source) -> list[Container]:
    """Returns the model's files in order, whichever of them the source is."""
    if not isinstance(source.content, Path) or not isinstance(source.pinned, PinnedFile):
        raise ModelError("a GGUF model is read from its file; pass the path")
    given = read_container(source.pinned)
    count = _keys(given).get(_SPLIT.LLM_KV_SPLIT_COUNT, 1).integer(0)
    if count <= 1:
        return [given]
    if (
        names := part_names(source.content.name, count)
    ) is None or source.content.name not in names:
        raise ModelError(
            f"{source.label}: it is one of {count} parts, but its name does not end like "
            f"-00001-of-{count:05}.gguf, so the others cannot be found"
        )
    parts = []
    for number, name in enumerate(names):
        try:
            part = given if name == source.content.name else read_container(source.companion(name))
        except NotBeside as error:
            raise ModelError(f"{source.label}: it is one of {count} parts, and {error}") from None
        for key, wanted in (_SPLIT.LLM_KV_SPLIT_NO, number), (_SPLIT.LLM_KV_SPLIT_COUNT, count):
            if _keys(part).get(key).value != wanted:
                _keys(part).get(key).expect(f"{wanted}, as the file's name says")
        parts.append(part)
    return parts


def _all_tensors(parts: list[Container]) -> dict[str, StoredTensor]:
    tensors: dict[str, StoredTensor] = {}
    for part in parts:
        if repeated := tensors.keys() & part.tensors.keys():
            raise ModelError(f"{part.file.label}: an earlier part also has {min(repeated)!r}")
        tensors |= part.tensors
    for part in parts if parts[1:] else ():
        claimed = _keys(part).get(_SPLIT.LLM_KV_SPLIT_TENSORS_COUNT, len(tensors))
        if claimed.value != len(tensors):
            claimed.expect(f"{len(tensors)}, the number of tensors in all the parts")
    return tensors


class GgufModel:
    """A model's files, checked, with its metadata as `keys` and as a config.json in `config`."""

    def __init__(self, source: Source) -> None:
        parts = _parts(source)
        self.label, self.keys, self.files = source.label, _keys(parts[0]), [x.file for x in parts]
        if (kind := self.keys.get(gguf.Keys.General.TYPE, "model")).text() != "model":
            kind.fail(f"this file is not a language model, but of the type {kind.value!r}")
        named = self.keys.get(gguf.Keys.General.ARCHITECTURE)
        if named.text() not in ARCHITECTURES:
            named.fail(
                f"{named.value!r} is not supported; Kernweave takes {', '.join(ARCHITECTURES)}",
                UnsupportedError,
            )
        self.name, self.architecture = named.text(), ARCHITECTURES[named.text()]
        tensors = _all_tensors(parts)
        if "token_embd.weight" not in tensors:
            raise ModelError(f"{self.label}: it lacks the tensor 'token_embd.weight'")
        metadata = Metadata(self.keys, self.name, tensors)
        config = self.architecture.config(metadata)
        metadata.check_all_read()
        self.config = Field(config, f"{self.label} (read as a config.json)", ModelError)
        self.tensors = {x: tensors[x] for x in tensors if x not in metadata.read_tensors}
