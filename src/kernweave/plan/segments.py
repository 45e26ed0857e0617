"""Prepares a model for planning as a list of optimised segments. An ordinary model has one."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from kernweave.ir.control import is_segmented
from kernweave.ir.graph import Graph
from kernweave.ir.segments import split
from kernweave.machine.target import Target
from kernweave.passes.loops.pipeline import optimise_loops
from kernweave.passes.pipeline import optimise
from kernweave.passes.precision.narrowing import can_be_kept, check_kept_layers
from kernweave.passes.precision.request import Precision
from kernweave.passes.sensitivity import uses_across_segments
from kernweave.plan.program import Planned, Program, SegmentedProgram, is_scripted


def _precision_within(segment: Graph, precision: Precision) -> Precision:
    """Drops the `keep_float` patterns that match no layer here, which the passes would refuse."""
    layers = filter(can_be_kept, segment.nodes)
    patterns = {pattern for layer in layers for pattern in precision.patterns_for(layer)}
    return replace(precision, keep_float=tuple(sorted(patterns)))


class Segments:
    """Splits a graph, optimises its segments for a target, and joins their programs again."""

    def __init__(self, graph: Graph, target: Target, precision: Precision) -> None:
        self._target, self._precision = target, precision
        graph = optimise_loops(graph, target)
        self._split = split(graph) if is_segmented(graph) else None
        self.graphs = self._split.segments if self._split else [graph]
        # A CPU's segments share one frame. Those that Python joins are models of their own.
        self.symbols = None
        if self._split and not is_scripted(self._split, target):
            self.symbols = list(self._split.origins)

    def optimised(self) -> Iterator[Graph]:
        graphs, target, precision = self.graphs, self._target, self._precision
        if self._split is None:
            yield optimise(graphs[0], target, precision)
            return
        check_kept_layers([x for graph in graphs for x in graph.nodes if can_be_kept(x)], precision)
        uses = uses_across_segments(self._split.routine.script(), graphs)
        for graph, its_uses in zip(graphs, uses, strict=True):
            yield optimise(graph, target, _precision_within(graph, precision), its_uses)

    def joined(self, programs: Sequence[Program]) -> Planned:
        if self._split is None:
            return programs[0]
        used = {x for program in programs for x in program.target.features}
        used |= set(self._target.needed_for(()).features)  # there may be no segment at all
        features = tuple(feature for feature in self._target.features if feature in used)
        target = replace(self._target, features=features)
        return SegmentedProgram(target, self._split, list(programs))
