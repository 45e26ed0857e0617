"""Builds the graph of one step, for prefill and decoding alike.

The graph takes some tokens and what sequences.py declares, and returns the wanted tokens' logits.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from kernweave.frontends.decoder.model import DecoderModel
from kernweave.frontends.decoder.step import Step
from kernweave.frontends.imported import Imported
from kernweave.ir.builder import Builder
from kernweave.ir.origin import Origin
from kernweave.support.errors import ModelError, UnsupportedError


def import_decoder(model: DecoderModel, shapes: Mapping[str, Any] | None) -> Imported:
    if shapes:
        raise ModelError(f"{model.label}: a language model's sizes cannot be fixed")
    b, config = Builder(), model.config
    weights = model.weights(b)
    step = Step(b, weights, model.cache_dtype)
    hidden, results = config.embed(step, step.sequences.tokens), []
    for number, layer in enumerate(config.layers):
        name = f"layers.{number}"
        is_last = number == len(config.layers) - 1
        hidden = config.layer(step, name, layer, hidden, only_wanted=is_last)
        results.append((Origin.part(name), name, hidden))
    normed = config.final_norm(step, hidden)
    outputs = {"logits": config.logits(step, normed)}
    # An unused tensor means that the model has a feature which its config did not reveal.
    layers = tuple(f"{name}." for _, name, _ in results)
    if extra := [x for x in weights.unused if x.startswith(layers) and "rotary_emb" not in x]:
        raise UnsupportedError(f"{weights.label}: the config gives no use for {min(extra)!r}")
    return Imported(step.sequences.graph(outputs), results)
