"""The cache folder on disk: its entries, their locks, and the eviction of old ones."""

from __future__ import annotations

import os
import re
import stat
import time
import warnings
import zlib
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import BinaryIO, TypeVar

from kernweave.contract.container import Artifact, map_artifact, read_artifact
from kernweave.support.errors import ArtifactError, KernweaveError
from kernweave.support.file_versions import boot_id
from kernweave.support.output_files import PARTIAL, atomic_write

T = TypeVar("T")
Writer = Callable[[BinaryIO], object]
_LIMIT_VARIABLE = "KERNWEAVE_CACHE_GB"
_ENTRY = re.compile(r"[0-9a-f]{64}(\.\w+)")
_LEFTOVER = re.compile(rf"\.[0-9a-f]{{64}}\.lock|\..{{32}}{re.escape(PARTIAL)}")
_MOST_KERNELS = 2048  # Each one slows every eviction a little.
_PATIENCE_SECONDS = 600  # for another process's compile, which may have been suspended
_ABANDONED_SECONDS = 24 * 3600
COPY_SUFFIX = ".copy"  # of an entry that `copies.py` writes
WEIGHT_SUFFIX = ".weight"  # of an entry that `shared_weights.py` writes
CHOICE_SUFFIX = ".choice"  # of the result of a search under an error budget
CODE_SUFFIX = ".code"  # of a compiled kernel
NOTE_SUFFIX = ".note"  # of an entry that `notes.py` writes
_STALE_NOTE_SECONDS = 30 * 24 * 3600
_SEAL_NS = 10**6  # A seal takes the part of a time that is below this.
_SEALING_NS = 50 * 10**6  # The system may take this long to set a time.
_one_model: ContextVar[set[Path] | None] = ContextVar("entries of one model", default=None)


def cache_folder() -> Path:
    if given := os.environ.get("KERNWEAVE_CACHE_DIR"):
        return Path(given)
    import platformdirs

    return Path(platformdirs.user_cache_dir("kernweave"))


def uncached(write: Writer) -> Artifact:
    """Writes an artifact to a nameless file, which vanishes when it is no longer mapped."""
    import tempfile

    try:
        with tempfile.TemporaryFile() as file:
            write(file)
            return read_artifact(file, "the model")
    except OSError as error:
        raise ArtifactError(f"cannot write a temporary file: {error}") from None


def limit_bytes() -> float:
    """Returns the size past which the cache evicts entries."""
    given = os.environ.get(_LIMIT_VARIABLE) or "16"
    with suppress(ValueError):
        if float(given) >= 0:
            return float(given) * (1 << 30)
    raise KernweaveError(f"{_LIMIT_VARIABLE} must be a number of 0 or more, not {given!r}")


@contextmanager
def kept_together() -> Iterator[None]:
    """Keeps the artifacts that are used within the block from evicting one another.

    A model of several programs may outgrow the cache, and would otherwise compile at every start.
    """
    token = _one_model.set(set())
    try:
        yield
    finally:
        _one_model.reset(token)


def tidy(folder: Path, newest: Collection[Path], limit: float, others_spared: int = 0) -> None:
    """Evicts the least recently used entries, and deletes the files that killed writers left.

    The `newest` always stay, and so do the next `others_spared` entries. A process that has an
    evicted entry open or mapped keeps its content.
    """
    entries, abandoned_before = [], time.time() - _ABANDONED_SECONDS
    suffixes = (".kw", COPY_SUFFIX, WEIGHT_SUFFIX, CHOICE_SUFFIX, CODE_SUFFIX, NOTE_SUFFIX)
    names = list[str]()
    with suppress(OSError):
        names = os.listdir(folder)
    kept = {path.name for path in newest}
    for name in names:
        is_entry = (found := _ENTRY.fullmatch(name)) and found[1] in suffixes
        if is_entry or _LEFTOVER.fullmatch(name):
            with suppress(OSError):  # another process may be tidying too
                status = os.stat(f"{folder}/{name}")
                if is_entry:
                    entries.append((name in kept, status.st_mtime, status.st_size, name))
                elif status.st_mtime < abandoned_before:
                    os.unlink(folder / name)
    total_bytes, spared, stale = 0, len(newest) + others_spared, time.time() - _STALE_NOTE_SECONDS
    kernels = note_bytes = 0
    for _, used, size, name in sorted(entries, reverse=True):
        total_bytes += size
        # Notes and kernels are too small for the limit to bound them.
        is_note, is_kernel = name.endswith(NOTE_SUFFIX), name.endswith(CODE_SUFFIX)
        kernels += is_kernel
        is_surplus = (is_note and used < stale) or (is_kernel and kernels > _MOST_KERNELS)
        # A model that is larger than the whole cache needs the notes of its files most of all.
        note_bytes += size * is_note
        if spared and not (is_note or is_kernel):
            spared -= 1
        elif (note_bytes if is_note else total_bytes) > limit or is_surplus:
            with suppress(OSError):
                os.unlink(folder / name)


