"""BFP16: eight values in nine bytes. After an exponent E come mantissas m, worth m * 2**(E - 133).

The format has no infinity or NaN, so callers pass finite float32 values.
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
    """Two normal numbers whose product is the step 2**(E - 133), which itself may be denormal."""
    normal = b.apply("mul", b.apply("min", b.apply("max", exponent, 1), 254), 1 << 23)
    rest = b.constant(2.0**-6, FLOAT32)
    for edge, factor in ((0, 2.0**-7), (255, 2.0**-5)):
        rest = b.apply("select", b.apply("eq", exponent, edge), factor, rest)
    return b.bitcast(normal, FLOAT32), rest


def _steps(b: Builder, x: Node, exponent: Node) -> Node:
    large, small = _power(b, exponent)
    return b.apply("div", b.apply("div", x, large), small)


def split(b: Builder, blocks: Node, axis: int, rounding: str = "even") -> tuple[Node, Node]:
    """The int32 exponent and the int8 mantissas of blocks that lie along `axis`."""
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
    large, small = _power(b, exponent)
    return b.apply("mul", b.apply("mul", b.cast(mantissas, FLOAT32), small), large)


def encode(b: Builder, x: Node, rounding: str = "even") -> Node:
    """Blocks along the last axis, which is padded with zeros: uint8 [..., blocks, 9]."""
    exponent, mantissas = split(b, in_blocks(b, x, -1, BLOCK), x.rank, rounding)
    return b.concat([b.cast(exponent, UINT8), b.bitcast(mantissas, UINT8)], x.rank)


def unpack(b: Builder, packed: Node) -> tuple[Node, Node]:
    """What `split` gives, from uint8 [..., blocks, 9]."""
    last = packed.rank - 1
    exponent = b.cast(b.narrow(packed, last, 0, 1), INT32)
    return exponent, b.bitcast(b.narrow(packed, last, 1, BLOCK), INT8)


def decode(b: Builder, packed: Node) -> Node:
    """uint8 [..., blocks, 9] as float32 [..., blocks * 8]."""
    return b.reshape(join(b, *unpack(b, packed)), (*packed.shape[:-2], packed.shape[-2] * BLOCK))


def codes_and_steps(
    b: Builder, exponent: Node, mantissas: Node, axis: int, length: Dim
) -> tuple[Node, Node]:
    """Weights whose blocks lie along `axis`, as int8 and the float32 that each is multiplied by.

    Products store the step itself. Blocks below 2**-120 have none, and count as zeros.
    """
    mantissas = b.apply("select", b.apply("le", exponent, 6), 0, mantissas)
    step = b.bitcast(b.cast(b.apply("max", b.apply("sub", exponent, 6), 1), UINT8), POWER_OF_TWO)
    step = b.cast(b.reshape(step, (*step.shape[: axis + 1], *step.shape[axis + 2 :])), FLOAT32)
    return joined_blocks(b, mantissas, axis, length), repeated(b, step, axis, BLOCK, length)


def rounded(b: Builder, x: Node, rounding: str) -> Node:
    """Float32 as it is after being stored in blocks along its last axis.

    What is not finite passes through, and has no say in its block's exponent.
    """
    blocks = in_blocks(b, x if x.rank else b.reshape(x, (1,)), -1, BLOCK)
    finite = b.apply("lt", b.apply("abs", blocks), math.inf)
    values = join(b, *split(b, b.apply("select", finite, blocks, 0), blocks.rank - 1, rounding))
    values = b.apply("select", finite, values, blocks)
    return b.reshape(joined_blocks(b, values, blocks.rank - 2, (1, *x.shape)[-1]), x.shape)
