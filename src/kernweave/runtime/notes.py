"""Notes: small entries of the cache that spare a later process some hashing, parsing or imports.

A note only saves time. One that is missing, damaged or cannot be written is worked out again.
"""

from __future__ import annotations

import hashlib
import json
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

from kernweave.runtime.store import NOTE_SUFFIX, cache_folder, open_entry
from kernweave.support.errors import ArtifactError
from kernweave.support.output_files import atomic_write
from kernweave.support.own_source import source_digest, was_upgraded


def _path(subject: str) -> Path | None:
    """Each release has its own notes. A process whose source has left the disk has none."""
    if (source := source_digest()) is None:
        return None
    key = hashlib.sha256(ascii((source, subject)).encode()).hexdigest()
    return cache_folder() / f"{key}{NOTE_SUFFIX}"


def _checksum(content: bytes) -> bytes:
    return b"%08x" % zlib.crc32(content)


def _read(file: BinaryIO, label: str) -> bytes:
    checksum, content = file.read(8), file.read()
    if checksum != _checksum(content):
        raise ArtifactError(f"{label}: damaged")
    return content


def read_note(subject: str) -> bytes | None:
    return open_entry(path, _read) if (path := _path(subject)) else None


def write_note(subject: str, content: bytes) -> None:
    if (path := _path(subject)) and read_note(subject) != content and not was_upgraded():
        with suppress(OSError, ArtifactError):
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with atomic_write(path, is_synced=False) as file:
                file.writelines([_checksum(content), content])


def noted(subject: str, work_out: Callable[[], bytes]) -> bytes:
    """Returns the note on a subject, which has to name all that the note depends on."""
    if (content := read_note(subject)) is None:
        write_note(subject, content := work_out())
    return content


def noted_json(subject: str, work_out: Callable[[], Any]) -> Any:
    return json.loads(noted(subject, lambda: json.dumps(work_out()).encode()))
