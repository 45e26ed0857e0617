"""The content-addressed disk cache of artifacts."""

from __future__ import annotations

import hashlib
import os
import tempfile
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import BinaryIO

import llvmlite

from kernweave.artifact.container import (
    PARTIAL,
    Artifact,
    atomic_write,
    open_artifact,
    read_artifact,
)
from kernweave.errors import ArtifactError, KernweaveError

Writer = Callable[[BinaryIO], object]
_LIMIT_VARIABLE = "KERNWEAVE_CACHE_GB"
_ANY_KEY = "[0-9a-f]" * 64
_PATIENCE_SECONDS = 600  # for another process's compile, which may have been suspended
_ABANDONED_SECONDS = 24 * 3600
_PIECE = 8 << 20


def cache_folder() -> Path:
    import platformdirs  # loading an artifact needs no cache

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


def _limit_bytes() -> float:
    given = os.environ.get(_LIMIT_VARIABLE) or "16"
    with suppress(ValueError):
        if float(given) >= 0:
            return float(given) * (1 << 30)
    raise KernweaveError(f"{_LIMIT_VARIABLE} must be a number of 0 or more, not {given!r}")


def _tidy(folder: Path, newest: Path, limit: float) -> None:
    """Drop the least recently used entries, and what killed writers left.

    A process that has an entry mapped keeps its pages.
    """
    entries, abandoned = [], time.time() - _ABANDONED_SECONDS
    for pattern in (f"{_ANY_KEY}.kw", f".{_ANY_KEY}.lock", f".{'?' * 32}{PARTIAL}"):
        for path in folder.glob(pattern):
            with suppress(OSError):  # another process may be tidying too
                status = path.stat()
                if path.suffix == ".kw":
                    entries.append((status.st_mtime, status.st_size, path))
                elif status.st_mtime < abandoned:
                    path.unlink()
    held = 0
    for _, size, path in sorted(entries, reverse=True):
        held += size
        if held > limit and path != newest:
            with suppress(OSError):
                path.unlink()


@contextmanager
def _taking_turns(path: Path) -> Iterator[None]:
    """Spares a server's workers from all compiling one model. Writes are safe without it."""
    from filelock import FileLock

    lock_path = path.with_name(f".{path.stem}.lock")
    with ExitStack() as held:
        with suppress(OSError, NotImplementedError):  # a timeout, or a file system without locks
            held.enter_context(FileLock(lock_path, _PATIENCE_SECONDS))
        try:
            yield
        finally:
            with suppress(OSError):
                lock_path.unlink()


def _found(path: Path) -> Artifact | None:
    try:
        artifact = open_artifact(path)
    except ArtifactError:
        return None
    with suppress(OSError):
        os.utime(path)
    return artifact


def cached(key: str, write: Writer) -> Artifact:
    """The entry under `key`, written first if it is missing or damaged."""
    path, limit = cache_folder() / f"{key}.kw", _limit_bytes()
    if artifact := _found(path):
        return artifact
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with _taking_turns(path):
            if artifact := _found(path):
                return artifact
            with atomic_write(path) as file:
                write(file)
                artifact = read_artifact(file, str(path))  # before another process can evict it
    except (OSError, ArtifactError) as error:
        warnings.warn(f"going on without the cache: {error}", RuntimeWarning, stacklevel=2)
        return uncached(write)
    _tidy(path.parent, path, limit)
    return artifact
