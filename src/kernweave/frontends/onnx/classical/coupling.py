"""Finds the probabilities of classes from those of their pairs, as libsvm does.

This is the second method of Wu, Lin and Weng: it minimises p'Qp over probabilities p, one class at
a time. It stops early, so the result depends on following the same steps. The rows lie along the
last axis, and one that has converged stands still while the others go on.
"""

from __future__ import annotations

import numpy as np

from kernweave.frontends.onnx.loops import Ending, Turn, loop_node
from kernweave.frontends.onnx.scope import Scope
from kernweave.frontends.onnx.subgraphs import Subgraph
from kernweave.frontends.onnx.values import Value, tensors
from kernweave.ir.graph import BOOL, FLOAT32, INT64, Node
from kernweave.lowerings.terms import Term

_MOST_ROUNDS, _TOLERANCE = 100, 0.005


def _quadratic_form(odds: Term, classes: int) -> Node:
    """Returns Q as [classes, classes, rows], given the odds of the pairs as [rows, pairs]."""
    b, pairs, firsts = odds.b, np.zeros((classes, classes), np.int64), np.triu_indices(classes, 1)
    pairs[firsts] = np.arange(len(firsts[0]))
    own = Term(b, b.emit("gather", b.swap_last(odds.node), b.constant(pairs + pairs.T), axis=0))
    row, column = (Term(b, b.iota((classes, classes, 1), axis)) for axis in (0, 1))
    loses = row.eq(column).select(0, (row < column).select(1 - own, own))
    return row.eq(column).select((loses * loses).reduce("sum", [1]), own * (own - 1)).node


def _at(x: Term, number: Node) -> Term:
    return Term(x.b, x.b.emit("gather", x.node, number, axis=0))


def _repeat(scope: Scope, most: int, state: list[Node], turn: Turn) -> list[Node]:
    limit, always = scope.b.constant(most, INT64), scope.b.constant(True, BOOL)
    return tensors(loop_node(scope, limit, always, state, turn))


def coupled(scope: Scope, odds: Term, classes: int) -> Term:
    """Returns the probabilities as [rows, classes]."""
    form, rows = _quadratic_form(odds, classes), odds.node.shape[0]

    def one_round(outer: Subgraph, _turn: Node, _going: Node, state: list[Value]) -> Ending:
        b, q = outer.b, outer.tensor(form)
        p = Term(b, tensors(state)[0])
        slopes = Term(b, b.reshape((p * q).reduce("sum", [1]).node, (classes, rows)))
        error = abs(slopes - (p * slopes).reduce("sum", [0])).reduce("max", [0])
        is_active = error >= _TOLERANCE / classes

        def one_class(inner: Subgraph, number: Node, going: Node, state: list[Value]) -> Ending:
            p, slopes = (Term(inner.b, x) for x in tensors(state))
            row = _at(Term(inner.b, inner.tensor(q)), number)
            change = ((p * slopes).reduce("sum", [0]) - _at(slopes, number)) / _at(row, number)
            change = Term(inner.b, inner.tensor(is_active.node)).select(change, 0)
            is_own = Term(inner.b, inner.b.iota((classes, 1), 0)).eq(number)
            moved = (p + is_own.select(change, 0), slopes + change * row)
            return Ending(going, [(x / (change + 1)).node for x in moved], ())

        better, _ = _repeat(outer.scope, classes, [p.node, slopes.node], one_class)
        return Ending(is_active.reduce("max", [0, 1]).node, [better], ())

    even = scope.b.broadcast(scope.b.constant(1 / classes, FLOAT32), (classes, rows))
    (found,) = _repeat(scope, _MOST_ROUNDS, [even], one_round)
    return Term(scope.b, scope.b.swap_last(found))
