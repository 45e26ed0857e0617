"""Converts a graph's nodes in order, and forks where one reads a tensor whose rank is a choice.

A fork has an arm for each rank. The nodes that depend on the tensor are converted in every arm, so
that they can fuse there, until nothing that is still to be read differs between the arms. A node
that needs another choice waits for a later fork. So forks follow one another and do not nest, and
the code grows in proportion to the model.
"""

from __future__ import annotations

import math
from collections import Counter, deque
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from typing import NamedTuple

import onnx

from kernweave.frontends.onnx.branches import Arm, common_outside, joined
from kernweave.frontends.onnx.scope import Scope, inspected_inputs
from kernweave.frontends.onnx.subgraphs import Subgraph
from kernweave.frontends.onnx.values import (
    MOST_COMBINATIONS,
    MOST_RANKS,
    Choice,
    Reshaped,
    Value,
    rule_out,
)
from kernweave.frontends.onnx.wiring import kind_of, reads_of
from kernweave.ir.graph import Node
from kernweave.support.errors import KernweaveError, ModelError, UnsupportedError

# The input whose length is the rank of the result.
_SHAPE_INPUTS = {"ConstantOfShape": 0, "Expand": 1, "Reshape": 1}


class _Waiting(NamedTuple):
    node: onnx.NodeProto
    reads: list[str]


class _Queue:
    """The nodes that are still to be converted, and how often they read each name."""

    def __init__(self, nodes: Iterable[onnx.NodeProto]) -> None:
        self.nodes: deque[_Waiting] = deque()
        self.reads: Counter[str] = Counter()
        self.put_back([_Waiting(node, reads_of(node)) for node in nodes])

    def take(self) -> _Waiting:
        self.reads.subtract(self.nodes[0].reads)
        return self.nodes.popleft()

    def put_back(self, nodes: Sequence[_Waiting]) -> None:
        self.nodes.extendleft(reversed(nodes))
        self.reads.update(name for x in nodes for name in x.reads)


def _choices(scope: Scope, names: Iterable[str]) -> dict[str, Choice]:
    return {name: x for name in names if (x := scope.choice_named(name))}


def _open_shape(scope: Scope, node: onnx.NodeProto) -> tuple[str, Choice] | None:
    """Returns the shape that a node takes, if branches have given it one of several lengths."""
    position = _SHAPE_INPUTS.get(kind_of(node), len(node.input))
    for name in node.input[position : position + 1]:
        if isinstance(shape := scope.values.get(name), Node) and shape.rank == 1:
            lengths = sorted(n for n in scope.values_of(shape.size) or () if n >= 0)
            if 1 < len(lengths) <= MOST_RANKS:
                return name, Choice(shape.size, {n: Reshaped(shape, (n,)) for n in lengths})
    return None


def _needs_fork(scope: Scope, node: onnx.NodeProto) -> bool:
    return bool(_choices(scope, inspected_inputs(node)) or _open_shape(scope, node))


def _structure(value: Value) -> Hashable:
    if isinstance(value, list):
        return tuple(x.rank for x in value)
    return value.rank if isinstance(value, Node) else type(value).__name__


def _differ(values: Sequence[Value]) -> bool:
    """Returns whether later nodes could tell the arms' values apart while compiling."""
    if any(isinstance(x, Choice) for x in values):
        return False
    is_known = any(isinstance(x, Node) and (x.static or x.op == "sizes") for x in values)
    return is_known or len(set(map(_structure, values))) > 1


