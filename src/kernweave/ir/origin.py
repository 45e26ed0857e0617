"""Records which part of the user's model a node of the graph came from."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple


class Origin(NamedTuple):
    """A node, module or input of the user's model. Errors, profiles and `keep_float` name it."""

    name: str  # what the model calls it
    kind: str  # its operator, such as "MatMul", or "" if it is not an operator
    label: str  # how messages and reports refer to it

    @staticmethod
    def node(kind: str, name: str) -> Origin:
        return Origin(name, kind, f"{kind} node {name!r}")

    @staticmethod
    def part(name: str) -> Origin:
        """Returns the origin for something other than an operator, such as a module."""
        return Origin(name, "", name)


def joined_labels(origins: Iterable[Origin]) -> str:
    return ", ".join(origin.label for origin in origins)
