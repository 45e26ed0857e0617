"""OLMo 2: each block's result is normalised, not its input, and so are the queries and keys."""

from __future__ import annotations

from dataclasses import replace

from kernweave.frontends.decoder.attention import Attention
from kernweave.frontends.decoder.config import DecoderConfig, Layer
from kernweave.frontends.decoder.feed_forward import MLP
from kernweave.frontends.decoder.options import FULL, Options
from kernweave.frontends.decoder.step import Step
from kernweave.ir.graph import Node


class Olmo2(DecoderConfig):
    defaults = DecoderConfig.defaults | {"max_position_embeddings": 2048, "rms_norm_eps": 1e-5}

    def read_layers(self, options: Options) -> list[Layer]:
        attention = Attention.read(options, biased=options.flag("attention_bias"))
        layer = Layer(replace(attention, joint_norm=self.norm), MLP.read(options))
        return [layer for _ in options.layer_types(FULL)]

    def layer(self, step: Step, name: str, layer: Layer, hidden: Node) -> Node:
        for block, norm in ((layer.mixer, "attention"), (layer.feed_forward, "feedforward")):
            result = self.norm(step, f"{name}.post_{norm}_layernorm", block(step, name, hidden))
            hidden = step.b.apply("add", result, hidden)
        return hidden
