"""RNN, GRU and LSTM, and the LSTM that ONNX Runtime's dynamic quantiser writes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from kernweave.contract.symbolic import Dim
from kernweave.frontends.onnx.site import Converter, Site, in_float32
from kernweave.ir.builder import Builder
from kernweave.ir.cells import ACTIVATIONS, Activation, Cell
from kernweave.ir.graph import FLOAT32, Node
from kernweave.lowerings.indices import checked_indices
from kernweave.lowerings.recurrent import Weights, recurrent_layer
from kernweave.support.errors import UnsupportedError, check

_DIRECTIONS = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}
_DEFAULT_ACTIVATIONS = {
    "rnn": ["Tanh"],
    "gru": ["Sigmoid", "Tanh"],
    "lstm": ["Sigmoid", "Tanh", "Tanh"],
}
# The default alpha and beta of the activations that take them.
_PARAMETERS = {
    "affine": (1.0, 0.0),
    "leakyrelu": (0.01,),
    "thresholdedrelu": (1.0,),
    "scaledtanh": (1.0, 1.0),
    "hardsigmoid": (0.2, 0.5),
    "elu": (1.0,),
}


def _cells(kind: str, s: Site, directions: int) -> list[Cell]:
    """Returns a cell for each direction."""
    per_cell = len(_DEFAULT_ACTIVATIONS[kind])
    names = [name.decode() for name in s.attr("activations", [])] or _DEFAULT_ACTIVATIONS[
        kind
    ] * directions
    # The standard's default for an RNN lists two activations, whatever its direction.
    fits = len(names) == per_cell * directions or (kind, len(names)) == ("rnn", 2)
    check(fits, f"needs {per_cell * directions} activations, not {len(names)}")
    given = [iter(s.attr(f"activation_{name}", [])) for name in ("alpha", "beta")]
    activations = []
    for name in names:
        if name.lower() not in ACTIVATIONS:
            raise UnsupportedError(f"the activation {name}")
        defaults = _PARAMETERS.get(name.lower(), ())
        activations.append(Activation(name.lower(), *map(next, given, defaults)))
    clip = s.attr("clip", None)
    check(clip is None or clip > 0, f"the clip threshold {clip} must be positive")
    couples = kind == "lstm" and bool(s.attr("input_forget", 0))
    resets = kind == "gru" and bool(s.attr("linear_before_reset", 0))
    by_direction = (
        tuple(activations[n * per_cell : (n + 1) * per_cell]) for n in range(directions)
    )
    return [Cell(kind, functions, clip, couples, resets) for functions in by_direction]


def _checked_lengths(b: Builder, lengths: Node, steps: Dim, batch: Dim) -> Node:
    """Returns the sequence lengths as int64. A call fails if one is negative or too long."""
    check(lengths.rank == 1, f"the sequence lengths {lengths} must have one axis")
    b.require(lengths.shape[0], "==", batch, "each sequence needs a length")
    return checked_indices(b, b.conform(lengths, (batch,)), steps + 1)


def _float_weights(s: Site) -> Weights:
    return Weights(s[1], s[2], s.optional(3), s.optional(7))


def _quantised_weights(s: Site) -> Weights:
    """Returns weights whose codes come transposed, with a scale for each direction or column."""
    b = s.b

    def coding(codes: Node, scale: Node, zero: Node) -> tuple[Node, Node]:
        fits = (scale.dtype, zero.dtype) == (FLOAT32, codes.dtype) and scale.rank in (1, 2)
        check(fits and scale.shape == zero.shape, f"{scale} and {zero} do not fit {codes}")
        padded, shape = (*scale.shape, 1, 1)[:3], (codes.shape[0], codes.shape[2], 1)
        scale, zero = (b.broadcast(b.reshape(x, padded), shape) for x in (scale, zero))
        return scale, zero

    codings = coding(s[1], s[8], s[9]), coding(s[2], s[10], s[11])
    return Weights(b.swap_last(s[1]), b.swap_last(s[2]), s.optional(3), s.optional(7), *codings)


def _layer(kind: str, read_weights: Callable[[Site], Weights], s: Site) -> Sequence[Node]:
    b, direction, batch_first = s.b, s.attr("direction", "forward"), s.attr("layout", 0)
    check(direction in _DIRECTIONS, f"the direction {direction!r} is not valid")
    check(s[0].rank == s[1].rank == s[2].rank == 3, "inputs and weights need 3 axes")
    weights = read_weights(s)
    hidden, reverse = weights.hidden.shape[2], _DIRECTIONS[direction]
    b.require(hidden, "==", s.attr("hidden_size", hidden), "the weights do not have hidden_size")
    s.attr("output_sequence", 0)  # the outputs' names say the same

    def swapped(x: Node) -> Node:
        return b.transpose(x, (1, 0, 2)) if batch_first else x

    x, states = swapped(s[0]), [state and swapped(state) for state in map(s.optional, (5, 6))]
    lengths = _checked_lengths(b, s[4], *x.shape[:2]) if s.optional(4) else None
    cells = _cells(kind, s, len(reverse))
    y, *final_states = recurrent_layer(b, x, weights, cells, reverse, states, lengths)
    if lengths:
        # The standard is silent on an empty sequence's last states. ONNX Runtime gives zeros.
        is_empty = b.reshape(b.apply("eq", lengths, 0), (lengths.size, 1))
        final_states = [b.apply("select", is_empty, 0, last) for last in final_states]
    return [b.transpose(y, (2, 0, 1, 3)) if batch_first else y, *map(swapped, final_states)]


CONVERTERS: dict[str, Converter] = {
    kind.upper(): in_float32(partial(_layer, kind, _float_weights)) for kind in _DEFAULT_ACTIVATIONS
}
CONVERTERS["com.microsoft.DynamicQuantizeLSTM"] = partial(_layer, "lstm", _quantised_weights)
