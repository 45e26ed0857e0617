"""The parts that a reply consists of, and what reads and constrains its tokens."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple, Protocol

import numpy as np


class Part(NamedTuple):
    """A piece of a reply. The text of a `call` is a tool's whole name, and begins a new call.

    The `arguments` that follow a call add up to a JSON object, unless the reply is cut short.
    """

    kind: Literal["answer", "reasoning", "call", "arguments"]
    text: str


# Takes more tokens, and whether they are the reply's last. Returns the parts that they complete.
# The stop token that ends a reply is not passed to it.
Reader = Callable[[Sequence[int], bool], list[Part]]


class Constraint(Protocol):
    """Restricts one reply to a grammar. It allows only stop tokens once the grammar is finished."""

    def restrict(self, logits: np.ndarray) -> None:
        """Sets the float32 logits of the tokens that may not come next to minus infinity."""

    def accept(self, token: int) -> None:
        """Moves past the token that was chosen, unless that is a stop token."""
