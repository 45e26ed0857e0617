"""Grouped-query attention over the KV cache."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from kernweave.frontends.decoder.options import SLIDING, Options
from kernweave.frontends.decoder.rotary import SCALINGS, Rotary, Scalings, read_rotary
from kernweave.frontends.decoder.sequences import Index
from kernweave.frontends.decoder.step import RMSNorm, Step, width_of
from kernweave.ir.graph import Node
from kernweave.lowerings.activations import sigmoid


@dataclass(frozen=True)
class Attention:
    heads: int
    kv_heads: int
    width: int  # of a head
    rotary: Rotary | None
    biased: bool = False  # whether the queries, keys and values have biases
    output_biased: bool = False
    fused: str | None = None  # the projection that holds the queries, keys and values, if any
    head_norm: RMSNorm | None = None  # of each head's query and key
    joint_norm: RMSNorm | None = None  # of all the heads' queries together, and of their keys
    gated: bool = False  # whether each head's query is followed by a gate on its result
    scale: float | None = None  # of the scores, in place of `width ** -0.5`
    window: int | None = None  # how many positions a token sees, its own included
    cap: float | None = None  # the soft cap of the scores
    sinks: bool = False  # whether each head has a learned score that belongs to no token
    indexer: Callable[[Step, str, Node], Index] | None = None  # which makes attention sparse

    @staticmethod
    def read(
        options: Options,
        *,
        biased: bool = False,
        window: int | None = None,
        rotates: bool = True,
        may_be_partial: bool = False,
        scalings: Scalings = SCALINGS,
    ) -> Attention:
        """Reads the heads and the rotary embedding. `biased` is for all four projections."""
        kv_heads = options.size("num_key_value_heads", options.size("num_attention_heads"))
        heads = options.size("num_attention_heads", multiple_of=kv_heads)
        width = options.size("head_dim", options.size("hidden_size") // heads)
        rotary = None
        if rotates:
            rotary = read_rotary(options, width, may_be_partial=may_be_partial, scalings=scalings)
        return Attention(heads, kv_heads, width, rotary, biased, biased, window=window)

    def _projections(self, step: Step, module: str, x: Node) -> list[Node]:
        """Returns the queries with any gates, the keys and the values, each [tokens, columns]."""
        widths = [self.heads * self.width * (1 + self.gated), *[self.kv_heads * self.width] * 2]
        if self.fused:
            return step.split_linear(f"{module}.{self.fused}", x, widths)
        return [
            step.linear(f"{module}.{name}_proj", x, width, self.biased)
            for name, width in zip("qkv", widths, strict=True)
        ]

    def __call__(self, step: Step, layer: str, x: Node) -> Node:
        """Returns a layer's self-attention, and adds the step's keys and values to its KV cache."""
        b, module = step.b, f"{layer}.self_attn"
        q, k, v = self._projections(step, module, x)
        if norm := self.joint_norm:
            q, k = norm(step, f"{module}.q_norm", q), norm(step, f"{module}.k_norm", k)
        with_gates = step.heads(q, self.heads)
        q = b.narrow(with_gates, 2, 0, self.width)
        k, v = step.heads(k, self.kv_heads), step.heads(v, self.kv_heads)
        if norm := self.head_norm:
            q, k = norm(step, f"{module}.q_norm", q), norm(step, f"{module}.k_norm", k)
        index = self.indexer(step, f"{module}.indexer", x) if self.indexer else None
        sinks = step.weight(module, self.heads, name="sinks") if self.sinks else None
        step.enter(module)
        if self.rotary:
            q, k = (self.rotary(step, rows, step.sequences.positions) for rows in (q, k))
        attended = step.sequences.attend(
            layer,
            q,
            k,
            v,
            scale=self.scale,
            window=self.window,
            cap=self.cap,
            sinks=sinks,
            index=index,
        )
        if self.gated:
            gates = b.narrow(with_gates, 2, self.width, self.width)
            attended = b.apply("mul", attended, sigmoid(b, gates))
        return step.linear(
            f"{module}.o_proj", step.joined(attended), width_of(x), self.output_biased
        )


def read_window(options: Options) -> int | None:
    return options.size("sliding_window") if options.is_set("sliding_window") else None


def windowed(options: Options, attention: Attention, kinds: Sequence[str]) -> list[Attention]:
    """Returns the attention of each layer, which has the sliding window if its type says so."""
    if SLIDING not in kinds:
        return [attention] * len(kinds)
    if not options.is_set("sliding_window"):
        options.own.get("sliding_window").expect("a size, as some layers have a sliding window")
    sliding = replace(attention, window=read_window(options))
    return [sliding if kind == SLIDING else attention for kind in kinds]
