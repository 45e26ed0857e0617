"""How a pass asks for a choice that the tuner may search, and a tuning table may override.

This is for passes what knobs are for generators. A pass gives its default and the values that are
legal, and has to be right with each of them.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Protocol

from kernweave.ir.graph import Node


class Choose(Protocol):
    def __call__(self, name: str, default: int, options: Iterable[int], *layer: Node) -> int:
        """Returns the default or one of the options, for the nodes that the choice concerns.

        Layers with equal ops and shapes get the same answer. The options are read only if there is
        a table or a tuner, so a generator expression can hold a costly test.
        """


def by_default(name: str, default: int, options: Iterable[int], *layer: Node) -> int:
    return default
