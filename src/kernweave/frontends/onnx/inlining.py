"""Inlines the functions that a model defines for itself."""

from __future__ import annotations

import graphlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

import onnx
import onnx.inliner
from google.protobuf.message import DecodeError

from kernweave.frontends.onnx.wiring import inner_graphs, with_inner_nodes
from kernweave.support.errors import ModelError
from kernweave.support.limits import (
    DEEPEST_GRAPHS,
    LARGEST_ONNX_BYTES,
    MOST_INLINED_NODES,
    check_limit,
)

_Key = tuple[str, str, str]


@dataclass
class _Extent:
    """Upper bounds on the size of a body once all its calls are inlined."""

    nodes: int = 0
    size: int = 0  # in bytes
    depth: int = 0
    references: int = 0  # each becomes a copy of one of the caller's attributes


def _key(domain: str, name: str, overload: str) -> _Key:
    return "" if domain == "ai.onnx" else domain, name, overload


def _calls(nodes: Iterable[onnx.NodeProto]) -> set[_Key]:
    found = (x for outer in nodes for x in with_inner_nodes(outer))
    return {_key(x.domain, x.op_type, x.overload) for x in found}


def _extent(nodes: Iterable[onnx.NodeProto], callees: Mapping[_Key, _Extent]) -> _Extent:
    whole = _Extent()
    for node in nodes:
        callee = callees.get(_key(node.domain, node.op_type, node.overload), _Extent())
        graphs = [_extent(graph.node, callees) for graph in inner_graphs(node)]
        copies, references = (
            max(callee.references, 1),
            sum(bool(x.ref_attr_name) for x in node.attribute),
        )
        whole.nodes += 1 + callee.nodes + copies * sum(x.nodes for x in graphs)
        whole.size += callee.size + copies * (node.ByteSize() + sum(x.size for x in graphs))
        whole.references += copies * (references + sum(x.references for x in graphs))
        whole.depth = max(whole.depth, callee.depth + max((x.depth for x in graphs), default=0))
    return replace(whole, depth=whole.depth + 1)


def _check_expansion(model: onnx.ModelProto) -> None:
    """Refuses a model that inlining would make too large.

    Forty functions that each call the next one twice would fill any memory.
    """
    bodies: dict[_Key, list[onnx.NodeProto]] = {}
    for function in model.functions:
        bodies.setdefault(_key(function.domain, function.name, function.overload), []).extend(
            function.node
        )
    needs = {key: _calls(nodes) & bodies.keys() for key, nodes in bodies.items()}
    extents: dict[_Key, _Extent] = {}
    try:
        for key in graphlib.TopologicalSorter(needs).static_order():
            extents[key] = _extent(bodies[key], extents)
            check_limit(extents[key].depth, DEEPEST_GRAPHS, "calls lie {} deep")
    except graphlib.CycleError as error:
        raise ModelError(f"{error.args[1][0][1]!r} calls itself") from None
    whole = _extent(model.graph.node, extents)
    check_limit(whole.nodes, MOST_INLINED_NODES, "that would make {} nodes")
    check_limit(whole.size, LARGEST_ONNX_BYTES, "that would make {} bytes")


def inlined(model: onnx.ModelProto) -> onnx.ModelProto:
    _check_expansion(model)
    try:
        return onnx.inliner.inline_local_functions(model)
    except (RuntimeError, ValueError, DecodeError, onnx.checker.ValidationError) as error:
        raise ModelError(str(error)) from None
