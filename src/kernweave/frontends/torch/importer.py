"""Converts a functional graph of ATen operators to a graph of primitives."""

from __future__ import annotations

import inspect
import operator
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np
import torch

from kernweave.frontends.imported import Imported, refusal
from kernweave.frontends.torch.inputs import declare_inputs
from kernweave.frontends.torch.program import Program, attribute_of, kind_of, origin_of, place_of
from kernweave.frontends.torch.registry import converter_for
from kernweave.frontends.torch.site import Site
from kernweave.frontends.torch.sizes import SYMBOLIC, Sizes, expression_of
from kernweave.frontends.torch.tensors import check_plain, digest, dtype_of, read_only
from kernweave.ir.builder import Builder
from kernweave.ir.graph import BOOL, FLOAT32, INT64, Node
from kernweave.ir.origin import Origin
from kernweave.lowerings.narrow_floats import rounded_to
from kernweave.support.errors import ModelError, UnsupportedError, check

# Converters do not get these keywords: the result's inferred type already shows their effect,
# or they only say where the result is stored.
_SETTLED = {"dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking", "implicit"}
_CHECKS = ("aten::_assert", "aten::sym_constrain_range")
_signature = cache(inspect.signature)


def _values(tensor: Any, expected: bytes, name: str) -> np.ndarray:
    """Returns a weight's values, after checking them against the digest in the cache key."""
    values = read_only(tensor).copy()
    check(digest(values) == expected, f"the weight {name!r} changed while it was being compiled")
    return values


def _is_check(node: Any) -> bool:
    return isinstance(node.target, torch._ops.OpOverload) and node.target.name().startswith(_CHECKS)


def is_assertion(node: Any) -> bool:
    """Returns whether a node checks a tensor's value, as `assert` and `one_hot` do."""
    return getattr(node.target, "overloadpacket", None) is torch.ops.aten._assert_async


def is_lookup(node: Any) -> bool:
    """Returns whether a node picks rows from the table that is its first argument."""
    return node.target is torch.ops.aten.embedding.default


