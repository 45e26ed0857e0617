"""Cuts a graph into segments, and writes the routine that joins them.

A segment is a part of the graph that is optimised, fused and planned by itself. It ends where a
size is read from data or control flow begins. It computes only what is needed at that point, so
that everything else stays free to fuse with later work.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from kernweave.contract.layouts import Layout
from kernweave.contract.script import SIZES
from kernweave.contract.signature import Requirement, Signature, ValueSymbol
from kernweave.contract.symbolic import symbols_of
from kernweave.ir.builder import Builder
from kernweave.ir.control import (
    all_symbols,
    has_inner_graphs,
    live_nodes,
    required_symbols,
    symbols_in,
)
from kernweave.ir.graph import INT64, Graph, Measured, Node, ancestors
from kernweave.ir.op import Kind
from kernweave.ir.registry import op_of
from kernweave.ir.routines import Control, Entropy, Measure, Routine, Run, Step


@dataclass(frozen=True)
class Split:
    """A model as segments, and the routine that joins them."""

    signature: Signature  # with the requirements that the inputs alone decide
    routine: Routine
    segments: list[Graph]
    layout: Layout | None
    input_layout: Layout | None

    @property
    def is_random(self) -> bool:
        return any(isinstance(step, Entropy) for step in self.routine.all_steps())

    @property
    def has_text_steps(self) -> bool:
        return any(isinstance(x, Control) and x.node.op == "text" for x in self.routine.all_steps())

    @cached_property
    def origins(self) -> dict[str, str]:
        """Says where each of the model's symbols gets its value, in the order of the frame."""
        origins = dict(self.signature.origins)
        for step in self.routine.all_steps():
            for symbol in step.symbols if isinstance(step, Measure) else ():
                source = symbol.node.where
                origins.setdefault(symbol.name, f"from {source}" if source else "known at run time")
        return origins


def is_worth_storing(node: Node) -> bool:
    return not node.static and op_of(node).kind not in (Kind.VIEW, Kind.GENERATED)


