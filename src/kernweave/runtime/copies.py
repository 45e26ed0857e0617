"""Private copies of users' files, which a live model relies on in place of the files themselves.

Anyone may overwrite a user's file, as `cp` does. Only Kernweave writes a copy, and only under a
temporary name. Processes that want the same bytes find the same copy, and so share its pages.
"""

from __future__ import annotations

import hashlib
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, TypeVar

from kernweave.contract.container import Artifact, map_artifact, read_artifact, read_header
from kernweave.machine import system
from kernweave.runtime.notes import read_note, write_note
from kernweave.runtime.store import (
    COPY_SUFFIX,
    cache_folder,
    is_sealed,
    limit_bytes,
    seal,
    taking_turns,
    tidy,
)
from kernweave.support.errors import ArtifactError
from kernweave.support.file_versions import version_of
from kernweave.support.output_files import WriteError, atomic_write
from kernweave.support.pinned_file import Descriptor, PinnedFile, joined_digest, move_to_copy
from kernweave.support.printable import printable

T = TypeVar("T")
_CHUNK = 256 << 10
_SLOWLY_COMPARED = 32 << 20  # bytes; comparing a smaller file is as quick as finding a note


class _Copy:
    """Finds or makes a copy of some bytes.

    The name of a copy is only a hint. One that is found is compared with the bytes in full, unless
    it is sealed and `is_known` says that it had these bytes.
    """

    def __init__(
        self,
        label: str,
        hint: bytes,
        chunks: Callable[[], Iterable[bytes]],
        is_known: Callable[[BinaryIO], bool],
    ) -> None:
        self._label, self._chunks, self._is_known = label, chunks, is_known
        self._key = hashlib.sha256(f"a copy for user {os.geteuid()}".encode() + hint).hexdigest()

    def _matches(self, file: BinaryIO) -> bool:
        if os.fstat(file.fileno()).st_uid not in (os.geteuid(), 0):  # Its owner could change it.
            return False
        if is_sealed(file.fileno()) and self._is_known(file):
            return True
        return all(file.read(len(x)) == x for x in self._chunks()) and not file.read(1)

    def _fill(self, file: BinaryIO) -> BinaryIO:
        file.writelines(self._chunks())
        file.flush()
        return file

    def _found(self, path: Path, use: Callable[[BinaryIO, bool], T]) -> T | None:
        with suppress(OSError), path.open("rb") as file:
            if self._matches(file):
                seal(file.fileno())
                return use(file, False)
        return None

    def _in_folder(self, folder: Path, use: Callable[[BinaryIO, bool], T]) -> T:
        path = folder / f"{self._key}{COPY_SUFFIX}"
        if (result := self._found(path, use)) is not None:
            return result
        limit = limit_bytes()
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with taking_turns(path):
            if (result := self._found(path, use)) is not None:
                return result
            with atomic_write(path, is_private=True, is_synced=False) as file:
                result = use(self._fill(file), True)
            seal(path)
        # A compiled model and the copy of its source must not push each other out.
        tidy(folder, [path], limit, others_spared=1)
        return result

    def open(self, use: Callable[[BinaryIO, bool], T]) -> T:
        """Returns `use(file, is_new)` for the copy. A new copy is dropped if `use` fails.

        The copy lies in the cache, or else in a spare folder, or else in this process's memory.
        """
        failures = []
        for folder in (cache_folder, _spare_folder):
            try:
                return self._in_folder(folder(), use)
            except (OSError, WriteError) as error:
                failures.append(error)
        try:
            with system.memory_file() as file:
                result = use(self._fill(file), True)
        except OSError as error:
            raise ArtifactError(f"{self._label}: cannot copy it: {error.strerror}") from None
        message = f"{self._label} is held in this process's own memory: {failures[0]}"
        warnings.warn(printable(message), RuntimeWarning, stacklevel=2)
        return result


def _spare_folder() -> Path:
    """Returns where copies go if the cache is not writable, as on a server without a home."""
    import tempfile

    return Path(tempfile.gettempdir(), f"kernweave-{os.geteuid()}")


def open_artifact(path: Path, label: str = "") -> Artifact:
    """Opens a user's artifact through a copy, so the file may change or vanish afterwards."""
    label = label or str(path)
    try:
        with path.open("rb") as original:
            header = read_header(original, label)  # A wrong file is refused before it is copied.
            version = version_of(original.fileno()) if header.length >= _SLOWLY_COMPARED else None
            subject = f"copy of {path.absolute()}"

            def pair(copy: BinaryIO) -> bytes:
                status = os.fstat(copy.fileno())
                return f"{version} equals {status.st_dev} {status.st_ino}".encode()

            def is_known(copy: BinaryIO) -> bool:
                return bool(version) and read_note(subject) == pair(copy)

            def chunks() -> Iterator[bytes]:
                for start in range(0, header.length, _CHUNK):
                    try:
                        yield os.pread(original.fileno(), _CHUNK, start)
                    except OSError as error:
                        raise ArtifactError(f"{label}: {error.strerror}") from None

            def use(file: BinaryIO, is_new: bool) -> Artifact:
                # An older copy passed its checksum when it was made, and equals the original now.
                artifact = read_artifact(file, label) if is_new else map_artifact(file, label)
                if version:
                    write_note(subject, pair(file))
                return artifact

            return _Copy(label, repr(tuple(header)).encode(), chunks, is_known).open(use)
    except OSError as error:
        raise ArtifactError(f"{label}: {error.strerror}") from None


def keep_copy(contents: Sequence[bytes | PinnedFile]) -> None:
    """Keeps a model's files readable while the model lives, whatever becomes of the originals."""
    if files := [x for x in contents if isinstance(x, PinnedFile)]:
        hint = joined_digest(file.quick_digest() for file in files).encode()

        def chunks() -> Iterator[bytes]:
            return (x for file in files for x in file.chunks())

        # The hint is a digest, against which the files check what they read from the copy.
        copy = _Copy(files[0].label, hint, chunks, lambda _: all(x.version for x in files))
        move_to_copy(files, copy.open(lambda file, _: Descriptor(file)))
