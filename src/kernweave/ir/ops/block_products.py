"""The ops of layers whose weights are quantised in blocks. `ir/panels.py` has their layouts."""

from __future__ import annotations

from typing import Any

import numpy as np

from kernweave.contract.symbolic import ceil_div, estimate
from kernweave.ir.dtypes import INT32, UINT8
from kernweave.ir.graph import FLOAT32, Node
from kernweave.ir.op import Array, Kind, Op, Sizes, Typed, check_range
from kernweave.ir.panels import UNIT, PanelLayout, Rounding
from kernweave.support.errors import check


def _round_rows_rule(x: Node, *, rounding: Rounding) -> Typed:
    """The result has the records of each row's units, end to end."""
    check(x.dtype == FLOAT32 and x.shape[-1] % UNIT == 0, f"{x} is not in whole units")
    return INT32, (*x.shape[:-1], x.shape[-1] // UNIT * rounding.words)


def _round_rows(out: Sizes, x: Array, *, rounding: Any) -> Array:
    return Rounding(*rounding).records(x.reshape(-1, UNIT)).reshape(out)


def _depth_of(panels: Node, layout: PanelLayout) -> int:
    check(panels.static and panels.dtype == UINT8 and panels.rank == 2, f"{panels} is not packed")
    return layout.depth(estimate(panels.shape[1]))


def _product_rule(
    rows: Node, panels: Node, *picks: Node, layout: PanelLayout, rounding: Rounding, columns: int
) -> Typed:
    """Multiplies rounded rows by packed weights [panels, bytes].

    With `picks`, the panels hold several matrices, and each row takes the one that it picks.
    """
    fits = rows.shape[-1] == _depth_of(panels, layout) // UNIT * rounding.words
    fits = fits and panels.shape[0] % ceil_div(columns, layout.width) == 0
    fits = fits and all(x.op == "top_k" and x.shape == rows.shape[:-1] for x in picks)
    check(fits and rows.dtype == INT32, f"cannot multiply {rows} by {panels}")
    return FLOAT32, (*rows.shape[:-1], columns)


def _product(
    out: Sizes, rows: Array, panels: Array, *picks: Array, layout: Any, rounding: Any, columns: int
) -> Array:
    layout, x, result = PanelLayout(*layout), Rounding(*rounding).values(rows), np.empty(out)
    matrices = panels.reshape(-1, -(-columns // layout.width), panels.shape[1])
    picked = picks[0] if picks else np.zeros(out[:-1], int)
    for pick in np.unique(picked):
        result[picked == pick] = x[picked == pick] @ layout.weights(matrices[pick])[:columns].T
    return result


def _lookup_rule(panels: Node, indices: Node, *, layout: PanelLayout, count: int) -> Typed:
    """Picks rows of an embedding table of `count`, which is packed as the columns of a product."""
    check(indices.dtype.kind == "i", "indices must be signed integers")
    return FLOAT32, (*indices.shape, _depth_of(panels, layout))


def _lookup(out: Sizes, panels: Array, indices: Array, *, layout: Any, count: int) -> Array:
    check_range(indices, count)
    layout = PanelLayout(*layout)
    places = (divmod(index % count, layout.width) for index in indices.ravel().tolist())
    return np.reshape([layout.weights(panels[None, n])[column] for n, column in places], out)


OPS = [
    Op("round_rows", Kind.STRUCTURED, _round_rows_rule, _round_rows, takes_epilogue=False),
    Op(
        "block_product",
        Kind.STRUCTURED,
        _product_rule,
        _product,
        dense_operands=(0,),
        picks_integer_kernel=lambda node: True,
    ),
    Op("block_lookup", Kind.STRUCTURED, _lookup_rule, _lookup, checks_indices=True),
]
