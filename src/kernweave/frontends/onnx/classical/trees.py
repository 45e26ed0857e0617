"""Tree ensembles. Where the standard is vague about two classes, they follow ONNX Runtime."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from kernweave.frontends.onnx import fields
from kernweave.frontends.onnx.classical.transforms import (
    TRANSFORMS,
    beside,
    best_label,
    label_of,
    transform_of,
    transformed,
    two_classes,
)
from kernweave.frontends.onnx.classical.tree_fields import indexed_forest, listed_forest, reals
from kernweave.frontends.onnx.reader import OnnxFile
from kernweave.frontends.onnx.site import Converter, Site
from kernweave.ir.graph import FLOAT32, Node
from kernweave.ir.ops.elementwise import identity_of
from kernweave.lowerings.forests.scores import forest_scores
from kernweave.lowerings.forests.tables import Tables, tables_of
from kernweave.lowerings.forests.trees import Forest, Test
from kernweave.lowerings.terms import Term
from kernweave.support.errors import check

# In the order in which TreeEnsemble numbers them.
_AGGREGATES = {"AVERAGE": "sum", "SUM": "sum", "MIN": "min", "MAX": "max"}


class _Prepared(NamedTuple):
    tables: Tables
    trees: int
    weighted: list[int]  # the targets that some leaf has a weight for
    has_negative_weights: bool
    read: frozenset[str]  # the attributes that it was made from


# A model may be converted several times, and a large forest takes seconds to lay out.
_prepared: WeakKeyDictionary[OnnxFile, dict[object, tuple[object, _Prepared]]] = WeakKeyDictionary()


def _prepare(s: Site, aggregate: str, read: Callable[[], Forest]) -> _Prepared:
    check(aggregate in _AGGREGATES, f"{aggregate!r} is not an aggregate function")
    s.unread -= {"nodes_hitrates", "nodes_hitrates_as_tensor"}
    known, key = _prepared.setdefault(s.file, {}), (id(s.node), s[0].dtype)
    if key not in known:
        unread, forest = set(s.unread), read()
        tables = tables_of(forest, _AGGREGATES[aggregate])
        weighted = np.flatnonzero(np.bincount(forest.weight_targets)).tolist()
        facts = len(forest.roots), weighted, bool((forest.weights < 0).any())
        # The node is kept, so that no other takes its `id`.
        known[key] = s.node, _Prepared(tables, *facts, frozenset(unread - s.unread))
    s.unread -= known[key][1].read
    return known[key][1]


def _scores(s: Site, prepared: _Prepared) -> Term:
    return Term(s.b, forest_scores(s.b, fields.rows(s, None), prepared.tables))


def _regress(s: Site, aggregate: str, read: Callable[[], Forest]) -> Term:
    prepared = _prepare(s, aggregate, read)
    scores, kind = _scores(s, prepared), prepared.tables.kind
    if kind != "sum":  # A target without any weight scores 0.
        return scores.eq(identity_of(kind, scores.node.dtype)).select(0, scores)
    return scores / prepared.trees if aggregate == "AVERAGE" else scores


def _regressor_forest(s: Site, targets: int) -> Forest:
    """With one target, only a leaf's first weight counts. skl2onnx's decision paths rely on it."""
    forest = listed_forest(s, "target", targets)
    if targets > 1 or np.bincount(forest.weight_nodes).max(initial=0) <= 1:
        return forest
    nodes, firsts = np.unique(forest.weight_nodes, return_index=True)
    classes, weights = forest.weight_targets[firsts], forest.weights[firsts]
    return replace(forest, weight_nodes=nodes, weight_targets=classes, weights=weights)


def _regressor(s: Site) -> Node:
    targets, base = fields.integer(s, "n_targets", 1), reals(s, "base_values")
    check(base.size in (0, targets), f"it has {base.size} base values for {targets} targets")
    aggregate = s.attr("aggregate_function", "SUM")
    scores = _regress(s, aggregate, lambda: _regressor_forest(s, targets))
    if base.size:
        scores += s.b.constant(base, scores.node.dtype)
    return transformed(scores, transform_of(s)).to(FLOAT32).node


def _ensemble(s: Site) -> Node:
    aggregate = fields.integer(s, "aggregate_function", 1)
    transform = fields.integer(s, "post_transform", 0)
    check(0 <= aggregate < len(_AGGREGATES), f"{aggregate} is not an aggregate function")
    check(0 <= transform < len(TRANSFORMS), f"{transform} is not a post transform")
    scores = _regress(s, list(_AGGREGATES)[aggregate], lambda: indexed_forest(s))
    return transformed(scores, TRANSFORMS[transform]).to(s[0].dtype).node


def _scores_every_class(forest: Forest) -> bool:
    """Tells whether each class has a tree in which all the leaves have a weight for it.

    It only counts, and so relies on each tree's nodes being listed together, as converters do.
    """
    leaves = np.add.reduceat(forest.tests == Test.LEAF, forest.roots, dtype=np.int64)
    trees = np.searchsorted(forest.roots, forest.weight_nodes, "right") - 1
    pairs, counts = np.unique(trees * forest.targets + forest.weight_targets, return_counts=True)
    classes = pairs[counts == leaves[pairs // forest.targets]] % forest.targets
    return bool(np.unique(classes).size == forest.targets)


def _classifier_forest(s: Site, classes: int, has_base: bool) -> Forest:
    """A class for which no leaf has a weight cannot win, even against negative scores.

    If that can matter, each class gets a second target, which counts its weights.
    """
    forest = listed_forest(s, "class", classes)
    targets, weights = forest.weight_targets, forest.weights
    if not ((targets >= 0) & (targets < classes)).all():
        return forest  # Laying it out will say what is wrong.
    if classes == 2 and not targets.any():
        return replace(forest, targets=1)
    if classes <= 2 or has_base or (weights > 0).all() or _scores_every_class(forest):
        return forest
    return replace(
        forest,
        weight_nodes=np.tile(forest.weight_nodes, 2),
        weight_targets=np.append(targets, targets + classes),
        weights=np.append(weights, np.ones_like(weights)),
        targets=2 * classes,
    )


def _binary(s: Site, prepared: _Prepared, base: list[float], transform: str) -> tuple[Term, Term]:
    """Returns whether the second class wins, and the scores of both."""
    b, scores = s.b, _scores(s, prepared)
    first = Term(b, b.narrow(scores.node, 1, 0, 1))
    nothing = Term(b, b.broadcast(b.constant(0, first.node.dtype), first.node.shape))
    is_probability = len(prepared.weighted) == 1 and not prepared.has_negative_weights
    threshold = 0.5 if is_probability else 0
    if 1 not in prepared.weighted:
        first += sum(base[:1])
        if len(base) < 2:
            return first > threshold, two_classes(first, transform, is_probability)
        return first > threshold, transformed(beside(first, nothing), transform)
    if len(base) == 2:
        second = first + base[1]
        first = -second
    else:
        first, second = first + sum(base), Term(b, b.narrow(scores.node, 1, 1, 1))
    both = beside(first if 0 in prepared.weighted else nothing, second)
    return second > threshold, transformed(both, transform)


def _classifier(s: Site) -> list[Node]:
    b, labels, transform = s.b, fields.class_labels(s, "classlabels_int64s"), transform_of(s)
    classes, base = labels.size, reals(s, "base_values")
    fits = base.size in (0, classes) or (base.size, classes) == (1, 2)
    check(fits, f"it has {base.size} base values for {classes} classes")
    prepared = _prepare(s, "SUM", lambda: _classifier_forest(s, classes, base.size > 0))
    if classes == 2:
        wins, scores = _binary(s, prepared, base.tolist(), transform)
        return [label_of(labels, wins), scores.to(FLOAT32).node]
    found = _scores(s, prepared).node
    ranked = scores = Term(b, b.narrow(found, 1, 0, classes))
    if base.size:
        ranked = scores = scores + b.constant(base, found.dtype)
    elif found.shape[1] != classes:
        ranked = (Term(b, b.narrow(found, 1, classes, classes)) > 0).select(scores, -np.inf)
    return [best_label(labels, ranked), transformed(scores, transform).to(FLOAT32).node]


CONVERTERS: dict[str, Converter] = {
    "ai.onnx.ml.TreeEnsemble": _ensemble,
    "ai.onnx.ml.TreeEnsembleClassifier": _classifier,
    "ai.onnx.ml.TreeEnsembleRegressor": _regressor,
}
