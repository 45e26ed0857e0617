"""Converts a functional graph of ATen operators to a graph of primitives."""

from __future__ import annotations

import inspect
import operator
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from kernweave.frontends.imported import Imported, refusal
from kernweave.frontends.torch.control import STRUCTURES
from kernweave.frontends.torch.examples import SYMBOLIC, expression_of
from kernweave.frontends.torch.inferred import as_inferred
from kernweave.frontends.torch.inputs import declare_inputs
from kernweave.frontends.torch.program import (
    Program,
    attribute_of,
    is_assertion,
    is_lookup,
    kind_of,
    origin_of,
    place_of,
)
from kernweave.frontends.torch.registry import COMPLEX_CONVERTERS, CONVERTERS, converter_for
from kernweave.frontends.torch.site import Complex, Site, mapped, nodes_in, split_complex
from kernweave.frontends.torch.sizes import Sizes
from kernweave.frontends.torch.tensors import digest, read_only
from kernweave.ir.builder import Builder
from kernweave.ir.control import is_segmented
from kernweave.ir.graph import BOOL, FLOAT32, INT64, Node
from kernweave.ir.interpreter import static_value
from kernweave.ir.origin import Origin
from kernweave.support.errors import ModelError, UnsupportedError, check

# Converters do not get these keywords: the result's inferred type already shows their effect,
# or they only say where the result is stored.
_SETTLED = {"dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking", "implicit"}
_CHECKS = ("aten::_assert", "aten::sym_constrain_range")
_READERS = (torch.ops.aten._local_scalar_dense.default, torch.ops.aten.item.default)
_signature = cache(inspect.signature)


def _values(tensor: Any, expected: bytes, name: str) -> np.ndarray:
    """Returns a weight's values, after checking them against the digest in the cache key."""
    values = read_only(tensor).copy()
    check(digest(values) == expected, f"the weight {name!r} changed while it was being compiled")
    return values


def _is_check(node: Any) -> bool:
    return isinstance(node.target, torch._ops.OpOverload) and node.target.name().startswith(_CHECKS)


def _has_complex_tensors(node: Any) -> bool:
    examples = tree_leaves([x.meta.get("val") for x in (node, *node.all_input_nodes)])
    return any(isinstance(x, torch.Tensor) and x.is_complex() for x in examples)


class _AlreadyRefused(Exception):
    """An inner graph has something unsupported, which is on the list of refusals by now."""


