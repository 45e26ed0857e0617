"""Keeps Python's garbage collector from walking a compile's objects again and again."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import contextmanager

# Objects that may be made between two collections. Python's default is 700 or 2,000.
_RARE = 1_000_000


@contextmanager
def rare_collections() -> Iterator[None]:
    """Raises the collector's threshold for a while. Nearly all that a compile makes stays alive.

    Of several blocks that overlap, the first one decides when the old threshold returns.
    """
    usual = gc.get_threshold()[0]
    if not 0 < usual < _RARE:
        yield
        return
    gc.set_threshold(_RARE)
    try:
        yield
    finally:
        if gc.get_threshold()[0] == _RARE:  # or else the program has chosen another meanwhile
            gc.set_threshold(usual)
