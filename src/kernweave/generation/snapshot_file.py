"""Snapshots on disk: a safetensors file whose metadata names the model and holds a checksum."""

from __future__ import annotations

import os
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save, save_file

from kernweave.support.errors import ArtifactError, InputError
from kernweave.support.input_files import check_input
from kernweave.support.output_files import atomic_write

FORMAT, VERSION = "kernweave-snapshot", 1


@dataclass(frozen=True)
class Identity:
    """Everything that the numbers in a KV cache depend on. A snapshot has to match all of it."""

    precision: str
    cache_dtype: str
    model: str  # a digest of the config and the weights


def checksum_of(arrays: Mapping[str, np.ndarray]) -> str:
    checksum = 0
    for name, array in sorted(arrays.items()):
        checksum = zlib.crc32(f"{name} {array.dtype.name} {list(array.shape)}".encode(), checksum)
        checksum = zlib.crc32(array.reshape(-1).view(np.uint8).data, checksum)
    return str(checksum)


def _as_path(given: Any) -> Path:
    if not isinstance(given, str | os.PathLike):
        raise ArtifactError(f"a snapshot is a path, not {type(given).__name__}")
    if "\0" in os.fsdecode(given):
        raise ArtifactError(f"{given!r}: a path cannot hold a NUL")
    return Path(given)


def check_replaceable(path: Path) -> None:
    """Refuses to overwrite anything but a snapshot. A mistyped name could be the weights' file."""
    if path.is_file() and path.stat().st_size:
        with path.open("rb") as file:
            header = file.read(4096)[8:]  # after its length; the metadata comes first
        if not header.startswith(b'{"__metadata__"') or f'"{FORMAT}"'.encode() not in header:
            raise ArtifactError(f"{path}: it is not a snapshot, so it will not be replaced")


def _contents(
    identity: Identity, arrays: Mapping[str, np.ndarray]
) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    dense = {name: np.ascontiguousarray(array) for name, array in arrays.items()}
    metadata = {"format": FORMAT, "version": str(VERSION), "checksum": checksum_of(dense)}
    return dense, metadata | asdict(identity)


def write_snapshot(given: Any, identity: Identity, arrays: Mapping[str, np.ndarray]) -> None:
    check_replaceable(path := _as_path(given))
    with atomic_write(path) as file:
        file.write(save(*_contents(identity, arrays)))


def write_cache_snapshot(path: Path, identity: Identity, arrays: Mapping[str, np.ndarray]) -> None:
    """Writes a snapshot that only this user can read, and that may not outlast a power cut.

    Unlike `write_snapshot`, this copies nothing and lets other Python threads run meanwhile.
    """
    dense, metadata = _contents(identity, arrays)
    try:
        save_file(dense, path, metadata)
    except SafetensorError as error:
        raise ArtifactError(f"{path}: cannot write it: {error}") from None
    path.chmod(0o600)


def _check_metadata(metadata: Mapping[str, str], identity: Identity) -> None:
    if metadata.get("format") != FORMAT:
        raise InputError("not a Kernweave snapshot")
    if metadata["version"] != str(VERSION):
        raise InputError(f"format version {metadata['version']} is unknown here; upgrade Kernweave")
    for name in ("precision", "cache_dtype"):
        if metadata[name] != (expected := getattr(identity, name)):
            raise InputError(f"it was made with the {name} {metadata[name]}, not {expected}")
    if metadata["model"] != identity.model:
        raise InputError("it was made by another model, with other weights or another config")


@contextmanager
def read_snapshot(
    given: Any, identity: Identity, only: Sequence[str] = ()
) -> Iterator[dict[str, np.ndarray]]:
    """Yields a snapshot's arrays. An error that the caller raises about them names the file.

    If `only` names some arrays, the others are not read, and so the checksum is not tested.
    """
    path = _as_path(given)
    check_input(path, ArtifactError)
    try:
        # A mapped file would kill the process if it were overwritten meanwhile.
        with safe_open(path, "np", backend="pread") as file:
            _check_metadata(metadata := file.metadata() or {}, identity)
            arrays = {name: file.get_tensor(name) for name in only or file.keys()}
        if not only and checksum_of(arrays) != metadata["checksum"]:
            raise InputError("damaged: its checksum does not match")
        yield arrays
    except OSError as error:
        raise ArtifactError(f"{path}: {error.strerror or error}") from None
    except (SafetensorError, ValueError) as error:  # ValueError: NumPy refuses a shape
        raise ArtifactError(f"{path}: damaged, or not a Kernweave snapshot: {error}") from None
    except KeyError as error:
        raise ArtifactError(f"{path}: damaged: it lacks {error}") from None
    except InputError as error:
        raise ArtifactError(f"{path}: {error}") from None
