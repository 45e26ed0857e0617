"""Compares compiled code with the interpreter, and finds the first node at which they differ."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from kernweave.driver.compiling import compile_graph
from kernweave.driver.options import DEFAULTS, CompileOptions
from kernweave.frontends.imported import Imported
from kernweave.ir.graph import Graph, Node, ancestors
from kernweave.ir.interpreter import interpret
from kernweave.machine.target import resolve_target
from kernweave.support.difference import agree, relative_error, tolerance_after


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


@dataclass(frozen=True)
class Verdict:
    target: str
    threads: int
    outputs: list[Comparison]
    first_difference: Culprit | None

    @property
    def agrees(self) -> bool:
        return all(output.agrees for output in self.outputs)


def _compare(name: str, found: np.ndarray, expected: np.ndarray, tolerance: float) -> Comparison:
    return Comparison(name, relative_error(found, expected), agree(found, expected, tolerance))


def results_of(
    graph: Graph,
    feeds: Mapping[str, np.ndarray],
    run: Callable[[Mapping[str, np.ndarray]], dict[str, np.ndarray]],
) -> dict[str, np.ndarray]:
    """Returns the outputs and the updated inputs of `run`, and leaves `feeds` unchanged."""
    updated = {name: feeds[name].copy() for name in graph.updates}
    return run({**feeds, **updated}) | updated


def _computed_results(imported: Imported) -> list[tuple[str, str, Node]]:
    """Returns each run-time value, with the first source node and tensor name that yield it."""
    first: dict[Node, tuple[str, str, Node]] = {}
    for origin, name, node in imported.results:
        if not node.static and node.op not in ("input", "sizes"):
            first.setdefault(node, (origin.label, name, node))
    return list(first.values())


def _cut(graph: Graph, results: list[tuple[str, str, Node]], count: int) -> Graph:
    """Returns the graph cut after `count` results. Its outputs are the values that the rest reads.

    Every live value is an output, so a difference on one branch cannot hide behind a cut through
    another. No other value is, so the kernels before the cut fuse as they do in the whole model.
    """
    before = {node: name for _, name, node in results[:count]}
    later = [node for _, _, node in results[count - 1 :]]
    live = ancestors([*later, *graph.results], stop=before.__contains__)
    outputs = {before[node]: node for node in live if node in before}
    return replace(graph, outputs=outputs, updates={}, placeholders=frozenset())


def default_tolerance(graph: Graph, target: str) -> float:
    """Returns the relative error that `verify` allows by default.

    It is wider for a 16-bit model on a GPU, which rounds the operands as the model declares,
    whereas the interpreter does not.
    """
    return tolerance_after(graph.narrow_origins.values() if resolve_target(target).is_gpu else ())


def verify(
    imported: Imported,
    feeds: Mapping[str, np.ndarray],
    tolerance: float = 1e-4,
    options: CompileOptions = DEFAULTS,
    progress: Callable[[str, int, int], None] = lambda stage, done, total: None,
) -> Verdict:
    """Compares the compiled model with the interpreter, and bisects the model if they differ."""

    def check(graph: Graph) -> Verdict:
        expected = results_of(graph, feeds, partial(interpret, graph))
        model = compile_graph(graph, options)
        found = results_of(graph, feeds, model.run)
        outputs = [_compare(name, found[name], expected[name], tolerance) for name in expected]
        return Verdict(model.target, model.threads, outputs, None)

    progress("comparing", 0, 1)
    whole = check(imported.graph)
    results = _computed_results(imported)
    if whole.agrees or not results:
        return whole
    good, bad, evidence = 0, len(results), whole
    steps = len(results).bit_length()
    while bad - good > 1:
        progress("bisecting", steps - (bad - good).bit_length(), steps)
        middle = (good + bad) // 2
        verdict = check(_cut(imported.graph, results, middle))
        if verdict.agrees:
            good = middle
        else:
            bad, evidence = middle, verdict
    worst = max((x for x in evidence.outputs if not x.agrees), key=lambda x: x.error)
    return replace(whole, first_difference=Culprit(results[bad - 1][0], worst.tensor, worst.error))
