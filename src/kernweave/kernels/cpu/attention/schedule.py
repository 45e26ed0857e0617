"""Chooses the block sizes of the attention kernels."""

from __future__ import annotations

from dataclasses import dataclass

from kernweave.contract.symbolic import Dim, minimum
from kernweave.kernels.cpu.schedule import TileShape, tile_shapes, tuned_tile_shape
from kernweave.kernels.knobs import Knobs, doublings
from kernweave.machine.micro_kernels import MatrixKernel
from kernweave.machine.target import Target


@dataclass(frozen=True)
class AttentionSchedule:
    """The blocks of attention without a KV cache."""

    tile: TileShape  # its rows are keys or features, and its vectors hold queries
    keys: int  # in one block
    padding: int = 0  # words after each row of a buffer, so that rows do not collide in the cache
    row_grain: int = 1  # A tile writes a multiple of so many rows.


def attention_schedule(target: Target, knobs: Knobs) -> AttentionSchedule:
    tile = tuned_tile_shape(target, knobs, tile_shapes(target)[0], 4)
    keys = (11 if target.lanes > 8 else 22) * tile.rows
    options = (tiles * tile.rows for tiles in (4, 6, 8, 11, 16, 22, 32, 44, 64))
    return AttentionSchedule(tile, knobs.choose("keys", keys, options))


def engine_schedule(target: Target, knobs: Knobs, kernel: MatrixKernel) -> AttentionSchedule:
    """Returns the blocks for a matrix engine. Each block of queries packs the keys anew."""
    queries = knobs.choose("matrix_queries", 128, doublings(32, 256))
    keys = knobs.choose("matrix_keys", 96, (32, 64, 128, 192, 256))
    return AttentionSchedule(TileShape(kernel.rows, queries // target.lanes), keys, 16, kernel.side)


@dataclass(frozen=True)
class CachedSchedule:
    """The blocks of a kernel that reads keys from a cache."""

    tokens: int  # whose queries meet a block of keys together
    keys: int  # in one block; a power of 2


def cached_schedule(knobs: Knobs, heads: int, features: int, shares_keys: bool) -> CachedSchedule:
    """Returns the blocks for tokens that have `heads` queries each.

    Without `shares_keys`, each token has keys of its own, and so is taken alone.
    """
    rows = heads
    if shares_keys:  # Their queries, scores and sums should stay in the L2 cache.
        rows = knobs.choose("rows", 192 if features <= 64 else 96, doublings(24, 384))
    return CachedSchedule(max(rows // heads, 1), knobs.choose("keys", 128, doublings(32, 512)))


def splits_keys(units: Dim, rows: Dim) -> Dim:
    """Returns 1 if there are so few units of work that threads have to share their keys, else 0.

    Many rows are never split, since their partial results would take too much memory.
    """
    return minimum(minimum(16 // units, 1024 // rows), 1)
