"""The gated MLP, and the mixture of experts."""

from __future__ import annotations

from kernweave.frontends.decoder.config import Experts
from kernweave.frontends.decoder.sequences import TOKENS
from kernweave.frontends.decoder.step import Step
from kernweave.ir.graph import Node
from kernweave.lowerings.activations import sigmoid, silu, softmax


def mlp(step: Step, module: str, x: Node) -> Node:
    b, config = step.b, step.config
    gate = silu(b, step.linear(f"{module}.gate_proj", x, config.mlp_width))
    inner = b.apply("mul", step.linear(f"{module}.up_proj", x, config.mlp_width), gate)
    return step.linear(f"{module}.down_proj", inner, config.width)


def _expert_weights(step: Step, module: str, experts: Experts, stacked: bool) -> list[Node]:
    """Returns the gate, up and down matrices, each [experts, depth, columns]."""
    b, count, inner, width = step.b, experts.count, experts.width, step.config.width
    if stacked:
        both = step.weight(module, count, 2 * inner, width, name="gate_up_proj")
        down = step.weight(module, count, width, inner, name="down_proj")
        return [
            *(b.swap_last(b.narrow(both, 1, at, inner)) for at in (0, inner)),
            b.swap_last(down),
        ]

    def stack(kind: str, *shape: int) -> Node:
        parts = (step.weight(module, *shape, name=f"{n}.{kind}_proj.weight") for n in range(count))
        return b.swap_last(b.concat([b.reshape(part, (1, *shape)) for part in parts], 0))

    return [stack("gate", inner, width), stack("up", inner, width), stack("down", width, inner)]


def mixture(step: Step, module: str, x: Node, experts: Experts, stacked: bool) -> Node:
    """Returns the weighted sum of each token's chosen experts, plus the gated shared expert.

    `stacked` says that the checkpoint holds all of a layer's experts in two tensors.
    """
    b, width = step.b, step.config.width
    probabilities = softmax(b, step.linear(f"{module}.gate", x, experts.count), [1])
    picks = b.emit("top_k", probabilities, count=experts.chosen)
    shares = b.emit("gather", probabilities, b.iota(picks.shape, 0), picks, axis=0)
    if experts.normalised:
        shares = b.apply("div", shares, b.reduce("sum", shares, [1]))
    gate, up, down = _expert_weights(step, f"{module}.experts", experts, stacked)
    rows = b.broadcast(b.reshape(x, (TOKENS, 1, width)), (*picks.shape, width))
    gated = silu(b, b.emit("routed_matmul", rows, gate, picks))
    inner = b.apply("mul", b.emit("routed_matmul", rows, up, picks), gated)
    results = b.emit("routed_matmul", inner, down, picks)
    total = b.reduce("sum", b.apply("mul", results, b.reshape(shares, (*picks.shape, 1))), [1])
    share = sigmoid(b, step.linear(f"{module}.shared_expert_gate", x, 1))
    shared = b.apply("mul", mlp(step, f"{module}.shared_expert", x), share)
    return b.apply("add", shared, b.reshape(total, x.shape))
