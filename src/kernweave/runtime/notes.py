"""Notes: small entries of the cache that spare a later process some hashing, parsing or imports.
The object code of kernels is kept in the same way.

A note only saves time. One that is missing, damaged or cannot be written is worked out again.
"""

from __future__ import annotations

import hashlib
import json
import zlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, BinaryIO

from kernweave.runtime.store import CODE_SUFFIX, NOTE_SUFFIX, cache_folder, open_entry
from kernweave.support.errors import ArtifactError
from kernweave.support.output_files import atomic_write
from kernweave.support.own_source import source_digest, source_version, was_upgraded


def _path(source: str, subject: str, suffix: str = NOTE_SUFFIX) -> Path:
    key = hashlib.sha256(ascii((source, subject)).encode()).hexdigest()
    return cache_folder() / f"{key}{suffix}"


def _checksum(content: bytes) -> bytes:
    return b"%08x" % zlib.crc32(content)


def _read(file: BinaryIO, label: str) -> bytes:
    checksum, content = file.read(8), file.read()
    if checksum != _checksum(content):
        raise ArtifactError(f"{label}: damaged")
    return content


def _store(path: Path, content: bytes) -> None:
    with suppress(OSError, ArtifactError):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with atomic_write(path, is_synced=False) as file:
            file.writelines([_checksum(content), content])


def _write(path: Path, content: bytes) -> None:
    if open_entry(path, _read) != content and not was_upgraded():
        _store(path, content)


@cache
def known_source() -> str | None:
    """Returns `source_digest()`, which is noted so that most processes need not read the source."""
    if (version := source_version()) is None:
        return source_digest()
    path = _path(__file__, "digest of the source")
    if (note := open_entry(path, _read)) and note.startswith(version):
        return note.removeprefix(version).decode()
    if digest := source_digest():
        _write(path, version + digest.encode())
    return digest


def read_note(subject: str) -> bytes | None:
    """Each release has its own notes. A process whose source has left the disk has none."""
    return open_entry(_path(source, subject), _read) if (source := known_source()) else None


def write_note(subject: str, content: bytes) -> None:
    if source := known_source():
        _write(_path(source, subject), content)


def read_code(subject: str) -> bytes | None:
    """Returns a function's object code, if the compile of any model has stored it."""
    source = known_source()
    return open_entry(_path(source, subject, CODE_SUFFIX), _read) if source else None


def write_code(objects: Mapping[str, bytes]) -> None:
    if objects and (source := known_source()) and not was_upgraded():
        for subject, code in objects.items():
            _store(_path(source, subject, CODE_SUFFIX), code)


def noted(subject: str, work_out: Callable[[], bytes]) -> bytes:
    """Returns the note on a subject, which has to name all that the note depends on."""
    if (content := read_note(subject)) is None:
        write_note(subject, content := work_out())
    return content


def noted_json(subject: str, work_out: Callable[[], Any]) -> Any:
    return json.loads(noted(subject, lambda: json.dumps(work_out()).encode()))
