"""The graph of a branch or a loop body while it is built."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

import onnx

from kernweave.contract.symbolic import Dim, Symbol, substitute, symbols_of
from kernweave.frontends.onnx.forms import Form, TensorForm, form_of
from kernweave.frontends.onnx.scope import Scope
from kernweave.frontends.onnx.values import Choice, Value, with_tensors
from kernweave.ir.builder import Builder
from kernweave.ir.control import live_nodes, numbered
from kernweave.ir.graph import DType, Graph, Node
from kernweave.support.errors import check


class Subgraph:
    """A branch or a loop body, with a builder of its own.

    The outer tensors that it captures become its last inputs. The branches of one node share
    `captured`. `assumed` has the option that a `Choice` is known to take, by its `which`.
    """

    def __init__(
        self,
        around: Scope,
        captured: dict[Node, str],
        assumed: Mapping[Dim, int] | None = None,
        aliases: Mapping[Symbol, Dim] | None = None,
    ) -> None:
        self._around, self._captured, self.b = around, captured, around.b.nested()
        self._assumed, self._aliases = assumed or {}, dict(aliases or {})
        self._originals: dict[Node, Node] = {}
        self.scope = around.within({}, {}, lambda name: self.brought_in(around[name]), self.b)
        for symbol, size in self._aliases.items():
            self.b.require(symbol.expr, "==", size, "these axes have one name, and are used as one")

    def tensor(self, x: Node) -> Node:
        """Returns the counterpart of an outer tensor: a copy of a constant, or a new input."""
        if x.static or x.op == "sizes":
            return self.b.adopt(x)
        name = self._captured.setdefault(x, f"{self.b.prefix}outer{len(self._captured)}")
        self._originals[given := self.b.input(name, x.dtype, x.shape)] = x
        return self.b.conform(given, [substitute(size, self._aliases) for size in x.shape])

    def brought_in(self, value: Value) -> Value:
        inner = with_tensors(value, self.tensor)
        if isinstance(inner, Choice) and self._assumed.get(inner.which) in inner.options:
            return inner.opened(self.b, self._assumed[inner.which])
        return inner

    def outside(self, x: Value) -> Node | None:
        """Returns the outer graph's tensor of the same value, if it has one without computing."""
        if not isinstance(x, Node):
            return None
        if x.op == "constant" or (x.op == "sizes" and all(map(self.shows, x.attrs["values"]))):
            return self._around.b.adopt(x)
        return self._originals.get(x)

    def with_namesakes_merged(self) -> Subgraph | None:
        """Returns a subgraph to build afresh, if this one requires like-named input axes to match.

        The axes are merged only within the subgraph. They may still differ in a call that does not
        run it, as the dummy past of a decoder's first step does.
        """
        aliases, names = dict(self._aliases), self._around.axis_names
        for rule in self.b.requirements.values():
            used = [x for x in names if x in symbols_of(rule.gap) and x not in aliases]
            firsts = {names[x]: x for x in reversed(used)} if rule.relation == "==" else {}
            fresh = {x: firsts[names[x]].expr for x in used if firsts.get(names[x], x) != x}
            aliases = {x: substitute(size, fresh) for x, size in aliases.items()} | fresh
        if aliases == self._aliases:
            return None
        return Subgraph(self._around, self._captured, self._assumed, aliases)

    def call(self, graph: onnx.GraphProto, arguments: Sequence[Value]) -> list[Value]:
        return self._around.call(graph, arguments, self.b, self.scope.__getitem__)

    def shows(self, size: Dim) -> bool:
        """Returns whether the outer graph can compute this size."""
        names = (symbol.name for symbol in symbols_of(size))
        return not any(x in self.b.measurements or x in self.b.value_symbols for x in names)

    def form_of(self, value: Value) -> Form:
        """Returns a value's form, as the outer graph sees it."""
        return form_of(value, self.shows)

    def _graph(self, results: Sequence[Node]) -> Graph:
        return self.b.graph(numbered(results))

    def needs(self, results: Sequence[Node]) -> list[Node]:
        """Returns the captured outer tensors that these results are computed from."""
        valued = [self.b.inputs.get(x.input) for x in self.b.value_symbols.values()]
        used = {*live_nodes(self._graph(results))[0], *valued}
        return [outer for x, outer in self._originals.items() if x in used]

    def finish(
        self, arguments: Sequence[Node], outer: Sequence[Node], results: Sequence[Node]
    ) -> Graph:
        """Returns the graph, whose inputs are the arguments and then these outer tensors."""
        captured = (self.b.input(self._captured[x], x.dtype, x.shape) for x in outer)
        inputs = {x.attrs["name"]: x for x in (*arguments, *captured)}
        return replace(self._graph(results), inputs=inputs)


def results_of(b: Builder, control: Node, slots: Sequence[TensorForm]) -> list[Node]:
    """Returns a node for each result of a control node. Unknown sizes are measured at run time."""
    return [
        b.arriving("result", control, number=n, dtype=x.dtype, shape=x.outline)
        for n, x in enumerate(slots)
    ]


def scalar(b: Builder, x: Node, dtype: DType) -> Node:
    check(x.dtype == dtype, f"expected one {dtype}, not {x}")
    return b.reshape(x, ())
