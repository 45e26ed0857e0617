"""Mistral is Llama with a sliding window. Mixtral replaces its MLP with a mixture of experts."""

from __future__ import annotations

from kernweave.frontends.decoder.attention import Attention, read_window, windowed
from kernweave.frontends.decoder.config import DecoderConfig, Layer
from kernweave.frontends.decoder.feed_forward import MLP, Experts
from kernweave.frontends.decoder.options import FULL, SLIDING, Options
from kernweave.frontends.decoder.step import Step
from kernweave.ir.graph import Node

_OLDER = "block_sparse_moe"  # the published checkpoints' name for a layer's "mlp"


class Mistral(DecoderConfig):
    defaults = DecoderConfig.defaults | {
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
        "sliding_window": 4096,
    }

    def read_layers(self, options: Options) -> list[Layer]:
        usual = SLIDING if options.is_set("sliding_window") else FULL
        kinds = options.layer_types(FULL, SLIDING, usual=lambda _: usual)
        mlp = MLP.read(options)
        return [Layer(mixer, mlp) for mixer in windowed(options, Attention.read(options), kinds)]


class _Experts(Experts):
    def scores(self, step: Step, layer: str, x: Node) -> Node:
        if f"{layer}.{_OLDER}.gate.weight" in step.weights:
            return step.linear(f"{layer}.{_OLDER}.gate", x, self.count)
        return super().scores(step, layer, x)

    def matrices(self, step: Step, layer: str, depth: int) -> list[Node]:
        if f"{layer}.{_OLDER}.experts.0.w1.weight" in step.weights:
            return self.separate(step, f"{layer}.{_OLDER}.experts", depth, "w1", "w3", "w2")
        return super().matrices(step, layer, depth)


class Mixtral(DecoderConfig):
    defaults = Mistral.defaults | {
        "sliding_window": None,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
    }

    def read_layers(self, options: Options) -> list[Layer]:
        attention = Attention.read(options, window=read_window(options))
        experts = _Experts.read(options, "intermediate_size")
        return [Layer(attention, experts) for _ in options.layer_types(FULL)]
