"""A traced PyTorch program, in the form that the importer converts."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from kernweave.frontends.torch.tensors import digests
from kernweave.ir.origin import Origin


def place_of(node: Any) -> str:
    """Returns the node's name, prefixed by the path of the module that it came from."""
    paths = [path for path, _ in (node.meta.get("nn_module_stack") or {}).values()]
    path = paths[-1].removeprefix("L['self'].") if paths else ""
    return f"{path}/{node.name}" if path else str(node.name)


def kind_of(node: Any) -> str:
    return str(getattr(node.target, "overloadpacket", None) or getattr(node.target, "__name__", ""))


def origin_of(node: Any) -> Origin:
    return Origin.node(kind_of(node) or node.op, place_of(node))


@dataclass
class Program:
    """An FX graph, and the part that each placeholder and result plays."""

    module: Any
    inputs: dict[str, Any]  # placeholders, by the name that a caller uses
    weights: dict[Any, Any]  # tensors, by placeholder
    outputs: dict[str, Any]  # nodes or numbers
    updates: dict[str, Any] = field(default_factory=dict)  # what a call leaves in these inputs
    conditions: Sequence[Any] = ()  # on the sizes, in SymPy's terms
    # The order in which an input's or output's axes lie in memory, where it is not their own.
    orders: dict[str, list[int]] = field(default_factory=dict)
    # For each weight that someone may still write to, the digest that went into the cache key.
    digests: dict[Any, bytes] = field(default_factory=dict)

    def description(self) -> bytes:
        """Returns all that decides what the program computes, except the values of `weights`."""
        lines: list[Any] = [torch.__version__, self.inputs, self.outputs, self.updates]
        lines += [list(self.weights), self.conditions, self.orders]
        for node in self.module.graph.nodes:
            example = node.meta.get("val")
            if isinstance(example, torch.Tensor):
                example = example.dtype, example.shape, example.stride()
            lines.append((node, str(node.target), node.args, node.kwargs, example, origin_of(node)))
        held = (attribute_of(self, node) for node in self.module.graph.find_nodes(op="get_attr"))
        return repr([lines, digests(x for x in held if isinstance(x, torch.Tensor))]).encode()


def attribute_of(program: Program, node: Any) -> Any:
    return operator.attrgetter(node.target)(program.module)
