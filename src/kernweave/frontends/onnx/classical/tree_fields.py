"""Reads a forest from the attributes of a node, in both of the forms that ONNX has."""

from __future__ import annotations

from itertools import repeat

import numpy as np

from kernweave.frontends.onnx import fields
from kernweave.frontends.onnx.site import Site
from kernweave.ir.graph import FLOAT32, FLOAT64, DType
from kernweave.ir.op import Array
from kernweave.lowerings.forests.trees import Forest, Test, refuse_any
from kernweave.support.errors import check
from kernweave.support.limits import MOST_PARTS, check_limit

_MEMBER = 6  # TreeEnsemble's number for a test of membership; its others are those of `Test`
_TESTS = {(x.name if x is Test.LEAF else f"BRANCH_{x.name}").encode(): int(x) for x in Test}


def reals(s: Site, name: str) -> Array:
    """Returns a list that is given either as floats or as a tensor."""
    return fields.one_of(fields.floats(s, name), fields.tensor(s, f"{name}_as_tensor"))


def _dtype(s: Site, thresholds: Array) -> DType:
    return FLOAT64 if FLOAT64 in (s[0].dtype, thresholds.dtype) else FLOAT32


def _missing_is_true(s: Site, count: int) -> Array:
    flags = fields.integers(s, "nodes_missing_value_tracks_true") != 0
    check(flags.size in (0, count), "nodes_missing_value_tracks_true needs a flag for each node")
    return flags if flags.size else np.zeros(count, bool)


def _check_targets(targets: int) -> None:
    check(targets > 0, "it needs at least one target")
    check_limit(targets, MOST_PARTS, "it has {} targets")


class _Directory:
    """Finds a node by its tree's id and its own."""

    def __init__(self, trees: Array, ids: Array) -> None:
        self._trees, self._ids = trees, ids
        refuse_any((trees | ids) >> 31 != 0, lambda n: f"{self.name(n)} has an id out of range")
        keys = trees << 32 | ids
        self._order = np.argsort(keys, kind="stable").astype(np.int32)
        self._keys = keys[self._order]
        is_repeated = self._keys[1:] == self._keys[:-1]
        refuse_any(is_repeated, lambda n: f"{self.name(self._order[n])} is listed twice")

    def name(self, number: int) -> str:
        return f"node {self._ids[number]} of tree {self._trees[number]}"

    def numbers(self, trees: Array, ids: Array) -> Array:
        """Returns -1 for a node that does not exist."""
        keys = np.where((trees | ids) >> 31, -1, trees << 32 | ids)
        places = np.searchsorted(self._keys[:-1], keys)
        return np.where(self._keys[places] == keys, self._order[places], -1)


def listed_forest(s: Site, prefix: str, targets: int) -> Forest:
    """Reads the older form, whose leaves are nodes. A tree's root is the first of its nodes."""
    _check_targets(targets)
    trees, ids, features, if_true, if_false = (
        fields.integers(s, f"nodes_{name}ids")
        for name in ("tree", "node", "feature", "truenode", "falsenode")
    )
    modes, thresholds = fields.raw_strings(s, "nodes_modes"), reals(s, "nodes_values")
    tests = np.fromiter(map(_TESTS.get, modes, repeat(-1)), np.int8, len(modes))
    fields.check_lengths(
        nodes_treeids=trees,
        nodes_nodeids=ids,
        nodes_featureids=features,
        nodes_modes=tests,
        nodes_values=thresholds,
        nodes_truenodeids=if_true,
        nodes_falsenodeids=if_false,
    )
    check(trees.size > 0, "it has no trees")
    directory = _Directory(trees, ids)
    refuse_any(tests < 0, lambda n: f"{directory.name(n)} has the unknown mode {modes[n]!r}")
    owners, leaves, classes = (fields.integers(s, f"{prefix}_{x}ids") for x in ("tree", "node", ""))
    weights = reals(s, f"{prefix}_weights")
    fields.check_lengths(treeids=owners, nodeids=leaves, ids=classes, weights=weights)
    nodes = directory.numbers(owners, leaves)
    refuse_any(
        nodes < 0,
        lambda n: f"a weight is for node {leaves[n]} of tree {owners[n]}, which does not exist",
    )
    changes = np.flatnonzero(np.diff(trees, prepend=-1))
    roots = np.sort(changes[np.unique(trees[changes], return_index=True)[1]])
    return Forest(
        roots=roots,
        tests=tests,
        features=features,
        thresholds=thresholds.astype(_dtype(s, thresholds)),
        missing_is_true=_missing_is_true(s, len(ids)),
        if_true=directory.numbers(trees, if_true),
        if_false=directory.numbers(trees, if_false),
        weight_nodes=nodes,
        weight_targets=classes,
        weights=weights,
        targets=targets,
        name_of=directory.name,
    )


