"""If, and the joining of branches whose results may differ in size, rank or presence."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import NamedTuple

import onnx

from kernweave.contract.symbolic import Dim, Symbol, as_atom, at_least
from kernweave.frontends.onnx.forms import TensorForm, from_slots, slots_of, to_slots, united
from kernweave.frontends.onnx.scope import Scope, Structure
from kernweave.frontends.onnx.site import NotConstant, Site
from kernweave.frontends.onnx.subgraphs import Subgraph, results_of, scalar
from kernweave.frontends.onnx.values import Choice, Reshaped, Value, equals, rule_out, tensors
from kernweave.ir.builder import Builder
from kernweave.ir.control import numbered
from kernweave.ir.graph import BOOL, INT64, Graph, Node
from kernweave.ir.interpreter import static_value
from kernweave.ir.size_folding import known_sizes
from kernweave.lowerings.control import keep_running
from kernweave.support.errors import ModelError, check


class Arm(NamedTuple):
    """One branch, and what it gives."""

    inner: Subgraph
    results: Sequence[Value]


def common_outside(inners: Sequence[Subgraph], values: Sequence[Value]) -> Node | None:
    """Returns the outer tensor that each branch's value equals, if there is one."""
    found = {inner.outside(x) for inner, x in zip(inners, values, strict=True)}
    return found.pop() if len(found) == 1 else None


