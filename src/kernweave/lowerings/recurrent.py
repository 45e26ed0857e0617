"""Recurrent layers, for any frontend."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from kernweave.contract.symbolic import Shape
from kernweave.ir.builder import Builder
from kernweave.ir.cells import GATES, Cell
from kernweave.ir.graph import FLOAT32, INT64, Node
from kernweave.lowerings.products import matmul
from kernweave.support.errors import UnsupportedError, check


class Weights(NamedTuple):
    """Each starts with an axis of directions. Gates are stacked in the order of a `Cell`'s."""

    input: Node  # [gates * hidden, features]
    hidden: Node  # [gates * hidden, hidden]
    biases: Node | None = None  # [2 * gates * hidden]: the input's, then the hidden state's
    peepholes: Node | None = None  # [3 * hidden]


def _shaped(b: Builder, x: Node, shape: Shape, what: str) -> Node:
    reason = f"{what} must be float32{list(shape)}, not {x}"
    check(x.rank == len(shape) and x.dtype == FLOAT32, reason)
    for have, want in zip(x.shape, shape, strict=True):
        b.require(have, "==", want, reason)
    return b.conform(x, shape)


def _pieces(b: Builder, x: Node, count: int) -> list[Node]:
    size = x.shape[1] // count
    return [b.narrow(x, 1, n * size, size) for n in range(count)]


def _split_biases(b: Builder, biases: Node, cell: Cell) -> tuple[Node, list[Node]]:
    """What can be added to the input's projection, and what has to wait for a reset gate."""
    outer, inner = _pieces(b, biases, 2)
    if not cell.resets_product:
        return b.apply("add", outer, inner), []
    *early, late = _pieces(b, inner, 3)
    zeros = b.broadcast(b.constant(0, FLOAT32), late.shape)
    return b.apply("add", outer, b.concat([*early, zeros], 1)), [late]


def recurrent_layer(
    b: Builder,
    x: Node,
    weights: Weights,
    cells: Sequence[Cell],
    reverse: Sequence[bool],
    states: Sequence[Node | None] = (),
    lengths: Node | None = None,
) -> list[Node]:
    """For `x` [steps, batch, features]: [steps, directions, batch, hidden], then the last states.

    `cells` and `reverse` have an entry for each direction. States are [directions, batch, hidden],
    and zeros by default. `lengths` [batch] say how many steps of each row are real.
    """
    if x.dtype != FLOAT32:
        raise UnsupportedError(f"{x.dtype} inputs")
    check(
        x.rank == weights.input.rank == weights.hidden.rank == 3, "inputs and weights need 3 axes"
    )
    (steps, batch, _), hidden, cell = x.shape, weights.hidden.shape[2], cells[0]
    if not isinstance(hidden, int):
        raise UnsupportedError("a hidden size that is known only at run time")
    sides, gates, features = len(cells), GATES[cell.kind], weights.input.shape[2]
    w = _shaped(b, weights.input, (sides, gates * hidden, features), "the input weights")
    r = _shaped(b, weights.hidden, (sides, gates * hidden, hidden), "the recurrent weights")
    given = matmul(b, x, b.swap_last(b.reshape(w, (sides * gates * hidden, features))))
    vectors: list[Node] = []
    if weights.biases:
        biases = _shaped(b, weights.biases, (sides, 2 * gates * hidden), "the biases")
        bias, vectors = _split_biases(b, biases, cell)
        given = b.apply("add", given, b.reshape(bias, (bias.size,)))
    if weights.peepholes:
        vectors = _pieces(b, _shaped(b, weights.peepholes, (sides, 3 * hidden), "peepholes"), 3)
    shape = (sides, batch, hidden)
    zeros = b.broadcast(b.constant(0, FLOAT32), shape)
    firsts = [*states, None, None][: cell.states]
    firsts_stacked = [
        b.reshape(_shaped(b, s or zeros, shape, "a state"), (1, *shape)) for s in firsts
    ]
    result = b.emit(
        "recurrence",
        b.reshape(given, (steps, batch, sides, gates, hidden)),
        b.swap_last(b.reshape(r, (sides, gates, hidden, hidden))),
        b.concat(firsts_stacked, 0),
        b.broadcast(b.cast(lengths or b.sizes(steps), INT64), (batch,)),
        *vectors,
        cells=tuple(cells),
        reverse=tuple(reverse),
    )
    lasts = [b.reshape(b.narrow(result, 0, steps + n, 1), shape) for n in range(cell.states)]
    return [b.narrow(result, 0, 0, steps), *lasts]
