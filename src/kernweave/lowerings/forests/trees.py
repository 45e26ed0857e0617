"""A forest as a frontend gives it, and the check that its nodes do form trees.

Forests have millions of nodes, so everything here works on whole arrays, a level at a time.
"""

from __future__ import annotations

import enum
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from kernweave.ir.op import Array
from kernweave.support.errors import ModelError
from kernweave.support.limits import DEEPEST_TREE, check_limit


class Test(enum.IntEnum):
    """How a node compares a feature, on the left, with its threshold."""

    LEQ = 0
    LT = 1
    GTE = 2
    GT = 3
    EQ = 4
    NEQ = 5
    LEAF = 7


@dataclass(frozen=True)
class Forest:
    """The nodes of all trees, in one numbering. Several branches may share a child."""

    roots: Array
    # These have an element for each node. A leaf's are ignored.
    tests: Array
    features: Array
    thresholds: Array  # float32 or float64, which is also the type that scores are summed in
    missing_is_true: Array  # whether NaN passes the test
    if_true: Array
    if_false: Array
    # These have an element for each weight that a leaf gives to a target.
    weight_nodes: Array
    weight_targets: Array
    weights: Array
    targets: int
    name_of: Callable[[int], str]  # names a node in an error


class Levels(NamedTuple):
    """The nodes that the roots lead to."""

    branches: list[Array]  # by level; each comes after all of its parents
    owners: Array  # for each node, the number of a tree that has it, or -1
    shares_nodes: bool

    @property
    def all_branches(self) -> Array:
        return np.concatenate([np.zeros(0, np.int64), *self.branches])


def refuse_any(is_wrong: Array, message: Callable[[int], str]) -> None:
    """Raises a `ModelError` about the first element that is wrong, if there is one."""
    if is_wrong.any():
        raise ModelError(message(int(is_wrong.argmax())))


def _check_ranges(forest: Forest, is_branch: Array) -> None:
    name, count, targets = forest.name_of, len(is_branch), forest.weight_targets
    for children in (forest.if_true, forest.if_false):
        is_missing = is_branch & ((children < 0) | (children >= count))
        refuse_any(is_missing, lambda n: f"{name(n)} has a child that does not exist")
    is_wrong = is_branch & ((forest.features < 0) | (forest.features >= 2**31))
    refuse_any(is_wrong, lambda n: f"{name(n)} reads feature {forest.features[n]}")
    is_missing = (forest.roots < 0) | (forest.roots >= count)
    refuse_any(is_missing, lambda n: f"the root of tree {n} does not exist")
    refuse_any(
        (targets < 0) | (targets >= forest.targets),
        lambda n: (
            f"{name(forest.weight_nodes[n])} has a weight for target {targets[n]}, "
            f"but there are {forest.targets} targets"
        ),
    )


def levels_of(forest: Forest) -> Levels:
    """Checks the forest's numbers, and sorts its branches into levels."""
    is_branch = forest.tests != Test.LEAF
    _check_ranges(forest, is_branch)
    sides, count = (forest.if_true, forest.if_false), len(is_branch)
    waiting = sum(np.bincount(side[is_branch], minlength=count) for side in sides)  # for parents
    assert isinstance(waiting, np.ndarray)
    shares_nodes = (waiting + np.bincount(forest.roots, minlength=count)).max() > 1
    owners = np.full(count, -1, np.int32)
    owners[forest.roots] = np.arange(len(forest.roots))
    levels, ready = list[Array](), np.flatnonzero(is_branch & (waiting == 0))
    while ready.size:
        levels.append(reached := ready[owners[ready] >= 0])
        check_limit(len(levels), DEEPEST_TREE, "a tree has a depth of {} or more")
        for side in sides:
            owners[side[reached]] = owners[reached]
        children = np.stack([side[ready] for side in sides], axis=1).ravel()
        np.subtract.at(waiting, children, 1)
        ready = children[is_branch[children] & (waiting[children] == 0)]
        ready = np.unique(ready) if shares_nodes else ready
    refuse_any(
        is_branch & (waiting > 0),
        lambda n: f"{forest.name_of(n)} lies on or below a cycle of nodes",
    )
    return Levels(levels, owners, bool(shares_nodes))
