"""Gemma 2 and 3: local and global attention in turn, with RMSNorms around each block."""

from __future__ import annotations

from dataclasses import replace

from kernweave.frontends.decoder.attention import Attention, windowed
from kernweave.frontends.decoder.config import Block, DecoderConfig, Layer
from kernweave.frontends.decoder.feed_forward import MLP, read_activation
from kernweave.frontends.decoder.options import FULL, SLIDING, Options, refuse
from kernweave.frontends.decoder.rotary import Rotary, read_rotary
from kernweave.frontends.decoder.step import Step
from kernweave.ir.graph import Node
from kernweave.support.json_fields import Field


def _cap(options: Options, name: str) -> float | None:
    return options.number(name) if options.is_set(name) else None


class Gemma2(DecoderConfig):
    gains_less_one = True
    # The configs inside the models with a vision tower leave out even sizes.
    defaults = DecoderConfig.defaults | {
        "vocab_size": 256000,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "hidden_activation": "gelu_pytorch_tanh",
        "max_position_embeddings": 8192,
        "tie_word_embeddings": True,
        "query_pre_attn_scalar": 256,
        "sliding_window": 4096,
        "attn_logit_softcapping": 50.0,
        "final_logit_softcapping": 30.0,
    }

    def __init__(self, options: Options) -> None:
        options.must_be_off("use_bidirectional_attention")
        super().__init__(options)
        self.cap = _cap(options, "final_logit_softcapping")

    def read_attention(self, options: Options) -> list[Attention]:
        kinds = options.layer_types(FULL, SLIDING, usual=lambda n: FULL if n % 2 else SLIDING)
        attention = Attention.read(options, biased=options.flag("attention_bias"))
        cap = _cap(options, "attn_logit_softcapping")
        return windowed(options, replace(attention, cap=cap), kinds)

    def read_layers(self, options: Options) -> list[Layer]:
        scale = options.number("query_pre_attn_scalar") ** -0.5
        mlp = MLP(options.size("intermediate_size"), read_activation(options, "hidden_activation"))
        return [Layer(replace(x, scale=scale), mlp) for x in self.read_attention(options)]

    def embed(self, step: Step, tokens: Node) -> Node:
        return step.scaled(super().embed(step, tokens), self.width**0.5)

    def with_residual(self, step: Step, name: str, block: Block, x: Node, is_mixer: bool) -> Node:
        before = "input" if is_mixer else "pre_feedforward"
        after = "post_attention" if is_mixer else "post_feedforward"
        result = block(step, name, self.norm(step, f"{name}.{before}_layernorm", x))
        return step.b.apply("add", self.norm(step, f"{name}.{after}_layernorm", result), x)

    def logits(self, step: Step, normed: Node) -> Node:
        b, logits = step.b, super().logits(step, normed)
        if self.cap is None:
            return logits
        return b.apply("mul", b.apply("tanh", b.apply("div", logits, self.cap)), self.cap)


def _rope_parameters(options: Options, kind: str) -> Field:
    """Returns the rotary parameters of one type of layer. `rope_scaling` is for the global ones."""
    by_kind, older = options.own.get("rope_parameters", {}), options.own.get("rope_scaling", {})
    for name, member in by_kind.members().items():
        if name not in (FULL, SLIDING):
            refuse(member)
    given = by_kind.get(kind, {})
    if kind == FULL and older.members():
        return replace(older, value={x: y.value for x, y in given.members().items()} | older.value)
    return given


class Gemma3(Gemma2):
    """Norms on the queries and keys take the place of the soft caps.

    Like transformers, this ignores `attn_logit_softcapping`, and in a model with a vision tower it
    ignores `final_logit_softcapping` too.
    """

    defaults = Gemma2.defaults | {
        "vocab_size": 262208,
        "max_position_embeddings": 131072,
        "final_logit_softcapping": None,
        "sliding_window_pattern": 6,
        "rope_theta": 1e6,
        "rope_local_base_freq": 1e4,
    }

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        if options.own is not options.root:
            self.cap = None

    def read_attention(self, options: Options) -> list[Attention]:
        kinds = options.interleaved_types(FULL, SLIDING, "sliding_window_pattern")
        attention = Attention.read(options, biased=options.flag("attention_bias"), rotates=False)

        def rotary(kind: str, base: str) -> Rotary:
            return read_rotary(
                options, attention.width, given=_rope_parameters(options, kind), base=base
            )

        rotaries = {
            FULL: rotary(FULL, "rope_theta"),
            SLIDING: rotary(SLIDING, "rope_local_base_freq"),
        }
        return [
            replace(mixer, rotary=rotaries[kind], head_norm=self.norm)
            for mixer, kind in zip(windowed(options, attention, kinds), kinds, strict=True)
        ]
