"""Builds the graph of one step, for prefill and decoding alike.

The graph takes some tokens and what sequences.py declares, and returns the wanted tokens' logits.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from kernweave.frontends.decoder.model import DecoderModel
from kernweave.frontends.decoder.multi_token_head import HIDDEN, carried, has_head
from kernweave.frontends.decoder.step import Step
from kernweave.frontends.imported import Imported
from kernweave.ir.builder import Builder
from kernweave.ir.origin import Origin
from kernweave.support.errors import ModelError


def import_decoder(model: DecoderModel, shapes: Mapping[str, Any] | None) -> Imported:
    if shapes:
        raise ModelError(f"{model.label}: a language model's sizes cannot be fixed")
    b, config = Builder(), model.config
    weights = model.weights(b)
    step = Step(b, weights, model.cache_dtype)
    hidden, results = config.embed(step, step.sequences.tokens), []
    feeds_head = has_head(config, weights)  # which needs every token's hidden state
    for number, layer in enumerate(config.layers):
        name = f"layers.{number}"
        is_last = number == len(config.layers) - 1
        hidden = config.layer(step, name, layer, hidden, only_wanted=is_last and not feeds_head)
        results.append((Origin.part(name), name, hidden))
    normed = config.final_norm(step, step.sequences.wanted(hidden) if feeds_head else hidden)
    outputs = {"logits": config.logits(step, normed)}
    if feeds_head:
        outputs[HIDDEN] = carried(config, step, hidden)
    step.check_all_used([name for _, name, _ in results])
    return Imported(step.sequences.graph(outputs), results)
