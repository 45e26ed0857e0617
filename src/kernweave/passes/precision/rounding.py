"""Rounds float weights to a narrower format, with scales that come from their own values."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from kernweave.ir.builder import EAGER_ELEMENTS, Builder
from kernweave.ir.dtypes import BFLOAT16, FLOAT8, INT4, INT8, INT16, limits_of
from kernweave.ir.formats import bfp16
from kernweave.ir.formats.quantised import in_blocks, peak_bits, repeated, saturated
from kernweave.ir.graph import FLOAT16, FLOAT32, Node, Weight
from kernweave.ir.interpreter import static_value
from kernweave.passes.precision.coded import Coded
from kernweave.passes.precision.scale_search import TINY, Grid, rounded

INT4_GROUP = 32
_MULTIPLIER = 8  # the most that leaves int4 codes headroom for byte products
_FAINT = 2.0**-12  # weights all below this would mostly be float16 denormals


def computed_constant(b: Builder, values: np.ndarray) -> Node:
    """Returns a constant that is stored only once, though each build of a model computes it."""
    if values.size <= EAGER_ELEMENTS:
        return b.constant(values)
    digest = hashlib.sha256(np.ravel(values).view(np.uint8).data).digest()
    weight = Weight(lambda: values, digest, identity=digest)
    return b.emit("constant", data=weight, dtype=values.dtype, shape=values.shape)


def int4_groups(
    values: np.ndarray, group: int, feedback: Sequence[np.ndarray] = ()
) -> tuple[np.ndarray, ...]:
    """Returns codes, a small whole multiplier for each group of rows, and a scale per column."""
    grid, (*batch, depth, columns) = Grid(4, group, _MULTIPLIER), values.shape
    matrices = [rounded(x, grid, feedback) for x in values.reshape(-1, depth, columns)]
    codes, multipliers, scale = (
        np.reshape(parts, (*batch, -1, columns)) for parts in zip(*matrices, strict=True)
    )
    return codes.astype(INT4), multipliers, scale


def _int4(b: Builder, w: Node) -> Coded:
    codes, multipliers, scale = int4_groups(static_value(w), INT4_GROUP)
    steps = repeated(b, computed_constant(b, multipliers * scale), -2, INT4_GROUP, w.shape[-2])
    return Coded(computed_constant(b, codes), None, steps)


def _bfp16(b: Builder, w: Node) -> Coded:
    axis = w.rank - 2
    parts = bfp16.split(b, in_blocks(b, w, axis, bfp16.BLOCK), axis + 1)
    codes, steps = bfp16.codes_and_steps(b, *parts, axis, w.shape[axis])
    return Coded(codes, None, steps)


def scaled_columns(b: Builder, w: Node, dtype: Any) -> Coded:
    """Scales each column so that it uses the type's whole range, and rounds it."""
    peak = b.apply("max", b.bitcast(peak_bits(b, w, [w.rank - 2]), FLOAT32), TINY)
    scale = b.apply("div", peak, limits_of(dtype)[1])
    steps = b.apply("div", w, scale)
    codes = saturated(b, steps if dtype == FLOAT8 else b.apply("round", steps), dtype)
    return Coded(codes, None, b.broadcast(scale, w.shape))


def round_weights(b: Builder, w: Node, name: str, run: int | None = None) -> Coded | None:
    """Rounds `w`, which is [..., depth, columns], or returns None if the format cannot hold it.

    If `run` is given, the groups of rows that share a scale must divide it.
    """
    peak = static_value(b.bitcast(peak_bits(b, w, list(range(w.rank))), FLOAT32)).item()
    if not peak <= limits_of(FLOAT16 if name == "f16" else BFLOAT16)[1]:
        return None
    if name == "f16" and 0 < peak < _FAINT:
        return None
    if name in ("f16", "bf16"):
        return Coded(b.cast(w, FLOAT16 if name == "f16" else BFLOAT16))
    if name == "bfp16":
        return _bfp16(b, w) if (run or 0) % bfp16.BLOCK == 0 else None
    if name == "int4" and (run or 0) % INT4_GROUP == 0:
        return _int4(b, w)
    return scaled_columns(b, w, {"fp8": FLOAT8, "int16": INT16}.get(name, INT8))
