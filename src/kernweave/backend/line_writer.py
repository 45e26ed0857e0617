"""Collects the lines of one function in LLVM assembly, and the declarations that they need."""

from __future__ import annotations

from collections.abc import Sequence

from kernweave.backend.llvm_values import type_text
from kernweave.loopir.function import Type
from kernweave.machine.target import Target


class LineWriter:
    def __init__(self, target: Target) -> None:
        self.target, self.x86 = target, target.architecture == "x86_64"
        self.lines: list[str] = []
        self.declarations: dict[str, None] = {}
        self.labels = 0

    def label(self) -> str:
        self.labels += 1
        return f"b{self.labels}"

    def extern(self, symbol: str, returns: Type | None, *arguments: str) -> str:
        """A call, given each argument as `type value`."""
        types = (x[: x.index(">") + 1] if x[0] == "<" else x.split()[0] for x in arguments)
        self.declarations[f"declare {type_text(returns)} @{symbol}({', '.join(types)})"] = None
        return f"call {type_text(returns)} @{symbol}({', '.join(arguments)})"

    def temporary(self, text: str) -> str:
        result = f"%{self.label()}"
        self.lines.append(f"{result} = {text}")
        return result

    @staticmethod
    def picked(type: Type, first: str, picks: Sequence[int], second: str = "") -> str:
        """Lanes of two vectors, the second being zeros by default. One lane is a scalar."""
        vector = type_text(type)
        if len(picks) == 1:
            return f"extractelement {vector} {first}, i32 {picks[0]}"
        numbers = f"<{len(picks)} x i32> <{', '.join(f'i32 {pick}' for pick in picks)}>"
        return f"shufflevector {vector} {first}, {vector} {second or 'zeroinitializer'}, {numbers}"
