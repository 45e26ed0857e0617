"""What a graph cannot do in one native call: sizes that come from data, branches and loops."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import fields, is_dataclass
from typing import Any

from kernweave.contract.symbolic import Expr
from kernweave.ir.graph import Graph, Node, ancestors
from kernweave.support.errors import UnsupportedError

CONTROL = frozenset(["if", "loop"])


def _names(value: Any) -> Iterator[str]:
    if isinstance(value, Expr):
        yield from (symbol.name for symbol in value.symbols)
    elif isinstance(value, Graph):
        yield from free_symbols(value)
    elif isinstance(value, tuple):
        for item in value:
            yield from _names(item)
    elif is_dataclass(value):
        yield from _names(tuple(getattr(value, x.name) for x in fields(value)))


def symbols_in(node: Node) -> set[str]:
    return set() if node.static else set(_names((node.shape, *node.attrs.values())))


def required_symbols(graph: Graph) -> set[str]:
    return set(_names(tuple(rule.gap for rule in graph.requirements)))


def live_nodes(graph: Graph) -> tuple[list[Node], list[str]]:
    """The graph's nodes with those that its sizes come from, and the measured symbols in use."""
    if not graph.measured:
        return graph.nodes, []
    live, used = set(graph.nodes), set[str]()
    names = required_symbols(graph).union(*map(symbols_in, live))
    while fresh := (names & graph.measured.keys()) - used:
        found = set(ancestors((graph.measured[x].node for x in fresh), live.__contains__)) - live
        live, used, names = live | found, used | fresh, set[str]().union(*map(symbols_in, found))
    return sorted(live, key=lambda node: node.serial), [x for x in graph.measured if x in used]


def all_symbols(graph: Graph) -> set[str]:
    return required_symbols(graph).union(*map(symbols_in, live_nodes(graph)[0]))


def free_symbols(graph: Graph) -> set[str]:
    """Those that an inner graph takes from outside."""
    return all_symbols(graph) - {*graph.measured, *(symbol.name for symbol in graph.value_symbols)}


def is_segmented(graph: Graph) -> bool:
    nodes, measured = live_nodes(graph)
    return bool(measured or graph.layout) or any(x.op in ("result", "entropy") for x in nodes)


def need_one_segment(graph: Graph) -> None:
    if is_segmented(graph):
        nodes, measured = live_nodes(graph)
        causes = [graph.measured[name].node for name in measured]
        causes += [x for x in nodes if x.op in ("result", "entropy")]
        place = f" at {causes[0].where}" if causes and causes[0].origins else ""
        raise UnsupportedError(
            f"the model has control flow, sequences, randomness or sizes from data{place}, so it "
            "runs in segments; it can be compiled, run, timed and verified, but not planned as one"
        )
