"""Compares compiled code with the interpreter, and finds the first node at which they differ."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, TypeAlias

import numpy as np

from kernweave.contract.items import tensors_in
from kernweave.driver.compiling import compile_graph
from kernweave.driver.options import DEFAULTS, CompileOptions
from kernweave.frontends.imported import Imported
from kernweave.ir.control import is_segmented
from kernweave.ir.graph import Graph, Node, ancestors
from kernweave.ir.interpreter import interpret
from kernweave.ir.segments import Split, split
from kernweave.machine.target import resolve_target
from kernweave.reports.segments import follow_call, placed_segments
from kernweave.runtime.base import RuntimeModel
from kernweave.support.difference import agree, relative_error, tolerance_after

Feeds: TypeAlias = Mapping[str, Any]
Result: TypeAlias = tuple[str, str, Node]  # a source node's label, its tensor's name, and the value


@dataclass(frozen=True)
class Comparison:
    tensor: str
    error: float
    agrees: bool


@dataclass(frozen=True)
class Culprit:
    """The first source node that differs: the model agrees if cut before it, but not after."""

    node: str
    tensor: str
    error: float
    within: tuple[str, ...] = ()  # the branches and loops around it, from the outside in
    run: int = 1  # how many times its segment had then run


@dataclass(frozen=True)
class Verdict:
    target: str
    threads: int
    outputs: list[Comparison]
    first_difference: Culprit | None
    # Whether the model's random numbers made it necessary to compare each segment by itself.
    by_segments: bool = False

    @property
    def agrees(self) -> bool:
        return all(output.agrees for output in self.outputs)


def _compare(
    name: str, found: np.ndarray | None, expected: np.ndarray | None, tolerance: float
) -> Comparison:
    if found is None or expected is None:  # Only one side has this item or optional output.
        return Comparison(name, math.inf, False)
    return Comparison(name, relative_error(found, expected), agree(found, expected, tolerance))


def results_of(
    graph: Graph, feeds: Feeds, run: Callable[[Feeds], dict[str, Any]]
) -> dict[str, np.ndarray]:
    """Returns the output tensors and the updated inputs of `run`, and leaves `feeds` unchanged."""
    updated = {name: feeds[name].copy() for name in graph.updates}
    return tensors_in(run({**feeds, **updated})) | updated


def _is_computed(node: Node) -> bool:
    return not node.static and node.op not in ("input", "sizes")


def _named_results(imported: Imported) -> list[Result]:
    """Returns each run-time value, with the first source node and tensor name that yield it."""
    first: dict[Node, Result] = {}
    for origin, name, node in imported.results:
        if _is_computed(node):
            first.setdefault(node, (origin.label, name, node))
    return list(first.values())


def _results_by_origin(graph: Graph) -> list[Result]:
    """Returns the last value of each source node, for a graph whose tensors have no names."""
    tensors = (x for x in graph.nodes if _is_computed(x) and x.origins and "graphs" not in x.attrs)
    last = {node.origins[0].label: node for node in tensors}
    results = [(label, f"the result of {label}", node) for label, node in last.items()]
    return sorted(results, key=lambda result: result[2].serial)


def _cut(graph: Graph, results: list[Result], count: int) -> Graph:
    """Returns the graph cut after `count` results. Its outputs are the values that the rest reads.

    Every live value is an output, so a difference on one branch cannot hide behind a cut through
    another. No other value is, so the kernels before the cut fuse as they do in the whole model.
    """
    before = {node: name for _, name, node in results[:count]}
    later = [node for _, _, node in results[count - 1 :]]
    live = ancestors([*later, *graph.results], stop=before.__contains__)
    outputs = {before[node]: node for node in live if node in before}
    return replace(
        graph, outputs=outputs, updates={}, placeholders=frozenset(), layout=None, edges=None
    )


def default_tolerance(graph: Graph, target: str) -> float:
    """Returns the relative error that `verify` allows by default.

    It is wider for a 16-bit model on a GPU, which rounds the operands as the model declares,
    whereas the interpreter does not.
    """
    return tolerance_after(graph.narrow_origins.values() if resolve_target(target).is_gpu else ())


def _worst(outputs: list[Comparison]) -> Comparison:
    return max(outputs, key=lambda x: (not x.agrees, x.error))


class _Found(Exception):
    """Ends an interpreted call at the first segment that differs."""


@dataclass(frozen=True)
class _Checker:
    tolerance: float
    options: CompileOptions
    progress: Callable[[str, int, int], None]

    def check(self, graph: Graph, feeds: Feeds, model: RuntimeModel | None = None) -> Verdict:
        expected = results_of(graph, feeds, partial(interpret, graph))
        model = model or compile_graph(graph, self.options)
        found = results_of(graph, feeds, model.run)
        outputs = [
            _compare(name, found.get(name), expected.get(name), self.tolerance)
            for name in expected | found
        ]
        return Verdict(model.target, model.threads, outputs, None)

    def bisect(
        self, graph: Graph, feeds: Feeds, results: list[Result], evidence: Verdict
    ) -> Culprit | None:
        """Finds the first result after which a graph differs, as `evidence` shows it does."""
        good, bad, steps = 0, len(results), len(results).bit_length()
        while bad - good > 1:
            self.progress("bisecting", steps - (bad - good).bit_length(), steps)
            middle = (good + bad) // 2
            verdict = self.check(_cut(graph, results, middle), feeds)
            if verdict.agrees:
                good = middle
            else:
                bad, evidence = middle, verdict
        worst = _worst(evidence.outputs)
        return Culprit(results[bad - 1][0], worst.tensor, worst.error) if results else None

    def by_segments(self, parts: Split, feeds: Feeds) -> tuple[list[Comparison], Culprit | None]:
        """Checks each run of a segment on the interpreter's operands, and bisects one that differs.

        Returns the worst result of each segment that was reached, and the culprit.
        """
        compiled = cache(lambda number: compile_graph(parts.segments[number], self.options))
        places = {run.segment: within for run, within in placed_segments(parts.routine)}
        runs, worst, culprit = Counter[int](), dict[int, Comparison](), None

        def visit(number: int, operands: Feeds) -> None:
            nonlocal culprit
            self.progress("comparing segments", len(runs), len(parts.segments))
            graph = parts.segments[number]
            runs[number] += 1
            if not graph.outputs:
                return
            verdict = self.check(graph, operands, compiled(number))
            named = [replace(x, tensor=f"segment {number}") for x in verdict.outputs]
            worst[number] = _worst([*named, worst.get(number, named[0])])
            if not verdict.agrees:
                verdict = replace(verdict, outputs=named)
                if found := self.bisect(graph, operands, _results_by_origin(graph), verdict):
                    culprit = replace(found, within=places[number], run=runs[number])
                raise _Found

        with suppress(_Found):
            follow_call(parts, feeds, visit)
        return list(worst.values()), culprit


def verify(
    imported: Imported,
    feeds: Feeds,
    tolerance: float = 1e-4,
    options: CompileOptions = DEFAULTS,
    progress: Callable[[str, int, int], None] = lambda stage, done, total: None,
) -> Verdict:
    """Compares the compiled model with the interpreter, and bisects the model if they differ.

    A difference that no segment shows by itself is traced only as far as its branch or loop.
    """
    checker, graph = _Checker(tolerance, options, progress), imported.graph
    progress("comparing", 0, 1)
    whole = checker.check(graph, feeds)
    if whole.agrees:
        return whole
    culprit = None
    if is_segmented(graph):
        segments, culprit = checker.by_segments(parts := split(graph), feeds)
        if parts.is_random:  # The two sides drew different numbers, but each segment got the same.
            return replace(whole, outputs=segments, first_difference=culprit, by_segments=True)
    results = _named_results(imported) or _results_by_origin(graph)
    return replace(whole, first_difference=culprit or checker.bisect(graph, feeds, results, whole))
