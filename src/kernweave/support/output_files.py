"""Writes a file so that a failure never leaves half of it behind."""

from __future__ import annotations

import os
import shutil
import uuid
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
def atomic_write(path: Path, is_private_copy: bool = False) -> Iterator[BinaryIO]:
    """Opens a new file that replaces `path` only once it is whole.

    The new file inherits the permissions of the one that it replaces. A private copy is instead
    readable by this user alone, and is not synced to disk, since it need not outlast a power cut.
    """
    temporary = path.parent / f".{uuid.uuid4().hex}{PARTIAL}"
    opener = partial(os.open, mode=0o600 if is_private_copy else 0o666)
    try:
        with open(temporary, "x+b", opener=opener) as file:
            if not is_private_copy:
                with suppress(OSError):
                    shutil.copymode(path, temporary)
            yield file
            file.flush()
            if not is_private_copy:
                os.fsync(file.fileno())
        os.replace(temporary, path)
    except OSError as error:
        raise WriteError(f"{path}: cannot write it: {error.strerror}") from None
    finally:
        if os.path.exists(temporary):
            temporary.unlink()
