"""Gated DeltaNet, a recurrent form of attention.

Its state is an input of the step. The states after each of the last few tokens are outputs, so that
a sequence can be rolled back.
"""

from __future__ import annotations

from functools import partial, reduce

from kernweave.contract.symbolic import minimum
from kernweave.frontends.decoder.config import DeltaNet
from kernweave.frontends.decoder.step import MOST_CHECKPOINTS, TOKENS, WANTED, Step
from kernweave.ir.builder import Builder
from kernweave.ir.graph import FLOAT32, Node
from kernweave.lowerings.activations import sigmoid, silu
from kernweave.lowerings.normalisation import inverse_root, rms_norm
from kernweave.support.limits import MOST_WRITTEN_OUT, check_limit

_CHECKPOINTS = minimum(WANTED, MOST_CHECKPOINTS)


def _convolved(step: Step, layer: str, x: Node, net: DeltaNet) -> Node:
    """Applies the causal convolution and its SiLU. The rows before the step are a state too."""
    b, before = step.b, net.taps - 1
    check_limit(net.taps, MOST_WRITTEN_OUT, "linear_conv_kernel_dim is {}")
    weights = step.weight(f"{layer}.linear_attn.conv1d", net.channels, 1, net.taps)
    weights = b.swap_last(b.reshape(weights, (net.channels, net.taps)))
    rows = b.concat([b.input(f"{layer}.window", FLOAT32, (before, net.channels)), x], 0)
    step.outputs[f"{layer}.windows"] = b.narrow(
        rows, 0, TOKENS - _CHECKPOINTS + 1, _CHECKPOINTS - 1 + before
    )
    terms = [
        b.apply("mul", b.narrow(rows, 0, tap, TOKENS), b.narrow(weights, 0, tap, 1))
        for tap in range(net.taps)
    ]
    return silu(b, reduce(partial(b.apply, "add"), terms))


def _unit_length(b: Builder, x: Node) -> Node:
    square = b.reduce("sum", b.apply("mul", x, x), [2])
    return b.apply("mul", x, inverse_root(b, square, 1e-6))


def _decay(step: Step, module: str, x: Node, heads: int) -> Node:
    """Returns the factor by which each head's state decays at each token."""
    b, raw = step.b, step.linear(f"{module}.in_proj_a", x, heads)
    raw = b.apply("add", raw, step.weight(module, heads, name="dt_bias"))
    speed = b.apply("neg", b.apply("exp", step.weight(module, heads, name="A_log")))
    # Softplus, in a form that cannot overflow.
    small = b.apply("exp", b.apply("neg", b.apply("abs", raw)))
    soft = b.apply("add", b.apply("max", raw, 0), b.apply("log", b.apply("add", small, 1)))
    return b.apply("exp", b.apply("mul", soft, speed))


def delta_net(step: Step, layer: str, x: Node, net: DeltaNet) -> Node:
    """Returns a layer's Gated DeltaNet, and adds its new states to the step's outputs."""
    b, module, (heads, depth, width) = step.b, f"{layer}.linear_attn", net.state_shape
    mixed = _convolved(step, layer, step.linear(f"{module}.in_proj_qkv", x, net.channels), net)
    key_channels = net.key_heads * depth
    queries_and_keys = b.reshape(
        b.narrow(mixed, 1, 0, 2 * key_channels), (TOKENS, 2 * net.key_heads, depth)
    )
    q, k = (
        b.narrow(_unit_length(b, queries_and_keys), 1, at, net.key_heads)
        for at in (0, net.key_heads)
    )
    v = b.reshape(b.narrow(mixed, 1, 2 * key_channels, heads * width), (TOKENS, heads, width))
    rate = sigmoid(b, step.linear(f"{module}.in_proj_b", x, heads))
    decay = _decay(step, module, x, heads)
    state = b.input(f"{layer}.state", FLOAT32, net.state_shape)
    scan = b.emit(
        "delta_scan", b.apply("mul", q, depth**-0.5), k, v, decay, rate, state, kept=_CHECKPOINTS
    )
    states = b.reshape(
        b.narrow(scan, 1, TOKENS, _CHECKPOINTS * depth), (heads, _CHECKPOINTS, depth, width)
    )
    step.outputs[f"{layer}.states"] = b.transpose(states, (1, 0, 2, 3))
    activation = silu if net.gate == "silu" else sigmoid
    gate = activation(b, step.heads(f"{module}.in_proj_z", x, heads, width))
    readings = b.transpose(b.narrow(scan, 1, 0, TOKENS), (1, 0, 2))
    gain = step.weight(f"{module}.norm", width)
    gated = b.apply("mul", rms_norm(b, readings, gain, [2], step.config.epsilon)[0], gate)
    joined = b.reshape(gated, (TOKENS, heads * width))
    return step.linear(f"{module}.out_proj", joined, step.config.width)
