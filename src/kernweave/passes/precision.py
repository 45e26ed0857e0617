"""Rounding float weights and activations to a narrower format. No calibration data is needed:
a weight's scales come from its own values, and an activation's are found as the model runs."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from kernweave.errors import UnsupportedError
from kernweave.ir import bfp16
from kernweave.ir.builder import Builder
from kernweave.ir.graph import FLOAT16, FLOAT32, Node
from kernweave.ir.interpreter import static_value
from kernweave.ir.narrow import BFLOAT16, FLOAT8, INT4, INT8, INT16, POWER_OF_TWO, UINT8, limits_of
from kernweave.ir.quantised import in_blocks, joined_blocks, peak_bits, repeated, saturated
from kernweave.passes.coded import Coded
from kernweave.passes.integer_products import Activations
from kernweave.symbolic import estimate

BITS = {"f32": 32, "f16": 16, "bf16": 16, "bfp16": 9, "fp8": 8, "int8": 8, "int4": 4}
INT4_GROUP = 32
_MULTIPLIER = 15  # the most that an int4 code can be multiplied by and still be an int8
_TINY = 1e-30  # keeps the reciprocal of a scale finite


@dataclass(frozen=True)
class Precision:
    name: str = "f32"
    keep_float: tuple[str, ...] = ()

    @staticmethod
    def of(name: Any, keep_float: Any = None) -> Precision:
        if name is not None and name not in list(BITS):
            raise UnsupportedError(f"precision {name!r} is not one of {', '.join(BITS)}")
        patterns = [keep_float] if isinstance(keep_float, str) else keep_float or ()
        if not isinstance(patterns, Sequence) or not all(isinstance(x, str) for x in patterns):
            raise UnsupportedError(f"keep_float is a list of node names, not {keep_float!r}")
        if patterns and name in (None, "f32"):
            raise UnsupportedError("layers can be kept in float only with a narrower precision")
        return Precision(name or "f32", tuple(patterns))

    def patterns_for(self, node: Node) -> list[str]:
        """Those that name one of the node's sources: in full, by its name alone, or with `*`."""
        names = [x for source in node.sources for x in (source, *source.split("'")[1:2])]
        return [p for p in self.keep_float if any(x == p or fnmatchcase(x, p) for x in names)]


FULL = Precision()


@dataclass(frozen=True)
class Rounded:
    coded: Coded
    # For int4: small whole numbers, one for each group of rows, that multiply the codes.
    multipliers: Node | None = None
    group: int = 0


def _int4(b: Builder, w: Node, peak: Node, group: int) -> Rounded:
    """A group's step is a multiple of its column's, so that integer products can use it."""
    axis, unit = w.rank - 2, b.apply("div", peak, 8 * _MULTIPLIER)
    blocks = in_blocks(b, b.apply("div", w, unit), axis, group)
    high, low = (b.reduce(kind, blocks, [axis + 1]) for kind in ("max", "min"))
    # The code -8 has no opposite, so it goes to the group's largest magnitude.
    downward = b.apply("le", high, b.apply("neg", low))
    size = b.apply("round", b.apply("div", b.apply("max", high, b.apply("neg", low)), 8))
    size = b.apply("min", b.apply("max", size, 1), _MULTIPLIER)
    multipliers = b.apply("select", downward, size, b.apply("neg", size))
    codes = saturated(b, b.apply("round", b.apply("div", blocks, multipliers)), INT4)
    coded = Coded(joined_blocks(b, codes, axis, w.shape[-2]), None, b.broadcast(unit, w.shape))
    shape = (*w.shape[:-2], blocks.shape[axis], w.shape[-1])
    return Rounded(coded, b.reshape(b.cast(multipliers, INT8), shape), group)


def _bfp16(b: Builder, w: Node) -> Coded:
    axis, depth = w.rank - 2, w.shape[-2]
    exponent, mantissas = bfp16.split(b, in_blocks(b, w, axis, bfp16.BLOCK), axis + 1)
    # The step itself is stored. Blocks below 2**-120 have none, and count as zeros.
    stepless = b.apply("le", exponent, 6)
    mantissas = b.apply("select", stepless, 0, mantissas)
    step = b.cast(b.apply("max", b.apply("sub", exponent, 6), 1), UINT8)
    step = b.reshape(b.bitcast(step, POWER_OF_TWO), (*w.shape[:-2], step.shape[axis], w.shape[-1]))
    scale = repeated(b, b.cast(step, FLOAT32), axis, bfp16.BLOCK, depth)
    return Coded(joined_blocks(b, mantissas, axis, depth), None, scale)


def scaled_columns(b: Builder, w: Node, dtype: Any) -> Coded:
    """Each column uses the type's whole range."""
    peak = b.apply("max", b.bitcast(peak_bits(b, w, [w.rank - 2]), FLOAT32), _TINY)
    scale = b.apply("div", peak, limits_of(dtype)[1])
    steps = b.apply("div", w, scale)
    codes = saturated(b, steps if dtype == FLOAT8 else b.apply("round", steps), dtype)
    return Coded(codes, None, b.broadcast(scale, w.shape))


def round_weights(b: Builder, w: Node, name: str, run: int | None = None) -> Rounded | None:
    """`w` is [..., depth, columns]. Groups of rows must divide `run`, if that is given.

    None for weights that the format cannot hold.
    """
    peak = b.bitcast(peak_bits(b, w, [w.rank - 2]), FLOAT32)
    limit = limits_of({"f16": FLOAT16}.get(name, BFLOAT16))[1]
    if not (static_value(peak) <= limit).all():
        return None
    if name in ("f16", "bf16"):
        return Rounded(Coded(b.cast(w, FLOAT16 if name == "f16" else BFLOAT16)))
    if name == "bfp16":
        return Rounded(_bfp16(b, w)) if (run or 0) % bfp16.BLOCK == 0 else None
    if name == "int4" and (group := math.gcd(run or 0, INT4_GROUP)) >= INT4_GROUP // 2:
        return _int4(b, w, b.apply("max", peak, _TINY), group)
    return Rounded(scaled_columns(b, w, FLOAT8 if name == "fp8" else INT8))


def round_activations(
    b: Builder, x: Node, axes: list[int], depth: int, as_bytes: bool
) -> tuple[Activations, Node]:
    """Whole numbers, and a scale for each row or image. One that holds a NaN gets a NaN scale."""
    if as_bytes:
        low = b.apply("min", b.reduce("min", x, axes), 0)
        span = b.apply("sub", b.apply("max", b.reduce("max", x, axes), 0), low)
        scale = b.apply("div", b.apply("max", span, _TINY), 255)
    else:
        # As many levels as fit 16 bits, and leave no sum of products that could overflow.
        levels = min((2**31 - 1) // (127 * estimate(depth)), 2**15 - 1)
        span = b.bitcast(peak_bits(b, x, axes), FLOAT32)
        scale = b.apply("div", b.apply("max", span, _TINY), levels)
    inverse = b.apply("div", 1, scale)
    steps = b.apply("round", b.apply("mul", x, inverse))
    if not as_bytes:
        return Activations(b.cast(steps, INT16)), scale
    lowest = b.apply("round", b.apply("mul", low, inverse))
    steps = b.apply("min", steps, b.apply("add", lowest, 255))
    return Activations(b.cast(steps, INT16), b.cast(lowest, INT16)), scale
