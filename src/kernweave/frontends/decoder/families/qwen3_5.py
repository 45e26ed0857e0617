"""Qwen3.5: three Gated DeltaNet layers to each layer of gated attention, dense or with experts.

Its multimodal rotary embedding (`mrope_section`) is the ordinary one where there is only text.
"""

from __future__ import annotations

from dataclasses import replace

from kernweave.frontends.decoder.attention import Attention
from kernweave.frontends.decoder.config import Block, DecoderConfig, Layer
from kernweave.frontends.decoder.delta_net import DeltaNet
from kernweave.frontends.decoder.feed_forward import MLP, Experts, SharedExpert
from kernweave.frontends.decoder.options import FULL, LINEAR, Options


def read_shared_expert(options: Options, normalised: bool) -> SharedExpert:
    """Reads a mixture of experts that has a gated shared expert."""
    shared = MLP.read(options, "shared_expert_intermediate_size")
    return SharedExpert(
        Experts.read(options, "moe_intermediate_size", normalised),
        replace(shared, module="mlp.shared_expert"),
        gate="mlp.shared_expert_gate",
    )


class Qwen35(DecoderConfig):
    gains_less_one = True
    defaults = DecoderConfig.defaults | {
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "partial_rotary_factor": 0.25,
        "full_attention_interval": 4,
        "linear_conv_kernel_dim": 4,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
    }

    def read_layer_types(self, options: Options) -> list[str]:
        return options.interleaved_types(FULL, LINEAR, "full_attention_interval")

    def read_attention(self, options: Options) -> Attention:
        biased = options.flag("attention_bias")
        attention = Attention.read(options, biased=biased, may_be_partial=True)
        return replace(attention, head_norm=self.norm, gated=True)

    def read_delta_net(self, options: Options) -> DeltaNet:
        return DeltaNet.read(options)

    def read_feed_forward(self, options: Options, number: int) -> Block:
        return MLP.read(options)

    def read_layers(self, options: Options) -> list[Layer]:
        kinds = self.read_layer_types(options)
        mixers = {
            kind: self.read_delta_net(options) if kind == LINEAR else self.read_attention(options)
            for kind in dict.fromkeys(kinds)
        }
        return [Layer(mixers[x], self.read_feed_forward(options, n)) for n, x in enumerate(kinds)]


class Qwen35Moe(Qwen35):
    defaults = Qwen35.defaults | {
        "num_key_value_heads": 2,
        "num_local_experts": 256,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
    }

    def read_feed_forward(self, options: Options, number: int) -> Block:
        return read_shared_expert(options, normalised=True)
