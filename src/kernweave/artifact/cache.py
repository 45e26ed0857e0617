"""The content-addressed disk cache of artifacts."""

from __future__ import annotations

import hashlib
import os
import tempfile
import warnings
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import BinaryIO

import llvmlite
import platformdirs

from kernweave.artifact.container import Artifact, atomic_write, open_artifact, read_artifact
from kernweave.errors import ArtifactError

Writer = Callable[[BinaryIO], object]
LIMIT_BYTES = 16 << 30
_PIECE = 8 << 20


def cache_folder() -> Path:
    return Path(os.environ.get("KERNWEAVE_CACHE_DIR") or platformdirs.user_cache_dir("kernweave"))


def _digest(content: bytes | Path) -> bytes:
    """Hashing is slower than reading, so a large input is hashed in pieces, on threads."""
    size = len(content) if isinstance(content, bytes) else content.stat().st_size

    def piece(start: int) -> bytes:
        if isinstance(content, bytes):
            return hashlib.sha256(memoryview(content)[start : start + _PIECE]).digest()
        with content.open("rb") as file:
            file.seek(start)
            return hashlib.sha256(file.read(_PIECE)).digest()

    if size <= _PIECE:
        return piece(0)
    with ThreadPoolExecutor(4) as executor:
        return hashlib.sha256(b"".join(executor.map(piece, range(0, size, _PIECE)))).digest()


@cache
def _compiler_digest() -> bytes:
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    return str(llvmlite.__version__).encode() + b"".join(map(_digest, sources))


def content_digest(contents: Iterable[bytes | Path]) -> str:
    """Snapshots store it, so it has to be the same in every release."""
    return hashlib.sha256(b"".join(map(_digest, contents))).hexdigest()


def cache_key(contents: Iterable[bytes | Path], options: str) -> str:
    return content_digest([_compiler_digest(), options.encode(), *contents])


def uncached(write: Writer) -> Artifact:
    """An artifact in a nameless file, which vanishes with its mapping."""
    try:
        with tempfile.TemporaryFile() as file:
            write(file)
            return read_artifact(file, "the model")
    except OSError as error:
        raise ArtifactError(f"cannot write a temporary file: {error}") from None


def _evict(folder: Path, newest: Path) -> None:
    """Drop the least recently used entries. A process that has one mapped keeps its pages."""
    with suppress(OSError):  # another process may be evicting too
        entries = [(path.stat(), path) for path in folder.glob("?" * 64 + ".kw")]
        held = 0
        for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime):
            held += status.st_size
            if held > LIMIT_BYTES and path != newest:
                path.unlink()


def cached(key: str, write: Writer) -> Artifact:
    """The entry under `key`, written first if it is missing or damaged."""
    path = cache_folder() / f"{key}.kw"
    with suppress(ArtifactError):
        artifact = open_artifact(path)
        with suppress(OSError):
            os.utime(path)
        return artifact
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with atomic_write(path) as file:
            write(file)
        artifact = open_artifact(path)
    except (OSError, ArtifactError) as error:
        warnings.warn(f"compiling without the cache: {error}", RuntimeWarning, stacklevel=2)
        return uncached(write)
    _evict(path.parent, path)
    return artifact
