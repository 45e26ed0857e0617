"""A traced PyTorch program, in the form that the importer converts."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch._higher_order_ops.wrap
from torch.utils._pytree import tree_map_only

from kernweave.frontends.torch.tensors import digests
from kernweave.ir.origin import Origin


def place_of(node: Any) -> str:
    """Returns the node's name, prefixed by the path of the module that it came from."""
    paths = [path for path, _ in (node.meta.get("nn_module_stack") or {}).values()]
    path = paths[-1].removeprefix("L['self'].") if paths else ""
    return f"{path}/{node.name}" if path else str(node.name)


def kind_of(node: Any) -> str:
    return str(getattr(node.target, "overloadpacket", None) or getattr(node.target, "__name__", ""))


def names_of(target: Any) -> list[str]:
    """Returns the names that an operator's converter may have, with the overload's first."""
    if not isinstance(target, torch._ops.OpOverload) or target._schema.is_mutable:
        return []
    name = str(target).removeprefix("aten.")
    return [name, name.rpartition(".")[0]]


def is_assertion(node: Any) -> bool:
    """Returns whether a node checks a tensor's value, as `assert` and `one_hot` do."""
    return getattr(node.target, "overloadpacket", None) is torch.ops.aten._assert_async


def is_lookup(node: Any) -> bool:
    """Returns whether a node picks rows from the table that is its first argument."""
    return node.target is torch.ops.aten.embedding.default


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
    # The weights that a call updates, by name: each one's placeholder and its next value.
    state: dict[str, tuple[Any, Any]] = field(default_factory=dict)
    # Whether each narrow result is rounded, as in PyTorch, even on its way to another operator.
    rounds_results: bool = False

    def description(self) -> bytes:
        """Returns all that decides what the program computes, except the values of `weights`."""
        lines: list[Any] = [torch.__version__, self.inputs, self.outputs, self.updates]
        lines += [list(self.weights), self.conditions, self.orders, self.state, self.rounds_results]
        held = []
        for module, node in all_nodes(self.module):
            example = tree_map_only(torch.Tensor, _layout, node.meta.get("val"))
            lines.append((node, str(node.target), node.args, node.kwargs, example, origin_of(node)))
            held += [attribute_of(module, node)] if node.op == "get_attr" else []
        return repr([lines, digests(x for x in held if isinstance(x, torch.Tensor))]).encode()


def _layout(tensor: Any) -> tuple[Any, ...]:
    return tensor.dtype, tensor.shape, tensor.stride()


def attribute_of(module: Any, node: Any) -> Any:
    return operator.attrgetter(node.target)(module)


def all_nodes(module: Any) -> Iterator[tuple[Any, Any]]:
    """Yields the nodes of a graph and of the graphs within it, each after its own module."""
    for node in module.graph.nodes:
        yield module, node
        held = attribute_of(module, node) if node.op == "get_attr" else None
        if isinstance(held, torch.fx.GraphModule):
            yield from all_nodes(held)


def uses_autocast(module: Any) -> bool:
    """Returns whether a graph that has not been lowered yet turns autocast on anywhere."""
    starts = (torch.amp.autocast_mode._enter_autocast, torch.ops.higher_order.wrap_with_autocast)
    regions = (node for _, node in all_nodes(module) if any(node.target is x for x in starts))
    return any(all(node.args[2:3]) for node in regions)  # The third argument is `enabled`.
