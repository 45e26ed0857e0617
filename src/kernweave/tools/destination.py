"""The files that commands write."""

from __future__ import annotations

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from kernweave.errors import KernweaveError


def check_destination(path: Path, model: str) -> None:
    """Refuse a hopeless or harmful destination before any slow work starts."""
    if os.path.exists(path):
        if not os.path.isfile(path):
            raise KernweaveError(f"cannot write {path}: it is not a regular file")
        if os.path.exists(model) and os.path.samefile(path, model):
            raise KernweaveError(f"cannot write {path}: it is the model itself")
    elif not os.path.isdir(path.parent):
        raise KernweaveError(f"cannot write {path}: there is no folder {path.parent}")


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` only once it is whole."""
    final = Path(os.path.realpath(path))
    partial = final.with_name(f".kernweave-{secrets.token_hex(8)}.partial")
    try:
        file = partial.open("xb")
        try:
            with file:
                yield file
            os.replace(partial, final)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise KernweaveError(f"cannot write {path}: {error.strerror or error}") from None
