"""The values of a forest's leaves, and the groups into which its trees are divided."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from kernweave.ir.op import Array
from kernweave.ir.ops.elementwise import identity_of
from kernweave.ir.ops.forests import COMBINE
from kernweave.lowerings.forests.trees import Forest, Levels, Test
from kernweave.support.limits import GROWTH, MOST_LEAF_VALUES, check_limit

_GROUP_TREES = 64  # A group is what one thread takes, so that threads can share even a few rows.


class Leaves(NamedTuple):
    """A boosted tree serves one target, so its leaves need one value and not one for each."""

    values: Array  # [kinds of leaf, width]
    rows: Array  # for each node, its row of `values`; one more, the last, changes no score
    groups: Array  # [targets / width, groups, trees]: the numbers of trees, filled up with -1


def _target_of_each_tree(
    forest: Forest, levels: Levels, owners: Array, targets: Array
) -> Array | None:
    """Returns the one target that each tree has weights for, or None if some tree has several."""
    found = np.zeros(len(forest.roots), np.int64)
    found[owners] = targets
    is_certain = forest.targets == 1 or not levels.shares_nodes
    return found if is_certain and (found[owners] == targets).all() else None


def _grouped(sets: Array, count: int) -> Array:
    """Divides the trees into groups, given the number of the set that each belongs to."""
    sizes, order = np.bincount(sets, minlength=count), np.argsort(sets, kind="stable")
    groups = -(-int(sizes.max()) // _GROUP_TREES)
    room = groups * -(-int(sizes.max()) // groups)
    _check_room(count * room, len(sets))
    trees = np.full((count, room), -1)
    trees[sets[order], np.arange(len(sets)) - np.repeat(np.cumsum(sizes) - sizes, sizes)] = order
    return trees.reshape(count, groups, -1)


def _check_room(needed: int, given: int) -> None:
    most = max(MOST_LEAF_VALUES, GROWTH * given)
    check_limit(needed, most, "the leaves take {} values, with one for each target")


def _distinct_rows(values: Array) -> tuple[Array, Array]:
    """Merges equal rows, of which a classifier has many. Returns the rest, and each row's number.

    Rows are compared by a hash first, since sorting whole rows is many times slower.
    """
    bits = values.view(f"u{values.itemsize}")
    factors = np.random.default_rng(0).integers(0, 2**64, values.shape[1], np.uint64) | np.uint64(1)
    hashes = np.einsum("ij,j->i", bits, factors)
    _, firsts, numbers = np.unique(hashes, return_index=True, return_inverse=True)
    if not np.array_equal(bits[firsts[numbers]], bits):
        return values, np.arange(len(values))
    return values[firsts], numbers


def leaves_of(forest: Forest, levels: Levels, kind: str) -> Leaves:
    is_leaf = (forest.tests == Test.LEAF) & (levels.owners >= 0)
    counts = is_leaf[forest.weight_nodes]
    nodes, targets = forest.weight_nodes[counts], forest.weight_targets[counts]
    sets = _target_of_each_tree(forest, levels, levels.owners[nodes], targets)
    width, dtype = forest.targets if sets is None else 1, forest.thresholds.dtype
    rows = np.append(np.cumsum(is_leaf, dtype=np.int32) * is_leaf, np.int32(0))
    _check_room((size := int(rows.max()) + 1) * width, len(nodes))
    values = np.full((size, width), identity_of(kind, dtype), dtype)
    places = rows[nodes].astype(np.int64) * width + targets % width
    COMBINE[kind].at(values.reshape(-1), places, forest.weights[counts].astype(dtype))
    if sets is not None:
        return Leaves(values, rows, _grouped(sets, forest.targets))
    values, numbers = _distinct_rows(values)
    return Leaves(values, numbers[rows], _grouped(np.zeros(len(forest.roots), np.int64), 1))
