"""Hashed n-gram embeddings, which a layer adds to each residual stream through a gate.

The tables are not part of the graph. ngram_tables.py reads each token's rows from the checkpoint,
and the step takes them as an input.
"""

from __future__ import annotations

from dataclasses import dataclass

from kernweave.frontends.decoder.options import Options
from kernweave.frontends.decoder.step import RMSNorm, Step, width_of
from kernweave.ir.builder import Builder
from kernweave.ir.graph import FLOAT32, Node
from kernweave.lowerings.activations import sigmoid, silu
from kernweave.support.errors import UnsupportedError
from kernweave.support.limits import MOST_WRITTEN_OUT


def _few(options: Options, name: str, least: int = 1) -> int:
    if (option := options.field(name)).integer(least) > MOST_WRITTEN_OUT:
        option.fail(f"{option.value} is too large", UnsupportedError)
    return option.integer()


def _signed_root(b: Builder, x: Node) -> Node:
    root = b.apply("sqrt", b.apply("max", b.apply("abs", x), 1e-6))
    signed = b.apply("select", b.apply("lt", x, 0), b.apply("neg", root), root)
    return b.apply("select", b.apply("eq", x, 0), x, signed)


def rows_input(layer: str) -> str:
    """Names the input that holds a layer's embeddings, float32 [tokens, width]."""
    return f"ngrams.{layer}"


def table_module(layer: str) -> str:
    return f"{layer}.ple.ple_embedding"


@dataclass(frozen=True)
class NGrams:
    """The settings of a model's n-gram embeddings."""

    layers: tuple[str, ...]  # the names of those that have them
    longest: int  # tokens in an n-gram. Each length from 2 on has heads of its own
    heads: int  # for each length
    width: int  # of all the heads side by side
    taps: int  # of the causal convolution, which are `longest` tokens apart
    end_token: int  # No n-gram reaches back past it, and it stands in for the tokens before.
    row_multiple: int  # to which a table is padded
    norm: RMSNorm

    @staticmethod
    def read(options: Options, norm: RMSNorm) -> NGrams | None:
        listed = options.get("ple_layer_ids", []).elements()
        if not listed:
            return None
        for number in listed:
            if number.integer(1) > (count := options.size("num_hidden_layers")):
                number.expect(f"a layer from 1 to {count}")
        longest, heads = _few(options, "ngram_size", 2), _few(options, "heads_per_ngram")
        end = options.field("eos_token_id")
        end = end.elements()[0] if isinstance(end.value, list) and end.value else end
        if end.integer(0) >= 1 << 63:
            end.expect("a token")
        return NGrams(
            tuple(f"layers.{n - 1}" for n in sorted({x.integer() for x in listed})),
            longest,
            heads,
            options.size("ple_embed_dim", options.size("hidden_size"), (longest - 1) * heads),
            _few(options, "ple_conv_kernel_size"),
            end.integer(),
            options.size("make_ngram_vocab_size_divisible_by"),
            norm,
        )

    @property
    def all_heads(self) -> int:
        return (self.longest - 1) * self.heads

    def __call__(self, step: Step, layer: str, hidden: Node) -> Node:
        """Returns what a layer's embeddings add to the streams, [tokens, streams, width]."""
        b, module, width = step.b, f"{layer}.ple", width_of(hidden)
        streams = width_of(step.joined(hidden)) // width
        table = f"{table_module(layer)}."
        step.weights.unused -= {name for name in step.weights.unused if name.startswith(table)}
        rows = b.input(rows_input(layer), FLOAT32, (hidden.shape[0], self.width))
        keys = step.heads(step.linear(f"{module}.key_proj", rows, streams * width), streams)
        keys = self.norm(step, f"{module}.norm_key", keys, streams)
        queries = self.norm(step, f"{module}.norm_query", hidden, streams)
        scores = b.apply("div", b.reduce("sum", b.apply("mul", keys, queries), [2]), width**0.5)
        values = step.heads(step.linear(f"{module}.value_proj", rows, width), 1)
        gated = b.apply("mul", sigmoid(b, _signed_root(b, scores)), values)
        normed = step.joined(self.norm(step, f"{module}.norm_conv", gated, streams))
        names = f"{module}.conv1d", f"{module}.window"
        convolved = silu(b, step.convolved(*names, normed, self.taps, self.longest))
        return b.apply("add", step.heads(convolved, streams), gated)
