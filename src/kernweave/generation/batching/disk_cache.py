"""Keeps evicted sequences as snapshots in a folder, where they outlive the process."""

from __future__ import annotations

import hashlib
import logging
import os
import re
import tempfile
import threading
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import astuple
from pathlib import Path
from typing import NamedTuple

import numpy as np

from kernweave.generation.batching.entries import Entry, Key, best_of
from kernweave.generation.engine import Engine
from kernweave.generation.held import Held
from kernweave.generation.saved_state import from_arrays, marks_to_arrays, to_arrays, with_marks
from kernweave.generation.snapshot_file import read_snapshot, write_cache_snapshot
from kernweave.support.errors import ArtifactError, InputError, KernweaveError, memory_to

# A snapshot, or what safetensors leaves behind if it is killed while it writes one.
_OWN_FILE = re.compile(r"[0-9a-f]{64}\.kws|\.tmp[0-9A-Za-z]{6}")
_ENTRY = "entry"  # the tensor that holds an `Entry`'s numbers
_UNUSABLE = Entry(Key(b"", 0), 0, (), 0)  # stands for a file that only takes up room
_MOST_WRITES = 2  # that are under way. Their memory is beyond the budget.
_LEAST_GAIN = 16  # tokens
_READING_GAIN = 32  # Reading a token is taken to be so many times as quick as computing it.


class _File(NamedTuple):
    entry: Entry
    size: int  # 0 until it is written


def _warn(error: Exception) -> None:
    logging.getLogger("kernweave").warning("the cache on disk goes on without a file: %s", error)


def _make_folder(folder: Path) -> None:
    folder.mkdir(0o700, parents=True, exist_ok=True)


@contextmanager
def _naming(folder: str | os.PathLike[str]) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ArtifactError(f"{folder}: cannot keep a cache there: {error.strerror}") from None


def check_folder(folder: str | os.PathLike[str]) -> None:
    """Makes the folder if need be, and checks that files can be written there."""
    with _naming(folder):
        _make_folder(Path(folder))
        tempfile.TemporaryFile(dir=folder).close()


class DiskCache:
    """One model's sequences on disk, of which those used least recently are deleted first.

    A thread of its own reads and writes them, so that the replies go on meanwhile. A file that
    cannot be read or written costs only the time to compute its sequence again.
    """

    def __init__(self, engine: Engine, folder: str | os.PathLike[str], most_bytes: int) -> None:
        self._engine, self._most = engine, most_bytes
        model = hashlib.sha256(" ".join(astuple(engine.identity)).encode()).hexdigest()[:16]
        self._folder = Path(folder) / model
        self._files: dict[Path, _File] = {}  # in the order of their last use
        self._lock = threading.Lock()  # for `_files`
        check_folder(folder)
        with _naming(folder):
            _make_folder(self._folder)
            found = {x: x.stat() for x in self._folder.iterdir() if _OWN_FILE.fullmatch(x.name)}
        for path in sorted(found, key=lambda x: found[x].st_mtime_ns):
            self._files[path] = _File(self._entry_in(path), found[path].st_size)
        self._make_room(0)  # The limit may have been lowered.
        self._thread = ThreadPoolExecutor(1, "kernweave-disk-cache")
        self._writes: deque[Future[None]] = deque()

    def _listed(self) -> list[tuple[Path, _File]]:
        with self._lock:
            return list(self._files.items())

    def _note(self, path: Path, file: _File | None) -> None:
        """Lists a file as the one used last, or no longer lists it."""
        with self._lock:
            self._files.pop(path, None)
            if file:
                self._files[path] = file

    @property
    def size(self) -> int:
        return sum(file.size for _, file in self._listed())

    def _entry_in(self, path: Path) -> Entry:
        try:
            with read_snapshot(path, self._engine.identity, ["tokens", _ENTRY]) as arrays:
                switches, free, asked, *places = arrays[_ENTRY].ravel().astype(int).tolist()
                tokens = arrays["tokens"].ravel().astype(np.int32).tolist()
                return Entry(Key.of(tokens, switches), free, tuple(places), asked)
        except ArtifactError as error:
            _warn(error)
            return _UNUSABLE

    def _delete(self, path: Path) -> None:
        self._note(path, None)
        with suppress(OSError):
            path.unlink()

    def _delete_earlier_turns(self, entry: Entry) -> None:
        for path, file in self._listed():
            if file.size and file.entry.asked and file.entry.is_continued_by(entry):
                self._delete(path)

    def _make_room(self, size: int) -> None:
        """Deletes the files that were used least recently, until so many more bytes fit."""
        excess = self.size + size - self._most
        for path, file in self._listed():
            if excess > 0 and file.size:
                self._delete(path)
                excess -= file.size

    def _write(self, path: Path, entry: Entry, held: Held) -> None:
        try:
            with memory_to("write a snapshot"):
                arrays = to_arrays(self._engine, held) | marks_to_arrays(self._engine, held)
                arrays[_ENTRY] = np.array([held.switches, entry.free, entry.asked, *entry.places])
                if (size := sum(array.nbytes for array in arrays.values())) > self._most:
                    return self._note(path, None)
                self._delete_earlier_turns(entry)
                self._make_room(size)
                _make_folder(self._folder)  # Someone may have deleted it.
                write_cache_snapshot(path, self._engine.identity, arrays)
        except (KernweaveError, OSError) as error:
            self._note(path, None)
            return _warn(error)
        with suppress(OSError):
            self._note(path, _File(entry, path.stat().st_size))
        self._make_room(0)  # The file's header was not counted.

    def store(self, entry: Entry, held: Held) -> None:
        """Starts to write a sequence, which nothing may change any more."""
        digest = hashlib.sha256(bytes([entry.key.switches]) + entry.key.data).hexdigest()
        path = self._folder / f"{digest}.kws"
        if any(other == path and file.entry.key == entry.key for other, file in self._listed()):
            return
        while len(self._writes) >= _MOST_WRITES:
            self._writes.popleft().result()
        self._note(path, _File(entry, 0))  # A read of it waits for the write.
        self._writes.append(self._thread.submit(self._write, path, entry, held))

    def _read(self, path: Path) -> tuple[Held, int] | None:
        if (file := dict(self._listed()).get(path)) is None:
            return None
        engine, entry = self._engine, file.entry
        try:
            with memory_to("read a snapshot"), read_snapshot(path, engine.identity) as arrays:
                tokens = arrays["tokens"].tolist()
                if Key.of(tokens, entry.key.switches) != entry.key:
                    raise InputError("it has been replaced")
                held = with_marks(engine, from_arrays(engine, tokens, arrays), arrays)
        except KernweaveError as error:
            _warn(error)
            self._note(path, file._replace(entry=_UNUSABLE))
            return None
        self._note(path, file)
        with suppress(OSError):
            os.utime(path)
        return held, entry.asked

    def find(self, key: Key, most: int, held: int) -> Path | None:
        """Returns a file that saves a prompt far more than the `held` tokens, if there is one."""
        items = [(file.entry, (path, file)) for path, file in self._listed()]
        best, reach, _ = best_of(items, key, most, held + _LEAST_GAIN)
        if best is None or (reach - held) * _READING_GAIN < best[1].entry.key.length:
            return None
        return best[0]

    def load(self, path: Path) -> Future[tuple[Held, int] | None]:
        """Starts to read a file. The result is its sequence and `Entry.asked`, if all goes well."""
        return self._thread.submit(self._read, path)

    def close(self) -> None:
        """Waits until all is written."""
        self._thread.shutdown()
        while self._writes:
            self._writes.popleft().result()
