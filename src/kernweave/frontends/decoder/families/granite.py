"""Granite: Llama with multipliers on the embeddings, attention, residuals and logits."""

from __future__ import annotations

from dataclasses import replace

from kernweave.frontends.decoder.attention import Attention
from kernweave.frontends.decoder.config import Block, DecoderConfig, Layer
from kernweave.frontends.decoder.feed_forward import MLP, Experts, SharedExpert
from kernweave.frontends.decoder.options import FULL, LINEAR, Options, one_of
from kernweave.frontends.decoder.step import Step
from kernweave.ir.graph import Node
from kernweave.support.errors import UnsupportedError


class Granite(DecoderConfig):
    defaults = DecoderConfig.defaults | {"max_position_embeddings": 2048}

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self.embedding_multiplier = options.number("embedding_multiplier", 1)
        self.residual_multiplier = options.number("residual_multiplier", 1)
        self.logits_scaling = options.number("logits_scaling", 1)

    def read_attention(self, options: Options) -> Attention:
        return Attention.read(options, biased=options.flag("attention_bias"))

    def read_feed_forward(self, options: Options) -> Block:
        return replace(MLP.read(options), biased=options.flag("mlp_bias"))

    def read_layers(self, options: Options) -> list[Layer]:
        scale = options.number("attention_multiplier", 1)
        attention = replace(self.read_attention(options), scale=scale)
        layer = Layer(attention, self.read_feed_forward(options))
        return [layer for _ in options.layer_types(FULL)]

    def embed(self, step: Step, tokens: Node) -> Node:
        return step.scaled(super().embed(step, tokens), self.embedding_multiplier)

    def logits(self, step: Step, normed: Node) -> Node:
        return step.scaled(super().logits(step, normed), 1 / self.logits_scaling)


class _Experts(Experts):
    """The published checkpoints and transformers' own modules name the tensors differently."""

    def scores(self, step: Step, layer: str, x: Node) -> Node:
        router = f"{layer}.block_sparse_moe.router"
        module = router if f"{router}.weight" in step.weights else f"{router}.layer"
        return step.linear(module, x, self.count)

    def matrices(self, step: Step, layer: str, depth: int) -> list[Node]:
        module = f"{layer}.block_sparse_moe"
        if f"{module}.experts.gate_up_proj" in step.weights:
            return self.stacked(step, f"{module}.experts", depth, "gate_up_proj", "down_proj")
        return self.stacked(step, module, depth, "input_linear.weight", "output_linear.weight")


class GraniteMoe(Granite):
    defaults = Granite.defaults | {"num_local_experts": 8, "num_experts_per_tok": 2}

    def read_feed_forward(self, options: Options) -> Block:
        return _Experts.read(options, "intermediate_size")


class Granite4(GraniteMoe):
    """Those models of Granite 4 whose layers all have attention."""

    defaults = GraniteMoe.defaults | {"shared_intermediate_size": 1024}

    def read_attention(self, options: Options) -> Attention:
        kinds = options.get("layer_types")  # if none are listed, all the layers are Mamba's
        for kind in [kinds] if kinds.value is None else kinds.elements():
            if kind.value in (None, "mamba", LINEAR):
                kind.fail("Mamba layers are not supported", UnsupportedError)
        rotates = one_of(options.get("position_embedding_type", "nope"), ("rope", "nope")) == "rope"
        return Attention.read(options, biased=options.flag("attention_bias"), rotates=rotates)

    def read_feed_forward(self, options: Options) -> Block:
        mlp = MLP.read(options, "shared_intermediate_size")
        mlp = replace(mlp, module="shared_mlp", fused="input_linear", down="output_linear")
        if not options.field("num_local_experts").integer(0):
            return mlp
        return SharedExpert(_Experts.read(options, "intermediate_size"), mlp)
