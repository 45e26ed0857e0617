"""Finds what divides a graph into segments.

The causes are sizes that come from data, branches, loops, sequences and randomness.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import fields, is_dataclass
from typing import Any

from kernweave.contract.symbolic import Expr
from kernweave.ir.graph import Graph, Node, ancestors
from kernweave.ir.op import Kind
from kernweave.ir.registry import op_of
from kernweave.support.errors import UnsupportedError


def has_inner_graphs(node: Node) -> bool:
    return "graphs" in node.attrs


def numbered(nodes: Iterable[Node]) -> dict[str, Node]:
    """Names the results of an inner graph."""
    return {str(number): node for number, node in enumerate(nodes)}


def _ends_a_segment(node: Node) -> bool:
    return op_of(node).kind is Kind.CONTROL and not has_inner_graphs(node)


def _names(value: Any) -> Iterator[str]:
    """Yields the names of the symbols in a shape or in an attribute's value."""
    if isinstance(value, int):
        return
    if isinstance(value, Expr):
        yield from (symbol.name for symbol in value.symbols)
    elif isinstance(value, Graph):
        yield from free_symbols(value)
    elif isinstance(value, tuple):
        for item in value:
            yield from () if isinstance(item, int) else _names(item)
    elif is_dataclass(value):
        yield from _names(tuple(getattr(value, x.name) for x in fields(value)))


def symbols_in(node: Node) -> set[str]:
    return set() if node.static else set(_names((node.shape, *node.attrs.values())))


def required_symbols(graph: Graph) -> set[str]:
    return set(_names(tuple(rule.gap for rule in graph.requirements)))


def live_nodes(graph: Graph) -> tuple[list[Node], list[str]]:
    """Returns the nodes that have to run, and the measured symbols that are in use.

    Beside `graph.nodes`, the nodes include those that are needed only for a size.
    """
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
    """Returns the symbols that an inner graph takes from the graph around it."""
    return all_symbols(graph) - {*graph.measured, *(symbol.name for symbol in graph.value_symbols)}


def is_segmented(graph: Graph) -> bool:
    nodes, measured = live_nodes(graph)
    has_layout = graph.layout or graph.input_layout
    return bool(measured or has_layout) or any(map(_ends_a_segment, nodes))


def need_one_segment(graph: Graph) -> None:
    """Refuses a graph of several segments, and names the first cause."""
    if is_segmented(graph):
        nodes, measured = live_nodes(graph)
        causes = [graph.measured[name].node for name in measured]
        causes += [x for x in nodes if _ends_a_segment(x)]
        place = f" at {causes[0].where}" if causes and causes[0].origins else ""
        raise UnsupportedError(
            f"the model has control flow, sequences, randomness or sizes from data{place}, which "
            "a tile machine or a DynamicDispatch graph cannot have"
        )
