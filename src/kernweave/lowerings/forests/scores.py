"""The nodes that score a matrix of features with a forest."""

from __future__ import annotations

import numpy as np

from kernweave.contract.symbolic import at_least
from kernweave.ir.builder import Builder
from kernweave.ir.graph import Node
from kernweave.lowerings.forests.tables import Tables
from kernweave.lowerings.terms import Term

# A sweep costs as much for one row as for several vectors of them, so fewer rows than this walk.
_FEWEST_SWEPT_ROWS = 32


def _unsigned(b: Builder, keys: Node) -> Node:
    """Keeps the keys' order. Comparing unsigned numbers gives a carry, which is cheaper to add."""
    moved = b.apply("xor", keys, np.iinfo(keys.dtype).min)
    return b.bitcast(moved, np.dtype(f"u{keys.dtype.itemsize}"))


def forest_scores(b: Builder, x: Node, tables: Tables) -> Node:
    """Returns [rows, targets]. A target without a weight has the identity of the reduction."""
    (rows, features), (sets, groups, width) = x.shape, tables.shape
    highest = int(tables.columns.features.max())
    b.require(features, ">=", highest + 1, f"a tree reads feature {highest}")
    swept = rows * at_least(rows, _FEWEST_SWEPT_ROWS) if tables.sweep else 0
    keys = _unsigned(b, tables.columns.keys(Term(b, b.narrow(x, 0, 0, rows - swept))))
    operands = b.cast(keys, tables.walk[0].dtype), *map(b.constant, tables.walk)
    parts = [b.emit("walk_trees", *operands, kind=tables.kind, width=width)]
    if tables.sweep:
        keys = tables.columns.keys(Term(b, b.narrow(x, 0, 0, swept)))
        parts.append(b.emit("sweep_trees", keys, *map(b.constant, tables.sweep), kind=tables.kind))
    partial = b.reshape(b.concat(parts, 2), (sets, groups, width, rows))
    scores = b.reshape(b.reduce(tables.kind, partial, [1]), (sets * width, rows))
    return b.cast(b.swap_last(scores), tables.columns.values.dtype)
