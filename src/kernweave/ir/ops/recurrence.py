"""The steps of an RNN, GRU or LSTM layer. Its input projection is an ordinary matmul."""

from __future__ import annotations

from typing import Any

import numpy as np

from kernweave.ir.cells import GATES, Cell
from kernweave.ir.dtypes import INT8, INT32
from kernweave.ir.graph import FLOAT32, INT64, Node
from kernweave.ir.op import Array, Kind, Op, Sizes, Typed
from kernweave.ir.ops.elementwise import ELEMENTWISE
from kernweave.support.errors import check

FACTORS = 3  # operands that go with int8 weights


def _recurrence_rule(
    given: Node,
    weights: Node,
    states: Node,
    lengths: Node,
    *vectors: Node,
    cells: tuple[Cell, ...],
    reverse: tuple[bool, ...],
) -> Typed:
    """The result holds each step's hidden state and then the last states.

    It is [steps + states, directions, batch, hidden]. `given` is the projected input, [steps,
    batch, directions, gates, hidden]. `weights` is [directions, gates, hidden, hidden], and each of
    the cells' `vectors` is [directions, hidden]. Steps beyond a row's length leave its states alone
    and give zeros.

    The weights may be int8 codes, with their rows padded to a multiple of 4. The first three
    `vectors` are then each column's scale, zero point and sum of codes, as [directions, gates, 1,
    hidden]. Before each product, a row of the state is rounded to 8-bit codes that span it and 0.
    """
    steps, batch, directions, gates, hidden = given.shape
    check(
        isinstance(hidden, int) and directions == len(cells) == len(reverse) <= 2, "no such layer"
    )
    fits = all((GATES[x.kind], x.phases) == (gates, cells[0].phases) for x in cells)
    if weights.dtype == INT8:
        factors, vectors = vectors[:FACTORS], vectors[FACTORS:]
        fits = fits and [x.dtype for x in factors] == [FLOAT32, INT32, INT32]
        fits = fits and all(x.shape == (directions, gates, 1, hidden) for x in factors)
        fits = fits and weights.static
    depth = hidden + -hidden % 4 if weights.dtype == INT8 else hidden
    fits = fits and weights.shape == (directions, gates, depth, hidden)
    fits = fits and weights.dtype in (FLOAT32, INT8)
    fits = fits and states.shape == (cells[0].states, directions, batch, hidden)
    fits = fits and all(x.shape == (directions, hidden) for x in vectors)
    fits = fits and all(x.dtype == FLOAT32 for x in (given, states, *vectors))
    fits = fits and (lengths.dtype, lengths.shape) == (INT64, (batch,))
    check(fits, f"inputs {given}, weights {weights} and states {states} do not fit")
    return FLOAT32, (steps + cells[0].states, directions, batch, hidden)


def _apply(op: str, *operands: Any) -> Array:
    return np.asarray(ELEMENTWISE[op].reference(*operands))


def _through_codes(state: Array) -> Array:
    """Returns the values that the 8-bit codes of each row stand for."""
    state = state.astype(FLOAT32)
    low, high = (f(state, -1, keepdims=True, initial=0) for f in (np.min, np.max))
    scale = np.where(high == low, 1, (high - low) / np.float32(255))
    zero = np.clip(np.rint(-low / scale), 0, 255)
    codes = np.clip(np.rint(state / scale) + zero, 0, 255)
    return np.asarray((codes - zero).astype(np.float64) * scale)


def _recurrence(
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
    if is_coded := weights.dtype == INT8:
        (scale, zero, _), vectors = vectors[:FACTORS], vectors[FACTORS:]
        weights = (weights[:, :, : out[-1]] - zero) * scale.astype(np.float64)
    for side, cell in enumerate(cells):
        hidden, memory = states[[0, -1], side].astype(np.float64)
        own = [x[side] for x in vectors]
        for step in range(steps)[:: -1 if reverse[side] else 1]:
            operand, noted = hidden, memory
            for gates in cell.phases:
                shares = {gate: given[step, :, side, gate] for gate in gates}
                operand = _through_codes(operand) if is_coded else operand
                products = {gate: operand @ weights[side, gate] for gate in gates}
                operand, noted = cell.advance(_apply, shares, products, own, (hidden, noted))
            live = (step < lengths)[:, None]
            hidden, memory = np.where(live, operand, hidden), np.where(live, noted, memory)
            result[step, side] = np.where(live, hidden, 0)
        result[steps:, side] = [hidden, memory][: cell.states]
    return result


OPS = [
    Op(
        "recurrence",
        Kind.STRUCTURED,
        _recurrence_rule,
        _recurrence,
        picks_integer_kernel=lambda node: node.inputs[1].dtype == INT8,
    )
]
