"""The check on indices that come from tensors."""

from __future__ import annotations

from kernweave.ir.decoding import Array


class IndexOutOfRange(Exception):
    """Raised by `gather` and `scatter` with the index and the size of its axis."""


def check_range(index: Array, size: int) -> None:
    wrong = index[(index < -size) | (index >= size)]
    if wrong.size:
        raise IndexOutOfRange(int(wrong.flat[0]), size)
