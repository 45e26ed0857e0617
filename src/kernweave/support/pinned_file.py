"""Reading a model's file so that what is hashed is what is compiled.

A compile reads a file several times over many seconds, and a deploy may replace it meanwhile. An
open descriptor outlasts a rename or a deletion. A write in place is caught by hashing: the first
read of a piece records the hash's state at every block, and later reads are checked against that.
"""

from __future__ import annotations

import hashlib
import io
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import numpy as np

from kernweave.support.errors import ModelError
from kernweave.support.file_versions import version_of
from kernweave.support.input_files import open_input

T = TypeVar("T")

PIECE = 8 << 20  # Snapshots store digests that depend on this size.
_BLOCK = 256 << 10  # A later read is rounded out to whole blocks.
_QUICKLY_HASHED = 1 << 20  # bytes; a smaller file needs no version


class Descriptor:
    """An open file that is closed with its last reference. Threads and forks may share it."""

    def __init__(self, file: io.IOBase | Any) -> None:
        self.number = -1  # The finaliser runs even if the next line fails.
        self.number = os.dup(file.fileno())

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        if self.number >= 0:
            close(self.number)

    def __reduce__(self) -> NoReturn:
        raise TypeError("a copy of a descriptor would close it a second time")


def _for_each_piece(work: Callable[[int], T], start: int, end: int) -> list[T]:
    """Calls `work` with each piece's offset, on several threads because hashing is slow."""
    starts = range(start - start % PIECE, max(end, 1), PIECE)
    if len(starts) <= 1:
        return list(map(work, starts))
    from kernweave.support.workers import Workers  # A small file does without this import.

    with Workers(4) as executor:
        return list(executor.map(work, starts))


def _joined(digests: list[bytes]) -> bytes:
    return digests[0] if len(digests) == 1 else hashlib.sha256(b"".join(digests)).digest()


def digest_of(content: bytes | PinnedFile) -> bytes:
    """Returns a hash of the content. A file has the same digest as its bytes."""
    if isinstance(content, PinnedFile):
        return content.digest()
    view = memoryview(content)
    return _joined(
        _for_each_piece(lambda at: hashlib.sha256(view[at : at + PIECE]).digest(), 0, len(view))
    )


def content_digest(contents: Iterable[bytes | PinnedFile]) -> str:
    """Returns one hash of several contents. Snapshots store it, so no release may change it."""
    return joined_digest(map(digest_of, contents))


def joined_digest(digests: Iterable[bytes]) -> str:
    """Returns the `content_digest` of the contents that have these digests."""
    return hashlib.sha256(b"".join(digests)).hexdigest()


def _stamp(file: int | Path) -> tuple[int, int, int]:
    """Returns what tells two versions of a file apart.

    The change time is left out, because a rename would alter it.
    """
    status = os.stat(file)
    return status.st_size, status.st_mtime_ns, status.st_ino


def _touch_of(descriptor: int) -> tuple[int, int]:
    """Returns a file's change time, which nobody can set back, and its number of names."""
    status = os.stat(descriptor)
    return status.st_ctime_ns, status.st_nlink


