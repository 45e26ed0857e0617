"""Has a loop compute what does not change in its first turn only."""

from __future__ import annotations

from kernweave.contract.symbolic import estimate
from kernweave.ir.builder import Builder
from kernweave.ir.graph import Node, ancestors
from kernweave.ir.op import Kind
from kernweave.ir.registry import is_structured, op_of
from kernweave.passes.loops.keeping import Keeper, frontier
from kernweave.passes.loops.loop import Loop, copy_nodes

_LEAST_ELEMENTS = 512  # Computing fewer again costs no more than the branch that would skip them.
_MOST_GROWTH = 4  # of a tensor that is kept, over the stored tensors that it is computed from


def _computes(node: Node) -> bool:
    return not node.static and op_of(node).kind not in (Kind.LEAF, Kind.VIEW, Kind.GENERATED)


def _worth_keeping(invariants: set[Node]) -> set[Node]:
    """Leaves out the expansions of small tensors, which their readers compute without memory."""
    sources: dict[Node, int] = {}
    for node in ancestors(invariants):
        is_stored = op_of(node).kind in (Kind.LEAF, Kind.REDUCTION, Kind.STRUCTURED)
        inherited = sum(sources[x] for x in node.inputs) if not is_stored else estimate(node.size)
        sources[node] = min(inherited, estimate(node.size))
    return {x for x in invariants if _computes(x) and estimate(x.size) <= _MOST_GROWTH * sources[x]}


def _work(node: Node) -> int:
    """Estimates how many elements a node's kernel visits."""
    read = node.inputs if is_structured(node) or op_of(node).kind is Kind.REDUCTION else ()
    return max(estimate(x.size) for x in (node, *read))


def with_invariants_hoisted(outer: Builder, loop: Loop, prefix: str) -> Loop:
    invariants = loop.invariants()
    kept = frontier(loop, invariants, _worth_keeping(invariants).__contains__)
    nodes = ancestors(kept)
    if sum(map(_work, filter(_computes, nodes))) < _LEAST_ELEMENTS:
        return loop
    keeper = Keeper(loop, prefix)
    new = {x: keeper.passed(keeper.in_body(x)) for x in nodes if x.op == "input"}
    copy_nodes(keeper.branch, nodes, new)
    is_first = keeper.b.apply("eq", keeper.in_body(loop.inputs[0]), 0)
    return keeper.finish(outer, is_first, {x: new[x] for x in kept})
