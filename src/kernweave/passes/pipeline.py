"""Lists the passes in the order in which they run."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from kernweave.ir.control import need_one_segment
from kernweave.ir.graph import Graph
from kernweave.machine.target import Target
from kernweave.passes.algebra import fold_scales, merge_projections, use_reciprocals
from kernweave.passes.attention import find_attention
from kernweave.passes.channels_first import use_channels_first
from kernweave.passes.choices import Choose, by_default
from kernweave.passes.gpu_operands import (
    place_gpu_operands,
    spell_out_true_places,
    split_wide_attention,
    use_tensor_cores,
)
from kernweave.passes.layout import keep_channels_last, pointwise_to_matmul, store_heads_apart
from kernweave.passes.operands import place_operands
from kernweave.passes.pools import separate_pools
from kernweave.passes.precision.narrowing import narrow_layers
from kernweave.passes.precision.requantising import shorten_requantising
from kernweave.passes.precision.request import FULL, Precision
from kernweave.passes.scattered_stores import keep_transposes_apart
from kernweave.passes.sensitivity import OutputUses
from kernweave.passes.slices import share_slices
from kernweave.passes.stretches import raise_stretches
from kernweave.passes.wide_products import find_wide_products
from kernweave.passes.winograd import use_winograd

Pass = Callable[[Graph], Graph]


def _structure(choose: Choose) -> list[Pass]:
    return [
        raise_stretches,
        keep_channels_last,
        use_reciprocals,
        partial(find_attention, choose=choose),
        fold_scales,
        partial(merge_projections, choose=choose),
        pointwise_to_matmul,
    ]


# These settle what the layers are, before any is narrowed.
STRUCTURE = _structure(by_default)


def passes_for(
    target: Target,
    precision: Precision = FULL,
    uses: OutputUses | None = None,
    choose: Choose = by_default,
) -> list[Pass]:
    structure = _structure(choose)
    if target.is_gpu:
        halve = partial(use_tensor_cores, precision=precision)
        return [*structure, split_wide_attention, spell_out_true_places, halve, place_gpu_operands]
    narrow = partial(narrow_layers, target=target, precision=precision)
    winograd = partial(use_winograd, target=target, outputs=uses, choose=choose)
    requantise = partial(shorten_requantising, target=target)
    layout = partial(use_channels_first, target=target, choose=choose)
    windows: list[Pass] = [winograd, separate_pools, layout]
    placing: list[Pass] = [find_wide_products, share_slices, place_operands, keep_transposes_apart]
    return [*structure, narrow, requantise, store_heads_apart, *windows, *placing]


def optimise(
    graph: Graph,
    target: Target,
    precision: Precision = FULL,
    uses: OutputUses | None = None,
    choose: Choose = by_default,
) -> Graph:
    """Runs the target's passes. `uses` says what later segments do with the graph's outputs."""
    need_one_segment(graph)
    for transform in passes_for(target, precision, uses, choose):
        graph = transform(graph)
    return graph
