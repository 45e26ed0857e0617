"""Says which generator writes the kernels for each group, on a CPU and on a GPU."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

from kernweave.fusion.groups import Group
from kernweave.ir.ops.windows import is_stencil
from kernweave.kernels.cpu.attention import (
    block_scores,
    cache_copies,
    causal,
    delta_scan,
    on_engine,
)
from kernweave.kernels.cpu.blocks import lookup, product, rounding
from kernweave.kernels.cpu.forests import sweep, walk
from kernweave.kernels.cpu.loops import joining, planes, reduction, scan, scatter, stencil
from kernweave.kernels.cpu.loops.map import generate_map
from kernweave.kernels.cpu.order import compaction, sorting, suppression, top_k
from kernweave.kernels.cpu.product import recurrence, winograd
from kernweave.kernels.cpu.product.generate import generate_product
from kernweave.kernels.emitter import Context, Kernel
from kernweave.kernels.gpu import attention as gpu_attention
from kernweave.kernels.gpu import map as gpu_map
from kernweave.kernels.gpu import product as gpu_product
from kernweave.kernels.gpu import reduction as gpu_reduction
from kernweave.kernels.gpu import scan as gpu_scan
from kernweave.kernels.gpu import scatter as gpu_scatter
from kernweave.kernels.gpu import stencil as gpu_stencil
from kernweave.support.errors import UnsupportedError

# Returns a group's one kernel, or its several kernels in the order in which they run.
Generator: TypeAlias = Callable[[Group, Context], Kernel | list[Kernel]]


class Generators(NamedTuple):
    cpu: Generator
    gpu: Generator | None = None  # Without one, a compile for a GPU refuses the op.


_MAP = Generators(generate_map, gpu_map.generate_map)
_REDUCTION = Generators(reduction.generate_reduction, gpu_reduction.generate_reduction)
_STENCIL = Generators(stencil.generate_stencil, gpu_stencil.generate_stencil)

# One line for each structured op.
GENERATORS = {
    "matmul": Generators(generate_product, gpu_product.generate_product),
    "conv": Generators(generate_product, gpu_product.generate_product),
    "routed_matmul": Generators(generate_product),
    "round_rows": Generators(rounding.generate_round_rows),
    "block_product": Generators(product.generate_block_product),
    "block_lookup": Generators(lookup.generate_block_lookup),
    "pool": _STENCIL,
    "conv_planes": Generators(planes.generate_planes),
    "pool_planes": Generators(planes.generate_planes),
    "to_tiles": Generators(winograd.generate_tile_transform),
    "from_tiles": Generators(winograd.generate_tile_transform),
    "recurrence": Generators(recurrence.generate_recurrence),
    "attention": Generators(on_engine.generate_attention, gpu_attention.generate_attention),
    "causal_attention": Generators(causal.generate_causal_attention),
    "block_scores": Generators(block_scores.generate_block_scores),
    "delta_scan": Generators(delta_scan.generate_delta_scan),
    "write_cache": Generators(cache_copies.generate_write),
    "read_cache": Generators(cache_copies.generate_read),
    "scan": Generators(scan.generate_scan, gpu_scan.generate_scan),
    "scatter": Generators(scatter.generate_scatter, gpu_scatter.generate_scatter),
    "join": Generators(joining.generate_join),
    "top_k": Generators(top_k.generate_top_k),
    "row_order": Generators(sorting.generate_row_order),
    "true_places": Generators(compaction.generate_true_places),
    "suppress": Generators(suppression.generate_suppress),
    "walk_trees": Generators(walk.generate_walk),
    "sweep_trees": Generators(sweep.generate_sweep),
}


def _generators_for(group: Group) -> Generators:
    if group.anchor is None:
        return _REDUCTION if group.axes else _MAP
    # A depthwise convolution has too little to sum for the product's loops.
    return _STENCIL if is_stencil(group.anchor) else GENERATORS[group.anchor.op]


def generate(group: Group, context: Context) -> list[Kernel]:
    """Returns the group's kernels, in the order in which they run."""
    cpu, gpu = _generators_for(group)
    generator = gpu if context.target.is_gpu else cpu
    if generator is None:
        assert group.anchor
        raise UnsupportedError(f"{group.anchor.where}: {group.anchor.op} is not supported on a GPU")
    kernels = generator(group, context)
    return kernels if isinstance(kernels, list) else [kernels]
