"""Where a model comes from: a path, a hub address, bytes or a message in memory."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kernweave.support.errors import ModelError, UnsupportedError
from kernweave.support.input_files import check_not_stand_in, check_size
from kernweave.support.limits import LARGEST_TEXT_BYTES
from kernweave.support.pinned_file import PinnedFile, digest_of

if TYPE_CHECKING:
    from kernweave.frontends.hub import HubFile
    from kernweave.support.json_fields import Field

RANDOM_WEIGHTS = "random"
# A model may have a file for each tensor, and a process may be allowed only 256 descriptors.
_MOST_OPEN_FILES = 64

Content = bytes | PinnedFile


class NotBeside(ModelError):
    """The model names a file that is not in its folder."""


@dataclass(frozen=True)
class ModelOptions:
    """What the user gives for a model whose file does not say everything."""

    weights: Any = None
    parameters: Mapping[str, Any] = field(default_factory=dict)
    declared_types: bool = True  # whether tensors are rounded to the types that the file gives


@dataclass(frozen=True)
class Source:
    """A model's file and its companions, the other files that it names.

    Each file is opened once, so all readers see the same version of it.
    """

    label: str  # how errors name it
    content: bytes | Path
    hub: HubFile | None = None
    options: ModelOptions = ModelOptions()
    exported: Any = None  # a PyTorch program in memory, which has no content
    data_folder: Path | None = None  # where its companions lie, if not beside it
    # The files that have been opened: the model's own under None, and companions by location.
    _files: dict[str | None, PinnedFile] = field(default_factory=dict)

    def completed(self, weights: Any, parameters: Any, precision: str | None) -> Source:
        """Returns this source with the user's options. A precision overrides declared types."""
        if parameters is not None and not isinstance(parameters, Mapping):
            raise ModelError(f"parameters maps names to values; it cannot be {parameters!r}")
        options = ModelOptions(weights, dict(parameters or {}), precision is None)
        return replace(self, options=options)

    def need_no_options(self, what: str) -> None:
        """Refuses weights and parameters, for a format that takes none. `what` names it."""
        if self.options.weights is not None or self.options.parameters:
            raise UnsupportedError(
                f"{self.label} is {what}, which holds its own weights and parameters; "
                "only a DynamicDispatch graph takes them"
            )

    @property
    def pinned(self) -> Content:
        """The model's bytes, or its file, which is opened on first use."""
        if isinstance(self.content, bytes):
            if self.exported is None:
                check_not_stand_in(self.content, self.label, ModelError)
            return self.content
        if None not in self._files:
            if os.path.isfile(self.content / "config.json") or any(self.content.glob("*.gguf")):
                raise ModelError(
                    f"{self.label}: Is a directory; "
                    "for a language model, use `kernweave generate` or `Decoder`"
                )
            self._files[None] = PinnedFile(self.content, self.label)
        return self._files[None]

    def whole(self, most: int) -> bytes | memoryview:
        """Reads the whole file, and refuses one of more than `most` bytes."""
        if isinstance(content := self.pinned, bytes):
            return content
        check_size(content.size, most, self.label, ModelError)
        return content.read().data

    def read(self, count: int | None = None) -> bytes:
        """Reads the first `count` bytes, or the whole of a text file."""
        if count is None:
            return bytes(self.whole(LARGEST_TEXT_BYTES))
        content = self.pinned
        return content[:count] if isinstance(content, bytes) else content.read(0, count).tobytes()

    def peek(self, count: int) -> bytes:
        """Returns the first `count` bytes to tell the format by, without the cost of hashing."""
        content = self.pinned
        return content[:count] if isinstance(content, bytes) else content.peek(count)

    @cached_property
    def digest(self) -> bytes:
        return digest_of(self.pinned)

    @cached_property
    def json(self) -> Field:
        from kernweave.support.json_fields import parse_json

        return parse_json(self.read(), self.label, ModelError)

    def companion(self, location: str) -> PinnedFile:
        """Opens a file that the model names, which has to lie in the model's own folder."""
        if location not in self._files:
            if not os.path.exists(path := self._companion_path(location)):
                raise NotBeside(f"the file {str(path)!r} is missing")
            stays_open = len(self._files) < _MOST_OPEN_FILES
            file = PinnedFile(path, stays_open=stays_open)
            self.check_not_replaced()
            self._files.setdefault(location, file)
        return self._files[location]

    def location_of(self, companion: Content) -> str | None:
        return next(location for location, x in self._files.items() if x is companion)

    def check_not_replaced(self) -> None:
        """Checks that the model's file is still in place. Call it after opening a companion.

        If a deploy has replaced the model meanwhile, the two may belong to different versions.
        """
        if not self.hub and isinstance(own := self.pinned, PinnedFile):  # A commit never changes.
            own.check_not_replaced()

    def opened_files(self) -> list[PinnedFile]:
        return list(self._files.values())

    def _companion_path(self, location: str) -> Path:
        if self.data_folder:
            folder, homes = self.data_folder, []
        elif isinstance(self.content, Path):
            folder, homes = self.content.parent, [self.content.resolve().parent]
        else:
            raise ModelError(f"{location!r} cannot be found from memory; pass the model's path")
        if Path(location).is_absolute() or ".." in Path(location).parts or "\0" in location:
            raise NotBeside(f"{location!r} is outside the model's folder")
        if self.hub and not self.data_folder:
            return self.hub.neighbour(location)
        from kernweave.frontends.hub import blob_folders

        homes += [folder.resolve(), *blob_folders(folder.resolve())]
        real = Path(os.path.realpath(folder / location))
        if not any(real.is_relative_to(home) for home in homes):
            raise ModelError(f"{location!r} is a link that leads outside the model's folder")
        return folder / location


def locate(source: Any) -> Source:
    """Returns the source for anything that can be passed as a model. A hub file is downloaded."""
    if isinstance(source, Source):
        return source
    if isinstance(source, str) and "://" in source:
        from kernweave.frontends.hub import HUB, HubFile

        if source.startswith(HUB):
            found = HubFile.download(source)
            return Source(source, found.path, found)
    if isinstance(source, str | os.PathLike):
        return Source(os.fsdecode(source), Path(os.fsdecode(source)))
    if isinstance(source, bytes | bytearray | memoryview):
        return Source("the model", bytes(source))
    if type(source).__name__ == "ModelProto":
        return Source("the model", source.SerializeToString(deterministic=True))
    if type(source).__name__ == "ExportedProgram":
        return Source("the program", b"", exported=source)
    is_module = hasattr(source, "named_parameters")
    hint = '; export it, or use torch.compile(module, backend="kernweave")' * is_module
    raise ModelError(
        "a model is a path, an hf:// address, bytes, an onnx.ModelProto or a "
        f"torch.export.ExportedProgram, not {type(source).__name__}{hint}"
    )
