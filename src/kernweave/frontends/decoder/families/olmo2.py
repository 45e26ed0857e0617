"""OLMo 2: each block's result is normalised, not its input, and so are the queries and keys."""

from __future__ import annotations

from dataclasses import replace

from kernweave.frontends.decoder.attention import Attention
from kernweave.frontends.decoder.config import Block, DecoderConfig, Layer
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

    def with_residual(self, step: Step, name: str, block: Block, x: Node, is_mixer: bool) -> Node:
        norm = "post_attention" if is_mixer else "post_feedforward"
        return step.b.apply(
            "add", self.norm(step, f"{name}.{norm}_layernorm", block(step, name, x)), x
        )
