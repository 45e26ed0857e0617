"""Builds DynamicDispatch's op list and tensor records for a model from another frontend."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from kernweave.export.dynamic_dispatch.expressing import INPUT, Expresser, Placed, Result, sizes_of
from kernweave.frontends.dynamic_dispatch.metadata import BUFFERS
from kernweave.frontends.dynamic_dispatch.own_fields import PortLayout
from kernweave.frontends.dynamic_dispatch.parameters import as_attr
from kernweave.frontends.dynamic_dispatch.shapes import PRODUCTS, type_of
from kernweave.frontends.imported import refusal
from kernweave.ir.graph import FLOAT32, Graph, Node
from kernweave.passes.algebra import use_reciprocals
from kernweave.passes.attention import find_attention
from kernweave.support.errors import UnsupportedError


@dataclass
class OpList:
    """A DynamicDispatch graph in float32, whose tensors have no sizes or offsets yet."""

    fields: dict[str, Any]  # the graph's JSON
    constants: dict[str, Node] = field(default_factory=dict)
    ports: dict[str, PortLayout] = field(default_factory=dict)

    def add_tensor(self, name: str, buffer: str, shape: tuple[int, ...]) -> str:
        self.fields["fused_tensors"][buffer]["packed_tensors"].append(name)
        self.fields["tensor_map"][name] = {
            "packed_buffer_label": buffer,
            "xrt_arg_id": BUFFERS.index(buffer),
            "dtype": "float",
            "shape": list(shape),
            "size_in_bytes": 0,
            "offset": 0,
        }
        return name

    def add_port(self, name: str, buffer: str, x: Placed) -> None:
        """Adds an input or output.

        If the op's layout differs from the model's, `ports` records the difference, so that callers
        keep the model's shape and order of axes.
        """
        corner = (0,) * x.places.ndim
        strides = [
            x.places[(*corner[:axis], min(size - 1, 1), *corner[axis + 1 :])]
            for axis, size in enumerate(x.places.shape)
        ]
        by_stride = tuple(map(int, np.argsort(strides)[::-1]))
        axes = tuple(range(x.places.ndim)) if x.is_dense() else by_stride
        if not x.is_dense(x.places.transpose(axes)):
            raise UnsupportedError(f"no op yields the elements of {name!r} in that order")
        if not x.is_dense() or x.places.shape != x.result.shape:
            self.ports[name] = PortLayout(x.places.shape, axes)
        self.add_tensor(name, buffer, x.result.shape)


def _needed(roots: list[Result]) -> list[Result]:
    """Returns the ops that the roots depend on, in the order in which they were made."""
    seen, pending = set(roots), list(roots)
    while pending:
        fresh = set(pending.pop().inputs) - seen
        seen |= fresh
        pending += fresh
    return sorted(seen, key=lambda result: result.serial)


def _outputs(graph: Graph, expresser: Expresser) -> dict[str, Placed]:
    """Returns the placed outputs, each with an op of its own, or raises an error for a culprit."""
    outputs: dict[str, Placed] = {}
    for name, node in graph.outputs.items():
        if node in expresser.culprits:
            culprit = expresser.culprits[node]
            where = culprit.where or f"output {name!r}"
            raise UnsupportedError(f"{where}: no DynamicDispatch op does this {culprit.op}")
        if node.static or (x := expresser.placed[node]).result.kind == INPUT:
            raise UnsupportedError(f"output {name!r} is not the result of any op")
        repeats = any(other.result is x.result for other in outputs.values())
        outputs[name] = replace(x, result=replace(x.result)) if repeats else x
    return outputs


def _add_ports(
    listed: OpList, inputs: dict[str, Placed], outputs: dict[str, Placed], results: list[Result]
) -> dict[Result, str]:
    """Adds the graph's inputs and outputs, and returns the tensor name of each one's result."""
    names = {x.result: name for name, x in outputs.items()}
    for name, given in inputs.items():
        uses = [x for x in results if x.kind == INPUT and x.name == name] or [given.result]
        if len(uses) > 1:
            raise UnsupportedError(f"ops need input {name!r} in {len(uses)} shapes")
        names[uses[0]] = name
        listed.add_port(name, "in", replace(given, result=uses[0]))
    for name, x in outputs.items():
        listed.add_port(name, "out", x)
    return names


def _add_ops(listed: OpList, results: list[Result], port_names: dict[Result, str]) -> None:
    """Adds each op, with its constants and, unless it yields an output, its scratch tensor."""
    names, taken = dict(port_names), set(port_names.values())

    def unique(name: str) -> str:
        while name in taken:
            name += "_"
        taken.add(name)
        return name

    for result in (x for x in results if x.kind != INPUT):
        op_name, constants = unique(result.name), []
        for role, value in zip(("weight", "bias"), result.constants, strict=False):
            shape = sizes_of(value)[:: -1 if result.kind in PRODUCTS else 1]
            constants.append(listed.add_tensor(unique(f"{op_name}.{role}"), "const", shape))
            listed.constants[constants[-1]] = value
        if result not in names:
            names[result] = listed.add_tensor(unique(f"{op_name}.out"), "scratch", result.shape)
        listed.fields["op_list"].append(
            {
                "name": op_name,
                "type": type_of(result.kind),
                "in_args": [names[x] for x in result.inputs],
                "const_args": constants,
                "out_args": [names[result]],
                "attrs": {name: as_attr(value) for name, value in result.attrs.items()},
            }
        )


def _listed(graph: Graph, expresser: Expresser) -> OpList:
    buffers = {
        label: {"buffer_size": 0, "xrt_arg_id": number, "packed_tensors": []}
        for number, label in enumerate(BUFFERS)
    }
    listed = OpList({"op_list": [], "fused_tensors": buffers, "tensor_map": {}})
    inputs = {name: expresser.placed[node] for name, node in graph.inputs.items()}
    outputs = _outputs(graph, expresser)
    results = _needed([x.result for x in outputs.values()])
    _add_ops(listed, results, _add_ports(listed, inputs, outputs, results))
    return listed


def op_list_of(graph: Graph) -> OpList:
    """Expresses a graph of fixed sizes in DynamicDispatch's ops, or raises UnsupportedError."""
    refused = {
        f"{x.dtype} inputs in a DynamicDispatch graph": [name]
        for name, x in graph.inputs.items()
        if x.dtype != FLOAT32
    }
    if graph.updates:
        refused["updates in place in a DynamicDispatch graph"] = list(graph.updates)
    if refused:
        raise UnsupportedError(refusal(refused))
    graph = find_attention(use_reciprocals(graph))
    # Convolutions suggest that the inputs are images. If that guess fails, try the other.
    images = any(x.op == "conv" for x in graph.nodes)
    try:
        return _listed(graph, Expresser(graph, images))
    except UnsupportedError as error:
        try:
            return _listed(graph, Expresser(graph, not images))
        except UnsupportedError:
            raise error from None
