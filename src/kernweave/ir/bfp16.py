"""BFP16: eight values in nine bytes. After an exponent E come mantissas m, worth m * 2**(E - 133).

The format has no infinity or NaN, so callers pass finite float32 values.
"""

from __future__ import annotations

from kernweave.ir.builder import Builder
from kernweave.ir.graph import FLOAT32, Node
from kernweave.ir.narrow import INT8, INT32, UINT8
from kernweave.ir.ops import check
from kernweave.ir.quantised import in_blocks, peak_bits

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


def decode(b: Builder, packed: Node) -> Node:
    """uint8 [..., blocks, 9] as float32 [..., blocks * 8]."""
    last = packed.rank - 1
    exponent = b.cast(b.narrow(packed, last, 0, 1), INT32)
    values = join(b, exponent, b.bitcast(b.narrow(packed, last, 1, BLOCK), INT8))
    return b.reshape(values, (*packed.shape[:-2], packed.shape[-2] * BLOCK))
