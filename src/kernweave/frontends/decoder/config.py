"""What a config.json says about a model's arithmetic. Each family is a subclass."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

from kernweave.frontends.decoder.attention import Attention
from kernweave.frontends.decoder.ngrams import NGrams
from kernweave.frontends.decoder.options import Options, refuse
from kernweave.frontends.decoder.quantised import read_quantisation
from kernweave.frontends.decoder.step import RMSNorm, Step
from kernweave.ir.graph import Node

Block = Callable[[Step, str, Node], Node]  # takes its layer's name and [tokens, width]


@dataclass(frozen=True)
class Layer:
    """A layer's two blocks. Only the mixer passes anything from one token to another."""

    mixer: Block
    feed_forward: Block


class DecoderConfig(ABC):
    """A model's sizes and layers, read and checked without its weights.

    A step's graph is `embed`, `layer` for each of `layers`, `final_norm` and `logits`. Here those
    are Llama's, and a family overrides the methods in which it differs.

    Attributes:
        longest: The most tokens in a sequence.
    """

    # What transformers takes for the options that a config leaves out.
    defaults: ClassVar[dict[str, Any]] = {
        "num_attention_heads": 32,
        "hidden_act": "silu",
        "max_position_embeddings": 32768,
        "rms_norm_eps": 1e-6,
        "rope_theta": 1e4,
    }
    gains_less_one: ClassVar[bool] = False  # whether the checkpoint stores its norms' gains less 1
    residual_multiplier = 1.0  # of each block's result
    ngrams: NGrams | None = None  # embeddings whose rows are inputs of the step

    def __init__(self, options: Options) -> None:
        options.must_be_off("rope_interleaved", "per_layer_config")
        self.quantisation = read_quantisation(options)
        if not (causal := options.own.get("is_causal", True)).flag():
            refuse(causal)
        self.vocabulary, self.width = options.size("vocab_size"), options.size("hidden_size")
        tied = "tie_word_embeddings"  # A model with a vision tower may say this at either level.
        at_the_top = options.root.get(tied, self.defaults.get(tied, False))
        self.ties_embeddings = options.flag(tied) or at_the_top.flag()
        self.norm = RMSNorm(options.number("rms_norm_eps"), self.gains_less_one)
        self.layers = tuple(self.read_layers(options))
        reaches = [x.rotary.reach for x in self.attentions if x.rotary]
        self.longest = max([options.size("max_position_embeddings"), *reaches])

    @property
    def attentions(self) -> list[Attention]:
        """The mixers that keep a KV cache."""
        return [layer.mixer for layer in self.layers if isinstance(layer.mixer, Attention)]

    @abstractmethod
    def read_layers(self, options: Options) -> list[Layer]: ...

    def _table(self, step: Step, module: str, twin: str) -> Node:
        """Returns the embedding's or the head's matrix. A file may store a tied one as either."""
        is_stored = f"{module}.weight" in step.weights
        if self.ties_embeddings and not is_stored and f"{twin}.weight" in step.weights:
            module = twin
        return step.weight(module, self.vocabulary, self.width)

    def embed(self, step: Step, tokens: Node) -> Node:
        return step.b.emit("gather", self._table(step, "embed_tokens", "lm_head"), tokens, axis=0)

    def with_residual(self, step: Step, name: str, block: Block, x: Node, is_mixer: bool) -> Node:
        """Applies one of a layer's blocks, with its norm and its residual connection."""
        norm = "input" if is_mixer else "post_attention"
        result = block(step, name, self.norm(step, f"{name}.{norm}_layernorm", x))
        return step.b.apply("add", step.scaled(result, self.residual_multiplier), x)

    def layer(
        self, step: Step, name: str, layer: Layer, hidden: Node, only_wanted: bool = False
    ) -> Node:
        """Applies a layer whose tensors' names start with `name`, such as `layers.3`.

        With `only_wanted`, the feed-forward block and the result have only the wanted tokens' rows.
        """
        hidden = self.with_residual(step, name, layer.mixer, hidden, is_mixer=True)
        if only_wanted:
            hidden = step.sequences.wanted(hidden)
        return self.with_residual(step, name, layer.feed_forward, hidden, is_mixer=False)

    def final_norm(self, step: Step, hidden: Node, prefix: str = "") -> Node:
        """Turns the last layer's result into what the head reads, [rows, width]."""
        return self.norm(step, f"{prefix}norm", hidden)

    def logits(self, step: Step, normed: Node) -> Node:
        table = self._table(step, "lm_head", "embed_tokens")
        step.enter("lm_head")
        return step.product(normed, table)
