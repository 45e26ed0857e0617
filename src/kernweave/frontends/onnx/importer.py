"""Converts an ONNX model to a graph."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Callable, Mapping
from dataclasses import replace
from itertools import count
from typing import Any

import numpy as np
import onnx

from kernweave.contract.layouts import element_name
from kernweave.contract.signature import TensorSpec
from kernweave.contract.strings import STRING
from kernweave.frontends.imported import Imported, NeedsCall, refusal
from kernweave.frontends.onnx import branches, control, optionals, sequences, squeezing
from kernweave.frontends.onnx.classical import registry as classical
from kernweave.frontends.onnx.contents import Contents, declared_content
from kernweave.frontends.onnx.forks import convert_all
from kernweave.frontends.onnx.input_shapes import InputShapes, declared_spec
from kernweave.frontends.onnx.ports import Outputs, StructuredInputs
from kernweave.frontends.onnx.reader import OnnxFile
from kernweave.frontends.onnx.registry import NEWEST_OPSET, OLDEST_OPSET
from kernweave.frontends.onnx.scope import Scope, reason_for
from kernweave.frontends.onnx.site import NotConstant
from kernweave.frontends.onnx.survey import Survey
from kernweave.frontends.onnx.values import Value
from kernweave.frontends.onnx.wiring import (
    inner_graphs,
    kind_of,
    needed_nodes,
    origin_of,
    reads_of,
    with_inner_nodes,
)
from kernweave.ir.broadcasting import Broadcasting
from kernweave.ir.builder import Builder
from kernweave.ir.control import symbols_in
from kernweave.ir.graph import FLOAT32, INT64, Graph, Node, ancestors
from kernweave.ir.origin import Origin
from kernweave.ir.size_folding import LIMIT
from kernweave.support.errors import ModelError, UnsupportedError

STRUCTURES = {
    **branches.STRUCTURES,
    **control.STRUCTURES,
    **classical.STRUCTURES,
    **optionals.STRUCTURES,
    **sequences.STRUCTURES,
    **squeezing.STRUCTURES,
}
# Most models tie their inputs' axes in their first layer. So an attempt looks for that after so
# many nodes, and after twice as many and so on, up to a quarter of the graph.
_FIRST_STOP = 128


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
        contents = Contents(graph)
        stops = deque(
            _FIRST_STOP << n for n in range((len(nodes) // 4 // _FIRST_STOP).bit_length())
        )
        while True:
            try:
                imported = _Conversion(
                    Builder(broadcasting=broadcasting), file, inputs, given or {}, contents
                ).run(nodes, stops)
            except _Merged:
                pass
            except _Refusal as refused:
                if not inputs.trust_names():
                    raise UnsupportedError(refusal(refused.listed())) from None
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

    def described(info: onnx.ValueInfoProto) -> TensorSpec:
        spec = declared_spec(info)
        return replace(spec, dtype=STRING) if declared_content(info.type) else spec

    outputs = []
    for info in graph.output:
        try:
            outputs.append(described(info))
        except (ModelError, UnsupportedError):
            outputs.append(TensorSpec(info.name, FLOAT32, ()))
    return [described(x) for x in graph.input if x.name not in stored], outputs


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


def _name_of(node: onnx.NodeProto) -> str:
    return str(node.name or next(iter(node.output), ""))


class _Refusal(UnsupportedError):
    """Ends an attempt that has refused something. Only the last attempt pays for the full list."""

    def __init__(self, listed: Callable[[], Mapping[str, list[str]]]) -> None:
        self.listed = listed


class _Merged(Exception):
    """Ends an attempt early, because it has merged some of the inputs' axes."""


