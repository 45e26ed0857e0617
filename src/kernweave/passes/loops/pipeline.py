"""Takes each loop of a model through the steps that make its turns cheaper, inner loops first."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from itertools import count

from kernweave.ir.builder import Builder
from kernweave.ir.control import live_nodes
from kernweave.ir.graph import Graph, Node
from kernweave.machine.target import Target
from kernweave.passes.loops.batching import with_products_batched
from kernweave.passes.loops.hoisting import with_invariants_hoisted
from kernweave.passes.loops.loop import Loop, copy_nodes, rebuilt
from kernweave.passes.loops.pruning import pruned, unchanged_states, with_constants_inside


def _has_loops(graph: Graph) -> bool:
    return any(
        node.op == "loop" or any(map(_has_loops, node.attrs.get("graphs", ())))
        for node in live_nodes(graph)[0]
    )


class _Rewriter:
    def __init__(self, target: Target) -> None:
        self._prefixes: Iterator[str] = (f"$loop{number}." for number in count())
        # Python runs a GPU's branches, which would cost more than they save.
        self._steps = () if target.is_gpu else (with_products_batched, with_invariants_hoisted)

    def graph(self, graph: Graph) -> Graph:
        if not _has_loops(graph):
            return graph
        b, nodes, new = Builder(), live_nodes(graph)[0], dict[Node, Node]()
        results: dict[Node, dict[int, Node]] = defaultdict(dict)
        for node in (x for x in nodes if x.op == "result"):
            results[node.inputs[0]][node.attrs["number"]] = node
        copy_nodes(b, graph.inputs.values(), new)
        for node in nodes:
            b.origins = node.origins
            if node.op == "loop":
                loop = Loop.of(node, [new[x] for x in node.inputs], node.attrs["graphs"][0])
                new |= self._loop(b, loop, results[node])
            elif node.op == "if":
                graphs = tuple(map(self.graph, node.attrs["graphs"]))
                new[node] = b.emit("if", *(new[x] for x in node.inputs), graphs=graphs)
            else:
                copy_nodes(b, [node], new)
        return rebuilt(graph, b, new, [new[x] for x in graph.inputs.values()])

    def _loop(self, b: Builder, loop: Loop, results: dict[int, Node]) -> dict[Node, Node]:
        """Builds the loop, and returns the counterparts of its results."""
        unchanged = unchanged_states(loop)
        if results.keys() <= unchanged.keys():  # The loop must stay, since it may fail or not end.
            del unchanged[min(results)]
        new = {x: unchanged[number] for number, x in results.items() if number in unchanged}
        loop, numbers = pruned(loop, results.keys() - unchanged.keys(), unchanged)
        loop, states = with_constants_inside(loop), len(loop.initial)
        loop = replace(loop, body=self.graph(loop.body))
        for step in self._steps:
            loop = step(b, loop, next(self._prefixes))
        node, added = loop.emit(b), len(loop.initial) - states
        for place, number in enumerate(numbers):
            if old := results.get(number):
                attrs = old.attrs | {"number": place + added * (place >= states)}
                new[old] = b.emit("result", node, **attrs)
        return new


def optimise_loops(graph: Graph, target: Target) -> Graph:
    return _Rewriter(target).graph(graph)
