"""The tensors of one ONNX graph or function body, and the conversion of its nodes."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field, replace
from itertools import count
from typing import TypeAlias

import onnx

from kernweave.contract.symbolic import Dim, Symbol, evaluate
from kernweave.frontends.onnx.attributes import refuse_attributes
from kernweave.frontends.onnx.contents import Content
from kernweave.frontends.onnx.functions import function_body, has_function_body
from kernweave.frontends.onnx.reader import OnnxFile
from kernweave.frontends.onnx.registry import CONVERTERS
from kernweave.frontends.onnx.site import NotConstant, Site
from kernweave.frontends.onnx.text import FOR_STRINGS
from kernweave.frontends.onnx.values import MOST_COMBINATIONS, Choice, Value
from kernweave.frontends.onnx.wiring import kind_of, needed_nodes, origin_of
from kernweave.ir.builder import Builder
from kernweave.ir.graph import Node
from kernweave.support.errors import ModelError, UnsupportedError, check
from kernweave.support.limits import DEEPEST_GRAPHS, GROWTH, MOST_INNER_GRAPHS, check_limit

# Converts an operator that takes or gives more than tensors, or has graphs of its own.
Structure: TypeAlias = Callable[["Scope", Site, list[Value]], Sequence[Value]]
# Converts nodes until the named outputs are defined, given a function for a single node.
Walk: TypeAlias = Callable[
    ["Scope", Iterable[onnx.NodeProto], Collection[str], Callable[[onnx.NodeProto], None]], None
]
# These operators take a `Choice` as it is, from this input on.
_TAKES_CHOICES = {
    "Identity": 0,
    "Optional": 0,
    "OptionalHasElement": 0,
    "OptionalGetElement": 0,
    "Loop": 2,
}


def inspected_inputs(node: onnx.NodeProto) -> list[str]:
    """Returns the names of the inputs whose rank and presence the node's converter has to know."""
    return [name for name in node.input[: _TAKES_CHOICES.get(kind_of(node))] if name]