class _Conversion:
    """One attempt to convert a graph. It skips what it refuses, so as to list every refusal."""

    def __init__(
        self,
        b: Builder,
        file: OnnxFile,
        inputs: InputShapes,
        given: Mapping[str, Any],
        contents: Contents,
    ) -> None:
        self._contents = contents
        self._b, self._graph, self._inputs = b, file.proto.graph, inputs
        stored = {tensor.name: tensor for tensor in self._graph.initializer}
        values: dict[str, Value] = {name: b.input(name, *x) for name, *x in inputs.declared()}  # type: ignore[arg-type]
        for name, shown in given.items():
            if isinstance(shown, list):
                values[name] = [b.input(element_name(name, n), *x) for n, x in enumerate(shown)]
            elif isinstance(shown, np.ndarray):
                values[name] = b.constant(shown)
            elif not isinstance(shown, int):
                values[name] = shown and b.input(
                    name, INT64 if shown[0] == STRING else shown[0], shown[1]
                )
        self._structured = StructuredInputs(b, self._graph, inputs.axis_names)
        for info in self._graph.input:
            if info.name in inputs.structured and info.name not in inputs.unranked:
                values[info.name] = self._structured.add(info)
        values |= {info.name: self._structured.add_map(info) for info in inputs.maps}
        # What is refused for the open sizes of such inputs may work for the sizes of a call.
        self._has_loose_inputs = bool(inputs.structured) or int in map(type, given.values())
        self._scope = Scope(
            b,
            file,
            _opsets(file.proto),
            STRUCTURES,
            convert_all,
            values,
            stored,
            inputs.axis_names,
            contents.found,
        )
        self._refused: dict[str, list[str]] = defaultdict(list)
        for reason, name in inputs.refused:
            self._refused[reason].append(name)
        self._misused = set[str]()  # the outputs of the nodes that take strings and must not
        for reason, node in contents.refused:
            if self._scope.knows(node):
                self._refused[reason].append(_name_of(node))
                self._misused.update(node.output)
        self._untried: list[onnx.NodeProto] = []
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
        if any(self._contents.found.get(x.attrs["name"]) for x in inputs):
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
        is_misused = self._misused and any(
            self._misused.intersection(x.output) for x in with_inner_nodes(node)
        )
        if missing or is_misused or not self._unknown.isdisjoint(reads_of(node)):
            self._untried.append(node)
            return None
        try:
            return self._scope.convert(node)
        except UnsupportedError as error:
            waits = isinstance(error, NotConstant) and self._can_wait(error.node)
            if not waits and self._has_loose_inputs:
                waits, self._wants_sizes = True, self._wants_sizes or not self._inputs.structured
            (self._waiting if waits else self._refused)[reason_for(node, error)].append(name)
            self._untried += [node] * any(inner_graphs(node))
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
        codes, maps = self._scope.file.codes, self._structured.maps
        graph = replace(graph, edges=self._contents.edges(maps, codes.strings, codes.has_steps))
        if not (entries := self._structured.entries):
            return graph
        names = [x.name for x in self._graph.input if x.name in entries or x.name in graph.inputs]
        names += [name for entry in maps.values() for name in entry["carriers"]]
        return replace(graph, input_layout={name: entries.get(name, name) for name in names})

    def _everything_refused(self) -> dict[str, list[str]]:
        """Adds the reasons for the nodes that the conversion did not reach."""
        first = list(self._refused)
        for reason, node in Survey(self._scope).refusals(self._scope, self._untried):
            if not any(x.endswith(f" with {reason}") for x in first):  # as a branch's or a loop's
                self._refused[reason].append(_name_of(node))
        return self._refused

    def run(self, nodes: list[onnx.NodeProto], stops: deque[int]) -> Imported:
        """`stops` are the counts of nodes at which no attempt has yet looked for axes to merge."""
        counts = count(1)

        def step(node: onnx.NodeProto) -> None:
            self._step(node)
            if stops and next(counts) == stops[0]:
                stops.popleft()
                if self._inputs.learn(self._b.requirements.values()):
                    raise _Merged

        convert_all(self._scope, nodes, [x.name for x in self._graph.output], step)
        if self._waiting and self._inputs.maps:  # A call cannot show the compiler a map.
            self._refused |= self._waiting
        if self._refused:
            raise _Refusal(self._everything_refused)
        if self._waiting:
            inputs = self._inputs
            raise NeedsCall(
                self._waiting, inputs.structured, inputs.unranked, self._wanted, self._wants_sizes
            )
        return Imported(self._with_ports(), self._results)
