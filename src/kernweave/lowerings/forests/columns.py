"""Turns every kind of branch into one: go right if an integer key is above a threshold.

The differences move into the columns of keys, which are computed once for each row. A feature has
a column in which NaN is lowest and one in which it is highest, as its branches need them. A test
for equality has a column of its own, which holds 0 or 1. Where those would be many, such
a test first becomes two comparisons.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from kernweave.ir.graph import Node
from kernweave.ir.op import Array
from kernweave.lowerings.forests.trees import Forest, Test
from kernweave.lowerings.ordered_keys import key_dtype, keys_of, keys_of_array
from kernweave.lowerings.terms import Term

_MOST_EQUALITIES = 64


class Columns(NamedTuple):
    """What each column of keys holds. The first has the lowest integer in every row."""

    features: Array
    is_equality: Array
    values: Array  # that an equality compares with
    nan_is_high: Array

    def keys(self, x: Term) -> Node:
        """Returns the keys for a matrix of features."""
        b, dtype = x.b, key_dtype(self.values.dtype)
        limits, features = np.iinfo(dtype), b.constant(self.features)
        picked = Term(b, b.emit("gather", x.node, features, axis=1)).to(self.values.dtype)
        keys = keys_of(picked)
        if self.is_equality.any():
            matches = picked.eq(b.constant(self.values)).to(dtype)
            keys = Term(b, b.constant(self.is_equality)).select(matches, keys)
        of_nan = b.constant(np.where(self.nan_is_high, limits.max, limits.min), dtype)
        highest = b.constant(np.where(np.arange(len(self.features)), limits.max, limits.min), dtype)
        return picked.eq(picked).select(keys, of_nan).apply("min", highest).node


class Splits(NamedTuple):
    """The branches, with an element for each node of the forest. A leaf's column is 0."""

    columns: Array
    thresholds: Array
    left: Array
    right: Array


def _numbered(values: Array) -> tuple[Array, Array]:
    """Returns the distinct values, and the number of each element among them."""
    distinct = np.unique(values)
    return distinct, np.searchsorted(distinct, values)


def without_equalities(forest: Forest, branches: Array) -> Forest | None:
    """Tests `x == v` as `x >= v` and then `x <= v`, or returns None if few values are tested.

    Each category of each feature would otherwise have a key in every row.
    """
    own = branches[forest.tests[branches] >= Test.EQ]
    places = _numbered(forest.thresholds[own])[1]
    if np.unique(places << 32 | forest.features[own]).size <= _MOST_EQUALITIES:
        return None
    is_equal, count = forest.tests[own] == Test.EQ, len(forest.tests)
    if_true, if_false = forest.if_true[own], forest.if_false[own]
    equal, unequal = np.where(is_equal, if_true, if_false), np.where(is_equal, if_false, if_true)

    def extended(old: Array, first: Array | int, second: Array | int | None = None) -> Array:
        new = np.append(old, old[own])
        new[own], new[count:] = first, first if second is None else second
        return new

    return replace(
        forest,
        tests=extended(forest.tests, Test.GTE, Test.LEQ),
        features=extended(forest.features, forest.features[own]),
        thresholds=extended(forest.thresholds, forest.thresholds[own]),
        missing_is_true=extended(forest.missing_is_true, forest.missing_is_true[own] & is_equal),
        if_true=extended(forest.if_true, count + np.arange(own.size), equal),
        if_false=extended(forest.if_false, unequal),
    )


def splits_of(forest: Forest, branches: Array) -> tuple[Columns, Splits]:
    """Rewrites the numbered branches."""
    tests, values = forest.tests[branches], forest.thresholds[branches]
    true_is_right = np.isin(tests, (Test.GT, Test.GTE, Test.EQ))
    is_equality, limits = tests >= Test.EQ, np.iinfo(key_dtype(values.dtype))
    nan_is_high = (forest.missing_is_true[branches] | (tests == Test.NEQ)) == true_is_right
    keys = keys_of_array(values) - np.isin(tests, (Test.LT, Test.GTE))
    is_nan = np.isnan(values)  # No number passes such a test.
    keys[is_nan] = np.where(true_is_right[is_nan], limits.max - 1, limits.min)
    keys[is_equality] = 0

    compared, places = _numbered(values[is_equality])
    codes = 2 * forest.features[branches].astype(np.int64) + nan_is_high
    codes[is_equality] += (places + 1) << 32
    codes, numbers = _numbered(codes)
    codes = np.append(0, codes)
    compared = np.append(np.zeros(1, values.dtype), compared)[codes >> 32]
    columns = Columns(codes % 2**32 // 2, codes >= 2**32, compared, codes % 2 == 1)

    splits = Splits(*(np.zeros(len(forest.tests), x) for x in ("i4", keys.dtype, "i4", "i4")))
    passed, failed = forest.if_true[branches], forest.if_false[branches]
    splits.columns[branches], splits.thresholds[branches] = numbers + 1, keys
    splits.left[branches] = np.where(true_is_right, failed, passed)
    splits.right[branches] = np.where(true_is_right, passed, failed)
    return columns, splits