class _Conversion:
    """Converts one FX graph: the program's own, or that of a branch or a loop body."""

    def __init__(
        self, program: Program, module: Any, sizes: Sizes, refused: dict[str, list[str]]
    ) -> None:
        self.program, self.module, self.sizes, self.b = program, module, sizes, sizes.b
        self.values: dict[Any, Any] = {}
        self.tables: dict[Any, Any] = {}  # weights that lookups read in place, as inputs
        self.results: list[tuple[Origin, str, Node]] = []
        self.assertions: list[Node] = []  # each is true, or else fails the call
        self.refused = refused
        # Values downstream of a refusal. Conversion goes on around them, to list every refusal.
        self.unknown: set[Any] = set()

    def visit_all(self) -> None:
        for node in self.module.graph.nodes:
            if node.op == "call_function":
                self.visit(node)

    def call(self, b: Builder, module: Any, operands: Sequence[Any] | None) -> list[Any]:
        """Converts an inner graph, and returns its results. Without operands it only refuses."""
        inner = _Conversion(self.program, module, self.sizes.within(b), self.refused)
        placeholders = module.graph.find_nodes(op="placeholder")
        inner.unknown.update(placeholders if operands is None else ())
        with b.attributed_to(self.b.origins):
            for node, operand in zip(placeholders, operands or (), strict=False):
                inner.take(node, operand)
            inner.visit_all()
            if inner.unknown:
                raise _AlreadyRefused
            return [inner.checked(x) for x in tree_leaves(module.graph.output_node().args[0])]

    def take(self, node: Any, value: Any) -> None:
        """Records a node's value. `value` builds a number afresh, from its expression."""
        example = node.meta.get("val")
        value = as_inferred(self.sizes, value, example, self.program.rounds_results)
        if not isinstance(example, SYMBOLIC):
            self.values[node] = value

    def value(self, node: Any) -> Any:
        """Returns what an FX node stands for: a node, a list of them, a size or a number."""
        if node not in self.values:
            example = node.meta.get("val")
            if node in self.program.weights:
                self.values[node] = self._weight(node, self.program.weights[node])
            elif node.op == "get_attr":
                held = attribute_of(self.module, node)
                self.values[node] = self._weight(node, held) if torch.is_tensor(held) else held
            else:
                return self.sizes.number(example)
        return self.values[node]

    def _weight(self, node: Any, tensor: Any) -> Node | Complex:
        values = read_only(tensor)
        known = self.program.digests.get(node) or digest(values)
        load = partial(_values, tensor, known, node.name)
        return split_complex(self.b, self.b.weight(load, values.dtype, values.shape, known))

    def declare_state(self) -> dict[str, Any]:
        """Makes each weight that the program updates an input, and returns their next values.

        All state starts as zeros, so a flag says when another first value has to stand in.
        """
        b, following = self.b, dict[str, Any]()
        for name, (node, new) in self.program.state.items():
            first = self.value(node)
            values = read_only(self.program.weights[node])
            given = split_complex(b, b.input(f"state:{name}", values.dtype, values.shape))
            following[f"state:{name}"] = new
            if any(static_value(x).tobytes().strip(b"\0") for x in nodes_in(first)):
                started, following["started:"] = b.input("started:", BOOL, ()), True
                pairs = zip(nodes_in(given), nodes_in(first), strict=True)
                parts = [b.apply("select", started, *pair) for pair in pairs]
                given = Complex(*parts) if parts[1:] else parts[0]
            self.values[node] = given
        return following

    def visit(self, node: Any) -> None:
        """Converts an FX node, or records why it is refused."""
        self.b.origins = (origin_of(node),)
        try:
            if not self._convert(node):
                self.unknown.add(node)
        except _AlreadyRefused:
            self.unknown.add(node)
        except UnsupportedError as error:
            kind = f"{kind_of(node)} with {error}" if str(error) else kind_of(node)
            if place_of(node) not in (places := self.refused.setdefault(kind, [])):
                places.append(place_of(node))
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
        elif isinstance(example, (*SYMBOLIC, int, float)) and node.target not in _READERS:
            pass  # `value` builds a number from its expression where it is used
        elif node.target is operator.getitem:
            if known:
                self.values[node] = self.value(node.args[0])[node.args[1]]
        elif isinstance(node.target, torch._ops.HigherOrderOperator):
            self._convert_structure(node, known)
        else:
            is_complex = _has_complex_tensors(node)
            converter = converter_for(node.target, COMPLEX_CONVERTERS if is_complex else CONVERTERS)
            if converter is None:
                raise UnsupportedError("complex numbers" if converter_for(node.target) else "")
            if known:
                self.take(node, self._apply(converter, node))
        if isinstance(value := self.values.get(node), Node):
            self.results.append((self.b.origins[0], node.name, value))
        return known

    def _convert_structure(self, node: Any, known: bool) -> None:
        if (structure := STRUCTURES.get(node.target.name())) is None or node.kwargs:
            raise UnsupportedError
        if known:
            operands = torch.fx.node.map_arg(node.args, self.value)
            self.take(node, structure(Site(self.b, self.sizes, node), self.call, *operands))
            return
        for module in (self.value(x) for x in node.all_input_nodes if x.op == "get_attr"):
            if isinstance(module, torch.fx.GraphModule):
                with suppress(_AlreadyRefused):
                    self.call(self.b.nested(), module, None)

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
        return converter(site, *positional, **keywords)

    def checked(self, source: Any) -> Any:
        """Returns a value that leaves the graph. An assertion runs only if one depends on it."""
        b, value = (
            self.b,
            self.value(source) if isinstance(source, torch.fx.Node) else self.sizes.number(source),
        )

        def after(holds: Node, x: Node) -> Node:
            return b.apply("select", holds, x, b.constant(0, x.dtype))

        for holds in self.assertions:
            value = mapped(partial(after, holds), value)
        return value

    def result(self, name: str, source: Any) -> Node:
        """Returns the node for an output or an update, with its axes in their memory order."""
        b, value = self.b, self.checked(source)
        if isinstance(value, bool | float):
            return b.constant(value)
        if isinstance(value, Complex):
            if value.real.dtype != FLOAT32:
                raise UnsupportedError(
                    f"output {name!r}: Kernweave gives complex results only as complex64"
                )
            value = b.apply("complex", value.real, value.imag)
        if not isinstance(value, Node):
            return b.sizes(value)
        return b.transpose(value, self.program.orders.get(name, range(value.rank)))


def import_program(program: Program, shapes: Mapping[str, Any] | None = None) -> Imported:
    b = Builder()
    conversion = _Conversion(program, program.module, sizes := Sizes(b), {})
    for node, x in declare_inputs(sizes, program, shapes or {}).items():
        (conversion.tables if node in program.weights else conversion.values)[node] = split_complex(
            b, x
        )
    following = conversion.declare_state()
    for condition in filter(sizes.knows, program.conditions):
        sizes.require(condition)
    conversion.visit_all()
    if conversion.refused:
        raise UnsupportedError(refusal(conversion.refused))
    state = {name: f"next {name}" for name in following}
    results = program.outputs | {state[name]: x for name, x in following.items()}
    outputs = {name: conversion.result(name, x) for name, x in results.items()}
    updates = {name: conversion.result(name, x) for name, x in program.updates.items()}
    # In PyTorch, an input that overlaps an updated one changes with it. Here it would not.
    graph = replace(b.graph(outputs), updates=updates, updates_alone=bool(updates))
    if updates and is_segmented(graph):
        reason = "an updated input in a program with control flow or sizes that depend on data"
        raise UnsupportedError(refusal({reason: list(updates)}))
    return Imported(graph, conversion.results, state=state)
