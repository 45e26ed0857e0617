"""gpt-oss: local and global attention in turn, with sinks, and experts with a clamped SwiGLU."""

from __future__ import annotations

from dataclasses import dataclass, replace

from kernweave.frontends.decoder.attention import Attention, windowed
from kernweave.frontends.decoder.config import DecoderConfig, Layer
from kernweave.frontends.decoder.feed_forward import Experts
from kernweave.frontends.decoder.options import FULL, SLIDING, Options
from kernweave.frontends.decoder.step import Step, width_of
from kernweave.ir.graph import Node
from kernweave.lowerings.activations import sigmoid


@dataclass(frozen=True)
class _Experts(Experts):
    """The matrices are stored as [experts, depth, columns], with gate and up columns in turn."""

    alpha: float = 1.702
    limit: float = 7.0

    def scores(self, step: Step, layer: str, x: Node) -> Node:
        return step.linear(f"{layer}.mlp.router", x, self.count, biased=True)

    def results(self, step: Step, layer: str, rows: Node, picks: Node) -> Node:
        b, module, depth = step.b, f"{layer}.mlp.experts", width_of(rows)

        def routed(x: Node, matrices: Node, biases: Node) -> Node:
            product = b.emit("routed_matmul", x, matrices, picks)
            return b.apply("add", product, b.emit("gather", biases, picks, axis=0))

        both = step.weight(module, self.count, depth, 2 * self.width, name="gate_up_proj")
        biases = step.weight(module, self.count, 2 * self.width, name="gate_up_proj_bias")
        gate, up = (
            routed(rows, *(b.narrow(x, x.rank - 1, first, self.width, 2) for x in (both, biases)))
            for first in (0, 1)
        )
        gate = b.apply("min", gate, self.limit)
        up = b.apply("max", b.apply("min", up, self.limit), -self.limit)
        gated = b.apply("mul", gate, sigmoid(b, b.apply("mul", gate, self.alpha)))
        inner = b.apply("mul", b.apply("add", up, 1), gated)
        down = step.weight(module, self.count, self.width, depth, name="down_proj")
        return routed(inner, down, step.weight(module, self.count, depth, name="down_proj_bias"))


class GptOss(DecoderConfig):
    defaults = DecoderConfig.defaults | {
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
        "head_dim": 64,
        "attention_bias": True,
        "sliding_window": 128,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "num_local_experts": 128,
        "num_experts_per_tok": 4,
        "rope_theta": 150000.0,
        "rope_parameters": {
            "rope_type": "yarn",
            "factor": 32.0,
            "truncate": False,
            "original_max_position_embeddings": 4096,
        },
    }

    def read_layers(self, options: Options) -> list[Layer]:
        kinds = options.layer_types(FULL, SLIDING, usual=lambda n: FULL if n % 2 else SLIDING)
        attention = Attention.read(options, biased=options.flag("attention_bias"))
        experts = replace(
            _Experts.read(options, "intermediate_size"),
            alpha=options.number("swiglu_alpha", _Experts.alpha),
            limit=options.number("swiglu_limit", _Experts.limit),
        )
        return [Layer(x, experts) for x in windowed(options, replace(attention, sinks=True), kinds)]
