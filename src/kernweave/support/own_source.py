"""Identifies the source code of the Kernweave that this process runs.

`import kernweave` imports this module, which then notes the state of every source file. A later
upgrade on disk can thus be told from the code that was imported.
"""

from __future__ import annotations

import os
from contextlib import suppress
from functools import cache
from importlib import import_module
from pathlib import Path

from kernweave.support.pinned_file import content_digest


def _source_stamps() -> dict[str, tuple[int, int, int]]:
    """Returns the size and the times of each source file. Any change to a file alters them."""
    stamps = {}
    for folder, _, names in os.walk(import_module("kernweave").__path__[0]):
        for path in (os.path.join(folder, name) for name in names if name.endswith(".py")):
            with suppress(OSError):  # An upgrade may be removing the file.
                status = os.stat(path)
                stamps[path] = status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return stamps


_STAMPS_AT_IMPORT = _source_stamps()


def was_upgraded() -> bool:
    """Whether the source on disk has changed since this process imported Kernweave."""
    return _source_stamps() != _STAMPS_AT_IMPORT


@cache
def source_digest() -> str | None:
    """Returns a hash of the imported source, or None if that source is no longer on disk."""
    try:
        digest = content_digest(Path(path).read_bytes() for path in sorted(_STAMPS_AT_IMPORT))
    except OSError:
        return None
    return None if was_upgraded() else digest
