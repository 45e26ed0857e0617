"""Builds the graph of one step, for prefill and decoding alike."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from kernweave.frontends.decoder.attention import attention
from kernweave.frontends.decoder.config import Streams
from kernweave.frontends.decoder.delta_net import delta_net
from kernweave.frontends.decoder.feed_forward import mixture, mlp
from kernweave.frontends.decoder.model import DecoderModel
from kernweave.frontends.decoder.sequences import TOKENS
from kernweave.frontends.decoder.step import Step
from kernweave.frontends.decoder.weights import StoredWeights, Weights
from kernweave.frontends.imported import Imported
from kernweave.ir.builder import Builder
from kernweave.ir.graph import Node
from kernweave.ir.origin import Origin
from kernweave.lowerings.activations import sigmoid, silu
from kernweave.lowerings.reductions import mean
from kernweave.support.errors import ModelError, UnsupportedError

Block = Callable[[Node], Node]


def _mix_streams(step: Step, module: str, hidden: Node, streams: Streams) -> tuple[Node, Node]:
    """Returns the gated mean of the residual streams, and the normalised streams side by side."""
    b, rows, count, width = step.b, hidden.shape[0], streams.count, step.config.width
    normed = step.norm(f"{module}.hc_norm", hidden, count)
    flat = b.reshape(normed, (rows, count * width))
    low = b.apply("div", step.linear(f"{module}.input_mix_weight_down", flat, streams.rank), count)
    gates = step.linear(f"{module}.input_mix_weight_up", silu(b, low), count * width)
    gated = b.reshape(b.apply("mul", sigmoid(b, gates), flat), hidden.shape)
    return b.reshape(mean(b, gated, [1]), (rows, width)), flat


def _with_residual(step: Step, hidden: Node, block: Block, norm: str, connection: str) -> Node:
    """Applies a block with its norm and residual connection, or with its hyper-connection."""
    b, streams = step.b, step.config.streams
    if streams is None:
        return b.apply("add", block(step.norm(norm, hidden)), hidden)
    mixed, flat = _mix_streams(step, connection, hidden, streams)
    raw = step.linear(f"{connection}.block_inject_weight", flat, streams.count)
    shares = b.apply("mul", sigmoid(b, b.apply("div", raw, streams.count)), 2)
    result = b.reshape(block(mixed), (TOKENS, 1, step.config.width))
    return b.apply("add", b.apply("mul", result, b.reshape(shares, (*shares.shape, 1))), hidden)


def _layer(step: Step, number: int, hidden: Node, weights: Weights) -> Node:
    config, layer = step.config, f"layers.{number}"
    mixer: Block = partial(attention, step, layer)
    if config.delta_net and config.is_recurrent[number]:
        mixer = partial(delta_net, step, layer, net=config.delta_net)
    feed_forward: Block = partial(mlp, step, f"{layer}.mlp")
    if config.experts:
        stacked = f"{layer}.mlp.experts.down_proj" in weights
        feed_forward = partial(
            mixture, step, f"{layer}.mlp", experts=config.experts, stacked=stacked
        )
    for block, norm, kind in ((mixer, "input", "attn"), (feed_forward, "post_attention", "mlp")):
        names = f"{layer}.{norm}_layernorm", f"{layer}.{kind}_hyper_connection"
        hidden = _with_residual(step, hidden, block, *names)
    return hidden


def import_decoder(model: DecoderModel, shapes: Mapping[str, Any] | None) -> Imported:
    if shapes:
        raise ModelError(f"{model.label}: a language model's sizes cannot be fixed")
    b, config = Builder(), model.config
    weights = StoredWeights(b, model.checkpoint)
    step = Step(b, config, weights, model.cache_dtype)
    embedding, head = "embed_tokens", "lm_head"
    if config.ties_embeddings and "lm_head.weight" not in weights:
        head = embedding
    elif config.ties_embeddings and "embed_tokens.weight" not in weights:
        embedding = head  # a file may store tied weights under either name
    table = step.weight(embedding, config.vocabulary, config.width)
    hidden = b.emit("gather", table, step.sequences.tokens, axis=0)
    if config.streams:
        shape = (TOKENS, config.streams.count, config.width)
        hidden = b.broadcast(b.reshape(hidden, (TOKENS, 1, config.width)), shape)
    results = []
    for number in range(len(config.is_recurrent)):
        hidden = _layer(step, number, hidden, weights)
        results.append((Origin.part(f"layers.{number}"), f"layers.{number}", hidden))
    hidden = step.sequences.wanted(hidden)
    if config.streams:
        hidden = _mix_streams(step, "hyper_connection_mixer", hidden, config.streams)[0]
    else:
        hidden = step.norm("norm", hidden)
    if head != embedding:
        table = step.weight(head, config.vocabulary, config.width)
    b.origins = (Origin.part("lm_head"),)
    outputs = {"logits": b.emit("matmul", hidden, b.swap_last(table))}
    # An unused tensor means that the model has a feature which its config did not reveal.
    layers = tuple(f"{name}." for _, name, _ in results)
    if extra := [x for x in weights.unused if x.startswith(layers) and "rotary_emb" not in x]:
        raise UnsupportedError(f"{weights.label}: the config gives no use for {min(extra)!r}")
    return Imported(step.sequences.graph(outputs), results)
