"""The ways in which generated code can refuse a call, and the messages that explain them.

Generated code only returns a fault's number, and leaves the values that it concerns in the call's
frame. The manifest holds each fault's message as a list of parts, which Python and the export to C
both join.
"""

from __future__ import annotations

import enum
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from kernweave.support.errors import InputError, SizeError


class Cause(enum.IntEnum):
    SHAPE = 0  # an input has the wrong rank or a wrong fixed size
    SIZES = 1  # the open sizes do not go together
    DATA = 2  # the data gives a negative size, or results that cannot be stacked
    INDEX = 3
    MEMORY = 4


# A text, the number of a word in the frame, or `[n]` for the shape of input number n.
Part: TypeAlias = str | int | list[int]


class Fault(NamedTuple):
    cause: Cause
    parts: Sequence[Part]


def fault_status(number: int) -> int:
    """Returns what generated code returns for the fault of this number, and the reverse."""
    return -1 - number


def fault_error(fault: Fault, frame: Sequence[int], shapes: Sequence[Sequence[int]]) -> InputError:
    """Returns the error for a fault, given the call's frame and its inputs' shapes."""

    def text(part: Part) -> str:
        if isinstance(part, str):
            return part
        return str(frame[part] if isinstance(part, int) else list(shapes[part[0]]))

    cause, parts = fault
    kind = SizeError if cause in (Cause.SHAPE, Cause.SIZES) else InputError
    return kind("".join(map(text, parts)))
