"""The graph of a checkpoint's multi-token head: the `mtp.*` tensors of Qwen3.5 and its relatives.

The head is one more layer of attention. It takes the model's hidden state at a token and the
embedding of the next token, and gives logits for the token after that. Its own hidden state then
stands in for the model's, to guess further. transformers ignores these tensors, so the arithmetic
is vLLM's.
"""

from __future__ import annotations

from dataclasses import replace

from kernweave.frontends.decoder.config import DecoderConfig
from kernweave.frontends.decoder.families.qwen3_5 import Qwen35
from kernweave.frontends.decoder.model import DecoderModel
from kernweave.frontends.decoder.sequences import TOKENS
from kernweave.frontends.decoder.step import Step
from kernweave.frontends.decoder.weights import Weights
from kernweave.frontends.imported import Imported
from kernweave.ir.builder import Builder
from kernweave.ir.graph import FLOAT32, Node

HIDDEN = "hidden"  # the model's output for the head, with a row for every token
# The head's input, which is that row of the token before each token, and its own such output.
HIDDEN_BEFORE, HIDDEN_AFTER = "hidden_before", "hidden_after"
TABLES = frozenset({"embed_tokens", "lm_head"})  # the parts whose weights both graphs read


def has_head(config: DecoderConfig, weights: Weights) -> bool:
    has_attention = isinstance(config, Qwen35) and bool(config.attentions)
    return has_attention and "mtp.pre_fc_norm_hidden.weight" in weights


def carried(config: DecoderConfig, step: Step, hidden: Node, prefix: str = "") -> Node:
    """Returns what the head takes of a last layer's result: its streams, or else its final norm."""
    return step.joined(hidden) if hidden.rank == 3 else config.final_norm(step, hidden, prefix)


def _merged(config: DecoderConfig, step: Step) -> Node:
    """Returns the input of the head's layer. Each residual stream gets the same projections."""
    b, width = step.b, config.width
    embedded = config.embed(step, step.sequences.tokens)
    shape = embedded.shape
    before = b.input(HIDDEN_BEFORE, FLOAT32, (TOKENS, shape[1] * width if shape[2:] else width))
    parts = [
        config.norm(step, "mtp.pre_fc_norm_embedding", embedded),
        b.reshape(config.norm(step, "mtp.pre_fc_norm_hidden", before), shape),
    ]
    if "mtp.fc.weight" in step.weights:
        return step.linear("mtp.fc", b.concat(parts, len(shape) - 1), width)
    names = "mtp.fc_embedding", "mtp.fc_hidden"
    return b.apply(
        "add", *(step.linear(x, part, width) for x, part in zip(names, parts, strict=True))
    )


def import_head(model: DecoderModel) -> Imported:
    b, config = Builder(), model.config
    step = Step(b, model.weights(b), model.cache_dtype)
    layer = replace(config.layers[-1], mixer=config.attentions[-1])
    hidden = config.layer(step, "mtp.layers.0", layer, _merged(config, step), only_wanted=True)
    logits = config.logits(step, config.final_norm(step, hidden, "mtp."))
    step.check_all_used(["mtp.layers.0"])
    outputs = {"logits": logits, HIDDEN_AFTER: carried(config, step, hidden, "mtp.")}
    return Imported(step.sequences.graph(outputs), [])
