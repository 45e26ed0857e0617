"""Algebraic rewrites that save work, and may change the last few bits of a result."""

from __future__ import annotations

import math
from collections import defaultdict

import numpy as np

from kernweave.contract.symbolic import estimate, total
from kernweave.ir.builder import Builder, rewrite, scalar_of, unbroadcast
from kernweave.ir.dtypes import NARROW_FLOATS
from kernweave.ir.graph import FLOAT32, Graph, Node, ancestors, origins_of
from kernweave.ir.interpreter import static_value
from kernweave.passes.choices import Choose, by_default
from kernweave.passes.precision.block_rows import block_rows, has_blocks

_MOST_MERGED = 1 << 24  # weights, which are held at once while they are packed


def _has_float_weights(node: Node) -> bool:
    product = node.op in ("matmul", "conv") and node.dtype == FLOAT32
    return product and node.inputs[1].static and not node.static


def use_reciprocals(graph: Graph) -> Graph:
    """Divides once and then multiplies, where the reciprocal is safe to form."""

    def rule(b: Builder, node: Node, new: dict[Node, Node]) -> Node | None:
        if node.op != "div" or node.dtype != FLOAT32 or node.static:
            return None
        top, bottom = (new[x] for x in node.inputs)
        number = scalar_of(bottom)
        if number is None:
            # The reciprocal of a square root can neither overflow nor vanish.
            safe = bottom.op == "broadcast" and unbroadcast(bottom).op == "sqrt"
        else:
            # An inexact quotient must not reach a floor, a cast or a comparison.
            smooth = all(x is not None and x.op in ("erf", "tanh") for x in graph.users[node])
            safe = 1e-30 < abs(number) < 1e30 and (smooth or abs(math.frexp(number)[0]) == 0.5)
        return b.apply("mul", top, b.apply("div", 1, bottom)) if safe else None

    return rewrite(graph, rule)


def column_constant(node: Node) -> Node | None:
    """Returns the constant behind an operand that varies at most along its last axis."""
    small = unbroadcast(node)
    return small if small.static and small.rank and small.size == small.shape[-1] else None


def fold_scales(graph: Graph) -> Graph:
    """Moves per-column factors into constant weights, and joins biases. This folds batch norm."""
    # Old nodes that have become `product + bias`, the bias being optional.
    affine: dict[Node, tuple[Node, Node | None]] = {}

    def rule(b: Builder, node: Node, new: dict[Node, Node]) -> Node | None:
        if _has_float_weights(node) and not has_blocks(node.inputs[1]):
            affine[node] = b.emit(node.op, *(new[x] for x in node.inputs), **node.attrs), None
            return affine[node][0]
        if node.op not in ("mul", "add") or node.inputs[0] not in affine:
            return None
        term = column_constant(new[node.inputs[1]])
        if term is None or len(graph.users[node.inputs[0]]) != 1:
            return None
        product, bias = affine[node.inputs[0]]
        term = b.reshape(term, term.shape[-1:])
        if node.op == "add":
            bias = term if bias is None else b.apply("add", bias, term)
        elif np.isfinite(static_value(term)).all():
            weights = b.apply("mul", product.inputs[1], term)
            product = b.emit(product.op, product.inputs[0], weights, **product.attrs)
            bias = bias and b.apply("mul", bias, term)
        else:
            return None
        affine[node] = product, bias
        return product if bias is None else b.apply("add", product, bias)

    return rewrite(graph, rule)


def _with_bias(graph: Graph, product: Node) -> tuple[Node, Node | None]:
    """Returns the addition of a product's bias and that bias, or else the product and None."""
    user, *others = graph.users[product]
    if user is None or others or user.op != "add" or user.inputs[0] is not product:
        return product, None
    bias = column_constant(user.inputs[1])
    return (product, None) if bias is None else (user, bias)


def _narrow_float(weights: Node) -> str | None:
    """Names the narrow float that weights are stored in, if any. Merged with others, they widen."""
    sources = (x for x in ancestors([weights]) if not x.inputs)
    dtype = max(sources, key=lambda x: estimate(x.size)).dtype
    return dtype.name if dtype in NARROW_FLOATS else None


def _projection_families(graph: Graph) -> list[list[Node]]:
    """Finds the sets of two or more products that multiply one tensor by constant matrices."""
    by_input: dict[object, list[list[Node]]] = defaultdict(lambda: [[]])
    for node in graph.nodes:
        if node.op != "matmul" or not _has_float_weights(node) or node.inputs[1].rank != 2:
            continue
        # Merging would cost a product its own epilogue, so only those that have none are taken.
        users = graph.users[_with_bias(graph, node)[0]]
        if all(x and x.op in ("reshape", "transpose") for x in users):
            blocks = block_rows(node.inputs[1])  # Those of different formats stay apart.
            kinds = frozenset(blocks.kinds()) if blocks else _narrow_float(node.inputs[1])
            families = by_input[node.inputs[0], kinds]
            if sum(estimate(x.inputs[1].size) for x in (*families[-1], node)) > _MOST_MERGED:
                families.append([])
            families[-1].append(node)
    return [family for families in by_input.values() for family in families if len(family) > 1]


def _merged_product(b: Builder, graph: Graph, x: Node, family: list[Node]) -> Node:
    """Multiplies `x` by the family's weights side by side, and adds their biases."""
    b.origins = origins_of(family)
    merged = b.emit("matmul", x, b.concat([b.adopt(member.inputs[1]) for member in family], 1))
    results, biases = zip(*(_with_bias(graph, member) for member in family), strict=True)
    if not any(biases):
        return merged
    # Adding -0.0 changes nothing, not even a zero's sign.
    parts = [b.adopt(bias) if bias else b.constant([-0.0], FLOAT32) for bias in biases]
    parts = [
        b.broadcast(b.reshape(part, part.shape[-1:]), member.shape[-1:])
        for part, member in zip(parts, family, strict=True)
    ]
    b.origins = origins_of(results)
    return b.apply("add", merged, b.concat(parts, 0))


def merge_projections(graph: Graph, choose: Choose = by_default) -> Graph:
    """Turns the products of one tensor with several constants, such as Q, K and V, into one."""
    families = [x for x in _projection_families(graph) if choose("merge", 1, (0, 1), *x)]
    family_of = {member: family for family in families for member in family}
    member_of = {_with_bias(graph, member)[0]: member for member in family_of}
    merged: dict[Node, Node] = {}  # by each family's first member

    def rule(b: Builder, node: Node, new: dict[Node, Node]) -> Node | None:
        if node not in member_of:
            return None
        family = family_of[member_of[node]]
        first = family[0]
        if first not in merged:
            merged[first] = _merged_product(b, graph, new[first.inputs[0]], family)
        start = total(x.shape[-1] for x in family[: family.index(member_of[node])])
        return b.narrow(merged[first], node.rank - 1, start, node.shape[-1])

    return rewrite(graph, rule) if member_of else graph
