"""Collects the lines of one function in LLVM assembly, and the declarations that they need."""

from __future__ import annotations

from collections.abc import Sequence

from kernweave.backend.llvm_values import type_text
from kernweave.loopir.function import Type
from kernweave.machine.target import Target


class LineWriter:
    """The part of a printer that knows LLVM's syntax but none of the loop IR's instructions."""

    def __init__(self, target: Target) -> None:
        self.target, self.x86 = target, target.architecture == "x86_64"
        self.lines: list[str] = []
        self.variables: list[str] = []  # lines that reserve stack memory, ahead of all the others
        self.declarations: dict[str, None] = {}
        self.labels = 0

    def label(self) -> str:
        """Returns a new name for a basic block, a temporary or a constant."""
        self.labels += 1
        return f"b{self.labels}"

    def extern(self, symbol: str, returns: Type | None, *arguments: str) -> str:
        """Declares a function and returns the text of a call. Each argument is `type value`."""
        types = (x[: x.index(">") + 1] if x[0] == "<" else x.split()[0] for x in arguments)
        self.declarations[f"declare {type_text(returns)} @{symbol}({', '.join(types)})"] = None
        return f"call {type_text(returns)} @{symbol}({', '.join(arguments)})"

    def temporary(self, text: str) -> str:
        """Appends a line that computes `text`, and returns the name of its result."""
        result = f"%{self.label()}"
        self.lines.append(f"{result} = {text}")
        return result

    @staticmethod
    def picked(type: Type, first: str, picks: Sequence[int], second: str = "") -> str:
        """Returns the text that picks lanes from two vectors, of which `second` defaults to zeros.

        A single pick gives a scalar, and comes from `first`.
        """
        vector = type_text(type)
        if len(picks) == 1:
            return f"extractelement {vector} {first}, i32 {picks[0]}"
        numbers = f"<{len(picks)} x i32> <{', '.join(f'i32 {pick}' for pick in picks)}>"
        return f"shufflevector {vector} {first}, {vector} {second or 'zeroinitializer'}, {numbers}"
