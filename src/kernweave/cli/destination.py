"""Checks on the files that commands are asked to write."""

from __future__ import annotations

import os
from pathlib import Path

from kernweave.support.errors import KernweaveError


def check_destination(path: Path, model: str) -> None:
    """Refuses a path that cannot be written, or that is the model, before any slow work starts."""
    if os.path.exists(path):
        if not os.path.isfile(path):
            raise KernweaveError(f"cannot write {path}: it is not a regular file")
        if os.path.exists(model) and os.path.samefile(path, model):
            raise KernweaveError(f"cannot write {path}: it is the model itself")
    elif not os.path.isdir(path.parent):
        raise KernweaveError(f"cannot write {path}: there is no folder {path.parent}")
