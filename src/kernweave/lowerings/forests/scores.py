"""The nodes that score a matrix of features with a forest."""

from __future__ import annotations

from kernweave.contract.symbolic import at_least
from kernweave.ir.builder import Builder
from kernweave.ir.graph import Node
from kernweave.lowerings.forests.tables import Tables
from kernweave.lowerings.terms import Term

# A sweep costs as much for one row as for several vectors of them, so fewer rows than this walk.
_FEWEST_SWEPT_ROWS = 20


def forest_scores(b: Builder, x: Node, tables: Tables) -> Node:
    """Returns [rows, targets]. A target without a weight has the identity of the reduction."""
    (rows, features), (sets, groups, width) = x.shape, tables.shape
    highest = int(tables.columns.features.max())
    b.require(features, ">=", highest + 1, f"a tree reads feature {highest}")
    keys = b.cast(tables.columns.keys(Term(b, x)), tables.walk[0].dtype)
    swept = rows * at_least(rows, _FEWEST_SWEPT_ROWS) if tables.sweep else 0
    walked = b.narrow(keys, 0, 0, rows - swept), *map(b.constant, tables.walk)
    how = {"kind": tables.kind, "column_bits": tables.column_bits, "width": width}
    parts = [b.emit("walk_trees", *walked, **how)]
    if tables.sweep:
        operands = b.narrow(keys, 0, 0, swept), *map(b.constant, tables.sweep)
        parts.append(b.emit("sweep_trees", *operands, kind=tables.kind))
    partial = b.reshape(b.concat(parts, 2), (sets, groups, width, rows))
    scores = b.reshape(b.reduce(tables.kind, partial, [1]), (sets * width, rows))
    return b.cast(b.swap_last(scores), tables.columns.values.dtype)
