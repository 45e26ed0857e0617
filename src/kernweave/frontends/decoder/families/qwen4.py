"""Qwen4: Qwen3.5 with sparse attention (QSA), and several residual streams in place of one."""

from __future__ import annotations

from dataclasses import dataclass, replace

from kernweave.frontends.decoder.attention import Attention
from kernweave.frontends.decoder.config import Block
from kernweave.frontends.decoder.delta_net import DeltaNet
from kernweave.frontends.decoder.families.qwen3_5 import Qwen35, read_shared_expert
from kernweave.frontends.decoder.ngrams import NGrams
from kernweave.frontends.decoder.options import FULL, INDEXED, LINEAR, Options, one_of
from kernweave.frontends.decoder.rotary import Rotary
from kernweave.frontends.decoder.sequences import Index
from kernweave.frontends.decoder.step import RMSNorm, Step
from kernweave.ir.graph import Node
from kernweave.lowerings.activations import sigmoid, silu
from kernweave.lowerings.reductions import mean
from kernweave.support.errors import UnsupportedError

_GATES = {"silu": silu, "sigmoid": sigmoid}
_DEFAULTS = Qwen35.defaults | {
    "num_key_value_heads": 2,
    "partial_rotary_factor": 1,
    "hc_count": 4,
    "hc_lowrank": 320,
}


@dataclass(frozen=True)
class Indexer:
    """The part of QSA that scores blocks of the KV cache for each token."""

    heads: int
    width: int
    ratio: int  # tokens in a block
    budget: int  # the most tokens that a query's chosen blocks hold
    norm: RMSNorm
    rotary: Rotary

    @staticmethod
    def read(options: Options, norm: RMSNorm, rotary: Rotary) -> Indexer:
        if options.size("indexer_kv_heads") != 1:
            options.field("indexer_kv_heads").expect("1")
        width, ratio = options.size("indexer_head_dim"), options.size("indexer_compress_ratio")
        if width < rotary.size:
            wanted = f"at least the {rotary.size} features that are rotated"
            options.field("indexer_head_dim").expect(wanted)
        if rotary.switch is not None:
            options.own.fail("'longrope' is not supported with an indexer", UnsupportedError)
        budget = options.size("indexer_budget", multiple_of=ratio)
        return Indexer(options.size("indexer_n_heads"), width, ratio, budget, norm, rotary)

    def __call__(self, step: Step, module: str, x: Node) -> Index:
        b, count = step.b, self.heads + 1
        projected = step.heads(step.linear(f"{module}.index_qk_proj", x, count * self.width), count)
        queries = self.norm(step, f"{module}.q_layernorm", b.narrow(projected, 1, 0, self.heads))
        queries = self.rotary(step, queries, step.sequences.positions)
        raw = step.joined(b.narrow(projected, 1, self.heads, 1))

        def pool(means: Node, positions: Node) -> Node:
            return self.rotary(step, self.norm(step, f"{module}.k_layernorm", means), positions)

        return Index(queries, raw, pool, self.ratio, self.budget)


class Qwen4(Qwen35):
    """The hidden state is [tokens, streams, width]. Hyper-connections mix the streams."""

    defaults = _DEFAULTS | {
        "indexer_n_heads": 16,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 256,
        "indexer_budget": 2048,
        "indexer_compress_ratio": 4,
    }

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self.streams, self.rank = options.size("hc_count"), options.size("hc_lowrank")
        self.ngrams = self.read_ngrams(options)

    def read_ngrams(self, options: Options) -> NGrams | None:
        options.must_be_off("ple_layer_ids")
        return None

    def read_layer_types(self, options: Options) -> list[str]:
        if options.is_set("layer_types"):
            return options.layer_types(FULL, INDEXED, LINEAR)
        return super().read_layer_types(options)

    def read_attention(self, options: Options) -> Attention:
        attention = super().read_attention(options)
        assert attention.rotary
        return replace(attention, indexer=Indexer.read(options, self.norm, attention.rotary))

    def read_delta_net(self, options: Options) -> DeltaNet:
        gate = _GATES[
            one_of(options.get("output_gate_type", options.field("hidden_act").value), _GATES)
        ]
        return replace(DeltaNet.read(options), gate=gate)

    def embed(self, step: Step, tokens: Node) -> Node:
        rows = step.heads(super().embed(step, tokens), 1)
        return step.b.broadcast(rows, (rows.shape[0], self.streams, self.width))

    def _mixed(self, step: Step, module: str, hidden: Node) -> tuple[Node, Node]:
        """Returns the gated mean of the streams, and the normalised streams side by side."""
        b, count = step.b, self.streams
        flat = step.joined(self.norm(step, f"{module}.hc_norm", hidden, count))
        low = b.apply("div", step.linear(f"{module}.input_mix_weight_down", flat, self.rank), count)
        gates = step.linear(f"{module}.input_mix_weight_up", silu(b, low), count * self.width)
        gated = step.heads(b.apply("mul", sigmoid(b, gates), flat), count)
        return step.joined(mean(b, gated, [1])), flat

    def with_residual(self, step: Step, name: str, block: Block, x: Node, is_mixer: bool) -> Node:
        b, connection = step.b, f"{name}.{'attn' if is_mixer else 'mlp'}_hyper_connection"
        if is_mixer and self.ngrams and name in self.ngrams.layers:
            x = b.apply("add", self.ngrams(step, name, x), x)
        mixed, flat = self._mixed(step, connection, x)
        raw = step.linear(f"{connection}.block_inject_weight", flat, self.streams)
        shares = b.apply("mul", sigmoid(b, b.apply("div", raw, self.streams)), 2)
        result = step.heads(block(step, name, mixed), 1)
        return b.apply("add", b.apply("mul", result, step.heads(shares, self.streams)), x)

    def final_norm(self, step: Step, hidden: Node, prefix: str = "") -> Node:
        return self._mixed(step, f"{prefix}hyper_connection_mixer", hidden)[0]


class Qwen4Exp(Qwen4):
    defaults = _DEFAULTS | {
        "num_local_experts": 512,
        "num_experts_per_tok": 10,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
        "norm_topk_prob": True,
        "ngram_size": 3,
        "heads_per_ngram": 8,
        "ple_conv_kernel_size": 4,
        "make_ngram_vocab_size_divisible_by": 128,
    }

    def read_ngrams(self, options: Options) -> NGrams | None:
        return NGrams.read(options, self.norm)

    def read_feed_forward(self, options: Options, number: int) -> Block:
        return read_shared_expert(options, options.flag("norm_topk_prob"))
