"""Makes the inputs of a step that starts a sequence, for a pass that has to run the graph."""

from __future__ import annotations

import numpy as np

from kernweave.frontends.decoder.caches import blank_feeds
from kernweave.ir.graph import FLOAT32, Graph


def first_step(graph: Graph, tokens: np.ndarray) -> dict[str, np.ndarray]:
    """Every token's logits are wanted. Rows that the host would bring for each token are noise."""
    feeds, rng = blank_feeds(graph.signature, tokens, 0, len(tokens)), np.random.default_rng(0)
    for name, x in graph.inputs.items():
        if x.dtype == FLOAT32 and x.shape[:1] == graph.inputs["tokens"].shape:
            feeds[name] = rng.standard_normal(feeds[name].shape, np.float32)
    return feeds