def _if_nodes(
    b: Builder,
    which: Dim | Node,
    graphs: Sequence[tuple[int, Graph]],
    operands: Sequence[Node],
    slots: Sequence[TensorForm],
) -> list[Node]:
    """Builds a tree of `if` nodes that runs the graph whose number is `which`."""

    def graph_for(part: Sequence[tuple[int, Graph]]) -> Graph:
        if len(part) == 1:
            return part[0][1]
        inner = b.nested()
        inputs = [
            inner.input(f"{inner.prefix}{n}", x.dtype, x.shape) for n, x in enumerate(operands)
        ]
        results = _if_nodes(inner, which, part, inputs, slots)
        return inner.graph(numbered(results))

    low, high = graphs[: len(graphs) // 2], graphs[len(graphs) // 2 :]
    is_low = which if isinstance(which, Node) else b.sizes(at_least(low[-1][0], which), BOOL)
    return results_of(
        b, b.emit("if", is_low, *operands, graphs=(graph_for(low), graph_for(high))), slots
    )


def _note_lengths(scope: Scope, result: Node, given: Sequence[Node]) -> None:
    """Notes the lengths that a vector from the branches can have. It may be a shape."""
    if result.rank == 1 and isinstance(symbol := as_atom(result.size), Symbol):
        lengths = [scope.values_of(x.size) for x in given]
        if all(lengths) and symbol not in scope.possible:
            scope.possible[symbol] = set[int]().union(*filter(None, lengths))


def joined(scope: Scope, which: Dim | Node, arms: Mapping[int, Arm]) -> list[Value]:
    """Returns the results of the arm whose number is `which`.

    With two arms, `which` may instead be a condition, which picks the first arm if it holds.
    """
    b, numbers = scope.b, sorted(arms)
    inners, results = [arms[n].inner for n in numbers], [arms[n].results for n in numbers]
    check(len(set(map(len, results))) == 1, "its branches have different numbers of outputs")
    forms = [
        reduce(united, map(Subgraph.form_of, inners, values))
        for values in zip(*results, strict=True)
    ]
    carriers = (
        [
            x
            for value, form in zip(values, forms, strict=True)
            for x in to_slots(inner.b, value, form)
        ]
        for inner, values in zip(inners, results, strict=True)
    )
    columns = list(zip(*carriers, strict=True))  # each slot's tensor in every arm
    found = {x: known for x in columns if (known := common_outside(inners, x))}
    if not isinstance(which, Node):  # Values that follow one choice stay tied to it.
        own = tuple(inner.b.constant(n, INT64) for inner, n in zip(inners, numbers, strict=True))
        found[own] = b.sizes(which)
    slots = zip(columns, (x for form in forms for x in slots_of(form)), strict=True)
    computed = {column: slot for column, slot in slots if column not in found}
    witness = tuple(inner.b.constant(0, INT64) for inner in inners)
    if has_requirements := any(inner.b.requirements for inner in inners):
        computed[witness] = TensorForm(INT64, ())
    if computed:
        outputs = list(zip(inners, zip(*computed, strict=True), strict=True))
        outer = list(dict.fromkeys(x for inner, nodes in outputs for x in inner.needs(nodes)))
        graphs = [inner.finish([], outer, nodes) for inner, nodes in outputs]
        nodes = _if_nodes(
            b, which, list(zip(numbers, graphs, strict=True)), outer, [*computed.values()]
        )
        for column, node in zip(computed, nodes, strict=True):
            found.setdefault(column, node)
            _note_lengths(scope, node, column)
            if has_requirements and column == witness:
                keep_running(b, node)
    remaining = map(found.__getitem__, columns)
    return [from_slots(b, remaining, form) for form in forms]


def for_each_option(scope: Scope, value: Value, change: Callable[[Builder, Value], Value]) -> Value:
    """Applies `change` to a value. For a `Choice` that takes a branch for each option."""
    if not isinstance(value, Choice):
        return change(scope.b, value)
    captured: dict[Node, str] = {}
    arms, failures = {}, {}
    for number in value.options:
        inner = Subgraph(scope, captured, {value.which: number})
        try:
            arms[number] = Arm(inner, [change(inner.b, inner.brought_in(value))])
        except ModelError as error:
            failures[number] = error
    for number, failure in failures.items():
        if not arms:
            raise failure
        rule_out(scope.b, value.which, number, str(failure))
    if len(arms) == 1:
        return change(scope.b, value.opened(scope.b, *arms))
    return joined(scope, value.which, arms)[0]


def for_each_rank(scope: Scope, value: Value, change: Callable[[Builder, Node], Value]) -> Value:
    """Applies `change` to a tensor, whose rank may be a choice."""
    return for_each_option(scope, value, lambda b, x: change(b, *tensors([x])))


def _as_view(inner: Subgraph, x: Value) -> Reshaped | None:
    """Returns a branch's result as an outer tensor in another shape, if it is no more than that."""
    if not isinstance(x, Node) or inner.b.measurements or inner.b.value_symbols:
        return None
    base = inner.outside(x.inputs[0] if x.op == "reshape" else x)
    return Reshaped(base, x.shape) if base else None


def _choice_of_views(b: Builder, which: Dim, arms: Mapping[int, Arm]) -> Choice | None:
    """Returns the result without an `if` node, where the branches only give a tensor two ranks.

    This is how PyTorch exports `squeeze(dim)`.
    """
    if any(len(arm.results) != 1 for arm in arms.values()):
        return None
    views = {n: x for n, arm in arms.items() if (x := _as_view(arm.inner, *arm.results))}
    if len({len(x.shape) for x in views.values()}) < len(arms):
        return None
    for number, arm in arms.items():
        for rule in arm.inner.b.requirements.values():
            for sign in (1, -1) if rule.relation == "==" else (1,):
                b.require(sign * equals(which, number) * rule.gap, ">=", 0, rule.reason)
    return Choice(which, views)


def _built(scope: Scope, captured: dict[Node, str], graph: onnx.GraphProto) -> Arm:
    attempt: Subgraph | None = Subgraph(scope, captured)
    while attempt:
        arm = Arm(attempt, attempt.call(graph, []))
        attempt = attempt.with_namesakes_merged()
    return arm


def _if(scope: Scope, s: Site, operands: list[Value]) -> Sequence[Value]:
    b, graphs = s.b, (s.attr("then_branch"), s.attr("else_branch"))
    if (condition := scalar(b, s[0], BOOL)).static:
        return scope.call(graphs[not static_value(condition)], [])
    captured: dict[Node, str] = {}
    arms, failures = {}, {}
    for number, graph in enumerate(graphs):
        try:
            arms[number] = _built(scope, captured, graph)
        except NotConstant:
            raise NotConstant(condition, "a branch whose structure is not fixed") from None
        except ModelError as error:  # perhaps in a branch that is never taken
            failures[number] = error
    if not arms:
        raise failures[0]
    for number, failure in failures.items():
        (holds,) = b.measured(b.cast(condition, INT64), signed=True)
        rule_out(b, 1 - holds, number, f"it takes a branch that cannot run ({failure})")
        return scope.call(graphs[1 - number], [])
    if (known := known_sizes(condition)) is None:
        return joined(scope, condition, arms)
    choice = _choice_of_views(b, which := 1 - known.item(), arms)
    return [choice] if choice else joined(scope, which, arms)


STRUCTURES: dict[str, Structure] = {"If": _if}
