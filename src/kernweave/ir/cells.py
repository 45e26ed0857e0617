"""The arithmetic of RNN, GRU and LSTM cells.

It is written once, and runs on NumPy arrays in the interpreter and on loop-IR values in the kernel.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

# Does an element-wise primitive. Python's operators do the plain arithmetic.
Apply: TypeAlias = Callable[..., Any]

GATES = {"rnn": 1, "gru": 3, "lstm": 4}


def _expm1(f: Apply, x: Any) -> Any:
    """Returns exp(x) - 1 for x <= 0. Going through tanh keeps the digits that would cancel."""
    half = f("tanh", x * 0.5)
    return half * 2.0 / (1.0 - half)


def _log1p(f: Apply, x: Any) -> Any:
    """Returns log(1 + x) for x from 0 to 1. The quotient undoes the rounding of 1 + x."""
    kept = (x + 1.0) - 1.0
    return f("select", kept < 1e-30, x, f("log", x + 1.0) * (x / kept))


# Each takes `apply`, the argument, alpha and beta.
ACTIVATIONS: dict[str, Callable[[Apply, Any, float, float], Any]] = {
    "relu": lambda f, x, a, b: f("max", x, 0.0),
    "tanh": lambda f, x, a, b: f("tanh", x),
    "sigmoid": lambda f, x, a, b: 1.0 / (f("exp", f("neg", x)) + 1.0),
    "affine": lambda f, x, a, b: x * a + b,
    "leakyrelu": lambda f, x, a, b: f("select", x < 0.0, x * a, x),
    "thresholdedrelu": lambda f, x, a, b: f("select", x < a, 0.0, x),
    "scaledtanh": lambda f, x, a, b: f("tanh", x * b) * a,
    "hardsigmoid": lambda f, x, a, b: f("min", f("max", x * a + b, 0.0), 1.0),
    "elu": lambda f, x, a, b: f("select", x < 0.0, _expm1(f, x) * a, x),
    "softsign": lambda f, x, a, b: x / (f("abs", x) + 1.0),
    "softplus": lambda f, x, a, b: f("max", x, 0.0) + _log1p(f, f("exp", 0.0 - f("abs", x))),
}


class Activation(NamedTuple):
    name: str
    alpha: float = 0.0
    beta: float = 0.0


@dataclass(frozen=True)
class Cell:
    """Describes one direction of a recurrent layer.

    Gates are in ONNX's order. An LSTM has input, output, forget and cell, and a GRU has update,
    reset and hidden.
    """

    kind: str
    activations: tuple[Activation, ...]
    clip: float | None = None  # bounds the argument of every activation
    couples_gates: bool = False  # an LSTM forgets as much as it takes in
    resets_product: bool = False  # a GRU's reset gate acts after the product, not before

    @property
    def states(self) -> int:
        return 2 if self.kind == "lstm" else 1

    @property
    def phases(self) -> list[range]:
        """The groups of gates whose products can be taken together, in order."""
        waits = self.kind == "gru" and not self.resets_product
        return [range(2), range(2, 3)] if waits else [range(GATES[self.kind])]

    def advance(
        self,
        apply: Apply,
        given: Mapping[int, Any],
        products: Mapping[int, Any],
        vectors: Sequence[Any],
        state: tuple[Any, Any],
    ) -> tuple[Any, Any]:
        """Computes one phase of a step, and returns the next product's operand and the memory.

        `given` holds each gate's share of the projected input, and `products` its share of the
        recurrent product. `vectors` are an LSTM's peepholes, or the bias of a GRU's product that is
        reset. `state` is the hidden state and a memory, which is an LSTM's cell or a GRU's update
        gate between its phases. After the last phase, the operand is the new hidden state.
        """
        hidden, memory = state

        def activate(number: int, x: Any) -> Any:
            name, alpha, beta = self.activations[number]
            if self.clip is not None:
                x = apply("min", apply("max", x, -self.clip), self.clip)
            return ACTIVATIONS[name](apply, x, alpha, beta)

        def gate(number: int, peeped: Any = None) -> Any:
            x = given[number] + products[number]
            return activate(
                0, x + vectors[number] * peeped if vectors and peeped is not None else x
            )

        if self.kind == "rnn":
            return gate(0), memory
        if self.kind == "lstm":
            taken = gate(0, memory)
            kept = 1.0 - taken if self.couples_gates else gate(2, memory)
            memory = kept * memory + taken * activate(1, given[3] + products[3])
            return gate(1, memory) * activate(2, memory), memory
        if 2 not in given:
            return gate(1) * hidden, gate(0)
        update, recalled = memory, products[2]
        if self.resets_product:
            update, recalled = gate(0), gate(1) * (recalled + vectors[0] if vectors else recalled)
        return (1.0 - update) * activate(1, given[2] + recalled) + update * hidden, memory