@dataclass(frozen=True)
class Scope:
    """The values of one graph, by name. It converts that graph's nodes and their subgraphs."""

    b: Builder
    file: OnnxFile
    opsets: Mapping[str, int]  # by domain; the standard's is ""
    structures: Mapping[str, Structure]
    walk: Walk
    values: dict[str, Value]
    stored: Mapping[str, onnx.TensorProto]  # the initializers
    axis_names: Mapping[Symbol, str]  # what the file calls the dynamic sizes of its inputs
    contents: Mapping[str, Content]  # what each name holds, unless it is numbers
    outer: Callable[[str], Value] | None = None  # looks a name up in the enclosing graph
    depth: int = 0
    relabels: bool = True  # whether new nodes are attributed to this graph's nodes, or its caller
    calls: Iterator[int] = field(default_factory=lambda: count(1))  # shared with inner scopes
    # The few values that a size from a branch can have, where each branch fixes it. Shared too.
    possible: dict[Symbol, set[int]] = field(default_factory=dict)

    def __getitem__(self, name: str) -> Value:
        if name not in self.values:
            if name in self.stored:
                self.values[name] = self.file.constant(self.b, self.stored[name])
            elif self.outer:
                self.values[name] = self.outer(name)
            else:
                raise ModelError(f"nothing defines the tensor {name!r}")
        return self.values[name]

    def choice_named(self, name: str) -> Choice | None:
        """Returns the name's value, if it is defined and is a `Choice`."""
        if name not in self.values and name not in self.stored and self.outer:
            with suppress(ModelError, UnsupportedError):  # The node that reads it reports this.
                self.values[name] = self.outer(name)
        return value if isinstance(value := self.values.get(name), Choice) else None

    def values_of(self, size: Dim) -> set[int] | None:
        """Returns all the values that a size can have, if they are known."""
        if isinstance(size, int):
            return {size}
        symbol, *others = size.symbols
        if others or symbol not in self.possible:
            return None
        return {evaluate(size, {symbol.name: n}.__getitem__) for n in self.possible[symbol]}

    def knows(self, node: onnx.NodeProto) -> bool:
        kind = kind_of(node)
        return kind in CONVERTERS or kind in self.structures or has_function_body(node, self.opsets)

    def convert(self, node: onnx.NodeProto) -> dict[str, Value]:
        """Converts a node, and records and returns its outputs by name."""
        kind, operands = kind_of(node), [self[x] if x else None for x in node.input]
        if choices := list(filter(None, map(self.choice_named, inspected_inputs(node)))):
            reason = f"inputs whose ranks combine in more than {MOST_COMBINATIONS} ways"
            raise NotConstant(self.b.sizes([x.which for x in choices]), reason)
        tensors = [x if isinstance(x, Node) else None for x in operands]
        are_tensors = tensors == operands
        try:
            site = Site(self.b, self.file, node, self.opsets[""], tensors)
            site.note_contents(self.contents)
            if kind in self.structures:
                results = self.structures[kind](self, site, operands)
            else:
                check(are_tensors, "it takes tensors, not sequences")
                results = self._of_tensors(node, site)
        except (TypeError, ValueError, IndexError, ArithmeticError) as error:
            # Converters assume the operator's schema: element types, list lengths and ranks.
            raise ModelError(f"its attributes or inputs break the schema ({error})") from error
        _check_complete(site, results)
        named = {name: x for name, x in zip(node.output, results, strict=False) if name}
        self.values.update(named)
        return named

    def _of_tensors(self, node: onnx.NodeProto, site: Site) -> Sequence[Value]:
        """Converts a node by its converter or, if that declines, by its function body."""
        operands, declined = list(site.inputs), None
        has_strings = site.gives_strings or any(site.are_strings)
        kind = kind_of(node)
        if converter := (has_strings and FOR_STRINGS.get(kind)) or CONVERTERS.get(kind):
            try:
                found = converter(site)
                _check_complete(site, results := [found] if isinstance(found, Node) else found)
                return results
            except NotConstant:
                raise
            except UnsupportedError as error:
                declined = error
        if (body := function_body(node, self.opsets, operands)) is None:
            raise declined or UnsupportedError()
        site.unread.clear()
        given: dict[str, Value] = dict(zip(body.inputs, operands, strict=False))
        inner = replace(
            self.within(given, {}, None, self.b),
            opsets={**self.opsets, **body.opsets},
            contents={},
            relabels=False,
        )
        try:
            return inner._outputs(body.nodes, body.outputs)
        except NotConstant:
            raise
        except UnsupportedError as error:
            raise declined or error from None

    def within(
        self,
        given: dict[str, Value],
        stored: Mapping[str, onnx.TensorProto],
        outer: Callable[[str], Value] | None,
        b: Builder,
    ) -> Scope:
        check_limit(self.depth + 1, DEEPEST_GRAPHS, "graphs lie {} deep within one another")
        return replace(self, b=b, values=given, stored=stored, outer=outer, depth=self.depth + 1)

    def attributed_to(self, node: onnx.NodeProto) -> AbstractContextManager[None]:
        return self.b.attributed_to((origin_of(node),) if self.relabels else self.b.origins)

    def step(self, node: onnx.NodeProto) -> None:
        """Converts a node, and names it in any error."""
        with self.attributed_to(node):
            try:
                self.convert(node)
            except NotConstant:
                raise
            except UnsupportedError as error:
                raise UnsupportedError(reason_for(node, error)) from None
            except ModelError as error:
                label = f"{origin_of(node).label}: " if self.relabels else ""
                raise ModelError(f"{label}{error}") from None

    def _outputs(self, nodes: Iterable[onnx.NodeProto], names: Sequence[str]) -> list[Value]:
        """Converts the nodes that the named outputs need, and returns those outputs."""
        self.walk(self, needed_nodes(nodes, names), names, self.step)
        return [self[name] if name else None for name in names]

    def count_graph(self) -> None:
        """Counts one more conversion of a subgraph. Once over the limit, it always raises."""
        # Loops within loops multiply, and so do the attempts at a body's sizes.
        most = max(MOST_INNER_GRAPHS, GROWTH * len(self.file.proto.graph.node))
        check_limit(next(self.calls), most, "branches and loop turns are written out {} times")

    def call(
        self,
        graph: onnx.GraphProto,
        arguments: Sequence[Value],
        b: Builder | None = None,
        outer: Callable[[str], Value] | None = None,
    ) -> list[Value]:
        """Converts a subgraph and returns its outputs. Unless `b` is given, it is inlined."""
        self.count_graph()
        stored = {tensor.name: tensor for tensor in graph.initializer}
        names = [x.name for x in graph.input if x.name not in stored]
        check(
            len(names) == len(arguments),
            f"its graph takes {len(names)} inputs, not {len(arguments)}",
        )
        given = dict(zip(names, arguments, strict=True))
        inner = replace(
            self.within(given, stored, outer or self.__getitem__, b or self.b), relabels=True
        )
        return inner._outputs(graph.node, [x.name for x in graph.output])


def reason_for(node: onnx.NodeProto, error: UnsupportedError) -> str:
    return f"{kind_of(node)} with {error}" if str(error) else kind_of(node)


def _check_complete(site: Site, results: Sequence[Value]) -> None:
    """Refuses a node if its converter ignored an attribute or left out a wanted output."""
    refuse_attributes(site.unread)
    if any(site.outputs[len(results) :]):
        raise UnsupportedError(f"more than {len(results)} outputs")