class _Fork:
    def __init__(self, scope: Scope, name: str, choice: Choice) -> None:
        self._scope, self._name, self._choice = scope, name, choice
        captured: dict[Node, str] = {}
        self._arms = {n: Subgraph(scope, captured, {choice.which: n}) for n in choice.options}
        self._inside: dict[str, None] = {}  # the names that only the arms define
        self._differing = {name}

    def _rule_out(self, number: int, error: KernweaveError) -> None:
        """Drops an arm. A call that would have taken it fails with this error instead."""
        scope, option = self._scope, self._choice.options[number]
        fact = f"has shape {list(option.shape)}" if isinstance(option, Reshaped) else "is no tensor"
        reason = f"{self._name!r} {fact} in this call, with which the model cannot run ({error})"
        rule_out(scope.b, self._choice.which, number, reason)
        for name, x in scope.values.items():
            if isinstance(x, Choice) and x.which == self._choice.which:
                scope.values[name] = x.without(scope.b, number)
        del self._arms[number]

    def _convert(self, node: onnx.NodeProto) -> None:
        """Converts a node in each arm, and drops the arms in which that fails."""
        failures: dict[int, KernweaveError] = {}
        for number, arm in self._arms.items():
            try:
                convert_all(arm.scope, [node], node.output, arm.scope.step)
            except (ModelError, UnsupportedError) as error:
                failures[number] = error
        if len(failures) == len(self._arms):  # One is kept, to fail again outside the fork.
            del failures[min(failures, key=lambda n: isinstance(failures[n], ModelError))]
        for number, failure in failures.items():
            self._scope.count_graph()  # A limit that was reached is not put off until the call.
            self._rule_out(number, failure)

    def _note_outputs(self, node: onnx.NodeProto) -> None:
        for name in filter(None, node.output):
            values = [arm.scope[name] for arm in self._arms.values()]
            if common := common_outside(list(self._arms.values()), values):
                self._scope.values[name] = common
                continue
            self._inside[name] = None
            if _differ(values):
                self._differing.add(name)

    def run(
        self, queue: _Queue, outputs: Collection[str], step: Callable[[onnx.NodeProto], None]
    ) -> None:
        """Converts the first node and those that belong with it. `step` converts others."""
        scope, which = self._scope, self._choice.which
        met: list[_Waiting] = []
        postponed: list[_Waiting] = []
        unready: set[str] = set()
        while any(queue.reads[name] for name in self._differing):
            node, reads = waiting = queue.take()
            tied = {name for name, x in _choices(scope, reads).items() if x.which == which}
            belongs = bool(tied) or not self._inside.keys().isdisjoint(reads)
            scopes = [arm.scope for arm in self._arms.values()] if belongs else [scope]
            if met and (not unready.isdisjoint(reads) or any(_needs_fork(x, node) for x in scopes)):
                met.append(waiting)
                postponed.append(waiting)
                unready.update(node.output)
            elif belongs:
                met.append(waiting)
                self._differing |= tied
                self._convert(node)
                if len(self._arms) == 1:  # The rank is settled, so no fork is needed after all.
                    return queue.put_back(met)
                self._note_outputs(node)
            else:
                step(node)
        queue.put_back(postponed)
        names = [name for name in self._inside if queue.reads[name] or name in outputs]
        arms = {n: Arm(x, [x.scope[name] for name in names]) for n, x in self._arms.items()}
        return scope.values.update(zip(names, joined(scope, which, arms), strict=True))


def convert_all(
    scope: Scope,
    nodes: Iterable[onnx.NodeProto],
    outputs: Collection[str],
    step: Callable[[onnx.NodeProto], None],
) -> None:
    """Defines the named outputs in the scope. `step` converts a node that needs no fork."""
    queue = _Queue(nodes)
    while queue.nodes:
        node = queue.nodes[0].node
        choices = _choices(scope, inspected_inputs(node))
        counts = {x.which: len(x.options) for x in choices.values()}
        if choices and math.prod(counts.values()) <= MOST_COMBINATIONS:
            with scope.attributed_to(node):
                _Fork(scope, *next(iter(choices.items()))).run(queue, outputs, step)
        elif found := _open_shape(scope, node):
            name, choice = found
            shape, scope.values[name] = scope.values[name], choice
            with scope.attributed_to(node):
                _Fork(scope, name, choice).run(queue, outputs, step)
            if scope.choice_named(name):  # Outside the fork, it is a plain vector again.
                scope.values[name] = shape
        else:
            step(queue.take().node)
