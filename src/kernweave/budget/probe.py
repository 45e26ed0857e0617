"""A build in which each call says which layers are narrowed, so that one compile measures them all.

It computes each layer both ways and selects one result. The switch is a range of layers' numbers.
It travels as two of the call's sizes, because those reach every segment of a model.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from kernweave.backend.emit import write_programs
from kernweave.budget.layers import Layer
from kernweave.contract.signature import ValueSymbol
from kernweave.contract.symbolic import Symbol
from kernweave.driver.pipeline import Build, plan_segments
from kernweave.ir.builder import Builder, rewrite
from kernweave.ir.graph import INT64, Graph, Node
from kernweave.machine.target import Target
from kernweave.passes.pipeline import STRUCTURE, passes_for
from kernweave.passes.precision.narrowing import Narrower
from kernweave.passes.precision.request import FULL, Precision, names_of
from kernweave.passes.sensitivity import OutputUses
from kernweave.plan.segments import Segments
from kernweave.runtime.base import RuntimeModel
from kernweave.runtime.loading import model_of
from kernweave.runtime.store import uncached

_SWITCH, _START, _STOP = "$narrowed", "$narrowed.start", "$narrowed.stop"


def narrowing(numbers: range) -> dict[str, np.ndarray]:
    """Returns the extra input with which a probe narrows these layers."""
    return {_SWITCH: np.array([numbers.start, numbers.stop], INT64)}


def _with_switch(graph: Graph) -> Graph:
    symbols = ValueSymbol(_START, _SWITCH, 0), ValueSymbol(_STOP, _SWITCH, 1)
    return replace(
        graph,
        inputs=graph.inputs | {_SWITCH: Builder().input(_SWITCH, INT64, (2,))},
        value_symbols=(*graph.value_symbols, *symbols),
        input_layout=graph.input_layout and {**graph.input_layout, _SWITCH: _SWITCH},
    )


def _is_on(b: Builder, number: int) -> Node:
    """The copy keeps the layer's number out of its kernels, so that like layers share code."""
    start, stop = (b.sizes(Symbol(name, signed=True).expr) for name in (_START, _STOP))
    return b.emit("copy", b.apply("and", b.apply("le", start, number), b.apply("lt", number, stop)))


class _SwitchedSegments(Segments):
    def __init__(self, graph: Graph, target: Target, name: str, layers: Sequence[Layer]) -> None:
        super().__init__(_with_switch(graph), target, FULL)
        self._narrower, self._as_stored = Narrower(target, Precision(name)), Narrower(target, FULL)
        free = ((n, layer) for n, layer in enumerate(layers) if not layer.is_kept)
        self._numbers = {name: number for number, layer in free for name in layer.names}

    def _switched(self, b: Builder, old: Node, new: dict[Node, Node]) -> Node | None:
        node = replace(old, inputs=tuple(new[x] for x in old.inputs))
        usual = self._as_stored.narrowed(b, node)
        numbers = [self._numbers[name] for name in names_of(node) if name in self._numbers]
        if not numbers or not self._narrower.converts(node):
            return usual
        if (narrow := self._narrower.converted(b, node)) is None:
            return usual
        usual = usual or b.emit(node.op, *node.inputs, **node.attrs)
        return b.apply("select", _is_on(b, numbers[0]), narrow, usual)

    def optimise(self, graph: Graph, precision: Precision, uses: OutputUses | None) -> Graph:
        passes = passes_for(self._target, precision, uses)
        passes[len(STRUCTURE)] = partial(rewrite, rule=self._switched)  # in place of narrowing
        for transform in passes:
            graph = transform(graph)
        return graph


def build_probe(
    graph: Graph, target: Target, threads: int | None, name: str, layers: Sequence[Layer]
) -> RuntimeModel | None:
    """Compiles the probe of one format. Segments that Python joins cannot see a switch."""
    segments = _SwitchedSegments(graph, target, name, layers)
    if segments.is_scripted:
        return None
    plan = replace(plan_segments(segments, Build(target, FULL)), edges=graph.edges)
    return model_of(uncached(partial(write_programs, [plan])), threads)