def _with_sets_as_chains(s: Site, nodes: list[Array]) -> list[Array]:
    """Replaces each test of membership with tests of equality, which are added as new nodes."""
    members, values = np.flatnonzero(nodes[0] == _MEMBER), fields.tensor(s, "membership_values")
    ends = np.flatnonzero(np.isnan(values))  # NaN follows each set, and itself equals nothing.
    check(ends.size == members.size, "membership_values needs a set for each test of membership")
    if not members.size:
        return nodes
    count, lengths = len(nodes[0]), np.diff(ends, prepend=-1)
    nodes = [np.append(x, np.repeat(x[members], lengths)) for x in nodes]
    tests, _, thresholds, _, _, if_false = nodes
    thresholds[count:], last = values[: ends[-1] + 1], if_false[members]
    if_false[count:] = np.arange(count, len(tests)) + 1
    if_false[(count + ends - 1)[lengths > 1]] = last[lengths > 1]
    if_false[count + ends] = last
    firsts = count + ends - lengths + 1
    thresholds[members], if_false[members] = thresholds[firsts], if_false[firsts]
    tests[tests == _MEMBER] = Test.EQ
    return nodes


def indexed_forest(s: Site) -> Forest:
    """Reads TreeEnsemble's form, which numbers the branches and the leaves separately."""
    _check_targets(targets := fields.integer(s, "n_targets", 0))
    tests, thresholds = fields.tensor(s, "nodes_modes"), fields.tensor(s, "nodes_splits")
    weights, classes = fields.tensor(s, "leaf_weights"), fields.integers(s, "leaf_targetids")
    names = ("featureids", "truenodeids", "trueleafs", "falsenodeids", "falseleafs")
    lists = {name: fields.integers(s, f"nodes_{name}") for name in names}
    fields.check_lengths(modes=tests, splits=thresholds, **lists)
    fields.check_lengths(leaf_targetids=classes, leaf_weights=weights)
    roots, branches, leaves = fields.integers(s, "tree_roots"), len(tests), len(weights)
    check(roots.size > 0, "it has no trees")
    refuse_any(
        ~np.isin(tests, range(_MEMBER + 1)), lambda n: f"node {n} has the unknown mode {tests[n]}"
    )

    def numbers(ids: Array, are_leaves: Array) -> Array:
        exists = (ids >= 0) & (ids < np.where(are_leaves, leaves, branches))
        return np.where(exists, ids + branches * (are_leaves != 0), -1)

    sides = [numbers(lists[f"{x}nodeids"], lists[f"{x}leafs"]) for x in ("true", "false")]
    nodes = [tests.astype(np.int8), lists["featureids"], thresholds.astype(_dtype(s, thresholds))]
    nodes = [np.pad(x, (0, leaves)) for x in (*nodes, _missing_is_true(s, branches), *sides)]
    nodes[0][branches:] = Test.LEAF
    tests, features, thresholds, flags, if_true, if_false = _with_sets_as_chains(s, nodes)
    return Forest(
        numbers(roots, np.zeros(roots.size, bool)),
        *(tests, features, thresholds, flags, if_true, if_false),
        *(branches + np.arange(leaves), classes, weights, targets),
        lambda n: f"leaf {n - branches}" if branches <= n < branches + leaves else f"node {n}",
    )
