"""Rewrites that trade a few ulp for less work."""

from __future__ import annotations

import math
from collections import defaultdict

import numpy as np

from kernweave.contract.symbolic import estimate, total
from kernweave.ir.builder import Builder, rewrite, scalar_of, unbroadcast
from kernweave.ir.graph import FLOAT32, Graph, Node, origins_of
from kernweave.ir.interpreter import static_value

_MOST_MERGED = 1 << 24  # weights, which are held at once while they are packed


def _has_float_weights(node: Node) -> bool:
    product = node.op in ("matmul", "conv") and node.dtype == FLOAT32
    return product and node.inputs[1].static and not node.static


def use_reciprocals(graph: Graph) -> Graph:
    """Divide once instead of per element, where the reciprocal is safe to form."""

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
    """The constant behind an operand that varies along the last axis at most."""
    small = unbroadcast(node)
    return small if small.static and small.rank and small.size == small.shape[-1] else None


def fold_scales(graph: Graph) -> Graph:
    """Move per-column factors into constant weights, and join biases. This folds batch norm."""
    # Old nodes that have become `product + bias`, the bias being optional.
    affine: dict[Node, tuple[Node, Node | None]] = {}

    def rule(b: Builder, node: Node, new: dict[Node, Node]) -> Node | None:
        if _has_float_weights(node):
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


def merge_projections(graph: Graph) -> Graph:
    """Products of one tensor with several constants, such as Q, K and V, become one product."""

    def with_bias(product: Node) -> tuple[Node, Node | None]:
        user, *others = graph.users[product]
        if user is None or others or user.op != "add" or user.inputs[0] is not product:
            return product, None
        bias = column_constant(user.inputs[1])
        return (product, None) if bias is None else (user, bias)

    families: dict[Node, list[list[Node]]] = defaultdict(lambda: [[]])
    for node in graph.nodes:
        if node.op == "matmul" and _has_float_weights(node):
            users = graph.users[with_bias(node)[0]]
            # Merging would cost a product its own epilogue, so take those that have none.
            if node.inputs[1].rank == 2 and all(
                x and x.op in ("reshape", "transpose") for x in users
            ):
                own = families[node.inputs[0]]
                if sum(estimate(x.inputs[1].size) for x in (*own[-1], node)) > _MOST_MERGED:
                    own.append([])
                own[-1].append(node)
    family_of = {x: xs for own in families.values() for xs in own if len(xs) > 1 for x in xs}
    member_of = {with_bias(x)[0]: x for x in family_of}
    merged: dict[Node, Node] = {}

    def rule(b: Builder, node: Node, new: dict[Node, Node]) -> Node | None:
        if node not in member_of:
            return None
        family = family_of[member_of[node]]
        first = family[0]
        if first not in merged:
            b.origins = origins_of(family)
            weights = b.concat([b.adopt(x.inputs[1]) for x in family], 1)
            merged[first] = b.emit("matmul", new[first.inputs[0]], weights)
            biases = [with_bias(x)[1] for x in family]
            if any(biases):
                # Adding -0.0 changes nothing, not even a zero's sign.
                parts = [b.adopt(x) if x else b.constant([-0.0], FLOAT32) for x in biases]
                parts = [
                    b.broadcast(b.reshape(part, part.shape[-1:]), x.shape[-1:])
                    for part, x in zip(parts, family, strict=True)
                ]
                b.origins = origins_of(with_bias(x)[0] for x in family)
                merged[first] = b.apply("add", merged[first], b.concat(parts, 0))
        start = total(x.shape[-1] for x in family[: family.index(member_of[node])])
        return b.narrow(merged[first], node.rank - 1, start, node.shape[-1])

    return rewrite(graph, rule) if member_of else graph
