"""Finds which of a graph's nodes are needed, and in which order."""

from __future__ import annotations

import graphlib
from collections.abc import Iterable, Iterator, Sequence

import onnx

from kernweave.ir.origin import Origin
from kernweave.support.errors import ModelError


def kind_of(node: onnx.NodeProto) -> str:
    """Returns the operator's name as the registry spells it."""
    return str(node.op_type if node.domain in ("", "ai.onnx") else f"{node.domain}.{node.op_type}")


def origin_of(node: onnx.NodeProto) -> Origin:
    """A node without a name goes by the name of its first output."""
    return Origin.node(node.op_type, node.name or next(iter(node.output), ""))


def inner_graphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    return (x.g for x in node.attribute if x.type == onnx.AttributeProto.GRAPH)


def with_inner_nodes(node: onnx.NodeProto) -> Iterator[onnx.NodeProto]:
    """Yields a node and all the nodes of its subgraphs, at any depth."""
    yield node
    for graph in inner_graphs(node):
        for inner in graph.node:
            yield from with_inner_nodes(inner)


def reads_of(node: onnx.NodeProto) -> list[str]:
    """Returns the names of a node's inputs, and of the outer tensors that its subgraphs use."""
    names = [name for name in node.input if name]
    for graph in inner_graphs(node):
        defined = {x.name for x in (*graph.input, *graph.initializer)}
        defined.update(name for inner in graph.node for name in inner.output)
        used = [
            *(x for inner in graph.node for x in reads_of(inner)),
            *(x.name for x in graph.output),
        ]
        names += [name for name in used if name not in defined]
    return names


def _appended_output(graph: onnx.GraphProto, name: str) -> int | None:
    """Returns the number of the output that is the named sequence with items appended.

    Returns None if the graph does anything else with the sequence, or with a stage in between.
    """
    outputs = [x.name for x in graph.output]
    reads = [(node, set(reads_of(node))) for node in graph.node]
    for _ in range(len(reads) + 1):
        readers = [node for node, names in reads if name in names]
        if len(readers) + outputs.count(name) != 1:
            break
        if not readers:
            return outputs.index(name)
        if (number := _appending_output(readers[0], name)) is None:
            break
        name = readers[0].output[number] if number < len(readers[0].output) else ""
    return None


def _appending_output(node: onnx.NodeProto, name: str) -> int | None:
    """Returns the number of the node's output that is the named sequence with items appended."""
    inputs, graphs = [x for x in node.input if x], list(inner_graphs(node))
    if node.domain not in ("", "ai.onnx"):
        return None
    if node.op_type == "If" and name not in inputs:
        numbers = {_appended_output(graph, name) for graph in graphs}
        return numbers.pop() if len(numbers) == 1 else None
    if reads_of(node).count(name) != 1:
        return None
    if node.op_type == "Loop" and name in node.input[2:] and graphs:
        number = list(node.input).index(name) - 2
        return number if only_appends(graphs[0], number) else None
    is_plain = (node.op_type, len(inputs)) in (("Identity", 1), ("SequenceInsert", 2))
    return 0 if is_plain and inputs[0] == name else None


def only_appends(body: onnx.GraphProto, number: int) -> bool:
    """Returns whether a loop's body only appends to this part of its state, and never reads it."""
    stored = {tensor.name for tensor in body.initializer}
    names = [x.name for x in body.input if x.name not in stored][2:]
    return number < len(names) and _appended_output(body, names[number]) == number + 1


def needed_nodes(given: Iterable[onnx.NodeProto], outputs: Sequence[str]) -> list[onnx.NodeProto]:
    """Returns the nodes that the outputs depend on, producers first, in file order if possible."""
    nodes = list(given)
    producer: dict[str, int] = {}
    for number, node in enumerate(nodes):
        for name in filter(None, node.output):
            if producer.setdefault(name, number) != number:
                raise ModelError(
                    f"{origin_of(node).label} writes {name!r}, which another node also writes"
                )
    needs: dict[int, set[int]] = {}
    pending = [producer[name] for name in outputs if name in producer]
    while pending:
        number = pending.pop()
        if number not in needs:
            needs[number] = {producer[name] for name in reads_of(nodes[number]) if name in producer}
            pending += needs[number]
    if all(earlier < number for number, before in needs.items() for earlier in before):
        return [nodes[number] for number in sorted(needs)]
    try:
        return [nodes[number] for number in graphlib.TopologicalSorter(needs).static_order()]
    except graphlib.CycleError as error:
        raise ModelError(f"{origin_of(nodes[error.args[1][0]]).label} depends on itself") from None
