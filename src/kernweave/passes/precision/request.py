"""The precision that a user asks for, and the format that it gives each layer."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from kernweave.ir.graph import Node
from kernweave.support.errors import UnsupportedError

BITS = {"f32": 32, "f16": 16, "bf16": 16, "int16": 16, "bfp16": 9, "fp8": 8, "int8": 8, "int4": 4}


@dataclass(frozen=True)
class Precision:
    """The format that the user asked for, and the patterns of the layers to leave alone."""

    name: str = "f32"
    keep_float: tuple[str, ...] = ()

    @staticmethod
    def of(name: Any, keep_float: Any = None) -> Precision:
        if name is not None and name not in list(BITS):
            raise UnsupportedError(f"precision {name!r} is not one of {', '.join(BITS)}")
        patterns = [keep_float] if isinstance(keep_float, str) else keep_float or ()
        if not isinstance(patterns, Sequence) or not all(isinstance(x, str) for x in patterns):
            raise UnsupportedError(f"keep_float is a list of node names, not {keep_float!r}")
        if patterns and name in (None, "f32"):
            raise UnsupportedError("layers can be kept in float only with a narrower precision")
        return Precision(name or "f32", tuple(patterns))

    def patterns_for(self, node: Node) -> list[str]:
        """Returns the patterns that match the name or the label of one of the node's origins."""
        names = [text for x in node.origins for text in (x.name, x.label)]
        return [p for p in self.keep_float if any(x == p or fnmatchcase(x, p) for x in names)]

    def format_for(self, node: Node) -> str:
        """Returns the format that one layer is to have."""
        return "f32" if self.patterns_for(node) else self.name


FULL = Precision()
