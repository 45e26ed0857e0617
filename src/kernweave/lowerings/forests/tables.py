"""Lays a forest out in the tables of the ops `walk_trees` and `sweep_trees`."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from kernweave.ir.op import Array
from kernweave.ir.ops.forests import VALUE_LANES, WORD_LEAVES, value_dtype
from kernweave.lowerings.forests.columns import Columns, Splits, splits_of, without_equalities
from kernweave.lowerings.forests.leaves import Leaves, leaves_of
from kernweave.lowerings.forests.trees import Forest, Levels, levels_of
from kernweave.support.limits import DEEPEST_TREE

# A sweep pays while an average tree costs less than this many tests. Each of a leaf's values has to
# be gathered, which costs as much as many tests do.
_MOST_SWEPT_COST, _GATHER_COST = 200, 32
_SMALL_SUBTREE = 255  # branches, whose children fill a page


class Tables(NamedTuple):
    """A forest that is ready to be added to any graph."""

    kind: str
    columns: Columns
    shape: tuple[int, int, int]  # sets of trees, groups in each set, and a leaf's width
    walk: list[Array]
    sweep: list[Array] | None  # only for small trees


def _leaf_counts(levels: Levels, splits: Splits) -> Array:
    """Returns the number of leaves below each node, and 1 for one more node."""
    below = np.ones(len(splits.left) + 1, np.int32)
    for level in reversed(levels.branches):
        below[level] = below[splits.left[level]] + below[splits.right[level]]
    return below


def _in_walking_order(levels: Levels, splits: Splits) -> Array:
    """Orders the branches level by level, except that a small subtree stays together.

    Within such a subtree each branch is followed by its larger child, which most rows take. So a
    walk touches few cache lines and pages, and yet no link has to reach far.
    """
    if levels.shares_nodes:
        return levels.all_branches
    sizes = _leaf_counts(levels, splits) - 1  # in branches
    places, end = np.full(len(sizes), -1), 0
    for level in levels.branches:
        own = level[places[level] < 0]
        room = np.where(sizes[own] <= _SMALL_SUBTREE, sizes[own], 1)
        places[own], end = end + np.cumsum(room) - room, end + int(room.sum())
        small = level[sizes[level] <= _SMALL_SUBTREE]
        left, right = splits.left[small], splits.right[small]
        is_left = sizes[left] >= sizes[right]
        larger, smaller = np.where(is_left, left, right), np.where(is_left, right, left)
        places[larger], places[smaller] = places[small] + 1, places[small] + 1 + sizes[larger]
    ordered = np.empty_like(branches := levels.all_branches)
    ordered[places[branches]] = branches
    return ordered


def _walk_tables(forest: Forest, levels: Levels, splits: Splits, leaves: Leaves) -> list[Array]:
    """Each tree lies in one piece: its root, and then the two children of each branch.

    The first pair of nodes is a leaf without effect, which is the root of the trees that fill up.
    """
    trees, nothing = np.arange(len(forest.roots)), len(forest.tests)
    owners, branches = levels.owners, _in_walking_order(levels, splits)
    branches = branches[np.argsort(owners[branches], kind="stable")]
    pairs = (np.arange(len(branches)) + owners[branches] + 2).astype(np.int32)
    root_pairs = np.searchsorted(owners[branches], trees) + trees + 1
    held: Array = np.full((1 + len(trees) + len(branches), 2), nothing, np.int32)
    held[root_pairs, 0] = forest.roots
    held[pairs, 0], held[pairs, 1] = splits.left[branches], splits.right[branches]
    held, children = held.ravel(), np.zeros(nothing + 1, np.int32)
    children[branches] = 2 * pairs
    places = np.flatnonzero(children[held])  # of the branches
    distances = children[held[places]] - places
    fits = np.abs(distances).max(initial=0) < 2**15 and splits.columns.max() < 2**16
    size = splits.thresholds.itemsize if fits else 8
    dtype, width = np.dtype(f"u{size}"), leaves.values.shape[1]
    values, nodes = leaves.values.astype(value_dtype(dtype)), np.zeros((len(held), 2), dtype)
    nodes[:, 0] = values.view(dtype)[leaves.rows[held], 0] if width == 1 else leaves.rows[held]
    thresholds = splits.thresholds[held[places]]
    nodes[places, 0] = (thresholds ^ np.iinfo(thresholds.dtype).min).view(f"u{thresholds.itemsize}")
    nodes[places, 1] = (distances << 4 * size) + splits.columns[held[places]]
    roots = np.append(2 * root_pairs, 0)[np.concatenate(leaves.groups)].astype(np.int32)
    if width == 1:
        return [nodes, roots]
    return [nodes, roots, np.pad(values, ((0, 0), (0, -width % VALUE_LANES)))]


def _sweep_tables(forest: Forest, levels: Levels, splits: Splits, leaves: Leaves) -> list[Array]:
    """Numbers the leaves from left to right. Going right rules out those on a branch's left."""
    left, right, nothing = splits.left, splits.right, len(forest.tests)
    below = _leaf_counts(levels, splits).astype(np.int64)
    roots = np.append(forest.roots, nothing)
    ends = np.cumsum(lengths := -(-below[roots] // WORD_LEAVES))
    first = np.zeros_like(below)  # the first of those leaves
    first[roots] = (ends - lengths) * WORD_LEAVES
    for level in levels.branches:
        first[left[level]], first[right[level]] = first[level], first[level] + below[left[level]]
    values = np.zeros((ends[-1] * WORD_LEAVES, leaves.values.shape[1]), np.float32)
    tips = np.append(np.flatnonzero((levels.owners >= 0) & (splits.columns == 0)), nothing)
    values[first[tips]] = leaves.values[leaves.rows[tips]]

    # A branch is tested once for each word in which it rules out leaves.
    branches = np.flatnonzero(splits.columns)
    low, high = first[branches], first[right[branches]]
    spans = (high - 1) // WORD_LEAVES - low // WORD_LEAVES + 1
    branches, low, high = (np.repeat(x, spans) for x in (branches, low, high))
    words = low // WORD_LEAVES + np.arange(len(low)) - np.repeat(np.cumsum(spans) - spans, spans)
    low, high = (np.clip(x - words * WORD_LEAVES, 0, WORD_LEAVES) for x in (low, high))
    fields = [splits.columns[branches], splits.thresholds[branches], ~((1 << high) - (1 << low))]
    tests = np.stack(fields, axis=1)[np.argsort(words, kind="stable")]
    starts = np.append(0, np.cumsum(np.bincount(words, minlength=ends[-1])))
    trees = np.stack([ends - lengths, ends], axis=1)[np.concatenate(leaves.groups)]
    return [*(x.astype(np.int32) for x in (tests, starts, trees)), values]


def tables_of(forest: Forest, kind: str) -> Tables:
    """Checks a forest and lays it out. `kind` says how the trees' values are combined."""
    levels = levels_of(forest)
    # The two comparisons share a child, which costs nothing where a set of categories already does.
    has_room = levels.shares_nodes and 2 * len(levels.branches) <= DEEPEST_TREE
    if has_room and (compared := without_equalities(forest, levels.all_branches)):
        forest, levels = compared, levels_of(compared)
    branches = levels.all_branches
    columns, splits = splits_of(forest, branches)
    leaves = leaves_of(forest, levels, kind)
    walk = _walk_tables(forest, levels, splits, leaves)
    width = leaves.values.shape[1]
    is_small = len(branches) / len(forest.roots) + _GATHER_COST * width <= _MOST_SWEPT_COST
    can_sweep = len(branches) > 1 and walk[0].itemsize == 4 and not levels.shares_nodes
    sweep = _sweep_tables(forest, levels, splits, leaves) if is_small and can_sweep else None
    sets, groups, _ = leaves.groups.shape
    return Tables(kind, columns, (sets, groups, width), walk, sweep)