class PinnedFile:
    """A file as it was when it was opened. A read gives those bytes, or fails and says why."""

    version: str | None = None  # what `version_of` said before the first read
    known_digest: bytes | None = None  # that of an earlier file of this version
    _promised: bytes | None = None  # the digest that the bytes have to have, once that is fixed
    _ahead: np.ndarray | None = None

    def __init__(self, path: Path, label: str = "", stays_open: bool = True) -> None:
        """Without `stays_open`, the file costs no descriptor, but does not outlast a rename."""
        self.path, self.label = path.absolute(), label or str(path)
        descriptor = self._open(path)
        self._real_path = path.resolve()  # A deploy may point a link on the way somewhere else.
        self._stamp: tuple[int, int, int] | None = _stamp(descriptor.number)  # None in a copy
        self.size, self._touched = self._stamp[0], _touch_of(descriptor.number)
        if self.size >= _QUICKLY_HASHED:
            self.version = version_of(descriptor.number)
        # Reads go to an open file from an offset on, to bytes from a pickle, or else to the path.
        self._place: tuple[Descriptor, int] | bytes | None = (descriptor, 0) if stays_open else None
        # For each piece's offset, the states of its hash before and after each of its blocks.
        self._states: dict[int, list[Any]] = {}

    def __getstate__(self) -> dict[str, Any]:
        """A pickle holds the bytes, since the file may be gone or changed when it is opened."""
        place = self.read().tobytes()
        return vars(self) | {"_place": place, "_stamp": None, "_states": {}, "version": None}

    def _open(self, path: Path) -> Descriptor:
        with open_input(path, ModelError, self.label) as file:
            return Descriptor(file)

    def _changed(self) -> NoReturn:
        raise ModelError(f"{self.label}: it changed while it was being read; try again")

    def check_not_replaced(self) -> None:
        """Fails if the path no longer leads to this version of the file."""
        try:
            if self._stamp not in (None, _stamp(self.path)):
                self._changed()
        except OSError:
            self._changed()

    def keep_open(self) -> None:
        """Makes the file outlast a rename or a deletion, if it did not already."""
        if self._place is None:
            self._place = self._open(self._real_path), 0  # Each read checks that it is the same.

    @contextmanager
    def _opened(self) -> Iterator[tuple[int, int]]:
        """Yields a descriptor and the content's offset in it. Fails if the file changes."""
        assert not isinstance(self._place, bytes)
        try:
            descriptor, offset = self._place or (self._open(self._real_path), 0)
            yield descriptor.number, offset
            if self._stamp not in (None, _stamp(descriptor.number)):
                self._changed()
        except OSError as error:
            raise ModelError(f"{self.label}: {error.strerror}") from None

    def _unchecked(self, start: int, count: int) -> bytes:
        """Reads bytes without comparing them with the hash."""
        if isinstance(self._place, bytes):
            return self._place[start : start + count]
        with self._opened() as (descriptor, offset):
            data = os.pread(descriptor, count, offset + start)
        return data if len(data) == count else self._changed()

    def _hash_piece(self, piece: int, into: np.ndarray | None = None) -> memoryview:
        """Reads a whole piece, `into` an array if one is given, and records its hash's states."""
        count = min(PIECE, self.size - piece)
        data = (np.empty(count, np.uint8) if into is None else into).data
        if isinstance(self._place, bytes):
            data[:] = self._unchecked(piece, count)
        else:
            with self._opened() as (descriptor, offset):
                if os.preadv(descriptor, [data], offset + piece) != count:
                    self._changed()
        states = [hashlib.sha256()]
        for at in range(0, len(data), _BLOCK):
            states.append(states[-1].copy())
            states[-1].update(data[at : at + _BLOCK])
        # Another thread may have hashed this piece in the meantime.
        if self._states.setdefault(piece, states)[-1].digest() != states[-1].digest():
            self._changed()
        return data

    def _within_piece(self, piece: int, start: int, end: int) -> memoryview:
        """Returns the checked bytes from `start` to `end`, counted from the piece's start."""
        if (states := self._states.get(piece)) is None:
            return self._hash_piece(piece)[start:end]
        first, last = start // _BLOCK, -(-end // _BLOCK)
        begin = first * _BLOCK
        data = self._unchecked(piece + begin, min(last * _BLOCK, self.size - piece) - begin)
        state = states[first].copy()
        state.update(data)
        if state.digest() != states[last].digest():
            self._changed()
        return memoryview(data)[start - begin : end - begin]

    def peek(self, count: int) -> bytes:
        """Returns up to `count` of the first bytes, to tell the format by. It hashes nothing."""
        return self._unchecked(0, min(count, self.size))

    def read_ahead(self) -> None:
        """Hashes the file, and keeps its bytes so that the next read of all need not hash again."""
        if not self._is_hashed:
            self._ahead = self.read()

    def read(self, start: int = 0, count: int | None = None) -> np.ndarray:
        """Returns up to `count` bytes, in a new array."""
        if (start, count) == (0, None) and (ahead := vars(self).pop("_ahead", None)) is not None:
            return np.asarray(ahead)
        end = self.size if count is None else min(start + count, self.size)
        result = np.empty(max(end - start, 0), np.uint8)

        def fill(piece: int) -> None:
            low, high = max(start, piece), min(end, piece + PIECE)
            part = result[low - start : high - start]
            if part.size == min(PIECE, self.size - piece):
                self._hash_piece(piece, part)
            else:
                data = self._within_piece(piece, low - piece, high - piece)
                part[:] = np.frombuffer(data, np.uint8)

        if result.size:
            _for_each_piece(fill, start, end)
        return result

    def expect(self, starts: Sequence[int], count: int) -> None:
        """Tells the system that `runs` will be called with these arguments."""
        if isinstance(self._place, tuple):
            descriptor, offset = self._place
            with suppress(AttributeError, OSError):  # It is only a hint, which some systems lack.
                for start in starts:
                    os.posix_fadvise(
                        descriptor.number, offset + start, count, os.POSIX_FADV_WILLNEED
                    )

    def runs(self, starts: Sequence[int], count: int) -> bytes:
        """Returns `count` bytes from each of the starts. They are too few to be worth hashing.

        The file's size and times vouch for them. If only its change time has moved, and it has
        neither gained nor lost a name, a write may have been hidden, so all of it is hashed again.
        """
        if isinstance(self._place, bytes):
            return b"".join(self._unchecked(start, count) for start in starts)
        with self._opened() as (descriptor, offset):
            data = b"".join([os.pread(descriptor, count, offset + start) for start in starts])
            touched = _touch_of(descriptor)
        if len(data) != count * len(starts):
            self._changed()
        if touched != self._touched and touched[1] == self._touched[1]:
            self._promised = self._promised or self.quick_digest()
            _for_each_piece(lambda piece: len(self._hash_piece(piece)), 0, self.size)
            self.digest()
        self._touched = touched
        return data

    def digest(self) -> bytes:
        def of_piece(piece: int) -> bytes:
            if piece not in self._states:
                self._hash_piece(piece)
            return bytes(self._states[piece][-1].digest())

        digest = _joined(_for_each_piece(of_piece, 0, self.size))
        if self._promised not in (None, digest):
            self._changed()
        return digest

    def quick_digest(self) -> bytes:
        """Returns the digest, without hashing if it is known. No compile's key may rest on this."""
        return digest if (digest := self.known_digest) and not self._is_hashed else self.digest()

    @property
    def _is_hashed(self) -> bool:
        return len(self._states) * PIECE >= self.size

    def stream(self) -> io.RawIOBase:
        """Returns a file object over the checked bytes, for a library that takes one."""
        return _Stream(self)

    def chunks(self) -> Iterator[bytes]:
        """Yields the whole file for copying. Only later reads of the copy are checked."""
        for start in range(0, self.size, _BLOCK):
            yield self._unchecked(start, min(_BLOCK, self.size - start))


def move_to_copy(files: Iterable[PinnedFile], copy: Descriptor) -> None:
    """Makes the files read from `copy`, which holds their contents one after another."""
    offset = 0
    for file in files:
        file._promised = file.quick_digest()  # The copy is checked against the original.
        file._place, file._stamp = (copy, offset), None
        file._ahead = None
        offset += file.size


class _Stream(io.RawIOBase):
    def __init__(self, file: PinnedFile) -> None:
        self._file, self._position = file, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if (position := offset + (0, self._position, self._file.size)[whence]) < 0:
            raise OSError("a position before the file's start")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        target = np.frombuffer(buffer, np.uint8)
        data = self._file.read(self._position, target.size)
        target[: data.size] = data
        self._position += data.size
        return data.size
