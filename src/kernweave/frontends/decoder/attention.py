"""Grouped-query attention over the KV cache.

It is dense unless the model has an indexer. Then it is gated, and reads only the blocks of the
cache that the indexer chooses.
"""

from __future__ import annotations

from kernweave.frontends.decoder.config import Indexer
from kernweave.frontends.decoder.sequences import TOKENS, Index
from kernweave.frontends.decoder.step import Step
from kernweave.ir.graph import Node
from kernweave.ir.origin import Origin
from kernweave.lowerings.activations import sigmoid


def _index(step: Step, layer: str, x: Node, indexer: Indexer) -> Index:
    """Returns the indexer's queries and raw keys, with its way of finishing a pooled key."""
    b, width, module = step.b, indexer.width, f"{layer}.self_attn.indexer"
    projected = step.heads(f"{module}.index_qk_proj", x, indexer.heads + 1, width)
    queries = step.rotated(
        step.norm(f"{module}.q_layernorm", b.narrow(projected, 1, 0, indexer.heads))
    )
    raw = b.reshape(b.narrow(projected, 1, indexer.heads, 1), (TOKENS, width))

    def pool(means: Node, positions: Node) -> Node:
        return step.rotated(step.norm(f"{module}.k_layernorm", means), positions)

    return Index(queries, raw, pool, indexer.ratio, indexer.budget)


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
    index = _index(step, layer, x, indexer) if indexer else None
    b.origins = (Origin.part(module),)
    attended = step.sequences.attend(layer, step.rotated(q), step.rotated(k), v, index=index)
    if indexer:
        attended = b.apply("mul", attended, sigmoid(b, b.narrow(projected, 2, width, width)))
    joined = b.reshape(attended, (TOKENS, config.heads * width))
    return step.linear(f"{module}.o_proj", joined, config.width)
