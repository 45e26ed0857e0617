"""Recurrent layers: RNN, GRU and LSTM."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from kernweave.contract.symbolic import Shape
from kernweave.ir.builder import Builder
from kernweave.ir.cells import GATES, Cell
from kernweave.ir.dtypes import INT8, INT32, UINT8
from kernweave.ir.formats.quantised import dequantise, pad_axis
from kernweave.ir.graph import FLOAT32, INT64, Node
from kernweave.lowerings.integers import Quantised, dynamically_quantised, scaled_product
from kernweave.lowerings.products import matmul
from kernweave.support.errors import UnsupportedError, check


class Weights(NamedTuple):
    """A layer's weights. Each has a first axis of directions, and gates in a `Cell`'s order."""

    input: Node  # [gates * hidden, features]
    hidden: Node  # [gates * hidden, hidden]
    biases: Node | None = None  # [2 * gates * hidden]: the input's, then the hidden state's
    peepholes: Node | None = None  # [3 * hidden]
    # Where the two matrices hold 8-bit codes, these are their scales and zero points. Each is
    # [gates * hidden, 1], and the operand that a matrix multiplies is then quantised too.
    input_coding: tuple[Node, Node] | None = None
    hidden_coding: tuple[Node, Node] | None = None


def _shaped(b: Builder, x: Node, shape: Shape, what: str, is_coded: bool = False) -> Node:
    """Requires `x` to be float32 or bytes of this shape. `what` names it in the error."""
    reason = f"{what} must be {'bytes' if is_coded else 'float32'}{list(shape)}, not {x}"
    check(x.rank == len(shape) and x.dtype in ((INT8, UINT8) if is_coded else (FLOAT32,)), reason)
    for have, want in zip(x.shape, shape, strict=True):
        b.require(have, "==", want, reason)
    return b.conform(x, shape)


def _pieces(b: Builder, x: Node, count: int) -> list[Node]:
    size = x.shape[1] // count
    return [b.narrow(x, 1, n * size, size) for n in range(count)]


def _split_biases(b: Builder, biases: Node, cell: Cell) -> tuple[Node, list[Node]]:
    """Returns the bias of the input's projection, and any that must wait for a reset gate."""
    of_input, of_hidden = _pieces(b, biases, 2)
    if not cell.resets_product:
        return b.apply("add", of_input, of_hidden), []
    *early, late = _pieces(b, of_hidden, 3)
    zeros = b.broadcast(b.constant(0, FLOAT32), late.shape)
    return b.apply("add", of_input, b.concat([*early, zeros], 1)), [late]


def _projected(b: Builder, x: Node, weights: Weights, lengths: Node | None) -> Node:
    """Returns the input's share of every gate, for all steps and directions."""

    def as_columns(w: Node) -> Node:
        return b.swap_last(b.reshape(w, (w.shape[0] * w.shape[1], w.shape[2])))

    if weights.input_coding is None:
        return matmul(b, x, as_columns(weights.input))
    if lengths:  # steps that no sequence reaches must not widen the range of the codes
        is_reached = b.apply("lt", b.iota((x.shape[0], 1, 1), 0), b.reduce("max", lengths, [0]))
        x = b.apply("select", is_reached, x, 0)
    right = Quantised(*map(as_columns, (weights.input, *weights.input_coding)))
    return scaled_product(b, dynamically_quantised(b, x), right)


def _recurrent_operands(b: Builder, weights: Weights, gates: int) -> list[Node]:
    """Returns the op's weights, followed by the factors of their columns if they are codes."""
    r = weights.hidden

    def by_gate(w: Node) -> Node:
        return b.swap_last(b.reshape(w, (r.shape[0], gates, r.shape[2], w.shape[2])))

    if weights.hidden_coding is None:
        return [by_gate(r)]
    scale, zero = weights.hidden_coding
    if not r.static:  # only float weights can be packed during a call
        return [by_gate(dequantise(b, r, scale, zero))]
    middle = b.constant(128 * (r.dtype == UINT8), r.dtype)
    codes, zero = (b.cast(b.apply("centre", w, middle), INT8) for w in (r, zero))
    totals = b.reduce("sum", b.cast(codes, INT32), [2])
    return [pad_axis(b, by_gate(codes), 2, 4), *map(by_gate, (scale, b.cast(zero, INT32), totals))]


def recurrent_layer(
    b: Builder,
    x: Node,
    weights: Weights,
    cells: Sequence[Cell],
    reverse: Sequence[bool],
    states: Sequence[Node | None] = (),
    lengths: Node | None = None,
) -> list[Node]:
    """Runs a recurrent layer over `x`, which is [steps, batch, features].

    Returns the outputs, [steps, directions, batch, hidden], followed by the final states.

    `cells` and `reverse` have an entry for each direction. The initial `states` are [directions,
    batch, hidden], and zeros by default. `lengths` [batch] says how many steps of each sequence are
    real.
    """
    if x.dtype != FLOAT32:
        raise UnsupportedError(f"{x.dtype} inputs")
    check(
        x.rank == weights.input.rank == weights.hidden.rank == 3, "inputs and weights need 3 axes"
    )
    (steps, batch, _), hidden, cell = x.shape, weights.hidden.shape[2], cells[0]
    if not isinstance(hidden, int):
        raise UnsupportedError("a hidden size that is known only at run time")
    directions, gates, features = len(cells), GATES[cell.kind], weights.input.shape[2]
    rows, is_coded = (directions, gates * hidden), weights.input_coding is not None
    weights = weights._replace(
        input=_shaped(b, weights.input, (*rows, features), "the input weights", is_coded),
        hidden=_shaped(b, weights.hidden, (*rows, hidden), "the recurrent weights", is_coded),
    )
    projected = _projected(b, x, weights, lengths)
    matrices, *factors = _recurrent_operands(b, weights, gates)
    vectors: list[Node] = []
    if weights.biases:
        biases = _shaped(b, weights.biases, (directions, 2 * gates * hidden), "the biases")
        bias, vectors = _split_biases(b, biases, cell)
        projected = b.apply("add", projected, b.reshape(bias, (bias.size,)))
    if weights.peepholes:
        vectors = _pieces(
            b, _shaped(b, weights.peepholes, (directions, 3 * hidden), "peepholes"), 3
        )
    shape = (directions, batch, hidden)
    zeros = b.broadcast(b.constant(0, FLOAT32), shape)
    initial = [*states, None, None][: cell.states]
    stacked = [b.reshape(_shaped(b, s or zeros, shape, "a state"), (1, *shape)) for s in initial]
    result = b.emit(
        "recurrence",
        b.reshape(projected, (steps, batch, directions, gates, hidden)),
        matrices,
        b.concat(stacked, 0),
        b.broadcast(b.cast(lengths or b.sizes(steps), INT64), (batch,)),
        *factors,
        *vectors,
        cells=tuple(cells),
        reverse=tuple(reverse),
    )
    # The op appends the final states to its outputs, as further steps.
    final = [b.reshape(b.narrow(result, 0, steps + n, 1), shape) for n in range(cell.states)]
    return [b.narrow(result, 0, 0, steps), *final]
