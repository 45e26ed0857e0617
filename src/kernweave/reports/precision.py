"""Reports the error that a narrower precision causes in a model's outputs, and in each layer."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from kernweave.driver.compiling import compile_graph
from kernweave.driver.opening import compile_source
from kernweave.driver.options import CompileOptions
from kernweave.frontends.sources import Source
from kernweave.ir.builder import Builder, rewrite
from kernweave.ir.control import is_segmented
from kernweave.ir.graph import FLOAT64, Graph, Node
from kernweave.ir.interpreter import evaluate_nodes, interpret
from kernweave.ir.segments import split
from kernweave.passes.pipeline import STRUCTURE
from kernweave.passes.precision.narrowing import Narrower
from kernweave.reports.segments import follow_call
from kernweave.reports.verify import results_of
from kernweave.runtime.targets import runnable_target
from kernweave.support.difference import cosine, relative_error


@dataclass(frozen=True)
class OutputError:
    tensor: str
    error: float
    cosine: float


@dataclass(frozen=True)
class LayerError:
    name: str  # as `keep_float` takes it
    kind: str
    weights: list[int]
    narrowed: bool
    error: float  # of its own result, given the float model's operands
    has_run: bool = True  # If not, its error is unknown. In a loop, it is that of the last turn.


@dataclass(frozen=True)
class PrecisionReport:
    target: str
    threads: int
    outputs: list[OutputError]
    layers: list[LayerError]


def _squares(b: Builder, x: Node) -> Node:
    wide = b.cast(x, FLOAT64)
    return b.reduce("sum", b.apply("mul", wide, wide), range(x.rank))


def _weight_sizes(layer: Node) -> list[int]:
    shape = () if layer.op == "attention" else layer.inputs[layer.op != "gather"].shape
    return [size for size in shape if isinstance(size, int)]


def _layer_errors(
    graph: Graph, feeds: Mapping[str, np.ndarray] | None, options: CompileOptions
) -> list[LayerError]:
    """Interprets each layer twice on the same operands, as it is and narrowed, and compares.

    There are no `feeds` for a segment that did not run.
    """
    for transform in STRUCTURE:
        graph = transform(graph)
    narrower = Narrower(runnable_target(options.target), options.precision, graph)
    layers = [node for node in graph.nodes if narrower.converts(node)]
    ratios: dict[Node, Node] = {}

    def rule(b: Builder, node: Node, new: dict[Node, Node]) -> None:
        layer = replace(node, inputs=tuple(new[x] for x in node.inputs))
        if narrower.converts(layer) and (narrow := narrower.converted(b, layer)):
            exact = b.emit(layer.op, *layer.inputs, **layer.attrs)
            size = b.apply("max", _squares(b, exact), 1e-300)
            ratios[node] = b.apply("div", _squares(b, b.apply("sub", narrow, exact)), size)

    rewrite(graph, rule)  # only to fill `ratios`; the new graph is not needed
    errors = {}
    if feeds is not None:
        arrays = graph.signature.arrays(feeds)
        given = dict(zip(graph.inputs, arrays, strict=True))
        values = evaluate_nodes(list(ratios.values()), graph.signature.bind(arrays), given)
        errors = {node: math.sqrt(x.item()) for node, x in zip(ratios, values, strict=True)}
    return [
        LayerError(
            node.origins[0].name if node.origins else node.op,
            node.op,
            _weight_sizes(node),
            node in ratios,
            errors.get(node, 0.0),
            feeds is not None,
        )
        for node in layers
    ]


def _output_errors(
    found: Mapping[str, np.ndarray], expected: Mapping[str, np.ndarray]
) -> list[OutputError]:
    return [
        OutputError(name, relative_error(found[name], array), cosine(found[name], array))
        if name in found and found[name].shape == array.shape
        else OutputError(name, math.inf, math.nan)  # Rounding has changed a size from the data.
        for name, array in expected.items()
    ]


def declared_type_errors(
    source: Source,
    feeds: Mapping[str, np.ndarray],
    options: CompileOptions,
    progress: Callable[[str, int, int], None],
) -> list[OutputError]:
    """Compares a DynamicDispatch graph in its declared types with the same graph in float32."""

    def outputs(declared: bool) -> dict[str, np.ndarray]:
        variant = replace(source, options=replace(source.options, declared_types=declared))
        return compile_source(variant, options, progress).run(feeds)

    return _output_errors(outputs(True), outputs(False))


def report_precision(
    graph: Graph,
    feeds: Mapping[str, np.ndarray],
    options: CompileOptions,
    progress: Callable[[str, int, int], None],
) -> PrecisionReport:
    """Compares the compiled narrow model with the float interpreter, and measures each layer."""
    progress("comparing", 0, 3)
    model = compile_graph(graph, options)
    found = results_of(graph, feeds, model.run)
    progress("comparing", 1, 3)
    expected = results_of(graph, feeds, partial(interpret, graph))
    outputs = _output_errors(found, expected)
    progress("comparing", 2, 3)
    segments, operands = [graph], {0: feeds}
    if is_segmented(graph):
        segments, operands = (parts := split(graph)).segments, {}
        follow_call(parts, feeds, operands.__setitem__)
    layers = [
        layer
        for number, segment in enumerate(segments)
        for layer in _layer_errors(segment, operands.get(number), options)
    ]
    return PrecisionReport(model.target, model.threads, outputs, layers)