@contextmanager
def taking_turns(path: Path) -> Iterator[None]:
    """Holds an entry's lock, so that a server's workers do not all compile the same model.

    The lock only saves work. Writes are safe without it.
    """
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


def _sealed_time(status: os.stat_result, time_ns: int) -> int:
    """Returns the time, with its last digits replaced by a hash of the others and of the file."""
    start = time_ns - time_ns % _SEAL_NS
    facts = f"{start} {status.st_dev} {status.st_ino} {status.st_size} {boot_id()}"
    return start + zlib.crc32(facts.encode()) % (_SEAL_NS - 1) + 1


def is_sealed(entry: int | Path) -> bool:
    """Whether the entry has passed its checksum since the system started, and is unchanged since.

    The seal is a modification time that a write, a copy or a restart almost surely does not keep.
    To put the old time back would move the change time away from it. Entries are not synced to
    disk, so a power cut may damage one, and that is why a restart has to break the seal.
    """
    status = os.stat(entry)
    is_untouched = bool(boot_id()) and abs(status.st_ctime_ns - status.st_mtime_ns) < _SEALING_NS
    return is_untouched and status.st_mtime_ns == _sealed_time(status, status.st_mtime_ns)


def seal(entry: int | Path) -> None:
    """Seals an entry that is known to be whole, which also marks it as used."""
    with suppress(OSError):
        try:
            sealed = _sealed_time(os.stat(entry), time.time_ns())
            os.utime(entry, ns=(sealed, sealed))
        except PermissionError:  # Only its owner may choose the time.
            os.utime(entry)


def mark_used(path: Path) -> None:
    with suppress(OSError):
        seal(path) if is_sealed(path) else os.utime(path)


def _is_from_a_stranger(file: BinaryIO, folder: Path) -> bool:
    """Whether another user may have planted this entry, as anyone can in a folder like /tmp.

    An entry is executable code, so such a one is ignored.
    """
    folder_status, owner = folder.stat(), os.fstat(file.fileno()).st_uid
    trusted = os.geteuid(), folder_status.st_uid, 0
    return bool(folder_status.st_mode & stat.S_IWOTH) and owner not in trusted


def open_entry(path: Path, read: Callable[[BinaryIO, str], T]) -> T | None:
    """Returns what `read` makes of an entry, or None if the entry is missing or damaged.

    `read` has to check the entry in full, unless it `is_sealed`.
    """
    with suppress(OSError, ArtifactError), path.open("rb") as file:
        if not _is_from_a_stranger(file, path.parent):
            result = read(file, str(path))
            seal(file.fileno())
            return result
    return None


class _NotToBeStored(Exception):
    """Abandons a write whose result suits this process, but must not be found under its key."""


def make_entry(
    path: Path, write: Writer, read: Callable[[BinaryIO, str], T], may_store: Callable[[], bool]
) -> T:
    """Writes an entry, unless another process does so first, and returns what `read` makes of it.

    `may_store` is asked after the write. If it says no, the result serves this process alone.
    """
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with taking_turns(path):
        if (found := open_entry(path, read)) is not None:
            return found
        with suppress(_NotToBeStored):
            with atomic_write(path, is_synced=False) as file:
                write(file)
                made = read(file, str(path))  # before another process can evict it
                if not may_store():
                    raise _NotToBeStored
            seal(path)
    return made


def weight_path(key: str) -> Path:
    return cache_folder() / f"{key}{WEIGHT_SUFFIX}"


def artifact_path(key: str) -> Path:
    return cache_folder() / f"{key}.kw"


def read_entry(file: BinaryIO, label: str) -> Artifact:
    """Reads an artifact of the cache. A sealed one is mapped without reading its weights."""
    return (map_artifact if is_sealed(file.fileno()) else read_artifact)(file, label)


def cached(
    key: str,
    write: Writer,
    may_store: Callable[[], bool] = lambda: True,
    read: Callable[[BinaryIO, str], Artifact] = read_entry,
    write_whole: Writer | None = None,
) -> Artifact:
    """Returns the artifact under `key`, making its entry first if that is missing or damaged.

    If `write` relies on other entries, `write_whole` does without them when the cache fails.
    """
    path, limit = artifact_path(key), limit_bytes()
    kept = set[Path]() if (together := _one_model.get()) is None else together

    def keep(artifact: Artifact) -> Artifact:
        kept.update([path, *(weight_path(x.key) for x in artifact.outside)])
        return artifact

    if artifact := open_entry(path, read):
        return keep(artifact)
    try:
        artifact = make_entry(path, write, read, may_store)
    except (OSError, ArtifactError) as error:
        warnings.warn(f"going on without the cache: {error}", RuntimeWarning, stacklevel=2)
        return uncached(write_whole or write)
    keep(artifact)
    tidy(path.parent, kept, limit)
    return artifact
