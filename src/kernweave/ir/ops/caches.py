"""The ops that read and write caches which lie in blocks, such as a language model's KV cache.

A cache is an input [blocks, ..., rows, row width]. Ops find its blocks and rows by their offsets in
bytes from its start, so the blocks of one sequence need not be neighbours, or even evenly spaced.
Every offset is checked. Numbers are rounded to the cache's dtype. In an int8 cache, each `GROUP`
numbers of a row share a float32 scale, and the scales follow the row's codes.
"""

from __future__ import annotations

import numpy as np

from kernweave.contract.symbolic import Dim, estimate, product
from kernweave.ir.dtypes import INT8
from kernweave.ir.graph import FLOAT32, INT64, DType, Node
from kernweave.ir.op import Array, Kind, Op, Sizes, Typed, check_range
from kernweave.support.errors import check

BLOCK = 64  # the positions that one block of a KV cache covers
GROUP = 32


def scales_start(width: int) -> int:
    """Returns where the scales begin in an int8 cache's row of `width` numbers."""
    return width + -width % 4


def row_width(width: int, dtype: DType) -> int:
    """Returns the elements that a cache needs for a row of `width` numbers."""
    return scales_start(width) + 4 * -(-width // GROUP) if dtype == INT8 else width


def row_bytes(cache: Node) -> int:
    return estimate(cache.shape[-1]) * cache.dtype.itemsize


def offset_limit(cache: Node, rows: Dim) -> Dim:
    """Returns the first offset at which so many rows would no longer lie inside the cache."""
    return cache.size * cache.dtype.itemsize - _span(cache.shape, rows) * cache.dtype.itemsize + 1


def _span(shape: tuple[Dim, ...], rows: Dim) -> Dim:
    return product(shape[1:]) - (shape[-2] - rows) * shape[-1]


def checked(index: Array, size: int) -> Array:
    """Checks indices as a kernel does, and returns them with none counted from the end."""
    check_range(np.asarray(index), size)
    return np.asarray(index % size)


def rows_at(cache: Array, offset: Array, rows: int) -> Array:
    """Returns a view of [..., rows, row width] of a dense cache."""
    limit = cache.nbytes - estimate(_span(cache.shape, rows)) * cache.itemsize + 1
    shape, start = (*cache.shape[1:-2], rows, cache.shape[-1]), int(checked(offset, limit))
    return np.ndarray(shape, cache.dtype, cache.reshape(-1).view("u1"), start, cache.strides[1:])


def encoded(rows: Array, dtype: DType) -> Array:
    """Returns float32 rows as a cache holds them. A NaN or an infinity spoils its whole group."""
    if dtype != INT8:
        return rows.astype(dtype)
    width = rows.shape[-1]
    scales = np.maximum.reduceat(np.abs(rows), range(0, width, GROUP), -1) / np.float32(127)
    ratios = np.nan_to_num(rows / np.repeat(scales, GROUP, -1)[..., :width])
    padding = np.zeros((*rows.shape[:-1], scales_start(width) - width), INT8)
    codes = np.clip(np.rint(ratios), -127, 127).astype(INT8)
    return np.concatenate([codes, padding, np.ascontiguousarray(scales).view(INT8)], -1)


def decoded(rows: Array, width: int) -> Array:
    """Returns the numbers in a cache's rows, as float64."""
    if rows.dtype != INT8:
        return rows.astype(np.float64)
    scales = np.ascontiguousarray(rows[..., scales_start(width) :]).view(FLOAT32)
    return np.asarray(rows[..., :width] * np.repeat(scales, GROUP, -1)[..., :width], np.float64)


def _write_rule(rows: Node, cache: Node, offsets: Node) -> Typed:
    """The result is the cache with each item of [items, ..., rows, width] written at its offset.

    An item whose offset is negative is left out, and the others must not overlap. The result has to
    be the update of the input `cache`, and any other reader of that input has to lead to `rows`.
    The op is then computed in place, and touches only the new rows.
    """
    fits = rows.rank == cache.rank and rows.shape[1:-2] == cache.shape[1:-2]
    fits = fits and cache.shape[-1] == row_width(estimate(rows.shape[-1]), cache.dtype)
    fits = fits and (offsets.dtype, offsets.shape) == (INT64, rows.shape[:1])
    check(fits and rows.dtype == FLOAT32 and cache.op == "input", f"cannot write {rows} to {cache}")
    return cache.dtype, cache.shape


def _write(out: Sizes, rows: Array, cache: Array, offsets: Array) -> Array:
    result = cache.copy()
    for item, offset in zip(encoded(rows, cache.dtype), offsets, strict=True):
        if offset >= 0:
            rows_at(result, offset, rows.shape[-2])[...] = item
    return result


def _read_rule(cache: Node, offsets: Node, *, rows: int) -> Typed:
    """The result holds so many rows from each offset on, and zeros for a negative offset."""
    fits = offsets.dtype == INT64 and offsets.rank == 1 and cache.dtype != INT8
    check(fits and cache.rank >= 3, f"cannot read {cache} at {offsets}")
    return FLOAT32, (*offsets.shape, *cache.shape[1:-2], rows, cache.shape[-1])


def _read(out: Sizes, cache: Array, offsets: Array, *, rows: int) -> Array:
    result = np.zeros(out)
    for item, offset in zip(result, offsets, strict=True):
        if offset >= 0:
            item[...] = rows_at(cache, offset, rows)
    return result


OPS = [
    Op(
        "write_cache",
        Kind.STRUCTURED,
        _write_rule,
        _write,
        reads_once=True,
        takes_epilogue=False,
        writes_in_place=True,
        checks_indices=True,
        touches=lambda node: {node: node.inputs[0].size},
    ),
    Op(
        "read_cache",
        Kind.STRUCTURED,
        _read_rule,
        _read,
        checks_indices=True,
        touches=lambda node: {node.inputs[0]: node.size},
    ),
]
