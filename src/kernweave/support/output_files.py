"""Writes a file so that a failure never leaves half of it behind."""

from __future__ import annotations

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO

from kernweave.support.errors import ArtifactError

PARTIAL = ".partial"  # ends the name of a file that is being written, or whose writer was killed


class WriteError(ArtifactError):
    """The file system refused a write."""


@contextmanager
def atomic_write(
    path: Path, is_private: bool = False, is_synced: bool = True
) -> Iterator[BinaryIO]:
    """Opens a new file that replaces `path` only once it is whole.

    The new file inherits the permissions of the one that it replaces. A private file is instead
    readable by this user alone. Only a file that is synced to disk is sure to outlast a power cut.
    """
    temporary = path.parent / f".{os.urandom(16).hex()}{PARTIAL}"
    opener = partial(os.open, mode=0o600 if is_private else 0o666)
    try:
        with open(temporary, "x+b", opener=opener) as file:
            if not is_private:
                with suppress(OSError):
                    os.chmod(temporary, stat.S_IMODE(os.stat(path).st_mode))
            yield file
            file.flush()
            if is_synced:
                os.fsync(file.fileno())
        os.replace(temporary, path)
    except OSError as error:
        raise WriteError(f"{path}: cannot write it: {error.strerror}") from None
    finally:
        if os.path.exists(temporary):
            temporary.unlink()
