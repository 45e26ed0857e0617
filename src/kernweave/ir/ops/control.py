"""Branches, loops and the source of randomness, all of which run between segments.

An `if` or a `loop` node yields no tensor itself; a `result` node picks each of its tensors. Its
inner graphs take its operands in order, except that an `if` keeps its condition to itself. They
may use the outer graph's symbols.

A `text` node is like those two, but has no graphs. Python runs the `step` that it names, with its
`settings`; see `contract/text_steps.py`.
"""

from __future__ import annotations

from typing import Any

from kernweave.contract.script import fresh_entropy
from kernweave.ir.graph import FLOAT32, INT64, Node
from kernweave.ir.op import Array, Kind, Op, Typed
from kernweave.ir.ops.leaves import declared_type


def _no_tensor(*operands: Node, **_: Any) -> Typed:
    return FLOAT32, ()


def _run_by_interpreter(*_: Any, **attrs: Any) -> Array:
    raise AssertionError("the interpreter runs inner graphs itself")


OPS = [
    Op("if", Kind.CONTROL, _no_tensor, _run_by_interpreter, folds=False),
    Op("loop", Kind.CONTROL, _no_tensor, _run_by_interpreter, folds=False),
    Op("text", Kind.CONTROL, _no_tensor, _run_by_interpreter, folds=False),
    Op("result", Kind.CONTROL, lambda _, **attrs: declared_type(**attrs), _run_by_interpreter),
    Op("entropy", Kind.CONTROL, lambda: (INT64, ()), lambda out: fresh_entropy(), folds=False),
]
