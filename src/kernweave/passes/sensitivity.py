"""Finds the tensors in which a tiny error can change a result by a lot.

A comparison, a floor or a logarithm tells an exact zero from a value that is merely close to it.
The analysis follows such uses backwards, through every op up to the nearest trained layer, whose
own sums leave no exact values to keep.
"""

from __future__ import annotations

import enum
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

from kernweave.ir.builder import scalar_of, unbroadcast
from kernweave.ir.dtypes import BFLOAT16
from kernweave.ir.graph import BOOL, Graph, Node
from kernweave.ir.indexing import base_of
from kernweave.ir.interpreter import static_value
from kernweave.ir.registry import op_of
from kernweave.passes.fixed_filters import has_fixed_filters


class Use(enum.Flag):
    """What becomes of a tensor's values later in the graph."""

    NONE = 0
    OUTPUT = enum.auto()  # they reach the caller, with no trained layer on the way
    STEP = enum.auto()  # they are compared, ordered or rounded
    POLE = enum.auto()  # their zeros reach a divisor, a logarithm, a root or a power
    TRUNCATED = enum.auto()  # they are cast to integers without being rounded first


SENSITIVE = Use.STEP | Use.POLE | Use.TRUNCATED
OutputUses = Mapping[str, Use]
Users = Mapping[Node, Sequence[Node | None]]

_COMPARISONS = ("eq", "lt", "le")


def _only_joins_branches(test: Node, users: Users) -> bool:
    """Tells whether a test only picks between two formulas inside one operator, as in LeakyRelu.

    The formulas agree where they meet. An operator that jumps, such as Sign, picks a constant.
    """

    def joins(user: Node | None) -> bool:
        if user is None or not test.origins or user.origins != test.origins:
            return False
        if user.op == "select":
            return not any(base_of(x).static for x in user.inputs)
        return user.op in ("and", "or", "not") and _only_joins_branches(user, users)

    return all(map(joins, users[test]))


def _is_step(node: Node, users: Users) -> bool:
    if node.op in _COMPARISONS:
        left, right = node.inputs
        finds_specials = left is right or scalar_of(right) in (math.inf, -math.inf)
        return not finds_specials and not _only_joins_branches(node, users)
    return op_of(node).is_discontinuous or (node.op == "cast" and node.dtype == BOOL)


def own_use(node: Node, place: int, users: Users) -> Use:
    """Returns how the node itself treats one operand, whatever becomes of its result."""
    if _is_step(node, users):
        return Use.STEP
    return Use.POLE if op_of(node).singular_operand == place else Use.NONE


def _rounds(node: Node) -> bool:
    """Tells whether the node rounds its operand, or casts it to a type that holds less.

    Two casts do not count: the one that a narrow float's own operators imply, and the one to
    bfloat16, which has float32's range and so leaves a tiny value as tiny as it was.
    """
    if node.op != "cast" or node.attrs.get("implied") or node.dtype == BFLOAT16:
        return node.op == "round"
    return node.dtype.kind != "f" or node.dtype.itemsize < node.inputs[0].dtype.itemsize


def _truncates(node: Node) -> bool:
    return node.op == "cast" and node.inputs[0].dtype.kind == "f" and node.dtype.kind in "iu"


def _moves_zeros(node: Node) -> bool:
    """Tells whether the node turns a zero into another value, as adding an epsilon does."""
    if node.op in ("add", "sub"):
        terms = map(unbroadcast, node.inputs)
        return any(x.static and static_value(x).all() for x in terms)
    return node.op in ("exp", "cos", *_COMPARISONS)


def _passed_back(node: Node, use: Use, is_fixed: Callable[[Node], bool]) -> Use:
    """Returns what a use of the node's result means for its operands."""
    if op_of(node).is_product and node.inputs[1].static:
        return use if use and is_fixed(node) else Use.NONE
    if node.op == "bitcast":  # block formats read a float's exponent to choose a scale
        return use & Use.OUTPUT
    if Use.POLE in use and _moves_zeros(node):
        use &= ~Use.POLE
    if _truncates(node):  # 3 with a tiny error may become 2
        use |= Use.TRUNCATED
    elif node.op == "round":
        use &= ~Use.TRUNCATED
    # A rounding that only feeds trained layers quantises activations, and a tiny error is harmless.
    return use | Use.STEP if Use.OUTPUT in use and _rounds(node) else use


def find_uses(
    graph: Graph, outputs: OutputUses, is_fixed: Callable[[Node], bool] = has_fixed_filters
) -> dict[Node, Use]:
    """Returns each node's uses. An output that `outputs` does not name goes to the caller."""
    uses: dict[Node, Use] = defaultdict(lambda: Use.NONE)
    for name, node in (*graph.outputs.items(), *graph.updates.items()):
        uses[node] |= outputs.get(name, Use.OUTPUT)
    for node in reversed(graph.nodes):
        if not node.static:
            passed = _passed_back(node, uses[node], is_fixed)
            for place, operand in enumerate(node.inputs):
                uses[operand] |= passed | own_use(node, place, graph.users)
    return uses


def uses_across_segments(script: Mapping[str, Any], segments: Sequence[Graph]) -> list[OutputUses]:
    """Returns, for each segment, what later segments, branches and loops do with its outputs."""
    found: list[OutputUses] = [{} for _ in segments]
    if not any(node.op == "conv" for graph in segments for node in graph.nodes):
        return found  # only convolutions are compiled differently for their uses
    is_fixed = cache(has_fixed_filters)
    # By the identity of the routine that has them, and then by their number in it.
    slots: dict[int, dict[int, Use]] = defaultdict(lambda: defaultdict(lambda: Use.NONE))

    def visit(routine: Mapping[str, Any], results: Mapping[int, Use]) -> dict[int, Use]:
        slot_uses = slots[id(routine)]
        for number, use in results.items():
            slot_uses[routine["outputs"][number]] |= use
        for step in reversed(routine["steps"]):
            reads, written = step["reads"], [slot_uses[slot] for slot in step.get("writes", ())]
            if "run" in step:
                graph = segments[step["run"]]
                outputs = found[step["run"]] = dict(zip(graph.outputs, written, strict=True))
                uses = find_uses(graph, outputs, is_fixed)
                for slot in reads:
                    slot_uses[slot] |= uses[graph.inputs[str(slot)]]
            for branch in step.get("if", ()):
                inner = visit(branch, dict(zip(step["picks"], written, strict=True)))
                for number, slot in enumerate(reads[1:]):
                    slot_uses[slot] |= inner[number]
            for body in step.get("loop", ()):
                # The body's first result is the condition. Its first two operands are the turn
                # and the condition, and the carried values follow.
                inner = slots[id(body)]
                later = {1 + number: inner[2 + number] for number in range(step["carried"])}
                for number, use in zip(step["picks"], written, strict=True):
                    later[1 + number] = later.get(1 + number, Use.NONE) | use
                    if number < step["carried"]:  # there may be no turn at all
                        slot_uses[reads[2 + number]] |= use
                visit(body, later)
                for number, slot in enumerate(reads):
                    slot_uses[slot] |= inner[number]
        return slot_uses

    # A loop hands uses back to its own results, so they are followed until none is new.
    before = None
    while before != (now := {key: dict(slot_uses) for key, slot_uses in slots.items()}):
        before = now
        visit(script, dict.fromkeys(range(len(script["outputs"])), Use.OUTPUT))
    return found
