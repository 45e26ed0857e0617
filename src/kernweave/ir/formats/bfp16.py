"""BFP16, a block format that holds eight values in nine bytes.

A block is an exponent E and eight mantissas m, each worth m * 2**(E - 133). The format has no
infinity or NaN, so callers pass finite float32 values.
"""

from __future__ import annotations

import math

from kernweave.contract.symbolic import Dim
from kernweave.ir.builder import Builder
from kernweave.ir.dtypes import INT8, INT32, POWER_OF_TWO, UINT8
from kernweave.ir.formats.quantised import in_blocks, joined_blocks, peak_bits, repeated
from kernweave.ir.graph import FLOAT32, Node
from kernweave.support.errors import check

BLOCK = 8
ROUNDINGS = ("trunc", "floor", "even", "bump")


def _power(b: Builder, exponent: Node) -> tuple[Node, Node]:
    """Returns two normal numbers whose product is the step 2**(E - 133), which may be denormal."""
    normal = b.apply("mul", b.apply("min", b.apply("max", exponent, 1), 254), 1 << 23)
    rest = b.constant(2.0**-6, FLOAT32)
    for edge, factor in ((0, 2.0**-7), (255, 2.0**-5)):
        rest = b.apply("select", b.apply("eq", exponent, edge), factor, rest)
    return b.bitcast(normal, FLOAT32), rest


def _steps(b: Builder, x: Node, exponent: Node) -> Node:
    large, small = _power(b, exponent)
    return b.apply("div", b.apply("div", x, large), small)


def split(b: Builder, blocks: Node, axis: int, rounding: str = "even") -> tuple[Node, Node]:
    """Returns the int32 exponent and the int8 mantissas of blocks that lie along `axis`."""
    check(rounding in ROUNDINGS, f"{rounding!r} is not one of the roundings {ROUNDINGS}")
    exponent = b.apply("shr", peak_bits(b, blocks, [axis]), 23)
    steps = _steps(b, blocks, exponent)
    if rounding == "bump":
        overflows = b.apply("le", 127.5, b.reduce("max", steps, [axis]))
        exponent = b.apply("add", exponent, b.cast(overflows, INT32))
        steps = _steps(b, blocks, exponent)
    if rounding == "floor":
        # A tiny negative value's quotient can vanish, and still has to round down.
        down = b.apply("floor", steps)
        steps = b.apply("select", b.apply("lt", blocks, 0), b.apply("min", down, -1), down)
    elif rounding != "trunc":
        lowest = -127 if rounding == "even" else -128
        steps = b.apply("min", b.apply("max", b.apply("round", steps), lowest), 127)
    return exponent, b.cast(steps, INT8)


def join(b: Builder, exponent: Node, mantissas: Node) -> Node:
    """Returns the float32 values of blocks. It is the inverse of `split`."""
    large, small = _power(b, exponent)
    return b.apply("mul", b.apply("mul", b.cast(mantissas, FLOAT32), small), large)


def encode(b: Builder, x: Node, rounding: str = "even") -> Node:
    """Packs the last axis, padded with zeros, into blocks of uint8 [..., blocks, 9]."""
    exponent, mantissas = split(b, in_blocks(b, x, -1, BLOCK), x.rank, rounding)
    return b.concat([b.cast(exponent, UINT8), b.bitcast(mantissas, UINT8)], x.rank)


def unpack(b: Builder, packed: Node) -> tuple[Node, Node]:
    """Returns the exponent and the mantissas of uint8 [..., blocks, 9], as `split` does."""
    last = packed.rank - 1
    exponent = b.cast(b.narrow(packed, last, 0, 1), INT32)
    return exponent, b.bitcast(b.narrow(packed, last, 1, BLOCK), INT8)


def decode(b: Builder, packed: Node) -> Node:
    """Turns uint8 [..., blocks, 9] into float32 [..., blocks * 8]."""
    return b.reshape(join(b, *unpack(b, packed)), (*packed.shape[:-2], packed.shape[-2] * BLOCK))


def codes_and_steps(
    b: Builder, exponent: Node, mantissas: Node, axis: int, length: Dim
) -> tuple[Node, Node]:
    """Returns weights as int8 codes, and the float32 step that each code is multiplied by.

    The blocks lie along `axis`. Products store the step itself, so blocks below 2**-120, whose step
    is not a normal number, count as zeros.
    """
    mantissas = b.apply("select", b.apply("le", exponent, 6), 0, mantissas)
    step = b.bitcast(b.cast(b.apply("max", b.apply("sub", exponent, 6), 1), UINT8), POWER_OF_TWO)
    step = b.cast(b.reshape(step, (*step.shape[: axis + 1], *step.shape[axis + 2 :])), FLOAT32)
    return joined_blocks(b, mantissas, axis, length), repeated(b, step, axis, BLOCK, length)


def rounded(b: Builder, x: Node, rounding: str) -> Node:
    """Returns float32 values as they are after being stored in blocks along the last axis.

    A value that is not finite passes through, and has no effect on its block's exponent.
    """
    blocks = in_blocks(b, x if x.rank else b.reshape(x, (1,)), -1, BLOCK)
    finite = b.apply("lt", b.apply("abs", blocks), math.inf)
    values = join(b, *split(b, b.apply("select", finite, blocks, 0), blocks.rank - 1, rounding))
    values = b.apply("select", finite, values, blocks)
    return b.reshape(joined_blocks(b, values, blocks.rank - 2, (1, *x.shape)[-1]), x.shape)
