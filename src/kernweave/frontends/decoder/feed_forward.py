"""The gated MLP, and the mixture of experts."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Self

from kernweave.frontends.decoder.options import Options, one_of
from kernweave.frontends.decoder.step import Step, width_of
from kernweave.ir.builder import Builder
from kernweave.ir.graph import Node
from kernweave.lowerings.activations import gelu, sigmoid, silu, softmax

Activation = Callable[[Builder, Node], Node]


def _relu(b: Builder, x: Node) -> Node:
    return b.apply("max", x, 0)


_ACTIVATIONS: dict[str, Activation] = {
    **dict.fromkeys(("silu", "swish"), silu),
    "gelu": partial(gelu, form="exact"),
    **dict.fromkeys(("gelu_pytorch_tanh", "gelu_new", "gelu_fast"), partial(gelu, form="tanh")),
    "quick_gelu": lambda b, x: b.apply("mul", x, sigmoid(b, b.apply("mul", x, 1.702))),
    "relu": _relu,
    "relu2": lambda b, x: b.apply("mul", _relu(b, x), _relu(b, x)),
}


def read_activation(options: Options, name: str = "hidden_act") -> Activation:
    return _ACTIVATIONS[one_of(options.field(name), _ACTIVATIONS)]


@dataclass(frozen=True)
class MLP:
    """`down(activation(gate(x)) * up(x))`."""

    width: int
    activation: Activation
    biased: bool = False
    module: str = "mlp"
    fused: str | None = None  # the projection that holds the gate's rows and then up's, if any
    down: str = "down_proj"

    @classmethod
    def read(cls, options: Options, width: str = "intermediate_size") -> Self:
        return cls(options.size(width), read_activation(options))

    def __call__(self, step: Step, layer: str, x: Node) -> Node:
        b, module = step.b, f"{layer}.{self.module}"
        if self.fused:
            gate, up = step.split_linear(f"{module}.{self.fused}", x, [self.width] * 2)
        else:
            gate = step.linear(f"{module}.gate_proj", x, self.width, self.biased)
            up = step.linear(f"{module}.up_proj", x, self.width, self.biased)
        inner = b.apply("mul", up, self.activation(b, gate))
        return step.linear(f"{module}.{self.down}", inner, width_of(x), self.biased)


@dataclass(frozen=True)
class Experts:
    """A mixture of experts: a router chooses a few of many MLPs for each token, and weighs them.

    A family whose router, experts or tensors differ overrides the method for that part.
    """

    count: int
    chosen: int  # for each token
    width: int
    activation: Activation
    normalised: bool = True  # whether the chosen experts' weights are scaled to sum to 1

    @classmethod
    def read(cls, options: Options, width: str, normalised: bool = True) -> Self:
        count = options.size(options.spelling("num_experts", "num_local_experts"))
        chosen = options.size("num_experts_per_tok")
        if chosen > count:
            options.field("num_experts_per_tok").expect(f"at most the {count} experts")
        return cls(count, chosen, options.size(width), read_activation(options), normalised)

    def scores(self, step: Step, layer: str, x: Node) -> Node:
        """Returns the router's logits."""
        return step.linear(f"{layer}.mlp.gate", x, self.count)

    def matrices(self, step: Step, layer: str, depth: int) -> list[Node]:
        """Returns the gate, up and down matrices, each [experts, columns, depth]."""
        module = f"{layer}.mlp.experts"
        if f"{module}.gate_up_proj" in step.weights:
            return self.stacked(step, module, depth, "gate_up_proj", "down_proj")
        names = ("gate_proj", "up_proj", "down_proj")
        if f"{module}.gate_proj" in step.weights:  # three tensors hold all the experts, as in GGUF
            named = zip(names, self._shapes(depth), strict=True)
            return [step.weight(module, self.count, *shape, name=name) for name, shape in named]
        return self.separate(step, module, depth, *names)

    def _shapes(self, depth: int) -> list[tuple[int, int]]:
        return [(self.width, depth), (self.width, depth), (depth, self.width)]

    def stacked(self, step: Step, module: str, depth: int, fused: str, down: str) -> list[Node]:
        """Returns the matrices from two tensors that hold all the experts."""
        both = step.weight(module, self.count, 2 * self.width, depth, name=fused)
        halves = [step.b.narrow(both, 1, start, self.width) for start in (0, self.width)]
        return [*halves, step.weight(module, self.count, depth, self.width, name=down)]

    def separate(self, step: Step, module: str, depth: int, *names: str) -> list[Node]:
        """Returns the matrices from three tensors for each expert."""
        pairs = zip(names, self._shapes(depth), strict=True)
        return [step.weight(module, self.count, *shape, name=f"*.{x}.weight") for x, shape in pairs]

    def results(self, step: Step, layer: str, rows: Node, picks: Node) -> Node:
        """Applies the experts `picks`, [tokens, chosen], to `rows`, [tokens, chosen, depth]."""
        b = step.b
        gate, up, down = map(b.swap_last, self.matrices(step, layer, width_of(rows)))
        gated = self.activation(b, b.emit("routed_matmul", rows, gate, picks))
        inner = b.apply("mul", b.emit("routed_matmul", rows, up, picks), gated)
        return b.emit("routed_matmul", inner, down, picks)

    def __call__(self, step: Step, layer: str, x: Node) -> Node:
        b, (tokens, width) = step.b, x.shape
        scores = self.scores(step, layer, x)
        picks = b.emit("top_k", scores, count=self.chosen)

        def chosen(values: Node) -> Node:
            return b.emit("gather", values, b.iota(picks.shape, 0), picks, axis=0)

        if self.normalised:
            shares = softmax(b, chosen(scores), [1])
        else:
            shares = chosen(softmax(b, scores, [1]))
        rows = b.broadcast(b.reshape(x, (tokens, 1, width)), (*picks.shape, width))
        results = self.results(step, layer, rows, picks)
        weighted = b.apply("mul", results, b.reshape(shares, (*picks.shape, 1)))
        return b.reshape(b.reduce("sum", weighted, [1]), x.shape)


@dataclass(frozen=True)
class SharedExpert:
    """A mixture of experts, plus an MLP that every token passes through."""

    experts: Experts
    shared: MLP
    gate: str | None = None  # the projection whose sigmoid weighs the shared MLP, if any

    def __call__(self, step: Step, layer: str, x: Node) -> Node:
        b, mixture = step.b, self.experts(step, layer, x)
        shared = self.shared(step, layer, x)
        if self.gate:
            shared = b.apply("mul", shared, sigmoid(b, step.linear(f"{layer}.{self.gate}", x, 1)))
        return b.apply("add", shared, mixture)
