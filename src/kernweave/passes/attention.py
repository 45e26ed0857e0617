"""Recognises attention in a graph, so that one kernel computes it without storing the scores."""

from __future__ import annotations

from dataclasses import dataclass

from kernweave.contract.symbolic import estimate
from kernweave.ir.builder import Builder, rewrite, scalar_of, unbroadcast
from kernweave.ir.graph import FLOAT32, Graph, Node, origins_of
from kernweave.ir.ops.attention import apply_steps
from kernweave.ir.registry import is_elementwise
from kernweave.lowerings.activations import softmax
from kernweave.lowerings.arithmetic import is_nan
from kernweave.passes.choices import Choose, by_default

_MAX_STEPS = 8
# The most terms that a kernel adds up in one float32 sum. Attention takes each score in one sum,
# so deeper scores are left to the product kernel, which sums them in blocks.
LONGEST_PLAIN_SUM = 1 << 13


@dataclass
class _Match:
    product: Node  # queries times keys
    steps: list[tuple[Node, int]]  # each op on the scores, and their place among its operands
    zero_nan: bool


def _row_reduction(node: Node, kind: str, of: Node) -> bool:
    wanted = {"kind": kind, "axes": (of.rank - 1,)}
    return node.op == "reduce" and node.attrs == wanted and node.inputs[0] is of


def _softmax_input(graph: Graph, weights: Node) -> Node | None:
    """Returns the scores, if `weights` is their softmax over the last axis.

    The result is None if anything else reads a part of that softmax.
    """
    if weights.op not in ("mul", "div") or weights.inputs[0].op != "exp":
        return None
    powers, summed = weights.inputs[0], unbroadcast(weights.inputs[1])
    if weights.op == "mul":
        if summed.op != "div" or scalar_of(summed.inputs[0]) != 1:
            return None
        summed = summed.inputs[1]
    shifted = powers.inputs[0]
    if shifted.op != "sub" or not _row_reduction(summed, "sum", powers):
        return None
    scores, peak = shifted.inputs[0], unbroadcast(shifted.inputs[1])
    uses = [len(graph.users[x]) for x in (scores, peak, shifted, powers, summed)]
    return scores if _row_reduction(peak, "max", scores) and uses == [2, 1, 1, 2, 1] else None


def _path_to_product(graph: Graph, node: Node, budget: int) -> _Match | None:
    """Follows at most `budget` element-wise ops back from the scores to a matmul."""
    if node.op == "matmul":
        return _Match(node, [], False)
    if is_elementwise(node) and budget:
        for place, operand in enumerate(node.inputs):
            private = operand.dtype == FLOAT32 == node.dtype and len(graph.users[operand]) == 1
            if private and (match := _path_to_product(graph, operand, budget - 1)):
                match.steps.append((node, place))
                return match
    return None


def _without_nan_guard(node: Node) -> Node | None:
    """Returns `x` if the node is `0 if x != x else x`."""
    if node.op == "select" and scalar_of(node.inputs[1]) == 0 and node.inputs[0].op == "not":
        x, test = node.inputs[2], node.inputs[0].inputs[0]
        if test.op == "eq" and test.inputs == (x, x):
            return x
    return None


def _match(graph: Graph, node: Node) -> _Match | None:
    if node.op != "matmul" or node.static or len(graph.users[node.inputs[0]]) != 1:
        return None
    guarded = _without_nan_guard(node.inputs[0])
    if guarded and len(graph.users[guarded]) != 3:
        return None
    scores = _softmax_input(graph, guarded or node.inputs[0])
    match = scores and _path_to_product(graph, scores, _MAX_STEPS)
    if not match or not node.rank == node.inputs[1].rank == match.product.inputs[1].rank:
        return None
    depths = (match.product.inputs[0].shape[-1], node.shape[-1])
    match.zero_nan = guarded is not None
    are_fixed = all(isinstance(n, int) and n > 0 for n in depths)
    return match if are_fixed and estimate(depths[0]) <= LONGEST_PLAIN_SUM else None


def _factor(node: Node) -> float | None:
    """Returns the factor if the node multiplies or divides by a number of ordinary size."""
    number = scalar_of(node.inputs[1]) if node.op in ("mul", "div") else None
    if number is None or not 1e-6 < abs(number) < 1e6:
        return None
    return number if node.op == "mul" else 1 / number


def find_attention(graph: Graph, choose: Choose = by_default) -> Graph:
    """Replaces each matmul, element-wise steps, softmax and matmul with one attention op."""

    def rule(b: Builder, node: Node, new: dict[Node, Node]) -> Node | None:
        match = _match(graph, node)
        if match is None or not choose("attention", 1, (0, 1), match.product, node.inputs[0], node):
            return None
        scale, steps, operands = 1.0, match.steps, []
        for operand in match.product.inputs:
            factor = _factor(operand)
            scale *= factor or 1
            operands.append(new[operand.inputs[0] if factor else operand])
        if steps and steps[0][1] == 0 and (factor := _factor(steps[0][0])):
            scale, steps = scale * factor, steps[1:]
        extras = [x for step, place in steps for i, x in enumerate(step.inputs) if i != place]
        scaled = [x for x in match.product.inputs if _factor(x)]
        parts = (match.product, *scaled, *(step for step, _ in match.steps), node.inputs[0], node)
        b.origins = origins_of(parts)
        return b.emit(
            "attention",
            operands[0],
            b.swap_last(operands[1]),
            new[node.inputs[1]],
            *(b.swap_last(new[x]) for x in extras),
            scale=scale,
            steps=tuple((step.op, place) for step, place in steps),
            zero_nan=match.zero_nan,
        )

    return rewrite(graph, rule)


def in_stages(b: Builder, node: Node, new: dict[Node, Node]) -> Node | None:
    """Spells an attention op out again as two products and a softmax."""
    if node.op != "attention":
        return None
    q, k, v, *extras = (new[x] for x in node.inputs)
    scores = b.apply("mul", b.emit("matmul", q, b.swap_last(k)), node.attrs["scale"])
    scores = apply_steps(node.attrs["steps"], scores, list(map(b.swap_last, extras)), b.apply)
    weights = softmax(b, scores, [scores.rank - 1])
    if node.attrs["zero_nan"]:
        weights = b.apply("select", is_nan(b, weights), 0, weights)
    return b.emit("matmul", weights, v)
