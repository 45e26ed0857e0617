"""How the arguments and results of a graph from `torch.compile` cross to a model and back.

Tensors keep the layout and the sharing of memory that they would have in PyTorch.
"""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch

from kernweave.frontends.torch.examples import SYMBOLIC, expression_of, memory_order
from kernweave.frontends.torch.program import Program, is_assertion, is_lookup
from kernweave.frontends.torch.tensors import as_tensor, borrowed
from kernweave.support.errors import UnsupportedError

# Makes one result from the call's arguments and the model's outputs.
Maker: TypeAlias = Callable[[Sequence[Any], Mapping[str, Any]], Any]


def is_view(node: Any) -> bool:
    if node.target is operator.getitem:
        return is_view(node.args[0])
    return bool(getattr(node.target, "is_view", False))


def owner_of(node: Any) -> Any:
    """Returns the node whose memory this one is a view of, or else the node itself."""
    while is_view(node):
        node = node.args[0]
    return node


def _is_tensor(node: Any) -> bool:
    return isinstance(node, torch.fx.Node) and isinstance(node.meta.get("val"), torch.Tensor)


class Boundary:
    """Maps a graph's arguments to a model's inputs, and the model's outputs to its results.

    The model computes only the results that own new memory. Numbers that follow from the
    arguments, and views of an argument or of a shared result, are made in Python for each call.
    """

    def __init__(self, module: Any) -> None:
        self._module, self._placeholders = module, module.graph.find_nodes(op="placeholder")
        self._outputs: dict[str, Any] = {}
        self._orders: dict[str, list[int]] = {}  # of the axes in memory, where not row-major
        self._symbols = {
            expression_of(node.meta["val"]): position
            for position, node in enumerate(self._placeholders)
            if isinstance(node.meta.get("val"), torch.SymInt)
        }
        for node in filter(_is_tensor, self._placeholders):
            self._note_order(node.name, node)
        returned = module.graph.output_node().args[0]
        self._sharers = Counter(owner_of(node) for node in returned if _is_tensor(node))
        self._makers = [self._maker(node) for node in returned]
        if not self._outputs:  # assertions are checked only on the way to an output
            for node in filter(is_assertion, module.graph.nodes):
                self._output(node.args[0])
        self._restored = {
            name: np.argsort(self._orders[name]).tolist() if name in self._orders else None
            for name in self._outputs
        }

    def _note_order(self, name: str, node: Any) -> None:
        order = memory_order(node.meta["val"])
        if order and order != sorted(order):
            self._orders[name] = order

    def _output(self, node: Any) -> Maker:
        """Makes the node an output of the model."""
        self._outputs[node.name] = node
        self._note_order(node.name, node)
        return lambda arguments, outputs: outputs[node.name]

    def _number(self, number: Any) -> Maker:
        """Returns the maker of a number. One that depends on data is an output of the model."""
        if not isinstance(number, SYMBOLIC):
            return lambda arguments, outputs: number
        e = expression_of(number)
        if not e.free_symbols <= self._symbols.keys():
            self._outputs[name := f"number {e}"] = number
            return lambda arguments, outputs: outputs[name].item()
        kind = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}[type(number)]
        used = [(symbol, self._symbols[symbol]) for symbol in e.free_symbols]
        return lambda arguments, outputs: kind(e.xreplace({x: arguments[n] for x, n in used}))

    def _maker(self, node: Any) -> Maker:
        if not _is_tensor(node):
            return self._number(node.meta["val"] if isinstance(node, torch.fx.Node) else node)
        owner = owner_of(node)
        if owner.op == "placeholder":
            position = self._placeholders.index(owner)
            return self._view(node, owner, lambda arguments, outputs: arguments[position])
        if self._sharers[owner] == 1:
            return self._output(node)
        if memory_order(owner.meta["val"]) is None:
            raise UnsupportedError(f"Kernweave does not support the layout of {owner.name!r}")
        return self._view(node, owner, self._output(owner))

    def _view(self, node: Any, owner: Any, whole: Maker) -> Maker:
        """Returns the maker of a view of `owner`, given the maker of `owner` itself."""
        if node is owner:
            return whole
        example, base = node.meta["val"], owner.meta["val"]
        if example.dtype != base.dtype or any(x.is_conj() or x.is_neg() for x in (example, base)):
            raise UnsupportedError(f"Kernweave does not support returning the view {node.name!r}")
        shape, strides = ([self._number(n) for n in x] for x in (example.shape, example.stride()))
        offset = self._number(example.storage_offset() - base.storage_offset())

        def view(arguments: Sequence[Any], outputs: Mapping[str, Any]) -> Any:
            tensor = whole(arguments, outputs)
            layout = ([number(arguments, outputs) for number in x] for x in (shape, strides))
            return tensor.as_strided(*layout, tensor.storage_offset() + offset(arguments, outputs))

        return view

    @property
    def computes(self) -> bool:
        """Whether the graph leaves anything for a model to compute."""
        return bool(self._outputs)

    def program(self, weights: Mapping[int, Any]) -> Program:
        """Returns the graph as a program, with the arguments in `weights` as constants.

        A table of embeddings is an input even so. A lookup gains nothing from a copy of it, and a
        tied output layer packs it in another order.
        """
        nodes = self._placeholders
        tables = {node.args[0] for node in self._module.graph.nodes if is_lookup(node)}
        given = (node for n, node in enumerate(nodes) if n not in weights or node in tables)
        inputs = {
            x.name: x
            for x in given
            if _is_tensor(x) or expression_of(x.meta["val"]) in self._symbols
        }
        stored = {nodes[position]: tensor for position, tensor in weights.items()}
        return Program(self._module, inputs, stored, self._outputs, orders=self._orders)

    def positions(self, names: Sequence[str]) -> list[tuple[str, int]]:
        """Pairs each input's name with its position among the arguments, for `feeds`."""
        places = {node.name: position for position, node in enumerate(self._placeholders)}
        return [(name, places[name]) for name in names]

    def feeds(self, wanted: Sequence[tuple[str, int]], arguments: Sequence[Any]) -> dict[str, Any]:
        feeds = {}
        for name, position in wanted:
            value = arguments[position]
            array = np.array(value, np.int64) if isinstance(value, int) else borrowed(value)
            feeds[name] = array.transpose(self._orders[name]) if name in self._orders else array
        return feeds

    def results(self, arguments: Sequence[Any], arrays: Mapping[str, np.ndarray]) -> list[Any]:
        outputs = {
            name: as_tensor(arrays[name] if order is None else arrays[name].transpose(order))
            for name, order in self._restored.items()
        }
        return [make(arguments, outputs) for make in self._makers]
