"""What the frontends' branches and loops have in common."""

from __future__ import annotations

from kernweave.ir.builder import Builder
from kernweave.ir.graph import Node


def keep_running(b: Builder, witness: Node) -> None:
    """Makes a control node run even if nothing but its results' shapes is used.

    Those shapes hold only if the requirements of its inner graphs do, which it checks when it runs.
    The `witness` is a result of the node that is never negative.
    """
    (value,) = b.measured(witness, signed=True)
    b.require(value, ">=", 0, "a branch or loop has not run")
