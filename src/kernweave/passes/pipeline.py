"""The passes, in order."""

from __future__ import annotations

from kernweave.ir.graph import Graph
from kernweave.passes.algebra import fold_scales, merge_projections, use_reciprocals
from kernweave.passes.attention import find_attention
from kernweave.passes.layout import keep_channels_last, store_heads_apart
from kernweave.passes.operands import place_operands
from kernweave.passes.winograd import use_winograd

PASSES = (
    keep_channels_last,
    use_reciprocals,
    find_attention,
    fold_scales,
    merge_projections,
    store_heads_apart,
    use_winograd,
    place_operands,
)


def optimise(graph: Graph) -> Graph:
    for transform in PASSES:
        graph = transform(graph)
    return graph
