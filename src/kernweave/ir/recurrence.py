"""A recurrent layer without its input projection: the type rule and meaning, as in `ops`."""

from __future__ import annotations

from typing import Any

import numpy as np

from kernweave.ir.cells import GATES, Cell
from kernweave.ir.decoding import Array, Sizes, Typed
from kernweave.ir.elementwise import ELEMENTWISE
from kernweave.ir.graph import FLOAT32, INT64, Node
from kernweave.support.errors import check


def recurrence_rule(
    given: Node,
    weights: Node,
    states: Node,
    lengths: Node,
    *vectors: Node,
    cells: tuple[Cell, ...],
    reverse: tuple[bool, ...],
) -> Typed:
    """[steps + states, directions, batch, hidden]: each step's hidden state, then the last states.

    `given` is [steps, batch, directions, gates, hidden], `weights` [directions, gates, hidden,
    hidden], and each of the cells' `vectors` [directions, hidden]. Steps beyond a row's length
    leave its states alone and give zeros.
    """
    steps, batch, directions, gates, hidden = given.shape
    check(
        isinstance(hidden, int) and directions == len(cells) == len(reverse) <= 2, "no such layer"
    )
    fits = all((GATES[x.kind], x.phases) == (gates, cells[0].phases) for x in cells)
    fits = fits and weights.shape == (directions, gates, hidden, hidden)
    fits = fits and states.shape == (cells[0].states, directions, batch, hidden)
    fits = fits and all(x.shape == (directions, hidden) for x in vectors)
    fits = fits and all(x.dtype == FLOAT32 for x in (given, weights, states, *vectors))
    fits = fits and (lengths.dtype, lengths.shape) == (INT64, (batch,))
    check(fits, f"inputs {given}, weights {weights} and states {states} do not fit")
    return FLOAT32, (steps + cells[0].states, directions, batch, hidden)


def _apply(op: str, *operands: Any) -> Array:
    return np.asarray(ELEMENTWISE[op].reference(*operands))


def recurrence(
    out: Sizes,
    given: Array,
    weights: Array,
    states: Array,
    lengths: Array,
    *vectors: Array,
    cells: tuple[Cell, ...],
    reverse: tuple[bool, ...],
) -> Array:
    result, steps = np.empty(out), len(given)
    for side, cell in enumerate(cells):
        hidden, memory = states[[0, -1], side].astype(np.float64)
        own = [x[side] for x in vectors]
        for step in range(steps)[:: -1 if reverse[side] else 1]:
            operand, noted = hidden, memory
            for gates in cell.phases:
                shares = {gate: given[step, :, side, gate] for gate in gates}
                products = {gate: operand @ weights[side, gate] for gate in gates}
                operand, noted = cell.advance(_apply, shares, products, own, (hidden, noted))
            live = (step < lengths)[:, None]
            hidden, memory = np.where(live, operand, hidden), np.where(live, noted, memory)
            result[step, side] = np.where(live, hidden, 0)
        result[steps:, side] = [hidden, memory][: cell.states]
    return result