class _Conversion:
    def __init__(self, program: Program, shapes: Mapping[str, Any]) -> None:
        self.program, self.b = program, Builder()
        self.sizes = Sizes(self.b)
        self.values: dict[Any, Any] = declare_inputs(self.sizes, program, shapes)
        # A table that is both an input and a weight is read in place by lookups alone.
        self.tables = {x: self.values.pop(x) for x in program.weights if x in self.values}
        self.results: list[tuple[Origin, str, Node]] = []
        self.assertions: list[Node] = []  # each is true, or else fails the call
        self.refused: dict[str, list[str]] = defaultdict(list)
        # Values downstream of a refusal. Conversion goes on around them, to list every refusal.
        self.unknown: set[Any] = set()

    def value(self, node: Any) -> Any:
        """Returns what an FX node stands for: a node, a list of them, a size or a number."""
        if node not in self.values:
            example = node.meta.get("val")
            if node in self.program.weights:
                self.values[node] = self._weight(node, self.program.weights[node])
            elif node.op == "get_attr":
                self.values[node] = self._weight(node, attribute_of(self.program, node))
            elif isinstance(example, torch.SymInt):
                return self.sizes.dim(expression_of(example))
            elif isinstance(example, torch.SymFloat):
                return self.sizes.real(expression_of(example))
            elif isinstance(example, torch.SymBool):
                return self.b.cast(self.b.sizes(self.sizes.truth(expression_of(example))), BOOL)
            else:
                return example
        return self.values[node]

    def _weight(self, node: Any, tensor: Any) -> Node:
        values = read_only(tensor)
        known = self.program.digests.get(node) or digest(values)
        load = partial(_values, tensor, known, node.name)
        return self.b.weight(load, values.dtype, values.shape, known)

    def visit(self, node: Any) -> None:
        """Converts an FX node, or records why it is refused."""
        self.b.origins = (origin_of(node),)
        try:
            if not self._convert(node):
                self.unknown.add(node)
        except UnsupportedError as error:
            kind = f"{kind_of(node)} with {error}" if str(error) else kind_of(node)
            self.refused[kind].append(place_of(node))
            self.unknown.add(node)
        except ModelError as error:
            raise ModelError(f"{origin_of(node).label}: {error}") from None

    def _convert(self, node: Any) -> bool:
        """Converts an FX node, and returns whether its value is known."""
        known, example = self.unknown.isdisjoint(node.all_input_nodes), node.meta.get("val")
        if _is_check(node):
            if known and node.target is torch.ops.aten._assert_scalar.default:
                condition = node.args[0]
                condition = condition if isinstance(condition, bool) else condition.meta["val"]
                self.sizes.require(expression_of(condition))
            elif known and is_assertion(node):
                self.assertions.append(self._asserted(*node.args))
        elif isinstance(example, (*SYMBOLIC, int, float)):
            pass  # `value` builds a number from its expression where it is used
        elif node.target is operator.getitem:
            if known:
                self.values[node] = self.value(node.args[0])[node.args[1]]
        elif (converter := converter_for(node.target)) is None:
            raise UnsupportedError
        elif known:
            self.values[node] = self._apply(converter, node)
        if isinstance(value := self.values.get(node), Node):
            self.results.append((self.b.origins[0], node.name, value))
        return known

    def _asserted(self, condition: Any, message: str = "") -> Node:
        """Returns a node that is true if the condition holds, and otherwise fails the call.

        Compiled code fails only at an index out of range, so a false condition selects one.
        """
        b = self.b
        (origin,) = b.origins
        b.origins = (origin._replace(label=f"the failed assertion {message!r} of {origin.label}"),)
        holds = b.reshape(b.cast(self.value(condition), BOOL), ())
        index = b.apply("select", holds, b.constant(0, INT64), 2)
        return b.emit("gather", b.constant([True, False]), index, axis=0)

    def _apply(self, converter: Any, node: Any) -> Any:
        """Calls a converter with the operator's arguments, filling in the schema's defaults."""
        given, named = torch.fx.node.map_arg((node.args, node.kwargs), self.value)
        positional, keywords = list(given), {}
        if is_lookup(node) and node.args[0] in self.tables:
            positional[0] = self.tables[node.args[0]]
        for argument in node.target._schema.arguments[len(given) :]:
            value = named.get(argument.name, argument.default_value)
            if not argument.kwarg_only:
                positional.append(value)
            elif argument.name not in _SETTLED:
                keywords[argument.name] = value
        site = Site(self.b, self.sizes, node)
        try:
            _signature(converter).bind(site, *positional, **keywords)
        except TypeError:
            raise UnsupportedError(f"the overload {node.target._overloadname!r}") from None
        result, example = converter(site, *positional, **keywords), node.meta["val"]
        if isinstance(example, torch.Tensor):
            return self._as_inferred(result, example)
        return [x and self._as_inferred(x, like) for x, like in zip(result, example, strict=False)]

    def _as_inferred(self, x: Node, example: Any) -> Node:
        """Gives a converter's result the type and shape that PyTorch inferred for it."""
        b, dtype, shape = self.b, dtype_of(example.dtype), self.sizes.shape(example)
        check_plain(example)
        if x.dtype != dtype:
            x = rounded_to(b, x, dtype) if x.dtype == FLOAT32 else b.cast(x, dtype)
        if x.shape == shape:
            return x
        if x.rank != len(shape):
            return b.reshape(x, shape)  # reductions keep their axes
        for have, want in zip(x.shape, shape, strict=True):
            b.require(have, "==", want, "the program was traced for other sizes")
        return b.conform(x, shape)

    def result(self, name: str, source: Any) -> Node:
        """Returns the node for an output or an update, with its axes in their memory order."""
        value = self.value(source) if isinstance(source, torch.fx.Node) else source
        if isinstance(value, bool | float):
            return self.b.constant(value)
        if not isinstance(value, Node):
            return self.b.sizes(value)
        for holds in self.assertions:  # an assertion runs only if a result depends on it
            value = self.b.apply("select", holds, value, self.b.constant(0, value.dtype))
        return self.b.transpose(value, self.program.orders.get(name, range(value.rank)))


def import_program(program: Program, shapes: Mapping[str, Any] | None = None) -> Imported:
    conversion = _Conversion(program, shapes or {})
    conversion.b.origins = (Origin.part("the inputs"),)
    for condition in program.conditions:
        if all(symbol in conversion.sizes.known for symbol in condition.free_symbols):
            conversion.sizes.require(condition)
    for node in program.module.graph.nodes:
        if node.op == "call_function":
            conversion.visit(node)
    if conversion.refused:
        raise UnsupportedError(refusal(conversion.refused))
    outputs = {name: conversion.result(name, x) for name, x in program.outputs.items()}
    updates = {name: conversion.result(name, x) for name, x in program.updates.items()}
    # In PyTorch, an input that overlaps an updated one changes with it. Here it would not.
    graph = replace(conversion.b.graph(outputs), updates=updates, updates_alone=bool(updates))
    return Imported(graph, conversion.results)
