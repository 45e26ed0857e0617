"""A loop taken apart, and the means to build a graph with control flow again."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace

from kernweave.contract.symbolic import Shape
from kernweave.ir.builder import Builder
from kernweave.ir.control import live_nodes, symbols_in
from kernweave.ir.graph import DType, Graph, Node
from kernweave.ir.op import Kind
from kernweave.ir.origin import Origin
from kernweave.ir.registry import op_of


def copy_nodes(b: Builder, nodes: Iterable[Node], new: dict[Node, Node]) -> None:
    """Adds a counterpart to `new` for each of the nodes that has none. Producers come first."""
    for node in nodes:
        if node not in new:
            with b.attributed_to(node.origins):
                new[node] = b.emit(node.op, *(new[x] for x in node.inputs), **node.attrs)


def rebuilt(graph: Graph, b: Builder, new: Mapping[Node, Node], inputs: Iterable[Node]) -> Graph:
    """Returns the graph with other inputs, and with the counterparts of its other nodes."""
    measured = {n: replace(x, node=new[x.node]) for n, x in graph.measured.items() if x.node in new}
    return replace(
        graph,
        inputs={x.attrs["name"]: x for x in inputs},
        outputs={name: new[x] for name, x in graph.outputs.items()},
        measured=measured | b.measurements,
    )


@dataclass(frozen=True)
class Loop:
    """The operands and attributes of a `loop` node. `contract/looping.py` gives their meaning."""

    most: Node
    going: Node
    initial: list[Node]  # the first value of each state
    fixed: list[Node]
    body: Graph
    empties: tuple[tuple[DType, Shape], ...]
    joined: tuple[int, ...]
    origins: tuple[Origin, ...]

    @staticmethod
    def of(node: Node, operands: list[Node], body: Graph) -> Loop:
        (most, going, *rest), carried = operands, node.attrs["carried"]
        stacks = node.attrs["empties"], node.attrs.get("joined", ())
        return Loop(most, going, rest[:carried], rest[carried:], body, *stacks, node.origins)

    def emit(self, b: Builder) -> Node:
        return b.emit(
            "loop",
            *(self.most, self.going, *self.initial, *self.fixed),
            graphs=(self.body,),
            carried=len(self.initial),
            empties=self.empties,
            joined=self.joined,
        )

    @property
    def inputs(self) -> list[Node]:
        """The body's inputs: the turn's number, the condition, the states and the fixed values."""
        return list(self.body.inputs.values())

    @property
    def states(self) -> dict[Node, Node]:
        """The body's input for each state, with the value that it has in the next turn."""
        return dict(
            zip(self.inputs[2 : 2 + len(self.initial)], self.body.results[1:], strict=False)
        )

    @property
    def fixed_inputs(self) -> list[Node]:
        return self.inputs[2 + len(self.initial) :]

    def closure(self, seeds: Iterable[Node], admits: Callable[[Node], bool]) -> set[Node]:
        """Returns the seeds, and the nodes that `admits` and that are computed from such alone.

        It leaves out random seeds, inner branches and loops, and all that has a size which the body
        measures.
        """
        found, own = set(seeds), {*self.body.measured, *(x.name for x in self.body.value_symbols)}
        for node in live_nodes(self.body)[0]:
            is_plain = node.op != "input" and op_of(node).kind is not Kind.CONTROL
            if is_plain and found.issuperset(node.inputs) and admits(node):
                found.add(node)
            if node in found and not own.isdisjoint(symbols_in(node)):
                found.remove(node)
        return found

    def invariants(self) -> set[Node]:
        """Returns the nodes of the body that have the same value in every turn."""
        return self.closure(self.fixed_inputs, lambda _: True)
