"""Gated DeltaNet, a recurrent form of attention."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Self

from kernweave.frontends.decoder.feed_forward import Activation, read_activation
from kernweave.frontends.decoder.options import Options
from kernweave.frontends.decoder.step import RMSNorm, Step, width_of
from kernweave.ir.builder import Builder
from kernweave.ir.graph import Node
from kernweave.lowerings.activations import sigmoid, silu
from kernweave.lowerings.normalisation import inverse_root
from kernweave.support.limits import MOST_WRITTEN_OUT, check_limit


def _unit_length(b: Builder, x: Node) -> Node:
    square = b.reduce("sum", b.apply("mul", x, x), [2])
    return b.apply("mul", x, inverse_root(b, square, 1e-6))


def _decay(step: Step, module: str, raw: Node) -> Node:
    """Returns the factor by which each head's state decays at each token."""
    b, heads = step.b, width_of(raw)
    raw = b.apply("add", raw, step.weight(module, heads, name="dt_bias"))
    speed = b.apply("neg", b.apply("exp", step.weight(module, heads, name="A_log")))
    # Softplus, in a form that cannot overflow.
    small = b.apply("exp", b.apply("neg", b.apply("abs", raw)))
    soft = b.apply("add", b.apply("max", raw, 0), b.apply("log", b.apply("add", small, 1)))
    return b.apply("exp", b.apply("mul", soft, speed))


@dataclass(frozen=True)
class DeltaNet:
    key_heads: int
    key_width: int
    value_heads: int
    value_width: int
    taps: int  # of the causal convolution
    activation: Activation  # of the convolution
    norm: RMSNorm  # of each head's reading
    gate: Activation = silu  # of the output gate

    @classmethod
    def read(cls, options: Options) -> Self:
        key_heads = options.size("linear_num_key_heads")
        return cls(
            key_heads,
            options.size("linear_key_head_dim"),
            options.size("linear_num_value_heads", multiple_of=key_heads),
            options.size("linear_value_head_dim"),
            options.size("linear_conv_kernel_dim"),
            read_activation(options),
            RMSNorm(options.number("rms_norm_eps")),
        )

    def projections(self, step: Step, module: str, x: Node) -> list[Node]:
        """Returns the queries, keys and values side by side, and raw gates, rates and decays."""
        keys, values = self.key_heads * self.key_width, self.value_heads * self.value_width
        widths = {
            "qkv": 2 * keys + values,
            "z": values,
            "b": self.value_heads,
            "a": self.value_heads,
        }
        return [step.linear(f"{module}.in_proj_{name}", x, width) for name, width in widths.items()]

    def _convolved(self, step: Step, layer: str, x: Node) -> Node:
        """Applies the causal convolution and its activation."""
        check_limit(self.taps, MOST_WRITTEN_OUT, "linear_conv_kernel_dim is {}")
        convolved = step.convolved(f"{layer}.linear_attn.conv1d", f"{layer}.window", x, self.taps)
        return self.activation(step.b, convolved)

    def __call__(self, step: Step, layer: str, x: Node) -> Node:
        b, module, keys = step.b, f"{layer}.linear_attn", self.key_heads * self.key_width
        mixed, gates, rates, decays = self.projections(step, module, x)
        mixed = self._convolved(step, layer, mixed)
        both = _unit_length(b, step.heads(b.narrow(mixed, 1, 0, 2 * keys), 2 * self.key_heads))
        q, k = (b.narrow(both, 1, first, self.key_heads) for first in (0, self.key_heads))
        v = step.heads(b.narrow(mixed, 1, 2 * keys, width_of(gates)), self.value_heads)
        decay = _decay(step, module, decays)
        q = b.apply("mul", q, self.key_width**-0.5)
        readings = step.sequences.delta_scan(f"{layer}.state", q, k, v, decay, sigmoid(b, rates))
        normed = self.norm(step, f"{module}.norm", readings)
        gated = b.apply("mul", normed, self.gate(b, step.heads(gates, self.value_heads)))
        return step.linear(f"{module}.out_proj", step.joined(gated), width_of(x))
