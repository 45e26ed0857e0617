"""Lets one turn of a loop compute tensors that later turns use.

The work goes into a branch at the start of the body, and its results are carried on as states. So
a loop of no turns does none of it, and the body's requirements are checked before it. The states
are vectors, which are empty until the first turn.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import numpy as np

from kernweave.ir.builder import Builder
from kernweave.ir.control import live_nodes, numbered
from kernweave.ir.graph import Graph, Node, ancestors
from kernweave.ir.segments import is_worth_storing
from kernweave.passes.loops.loop import Loop, copy_nodes, rebuilt


def frontier(loop: Loop, moved: set[Node], is_kept: Callable[[Node], bool]) -> list[Node]:
    """Returns the last of the `moved` nodes that `is_kept` accepts, from which the body goes on."""
    nodes, measured = live_nodes(loop.body)
    roots = [*loop.body.results, *(loop.body.measured[name].node for name in measured)]

    def ends(node: Node) -> bool:
        return node in moved and is_kept(node)

    reached = set(ancestors(roots, ends))
    return [node for node in nodes if node in reached and ends(node)]


class Keeper:
    """Builds a loop's body again, with a branch whose results it keeps for later turns.

    `b` builds the body, and `branch` the branch. `prefix` must be unique within the model.
    """

    def __init__(self, loop: Loop, prefix: str) -> None:
        self._loop, self.b, self.branch = loop, Builder(prefix), Builder()
        self.b.origins = self.branch.origins = loop.origins
        self._new: dict[Node, Node] = {}
        self._given: dict[Node, Node] = {}  # the branch's input for each of its operands
        copy_nodes(self.b, loop.inputs, self._new)

    def in_body(self, old: Node) -> Node:
        """Returns the new body's counterpart of a node of the old body."""
        copy_nodes(self.b, ancestors([old], self._new.__contains__), self._new)
        return self._new[old]

    def passed(self, x: Node) -> Node:
        """Returns a node of the new body as the branch sees it."""
        nodes = ancestors([x], is_worth_storing)
        for node in filter(is_worth_storing, nodes):
            if node not in self._given:
                self._given[node] = self.branch.input(str(len(self._given)), node.dtype, node.shape)
        new = dict(self._given)
        copy_nodes(self.branch, nodes, new)
        return new[x]

    def finish(
        self,
        outer: Builder,
        due: Node,
        kept: dict[Node, Node],
        use: Callable[[Node], Node] = lambda x: x,
    ) -> Loop:
        """Returns the loop, whose branch runs in the turns in which `due` holds, as in the first.

        `kept` has a result of the branch for some old nodes. `use` makes their values from those.
        """
        b, loop = self.b, self._loop
        states = [
            b.arriving("input", name=f"{b.prefix}kept{n}", dtype=x.dtype, shape=[None])
            for n, x in enumerate(kept.values())
        ]
        operands, idle = [*self._given, *states], Builder()
        flat = [self.branch.reshape(x, (x.size,)) for x in kept.values()]
        graphs = (
            self._inner(self.branch, operands, lambda _: flat),
            self._inner(idle, operands, lambda inputs: inputs[len(self._given) :]),
        )
        choice = b.emit("if", due, *operands, graphs=graphs)
        results = [
            b.emit("result", choice, number=n, dtype=x.dtype, shape=x.shape)
            for n, x in enumerate(flat)
        ]
        new = {x: self._new[x] for x in loop.inputs}
        for (old, x), result in zip(kept.items(), results, strict=True):
            with b.attributed_to(old.origins):
                new[old] = use(b.reshape(result, x.shape))
        copy_nodes(b, live_nodes(loop.body)[0], new)
        count, inputs = len(loop.initial), [new[x] for x in loop.inputs]
        body = rebuilt(loop.body, b, new, [*inputs[: 2 + count], *states, *inputs[2 + count :]])
        outputs = numbered([*body.results[: 1 + count], *results, *body.results[1 + count :]])
        initial = [*loop.initial, *(outer.constant(np.zeros(0, x.dtype)) for x in states)]
        return replace(loop, initial=initial, body=replace(body, outputs=outputs))

    def _inner(
        self, b: Builder, operands: Sequence[Node], results: Callable[[list[Node]], Iterable[Node]]
    ) -> Graph:
        inputs = [b.input(str(n), x.dtype, x.shape) for n, x in enumerate(operands)]
        narrow_origins = self._loop.body.narrow_origins
        return Graph(b.inputs, numbered(results(inputs)), narrow_origins=narrow_origins)
