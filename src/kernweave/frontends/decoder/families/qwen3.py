"""Qwen3: Qwen2 with an RMSNorm on each head's query and key, in place of the biases."""

from __future__ import annotations

from dataclasses import replace

from kernweave.frontends.decoder.attention import Attention, read_window
from kernweave.frontends.decoder.config import DecoderConfig, Layer
from kernweave.frontends.decoder.families.qwen2 import Qwen2
from kernweave.frontends.decoder.feed_forward import MLP, Experts
from kernweave.frontends.decoder.options import FULL, Options
from kernweave.support.limits import MOST_LAYERS


class Qwen3(Qwen2):
    defaults = Qwen2.defaults | {"head_dim": 128}

    def read_attention(self, options: Options) -> Attention:
        attention = Attention.read(options, biased=options.flag("attention_bias"))
        return replace(attention, head_norm=self.norm)


def has_experts(options: Options, number: int) -> bool:
    """Whether a layer has a mixture of experts in place of an MLP."""
    listed = options.get("mlp_only_layers", [])
    if len(dense := [x.integer() for x in listed.elements()]) > MOST_LAYERS:
        listed.fail("it lists too many layers")
    count = options.field(options.spelling("num_experts", "num_local_experts")).integer(0)
    is_due = (number + 1) % options.size("decoder_sparse_step", 1) == 0
    return count > 0 and is_due and number not in dense


class Qwen3Moe(DecoderConfig):
    defaults = DecoderConfig.defaults | {
        "num_key_value_heads": 4,
        "sliding_window": 4096,
        "num_local_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
    }

    def read_layers(self, options: Options) -> list[Layer]:
        window = read_window(options) if options.flag("use_sliding_window") else None
        attention = Attention.read(options, biased=options.flag("attention_bias"), window=window)
        attention = replace(attention, head_norm=self.norm)

        def feed_forward(number: int) -> Experts | MLP:
            if not has_experts(options, number):
                return MLP.read(options)
            return Experts.read(options, "moe_intermediate_size", options.flag("norm_topk_prob"))

        return [Layer(attention, feed_forward(n)) for n, _ in enumerate(options.layer_types(FULL))]
