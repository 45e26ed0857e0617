"""A routine: the steps that join the segments of one graph, which is a model, a branch or a body.

Tensors pass between the steps in numbered slots, of which the routine's inputs are the first. On a
CPU, `backend/routine.py` compiles routines. A GPU's are stored as scripts, which Python runs.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from kernweave.contract.formula_json import to_json
from kernweave.ir.graph import Measured, Node


@dataclass
class Step:
    reads: list[int]
    writes: list[int]
    frees: list[int] = field(default_factory=list, kw_only=True)  # those that it is last to read

    def details(self) -> dict[str, Any]:
        """Returns what a script says of this kind of step."""
        raise NotImplementedError


@dataclass
class Run(Step):
    """Runs a segment, whose inputs and outputs are the slots in order."""

    segment: int
    sizes: list[str]  # the symbols that it uses

    def details(self) -> dict[str, Any]:
        return {"run": self.segment, "sizes": self.sizes}


@dataclass
class Measure(Step):
    """Gives symbols their values, from the shape or the elements of one tensor."""

    symbols: list[Measured]
    source: str

    def details(self) -> dict[str, Any]:
        places = [[x.name, x.position, x.of_shape, x.is_signed] for x in self.symbols]
        return {"measure": places, "source": self.source}


class Entropy(Step):
    """Writes a random seed."""

    def details(self) -> dict[str, Any]:
        return {"entropy": True}


@dataclass
class Control(Step):
    """Runs an `if`, a `loop` or a `text` node, and writes the results that `picks` numbers."""

    node: Node
    routines: list[Routine]
    picks: list[int]

    def details(self) -> dict[str, Any]:
        node, scripts = self.node, [routine.script() for routine in self.routines]
        details = {node.op: scripts, "picks": self.picks, "source": node.where}
        if node.op == "text":
            return details | {"text": node.attrs["step"], "settings": dict(node.attrs["settings"])}
        if node.op == "if":
            return details
        empties = [
            [dtype.name, list(map(to_json, shape))] for dtype, shape in node.attrs["empties"]
        ]
        joined = node.attrs.get("joined", ())
        return details | {"carried": node.attrs["carried"], "empties": empties, "joined": joined}


@dataclass
class Routine:
    steps: list[Step]
    outputs: list[int]

    def all_steps(self) -> Iterator[Step]:
        """Yields its steps, and those of the routines within them."""
        for step in self.steps:
            yield step
            for inner in step.routines if isinstance(step, Control) else ():
                yield from inner.all_steps()

    def script(self) -> dict[str, Any]:
        """Returns the routine as the JSON that `contract/script.py` runs."""
        steps = [
            {**step.details(), "reads": step.reads, "writes": step.writes, "frees": step.frees}
            for step in self.steps
        ]
        return {"steps": steps, "outputs": self.outputs}
