"""Grouped-query attention over the KV cache.

It is dense unless the model has an indexer. Then it is gated, and reads only the blocks of the
cache that the indexer chooses.
"""

from __future__ import annotations

import math

from kernweave.contract.symbolic import maximum, minimum
from kernweave.frontends.decoder.config import Indexer
from kernweave.frontends.decoder.step import PAST, TOKENS, Step
from kernweave.ir.builder import Builder
from kernweave.ir.graph import FLOAT32, Node
from kernweave.ir.origin import Origin
from kernweave.lowerings.activations import sigmoid
from kernweave.lowerings.reductions import mean


def chosen_blocks(b: Builder, queries: Node, pooled: Node, indexer: Indexer) -> Node:
    """Returns each token's best blocks. Blocks that a token cannot see whole come last."""
    scores = b.apply("mul", b.emit("block_scores", queries, pooled), indexer.width**-0.5)
    blocks = b.iota(scores.shape, 1)
    last = b.apply("add", b.apply("mul", blocks, indexer.ratio), indexer.ratio - 1)
    is_whole = b.apply("le", last, b.apply("add", b.iota(scores.shape, 0), b.sizes(PAST)))
    count = minimum(pooled.shape[0], indexer.budget // indexer.ratio)
    return b.emit("top_k", b.apply("select", is_whole, scores, -math.inf), count=count)


def _index(step: Step, layer: str, x: Node, indexer: Indexer) -> Node:
    """Updates the indexer's caches of raw and pooled keys, and returns the chosen blocks."""
    b, ratio, width, module = step.b, indexer.ratio, indexer.width, f"{layer}.self_attn.indexer"
    projected = step.heads(f"{module}.index_qk_proj", x, indexer.heads + 1, width)
    queries = step.rotated(
        step.norm(f"{module}.q_layernorm", b.narrow(projected, 1, 0, indexer.heads))
    )
    new_raw = b.reshape(b.narrow(projected, 1, indexer.heads, 1), (TOKENS, width))
    raw = step.cached(f"{layer}.raw", new_raw, PAST, PAST + TOKENS)
    # Only the blocks that this step completes are pooled.
    first, end = PAST // ratio, (PAST + TOKENS) // ratio
    count = maximum(end - first, 0)
    members = b.reshape(b.narrow(raw, 0, first * ratio, count * ratio), (count, ratio, width))
    means = b.cast(mean(b, b.cast(members, FLOAT32), [1]), raw.dtype)
    keys = step.norm(f"{module}.k_layernorm", b.cast(means, FLOAT32))
    keys = b.reshape(step.rotated(keys, first * ratio, ratio), (count, width))
    pooled = step.cached(f"{layer}.pooled", keys, first, end)
    b.origins = (Origin.part(module),)
    return chosen_blocks(b, queries, pooled, indexer)


def attention(step: Step, layer: str, x: Node) -> Node:
    """Returns a layer's self-attention, and appends the step's keys and values to its KV cache."""
    b, config, module = step.b, step.config, f"{layer}.self_attn"
    width, indexer = config.head_width, config.indexer
    # With an indexer, each head's query is followed by its gate.
    projected = step.heads(f"{module}.q_proj", x, config.heads, 2 * width if indexer else width)
    k, v = (step.heads(f"{module}.{name}_proj", x, config.kv_heads, width) for name in "kv")
    q = b.narrow(projected, 2, 0, width)
    if config.norms_heads:
        q, k = step.norm(f"{module}.q_norm", q), step.norm(f"{module}.k_norm", k)
    blocks = indexer and _index(step, layer, x, indexer)
    b.origins = (Origin.part(module),)
    cached = [
        step.cached(f"{layer}.{name}", b.transpose(rows, (1, 0, 2)), PAST, PAST + TOKENS)
        for name, rows in (("keys", step.rotated(k)), ("values", v))
    ]
    if indexer and blocks:
        attended = b.emit("causal_attention", step.rotated(q), *cached, blocks, ratio=indexer.ratio)
        attended = b.apply("mul", attended, sigmoid(b, b.narrow(projected, 2, width, width)))
    else:
        attended = b.emit("causal_attention", step.rotated(q), *cached)
    joined = b.reshape(attended, (TOKENS, config.heads * width))
    return step.linear(f"{module}.o_proj", joined, config.width)
