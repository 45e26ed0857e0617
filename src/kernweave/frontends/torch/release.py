"""Refuses a PyTorch whose internals are older than those that this frontend relies on."""

from __future__ import annotations

import re

import torch

from kernweave.support.errors import UnsupportedError

OLDEST = (2, 13)


def check_release() -> None:
    version, oldest = str(torch.__version__), "{}.{}".format(*OLDEST)
    if tuple(map(int, re.findall(r"\d+", version)[:2])) < OLDEST:
        raise UnsupportedError(
            f"PyTorch {version} is too old: Kernweave needs {oldest} or later, "
            f"which `pip install 'torch>={oldest}'` installs"
        )
