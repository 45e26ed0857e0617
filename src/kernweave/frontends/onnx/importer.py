"""From an ONNX model to a graph."""

from __future__ import annotations

import graphlib
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import onnx

from kernweave.errors import ModelError, UnsupportedError
from kernweave.frontends.imported import Imported, refusal
from kernweave.frontends.onnx.input_shapes import InputShapes
from kernweave.frontends.onnx.reader import OnnxFile
from kernweave.frontends.onnx.registry import CONVERTERS, NEWEST_OPSET, OLDEST_OPSET
from kernweave.frontends.onnx.site import Converter, Site
from kernweave.ir.builder import Builder
from kernweave.ir.graph import Node

_STANDARD = ("", "ai.onnx")


def import_onnx(file: OnnxFile, shapes: Mapping[str, Any] | None = None) -> Imported:
    try:
        inputs = InputShapes(file.proto.graph, shapes or {})
        nodes = _needed_nodes(file.proto.graph)
        while True:
            try:
                imported = _convert(file, nodes, inputs)
            except (ModelError, UnsupportedError):
                if not inputs.trust_names():
                    raise
            else:
                if not inputs.learn(imported.graph.requirements):
                    return imported
    except (ModelError, UnsupportedError) as error:
        raise type(error)(f"{file.source.label}: {error}") from None


def _label(node: onnx.NodeProto) -> str:
    return f"{node.op_type} node {node.name or next(iter(node.output), '')!r}"


def _needed_nodes(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    """The nodes that the outputs depend on, producers first, in file order where that allows."""
    nodes = list(graph.node)
    producer: dict[str, int] = {}
    for number, node in enumerate(nodes):
        for name in filter(None, node.output):
            if producer.setdefault(name, number) != number:
                raise ModelError(f"{_label(node)} writes {name!r}, which another node also writes")
    needs: dict[int, set[int]] = {}
    pending = [producer[output.name] for output in graph.output if output.name in producer]
    while pending:
        number = pending.pop()
        if number not in needs:
            needs[number] = {producer[name] for name in nodes[number].input if name in producer}
            pending += needs[number]
    if all(earlier < number for number, before in needs.items() for earlier in before):
        return [nodes[number] for number in sorted(needs)]
    try:
        return [nodes[number] for number in graphlib.TopologicalSorter(needs).static_order()]
    except graphlib.CycleError as error:
        raise ModelError(f"{_label(nodes[error.args[1][0]])} depends on itself") from None


def _opset(model: onnx.ModelProto) -> int:
    versions = [entry.version for entry in model.opset_import if entry.domain in _STANDARD]
    version: int = max(versions, default=NEWEST_OPSET)
    if not OLDEST_OPSET <= version <= NEWEST_OPSET:
        raise UnsupportedError(
            f"opset {version} is outside the supported {OLDEST_OPSET} to {NEWEST_OPSET}; "
            "onnx.version_converter can convert the model"
        )
    return version


def _convert(file: OnnxFile, nodes: list[onnx.NodeProto], inputs: InputShapes) -> Imported:
    b, opset = Builder(), _opset(file.proto)
    stored = {tensor.name: tensor for tensor in file.proto.graph.initializer}
    values = {name: b.input(name, dtype, shape) for name, dtype, shape in inputs.declared()}
    refused: dict[str, list[str]] = defaultdict(list)
    for reason, name in inputs.refused:
        refused[reason].append(name)
    # Tensors downstream of a refusal. Conversion goes on around them, to list every refusal.
    unknown = {name for _, name in inputs.refused}
    results: list[tuple[str, str, Node]] = []

    def value(name: str) -> Node:
        if name not in values:
            if name not in stored:
                raise ModelError(f"nothing defines the tensor {name!r}")
            values[name] = file.constant(b, stored[name])
        return values[name]

    for node in nodes:
        b.sources = (_label(node),)
        kind = node.op_type if node.domain in _STANDARD else f"{node.domain}.{node.op_type}"
        try:
            if kind not in CONVERTERS:
                raise UnsupportedError
            if unknown.isdisjoint(node.input):
                site = Site(b, file, node, opset, [value(x) if x else None for x in node.input])
                for name, result in _convert_node(CONVERTERS[kind], site).items():
                    values[name] = result
                    results.append((_label(node), name, result))
                continue
        except UnsupportedError as error:
            name = node.name or next(iter(node.output))
            refused[f"{kind} with {error}" if str(error) else kind].append(name)
        except ModelError as error:
            raise ModelError(f"{_label(node)}: {error}") from None
        unknown.update(filter(None, node.output))
    if refused:
        raise UnsupportedError(refusal(refused))
    outputs = {output.name: value(output.name) for output in file.proto.graph.output}
    return Imported(b.graph(outputs), results)


def _convert_node(converter: Converter, site: Site) -> dict[str, Node]:
    try:
        result = converter(site)
    except (TypeError, ValueError, IndexError, ZeroDivisionError) as error:
        # Converters assume the operator's schema: attribute types, list lengths and ranks.
        raise ModelError(f"its attributes or input ranks break the schema ({error})") from error
    if site.unread:
        raise UnsupportedError(f"the attribute {min(site.unread)!r}")
    results = [result] if isinstance(result, Node) else result
    if any(site.outputs[len(results) :]):
        raise UnsupportedError(f"more than {len(results)} outputs")
    return {name: node for name, node in zip(site.outputs, results, strict=False) if name}
