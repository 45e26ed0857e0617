"""Identifies the source code of the Kernweave that this process runs.

`import kernweave` imports this module, which then notes the state of every source file. A later
upgrade on disk can thus be told from the code that was imported.
"""

from __future__ import annotations

import os
import sys
import time
from functools import cache


def _stamp(status: os.stat_result) -> tuple[int, int, int]:
    """Any change to a file alters its size or its times."""
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _source_stamps() -> dict[str, tuple[int, int, int]]:
    stamps, folders = {}, [sys.modules["kernweave"].__path__[0]]
    while folders:
        try:
            with os.scandir(folders.pop()) as entries:
                for entry in entries:
                    if entry.is_dir(follow_symlinks=False):
                        folders += [entry.path] * (entry.name != "__pycache__")
                    elif entry.name.endswith(".py") and entry.is_file():
                        stamps[entry.path] = _stamp(entry.stat())
        except OSError:  # An upgrade may be removing the folder.
            continue
    return stamps


_IMPORTED_NS, _STAMPS_AT_IMPORT = time.time_ns(), _source_stamps()
_SETTLED_NS = 2 * 10**9  # A file that is older than this gets a new time from any further write.


def source_version() -> bytes | None:
    """Returns what stands for the imported source without reading it, or None if in doubt."""
    import hashlib

    from kernweave.support.file_versions import COARSE_NS, boot_id

    changes = [changed for _, _, changed in _STAMPS_AT_IMPORT.values()]
    if max(changes, default=0) > _IMPORTED_NS - _SETTLED_NS or not any(
        x % COARSE_NS for x in changes
    ):
        return None
    return hashlib.sha256(ascii((boot_id(), _STAMPS_AT_IMPORT)).encode()).hexdigest().encode()


def was_upgraded() -> bool:
    """Whether the source on disk has changed since this process imported Kernweave."""
    return _source_stamps() != _STAMPS_AT_IMPORT


@cache
def source_digest() -> str | None:
    """Returns a hash of the imported source, or None if that source is no longer on disk."""
    import hashlib

    digest = hashlib.sha256()
    try:
        for path, stamp in sorted(_STAMPS_AT_IMPORT.items()):
            descriptor = os.open(path, os.O_RDONLY)
            try:
                digest.update(b"%d " % stamp[0] + os.read(descriptor, stamp[0]))
                if _stamp(os.fstat(descriptor)) != stamp:
                    return None
            finally:
                os.close(descriptor)
    except OSError:
        return None
    return digest.hexdigest()
