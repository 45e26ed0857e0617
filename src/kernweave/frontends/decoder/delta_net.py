"""Gated DeltaNet, a recurrent form of attention."""

from __future__ import annotations

from functools import partial, reduce

from kernweave.frontends.decoder.config import DeltaNet
from kernweave.frontends.decoder.sequences import TOKENS
from kernweave.frontends.decoder.step import Step
from kernweave.ir.builder import Builder
from kernweave.ir.graph import Node
from kernweave.lowerings.activations import sigmoid, silu
from kernweave.lowerings.normalisation import inverse_root, rms_norm
from kernweave.support.limits import MOST_WRITTEN_OUT, check_limit


def _convolved(step: Step, layer: str, x: Node, net: DeltaNet) -> Node:
    """Applies the causal convolution and its SiLU. The rows before the step are a state too."""
    b = step.b
    check_limit(net.taps, MOST_WRITTEN_OUT, "linear_conv_kernel_dim is {}")
    weights = step.weight(f"{layer}.linear_attn.conv1d", net.channels, 1, net.taps)
    weights = b.swap_last(b.reshape(weights, (net.channels, net.taps)))
    rows = step.sequences.earlier_rows(f"{layer}.window", x, range(net.taps - 1, -1, -1))
    terms = [b.apply("mul", row, b.narrow(weights, 0, tap, 1)) for tap, row in enumerate(rows)]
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
    """Returns a layer's Gated DeltaNet."""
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
    q = b.apply("mul", q, depth**-0.5)
    readings = step.sequences.delta_scan(f"{layer}.state", q, k, v, decay, rate)
    activation = silu if net.gate == "silu" else sigmoid
    gate = activation(b, step.heads(f"{module}.in_proj_z", x, heads, width))
    gain = step.weight(f"{module}.norm", width)
    gated = b.apply("mul", rms_norm(b, readings, gain, [2], step.config.epsilon)[0], gate)
    joined = b.reshape(gated, (TOKENS, heads * width))
    return step.linear(f"{module}.out_proj", joined, step.config.width)
