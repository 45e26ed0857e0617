"""Verifies and prints graphs."""

from __future__ import annotations

from kernweave.contract.symbolic import symbols_of
from kernweave.ir.graph import Graph
from kernweave.ir.registry import op_of
from kernweave.support.errors import ModelError


def verify_graph(graph: Graph) -> None:
    """Raises AssertionError if a pass has left the graph malformed."""
    known = {*graph.signature.symbols, *graph.measured}
    for node in graph.nodes:
        try:
            typed = op_of(node).rule(*node.inputs, **node.attrs)
        except ModelError as error:
            raise AssertionError(f"{node}: {error}") from None
        if typed != (node.dtype, node.shape):
            raise AssertionError(f"{node} should be {typed}")
        if any(operand.serial >= node.serial for operand in node.inputs):
            raise AssertionError(f"{node} is older than one of its operands")
        if node.op == "input" and graph.inputs.get(node.attrs["name"]) is not node:
            raise AssertionError(f"{node} is not among the graph's inputs")
        unbound = {symbol.name for size in node.shape for symbol in symbols_of(size)} - known
        if unbound:
            raise AssertionError(f"{node} uses {sorted(unbound)}, which no input defines")
    for name, node in graph.updates.items():
        if (node.dtype, node.shape) != (graph.inputs[name].dtype, graph.inputs[name].shape):
            raise AssertionError(f"{node} cannot replace the input {name!r}")


def format_graph(graph: Graph) -> str:
    """Returns a line for each node, in order of execution."""
    names = {node: f"%{number}" for number, node in enumerate(graph.nodes)}
    lines = [f"require {r.left} {r.relation} {r.right}" for r in graph.requirements]
    for node in graph.nodes:
        shown = [names[operand] for operand in node.inputs]
        shown += [f"{k}={v}" for k, v in node.attrs.items() if k not in ("data", "dtype", "shape")]
        origin = f"  # {node.where}" if node.origins else ""
        typed = f"{node.dtype}{list(node.shape)}"
        lines.append(f"{names[node]}: {typed} = {node.op}({', '.join(shown)}){origin}")
    lines += [f"output {name} = {names[node]}" for name, node in graph.outputs.items()]
    lines += [f"update {name} = {names[node]}" for name, node in graph.updates.items()]
    return "\n".join(lines)