class _RoutineWriter:
    """Writes the routine of one graph: the main one, a branch or a loop body."""

    def __init__(self, graph: Graph, segments: list[Graph]) -> None:
        self._graph, self._segments = graph, segments
        self._nodes, measured = live_nodes(graph)
        self._measured: dict[Node, list[str]] = defaultdict(list)
        for name in measured:
            self._measured[graph.measured[name].node].append(name)
        self._slots = {node: number for number, node in enumerate(graph.inputs.values())}
        self._steps: list[Step] = []
        # The number of segments that have to end before a node can be computed or a symbol used.
        self._level: dict[Node, int] = {}
        self._known_from: dict[str, int] = defaultdict(int)
        # A branch or loop waits until the requirements before it are checked. With sizes that
        # break one of them, a loop might never end.
        required, checked_from = required_symbols(graph), 0
        for node in self._nodes:
            if node.op == "result":
                level = self._level[node.inputs[0]] + 1
            else:
                least = checked_from if has_inner_graphs(node) else 0
                level = max([least, *map(self._level.__getitem__, node.inputs)])
            self._level[node] = level = max(
                [level, *(self._known_from[x] for x in symbols_in(node))]
            )
            for name in self._measured.get(node, ()):
                self._known_from[name] = level + (node.op not in ("result", "input"))
                if name in required:
                    checked_from = max(checked_from, self._known_from[name])

    def _slot(self, node: Node) -> int:
        return self._slots.setdefault(node, len(self._slots))

    def _segment(
        self, roots: Iterable[Node], later: Sequence[Node], rules: list[Requirement]
    ) -> None:
        """Adds a segment that computes `roots` and checks `rules`.

        It also stores whichever of its intermediate results the `later` nodes need.
        """
        held = self._slots
        roots = [node for node in dict.fromkeys(roots) if node not in held]
        if not roots and not rules:
            return
        needed = ancestors(roots, held.__contains__)
        storable = {node for node in needed if node not in held and is_worth_storing(node)}
        wanted = ancestors(later, lambda node: node in held or node in storable or node in roots)
        results = list(dict.fromkeys([*roots, *(node for node in wanted if node in storable)]))
        b, new, reads = Builder(), {}, [node for node in needed if node in held]
        for node in needed:
            b.origins = node.origins
            if node in held:
                new[node] = b.input(str(held[node]), node.dtype, node.shape)
            else:
                new[node] = b.emit(node.op, *(new[x] for x in node.inputs), **node.attrs)
        outputs = {str(self._slot(node)): new[node] for node in results}
        graph = Graph(b.inputs, outputs, tuple(rules), narrow_origins=self._graph.narrow_origins)
        names = sorted(all_symbols(graph))
        b.input(SIZES, INT64, (len(names),))
        values = tuple(ValueSymbol(name, SIZES, place) for place, name in enumerate(names))
        self._segments.append(replace(graph, value_symbols=values))
        read, written = ([held[x] for x in nodes] for nodes in (reads, results))
        self._steps.append(Run(read, written, len(self._segments) - 1, names))

    def _measure(self, node: Node) -> None:
        """Adds a step that reads sizes from the node's tensor, if any come from it."""
        if symbols := [self._graph.measured[name] for name in self._measured.get(node, ())]:
            self._steps.append(Measure([self._slots[node]], [], symbols, node.where))

    def _control(self, node: Node) -> None:
        """Adds a step for a branch or a loop, with the routines of its inner graphs."""
        routines = [_RoutineWriter(x, self._segments).write() for x in node.attrs["graphs"]]
        results = [x for x in self._nodes if x.op == "result" and x.inputs[0] is node]
        reads, writes = [self._slots[x] for x in node.inputs], list(map(self._slot, results))
        picks = [x.attrs["number"] for x in results]
        self._steps.append(Control(reads, writes, node, routines, picks))
        for result in results:
            self._measure(result)

    def _measure_inputs(self) -> None:
        """Adds the steps that need no segment: sizes of the inputs, and random seeds."""
        graph = self._graph
        for node in graph.inputs.values():
            self._measure(node)
        for symbol in graph.value_symbols:
            node = graph.inputs[symbol.input]
            value = Measured(symbol.name, node, symbol.position, of_shape=False, is_signed=True)
            self._steps.append(Measure([self._slots[node]], [], [value], symbol.input))
        for node in (x for x in self._nodes if x.op == "entropy"):
            self._steps.append(Entropy([], [self._slot(node)]))

    def _note_last_uses(self, outputs: list[int]) -> None:
        """Tells each step which slots it may free, because no later step reads them."""
        needed = set(outputs)
        for step in reversed(self._steps):
            step.frees = [slot for slot in dict.fromkeys(step.reads) if slot not in needed]
            needed.update(step.reads)

    def write(self, checked: Sequence[Requirement] = ()) -> Routine:
        """Returns the routine. `checked` are the requirements that the caller checks itself."""
        graph, level = self._graph, self._level
        self._measure_inputs()
        due: dict[int, list[Requirement]] = defaultdict(list)
        for rule in (x for x in graph.requirements if x not in checked):
            known_from = (self._known_from[x.name] for x in symbols_of(rule.gap))
            due[max(known_from, default=0)].append(rule)
        ends = [x for x in self._nodes if has_inner_graphs(x) or x in self._measured]
        ends = [x for x in ends if x.op not in ("result", "input")]
        last = max((level[x] + 1 for x in ends), default=0)
        for now in range(last):
            ending = [x for x in ends if level[x] == now]
            roots = [y for x in ending for y in (x.inputs if has_inner_graphs(x) else [x])]
            later = [*(x for x in ends if level[x] > now), *graph.results]
            self._segment(roots, later, due[now])
            for node in ending:
                (self._control if has_inner_graphs(node) else self._measure)(node)
        self._segment(graph.results, [], due[last])
        outputs = [self._slots[node] for node in graph.results]
        self._note_last_uses(outputs)
        return Routine(self._steps, outputs)


def split(graph: Graph) -> Split:
    assert not graph.updates and not graph.placeholders
    signature, segments = graph.signature.before_running(), list[Graph]()
    routine = _RoutineWriter(graph, segments).write(signature.requirements)
    return Split(signature, routine, segments, graph.layout, graph.input_layout)
