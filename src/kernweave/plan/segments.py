"""Prepares a model for planning as a list of optimised segments. An ordinary model has one."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from kernweave.ir.control import is_segmented, live_nodes
from kernweave.ir.graph import Graph, Node
from kernweave.ir.segments import split
from kernweave.machine.target import Target
from kernweave.passes.choices import Choose, by_default
from kernweave.passes.loops.pipeline import optimise_loops
from kernweave.passes.pipeline import optimise
from kernweave.passes.precision.layer_kinds import can_be_kept, check_kept_layers, is_layer
from kernweave.passes.precision.request import MIXED, Precision, names_of
from kernweave.passes.sensitivity import OutputUses, uses_across_segments
from kernweave.plan.program import Planned, Program, SegmentedProgram, is_scripted
from kernweave.support.errors import ModelError, UnsupportedError


def _precision_within(segment: Graph, precision: Precision) -> Precision:
    """Drops the `keep_float` patterns that match no layer here, which the passes would refuse."""
    layers = filter(can_be_kept, segment.nodes)
    patterns = {pattern for layer in layers for pattern in precision.patterns_for(layer)}
    return replace(precision, keep_float=tuple(sorted(patterns)))


def every_node(graph: Graph) -> Iterator[Node]:
    """Yields the nodes of a graph, and those of its branches and loops."""
    for node in live_nodes(graph)[0]:
        yield node
        for inner in node.attrs.get("graphs", ()):
            yield from every_node(inner)


def _check_choice_fits(graph: Graph, precision: Precision) -> None:
    """Refuses a choice of formats whose layers are not the model's.

    Fixed sizes can turn a layer into a constant, as they do a lookup of positions. So the choice
    may name a constant, and may leave out a lookup, which then stays as it is.
    """
    nodes, chosen = list(every_node(graph)), dict(precision.layers)
    known = {name for x in nodes if can_be_kept(x) or x.static for name in names_of(x)}
    unknown = [name for name in chosen if name not in known]
    products = (x for x in nodes if is_layer(x) and x.op != "gather")
    missing = [name for x in products for name in names_of(x) if name not in chosen]
    advice = "it was made for another model, so search again with an error budget"
    if unknown:
        raise ModelError(f"{precision.label}: the model has no layer {unknown[0]!r}; {advice}")
    if missing:
        raise ModelError(f"{precision.label}: the layer {missing[0]!r} has no format; {advice}")


class Segments:
    """Splits a graph, optimises its segments for a target, and joins their programs again."""

    def __init__(
        self, graph: Graph, target: Target, precision: Precision, choose: Choose = by_default
    ) -> None:
        self._target, self._precision, self._choose = target, precision, choose
        if precision.name == MIXED:
            _check_choice_fits(graph, precision)
        graph = optimise_loops(graph, target)
        if precision.samples and (is_segmented(graph) or graph.edges or graph.input_layout):
            raise UnsupportedError(
                "samples cannot guide the rounding of a model that has branches, loops, sizes from "
                "its data, or inputs other than tensors; leave them out, or use an error budget"
            )
        self._split = split(graph) if is_segmented(graph) else None
        self.graphs = self._split.segments if self._split else [graph]
        # A CPU's segments share one frame. Those that Python joins are models of their own.
        self.symbols = None
        if self._split and not is_scripted(self._split, target):
            self.symbols = list(self._split.origins)

    @property
    def is_scripted(self) -> bool:
        return self._split is not None and self.symbols is None

    def optimise(self, graph: Graph, precision: Precision, uses: OutputUses | None) -> Graph:
        return optimise(graph, self._target, precision, uses, self._choose)

    def optimised(self) -> Iterator[Graph]:
        graphs, precision = self.graphs, self._precision
        if self._split is None:
            yield self.optimise(graphs[0], precision, None)
            return
        check_kept_layers([x for graph in graphs for x in graph.nodes if can_be_kept(x)], precision)
        uses = uses_across_segments(self._split.routine.script(), graphs)
        for graph, its_uses in zip(graphs, uses, strict=True):
            yield self.optimise(graph, _precision_within(graph, precision), its_uses)

    def joined(self, programs: Sequence[Program]) -> Planned:
        if self._split is None:
            return programs[0]
        used = {x for program in programs for x in program.target.features}
        used |= set(self._target.needed_for(()).features)  # there may be no segment at all
        features = tuple(feature for feature in self._target.features if feature in used)
        target = replace(self._target, features=features)
        return SegmentedProgram(target, self._split, list(programs))
