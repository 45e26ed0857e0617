"""Converts an ONNX model to a graph."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import onnx

from kernweave.contract.layouts import element_name
from kernweave.contract.signature import TensorSpec
from kernweave.frontends.imported import Imported, NeedsCall, refusal
from kernweave.frontends.onnx import branches, control, optionals, sequences, squeezing
from kernweave.frontends.onnx.forks import convert_all
from kernweave.frontends.onnx.input_shapes import InputShapes, declared_spec
from kernweave.frontends.onnx.ports import Outputs, StructuredInputs
from kernweave.frontends.onnx.reader import OnnxFile
from kernweave.frontends.onnx.registry import NEWEST_OPSET, OLDEST_OPSET
from kernweave.frontends.onnx.scope import Scope, kind_of, reason_for
from kernweave.frontends.onnx.site import NotConstant
from kernweave.frontends.onnx.values import Value
from kernweave.frontends.onnx.wiring import needed_nodes, origin_of, reads_of, with_inner_nodes
from kernweave.ir.broadcasting import Broadcasting
from kernweave.ir.builder import Builder
from kernweave.ir.control import symbols_in
from kernweave.ir.graph import FLOAT32, Graph, Node, ancestors
from kernweave.ir.origin import Origin
from kernweave.ir.size_folding import LIMIT
from kernweave.support.errors import ModelError, UnsupportedError

STRUCTURES = {
    **branches.STRUCTURES,
    **control.STRUCTURES,
    **optionals.STRUCTURES,
    **sequences.STRUCTURES,
    **squeezing.STRUCTURES,
}


def import_onnx(
    file: OnnxFile,
    shapes: Mapping[str, Any] | None = None,
    given: Mapping[str, Any] | None = None,
    broadcasting: Broadcasting | None = None,
) -> Imported:
    """Converts a model. `given` is what a call has shown of some inputs; see `NeedsCall`.

    The model is converted again whenever an attempt merges some of the inputs' dynamic axes.
    """
    try:
        inputs = InputShapes(file.proto.graph, shapes or {}, given or {})
        graph = file.proto.graph
        nodes = needed_nodes(graph.node, [x.name for x in graph.output])
        while True:
            try:
                imported = _Conversion(
                    Builder(broadcasting=broadcasting), file, inputs, given or {}
                ).run(nodes)
            except (ModelError, UnsupportedError):
                if not inputs.trust_names():
                    raise
            else:
                if not inputs.learn(imported.graph.requirements):
                    return imported
    except (ModelError, UnsupportedError) as error:
        raise error.within(file.source.label) from None


def declared_ports(file: OnnxFile) -> tuple[list[TensorSpec], list[TensorSpec]]:
    """Returns the declared inputs and outputs. An output with no type is listed as float32."""
    graph = file.proto.graph
    stored = {tensor.name for tensor in graph.initializer}
    outputs = []
    for info in graph.output:
        try:
            outputs.append(declared_spec(info))
        except (ModelError, UnsupportedError):
            outputs.append(TensorSpec(info.name, FLOAT32, ()))
    return [declared_spec(x) for x in graph.input if x.name not in stored], outputs


def _opsets(model: onnx.ModelProto) -> dict[str, int]:
    versions = {x.domain: x.version for x in model.opset_import}
    standard = [versions[domain] for domain in ("", "ai.onnx") if domain in versions]
    version: int = max(standard, default=NEWEST_OPSET)
    if not OLDEST_OPSET <= version <= NEWEST_OPSET:
        raise UnsupportedError(
            f"opset {version} is outside the supported {OLDEST_OPSET} to {NEWEST_OPSET}; "
            "onnx.version_converter can convert the model"
        )
    return versions | {"": version}


class _Conversion:
    """One attempt to convert a graph. It skips what it refuses, so as to list every refusal."""

    def __init__(
        self, b: Builder, file: OnnxFile, inputs: InputShapes, given: Mapping[str, Any]
    ) -> None:
        self._b, self._graph, self._inputs = b, file.proto.graph, inputs
        stored = {tensor.name: tensor for tensor in self._graph.initializer}
        values: dict[str, Value] = {name: b.input(name, *x) for name, *x in inputs.declared()}  # type: ignore[arg-type]
        for name, shown in given.items():
            if isinstance(shown, list):
                values[name] = [b.input(element_name(name, n), *x) for n, x in enumerate(shown)]
            elif isinstance(shown, np.ndarray):
                values[name] = b.constant(shown)
            elif not isinstance(shown, int):
                values[name] = shown and b.input(name, *shown)
        self._structured = StructuredInputs(b, self._graph, inputs.axis_names)
        for info in self._graph.input:
            if info.name in inputs.structured and info.name not in inputs.unranked:
                values[info.name] = self._structured.add(info)
        # What is refused for the open sizes of such inputs may work for the sizes of a call.
        self._has_loose_inputs = bool(inputs.structured) or int in map(type, given.values())
        self._scope = Scope(
            b, file, _opsets(file.proto), STRUCTURES, convert_all, values, stored, inputs.axis_names
        )
        self._refused: dict[str, list[str]] = defaultdict(list)
        for reason, name in inputs.refused:
            self._refused[reason].append(name)
        self._unknown = {*(name for _, name in inputs.refused), *inputs.unranked}
        self._waiting: dict[str, list[str]] = defaultdict(list)  # what a call would settle
        if inputs.unranked:
            self._waiting["an input with no rank, which shapes= or --shape can give"] = (
                inputs.unranked
            )
        self._results: list[tuple[Origin, str, Node]] = []
        self._wanted, self._wants_sizes = set[str](), False

    def _can_wait(self, node: Node) -> bool:
        """Returns whether small inputs and the inputs' sizes settle a node's value.

        If they do, it notes them as what a call has to show.
        """
        nodes = ancestors([node])
        inputs = [x for x in nodes if x.op == "input"]
        symbols = set[str]().union(*map(symbols_in, nodes))
        if symbols & self._b.measurements.keys() or any(x.op == "entropy" for x in nodes):
            return False
        if any(isinstance(x.size, int) and x.size > LIMIT for x in inputs):
            return False
        valued = {x.name: x.input for x in self._b.value_symbols.values() if x.name in symbols}
        self._wanted |= {*(x.attrs["name"] for x in inputs), *valued.values()}
        self._wants_sizes |= bool(symbols - valued.keys()) and not inputs
        return bool(inputs or symbols)

    def _node(self, node: onnx.NodeProto) -> dict[str, Value] | None:
        """Converts a node. Returns None if it is refused, or reads a tensor that is unknown."""
        name, self._b.origins = node.name or next(iter(node.output)), (origin_of(node),)
        missing = [x for x in with_inner_nodes(node) if not self._scope.knows(x)]
        for x in missing:
            self._refused[kind_of(x)].append(x.name or next(iter(x.output), name))
        if missing or not self._unknown.isdisjoint(reads_of(node)):
            return None
        try:
            return self._scope.convert(node)
        except UnsupportedError as error:
            waits = isinstance(error, NotConstant) and self._can_wait(error.node)
            if not waits and self._has_loose_inputs:
                waits, self._wants_sizes = True, self._wants_sizes or not self._inputs.structured
            (self._waiting if waits else self._refused)[reason_for(node, error)].append(name)
            return None
        except ModelError as error:
            raise ModelError(f"{origin_of(node).label}: {error}") from None

    def _step(self, node: onnx.NodeProto) -> None:
        if (found := self._node(node)) is None:
            self._unknown.update(filter(None, node.output))
        else:
            tensors = ((name, x) for name, x in found.items() if isinstance(x, Node))
            self._results += [(origin_of(node), name, x) for name, x in tensors]

    def _with_ports(self) -> Graph:
        outputs = Outputs(self._b, {x.name: self._scope[x.name] for x in self._graph.output})
        graph = replace(self._b.graph(outputs.tensors), layout=outputs.layout)
        if not (entries := self._structured.entries):
            return graph
        names = (x.name for x in self._graph.input if x.name in entries or x.name in graph.inputs)
        return replace(graph, input_layout={name: entries.get(name, name) for name in names})

    def run(self, nodes: list[onnx.NodeProto]) -> Imported:
        convert_all(self._scope, nodes, [x.name for x in self._graph.output], self._step)
        if self._refused:
            raise UnsupportedError(refusal(self._refused))
        if self._waiting:
            inputs = self._inputs
            raise NeedsCall(
                self._waiting, inputs.structured, inputs.unranked, self._wanted, self._wants_sizes
            )
        return Imported(self._with_ports(), self._results)
