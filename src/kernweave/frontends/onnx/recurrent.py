"""RNN, GRU and LSTM."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from kernweave.contract.symbolic import Dim
from kernweave.frontends.onnx.site import Converter, Site, in_float32
from kernweave.ir.builder import Builder
from kernweave.ir.cells import ACTIVATIONS, Activation, Cell
from kernweave.ir.graph import INT64, Node
from kernweave.lowerings.recurrent import Weights, recurrent_layer
from kernweave.support.errors import UnsupportedError, check

_DIRECTIONS = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}
_USUAL = {"rnn": ["Tanh"], "gru": ["Sigmoid", "Tanh"], "lstm": ["Sigmoid", "Tanh", "Tanh"]}
# The default alpha and beta of those that take them.
_PARAMETERS = {
    "affine": (1.0, 0.0),
    "leakyrelu": (0.01,),
    "thresholdedrelu": (1.0,),
    "scaledtanh": (1.0, 1.0),
    "hardsigmoid": (0.2, 0.5),
    "elu": (1.0,),
}


def _cells(kind: str, s: Site, sides: int) -> list[Cell]:
    each = len(_USUAL[kind])
    names = [name.decode() for name in s.attr("activations", [])] or _USUAL[kind] * sides
    # An RNN's default names two, whatever its direction.
    fits = len(names) == each * sides or (kind, len(names)) == ("rnn", 2)
    check(fits, f"needs {each * sides} activations, not {len(names)}")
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
    own = (tuple(activations[n * each : (n + 1) * each]) for n in range(sides))
    return [Cell(kind, functions, clip, couples, resets) for functions in own]


def _checked_lengths(b: Builder, lengths: Node, steps: Dim, batch: Dim) -> Node:
    """Looking each length up makes a wrong one an error. A negative one must not wrap."""
    check(lengths.rank == 1, f"the sequence lengths {lengths} must have one axis")
    b.require(lengths.shape[0], "==", batch, "each sequence needs a length")
    lengths = b.cast(b.conform(lengths, (batch,)), INT64)
    below = b.apply("sub", lengths, b.sizes(steps + 1))
    places = b.apply("select", b.apply("lt", lengths, 0), below, lengths)
    return b.emit("gather", b.iota((steps + 1,), 0), places, axis=0)


def _layer(kind: str, s: Site) -> Sequence[Node]:
    b, direction, batch_first = s.b, s.attr("direction", "forward"), s.attr("layout", 0)
    check(direction in _DIRECTIONS, f"the direction {direction!r} is not valid")
    check(s[0].rank == s[2].rank == 3, "inputs and weights need 3 axes")
    hidden, reverse = s[2].shape[2], _DIRECTIONS[direction]
    b.require(hidden, "==", s.attr("hidden_size", hidden), "the weights do not have hidden_size")
    s.attr("output_sequence", 0)  # the outputs' names say the same

    def swapped(x: Node) -> Node:
        return b.transpose(x, (1, 0, 2)) if batch_first else x

    x, states = swapped(s[0]), [state and swapped(state) for state in map(s.optional, (5, 6))]
    lengths = _checked_lengths(b, s[4], *x.shape[:2]) if s.optional(4) else None
    weights = Weights(s[1], s[2], s.optional(3), s.optional(7))
    cells = _cells(kind, s, len(reverse))
    y, *lasts = recurrent_layer(b, x, weights, cells, reverse, states, lengths)
    if lengths:
        # The standard is silent on an empty sequence's last states. ONNX Runtime gives zeros.
        is_empty = b.reshape(b.apply("eq", lengths, 0), (lengths.size, 1))
        lasts = [b.apply("select", is_empty, 0, last) for last in lasts]
    return [b.transpose(y, (2, 0, 1, 3)) if batch_first else y, *map(swapped, lasts)]


CONVERTERS: dict[str, Converter] = {
    kind.upper(): in_float32(partial(_layer, kind)) for kind in _USUAL
}
