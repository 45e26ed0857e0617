"""Llama: grouped-query attention and a gated MLP, each after an RMSNorm."""

from __future__ import annotations

from dataclasses import replace

from kernweave.frontends.decoder.attention import Attention
from kernweave.frontends.decoder.config import DecoderConfig, Layer
from kernweave.frontends.decoder.feed_forward import MLP
from kernweave.frontends.decoder.options import FULL, Options


class Llama(DecoderConfig):
    defaults = DecoderConfig.defaults | {"max_position_embeddings": 2048}

    def read_layers(self, options: Options) -> list[Layer]:
        options.must_be_off("use_sliding_window")
        attention = Attention.read(options, biased=options.flag("attention_bias"))
        mlp = replace(MLP.read(options), biased=options.flag("mlp_bias"))
        return [Layer(attention, mlp) for _ in options.layer_types(FULL)]
