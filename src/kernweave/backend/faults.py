"""Collects the faults of one model's generated code, and generates the code that reports them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from kernweave.contract.abi import Frame
from kernweave.contract.faults import Cause, Fault, Part, fault_status
from kernweave.loopir.function import Value


class SizeOf(NamedTuple):
    """A part of a message that shows a symbol's value."""

    symbol: str


class ShapeOf(NamedTuple):
    """A part of a message that shows the shape of the input of this number."""

    input: int


Shown = str | Value | SizeOf | ShapeOf


class Faults:
    """`symbols` are those of the frame, in order. `origins` says where each gets its value."""

    def __init__(self, symbols: Sequence[str], origins: Mapping[str, str]) -> None:
        self.symbols, self.origins = symbols, origins
        self.words = {name: word for word, name in enumerate(symbols, Frame.SYMBOLS)}
        self.listed: list[Fault] = []
        # The words after the symbols hold any other values that a message shows.
        self.frame_words = Frame.SYMBOLS + len(symbols)

    def report(self, frame: Value, cause: Cause, *shown: Shown) -> None:
        """Makes the generated function return the status of a new fault."""
        parts: list[Part] = []
        spare = Frame.SYMBOLS + len(self.symbols)
        for part in shown:
            if isinstance(part, Value):
                frame.set_word(spare, part)
                parts.append(spare)
                spare += 1
            elif isinstance(part, SizeOf):
                parts.append(self.words[part.symbol])
            else:
                parts.append([part.input] if isinstance(part, ShapeOf) else part)
        self.frame_words = max(self.frame_words, spare)
        frame.function.give(fault_status(len(self.listed)))
        self.listed.append(Fault(cause, parts))

    def report_if(self, condition: Value, frame: Value, cause: Cause, *shown: Shown) -> None:
        with frame.function.when(condition):
            self.report(frame, cause, *shown)

    def described(self, symbols: Iterable[str]) -> list[Shown]:
        """Returns the parts of a message that give these symbols' values and origins."""
        parts: list[Shown] = []
        for name in symbols:
            parts += [", " * bool(parts) + f"{name} = ", SizeOf(name), f" ({self.origins[name]})"]
        return parts

    def lack_of_memory(self, symbols: Iterable[str]) -> list[Shown]:
        """Returns the start of a message about sizes that are too large."""
        sizes = self.described(symbols) or ["that the model has"]
        return ["not enough memory for the sizes ", *sizes]


def pass_on(status: Value) -> None:
    """Makes the generated function return a callee's status, unless that is 0."""
    with status.function.when(status.ne(0)):
        status.function.give(status)
