"""Where a model comes from: a path, a hub address, bytes or a message in memory."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any

from kernweave.errors import ModelError, UnsupportedError
from kernweave.input_files import check_not_stand_in, open_input, read_input
from kernweave.json_fields import Field, parse_json
from kernweave.limits import LARGEST_TEXT_BYTES

HUB = "hf://"
RANDOM_WEIGHTS = "random"


@dataclass(frozen=True)
class ModelOptions:
    """What completes a model whose file does not say everything."""

    weights: Any = None
    parameters: Mapping[str, Any] = field(default_factory=dict)
    declared_types: bool = True  # whether tensors are rounded to the types that the file gives


@dataclass(frozen=True)
class Source:
    label: str  # how errors name it
    content: bytes | Path
    hub_address: str | None = None
    options: ModelOptions = ModelOptions()
    exported: Any = None  # a PyTorch program in memory, which has no content

    def completed(self, weights: Any, parameters: Any, precision: str | None) -> Source:
        if parameters is not None and not isinstance(parameters, Mapping):
            raise ModelError(f"parameters maps names to values; it cannot be {parameters!r}")
        return replace(self, options=ModelOptions(weights, parameters or {}, precision is None))

    def need_no_options(self, what: str) -> None:
        if self.options.weights is not None or self.options.parameters:
            raise UnsupportedError(
                f"{self.label} is {what}, which holds its own weights and parameters; "
                "only a DynamicDispatch graph takes them"
            )

    def read(self, count: int | None = None, most: int = LARGEST_TEXT_BYTES) -> bytes:
        """The first `count` bytes, or the whole of a file that may have `most`."""
        if isinstance(self.content, bytes):
            if self.exported is None:
                check_not_stand_in(self.content, self.label, ModelError)
            return self.content[:count]
        if os.path.isfile(self.content / "config.json"):
            raise ModelError(
                f"{self.label}: Is a directory; "
                "for a language model, use `kernweave generate` or `Decoder`"
            )
        if count is None:
            return read_input(self.content, ModelError, most, self.label)
        with open_input(self.content, ModelError, self.label) as file:
            return file.read(count)

    @cached_property
    def json(self) -> Field:
        return parse_json(self.read(), self.label, ModelError)

    def companion(self, location: str) -> Path:
        """A file that the model names, which has to lie in the model's own folder."""
        if isinstance(self.content, bytes):
            raise ModelError(f"{location!r} cannot be found from memory; pass the model's path")
        if Path(location).is_absolute() or ".." in Path(location).parts or "\0" in location:
            raise ModelError(f"{location!r} is outside the model's folder")
        if self.hub_address:
            return _download(f"{self.hub_address.rpartition('/')[0]}/{location}")
        path = self.content.parent / location
        real = Path(os.path.realpath(path))
        homes = [self.content.parent.resolve(), self.content.resolve().parent]
        # A hub cache keeps each file as a link into its blobs folder.
        homes += [p.parent / "blobs" for p in homes[0].parents if p.name == "snapshots"]
        if not any(real.is_relative_to(home) for home in homes):
            raise ModelError(f"{location!r} is a link that leads outside the model's folder")
        return path


@contextmanager
def _from_hub(address: str) -> Iterator[tuple[str, str | None, str]]:
    """The repository, the revision and the file."""
    parts = address.removeprefix(HUB).split("/", 2)
    if len(parts) != 3 or not all(parts):
        raise ModelError(f"{address}: a hub address is hf://owner/repo/file")
    repository, _, revision = parts[1].partition("@")
    try:
        yield f"{parts[0]}/{repository}", revision or None, parts[2]
    except Exception as error:  # the client's errors share no base class with its transport's
        reason = " ".join(str(error).split())
        raise ModelError(f"{address}: cannot download it: {reason}") from None


def _download(address: str) -> Path:
    from huggingface_hub import hf_hub_download

    with _from_hub(address) as (repository, revision, file):
        return Path(hf_hub_download(repository, file, revision=revision))


def download_folder(address: str, patterns: Sequence[str]) -> Path:
    """The folder of a file on the hub, with those of its neighbours that match a pattern."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import tqdm

    class Passing(tqdm):
        """Drawn only on a terminal, and gone afterwards: mostly there is nothing to fetch."""

        def __init__(self, *arguments: Any, **options: Any) -> None:
            start: Any = super().__init__
            start(*arguments, **options | {"disable": None, "leave": False})

    with _from_hub(address) as (repository, revision, file):
        inner = PurePosixPath(file).parent
        wanted = [str(inner / pattern) for pattern in patterns]
        folder = snapshot_download(
            repository, revision=revision, allow_patterns=wanted, tqdm_class=Passing
        )
        return Path(folder, inner)


def locate(source: Any) -> Source:
    if isinstance(source, Source):
        return source
    if isinstance(source, str) and source.startswith(HUB):
        return Source(source, _download(source), source)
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
