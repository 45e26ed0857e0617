"""ONNX Runtime's operators on weights of a few bits, which have a scale for each block."""

from __future__ import annotations

from typing import Any

from kernweave.contract.symbolic import Dim, ceil_div
from kernweave.frontends.onnx.site import Converter, Site, in_float32
from kernweave.ir.builder import Builder
from kernweave.ir.dtypes import INT32, UINT4, UINT8
from kernweave.ir.formats.quantised import dequantise, repeated
from kernweave.ir.graph import FLOAT32, Node
from kernweave.lowerings.narrow_floats import rounded_to, widened
from kernweave.lowerings.products import matmul
from kernweave.lowerings.shapes import axis_in
from kernweave.support.errors import UnsupportedError, check

_BYTE_ACCURACY = 4
# What the 16 codes stand for in the two formats of bitsandbytes, FP4 and NF4.
_FP4_MAGNITUDES = [n / 12 for n in (0, 0.0625, 8, 12, 4, 6, 2, 3)]
_CODE_TABLES = (
    [*_FP4_MAGNITUDES, *(-x for x in _FP4_MAGNITUDES)],
    [
        *(-1.0, -0.69619280, -0.52507305, -0.39491749, -0.28444138, -0.18477343, -0.09105004, 0.0),
        *(0.07958030, 0.16093020, 0.24611230, 0.33791524, 0.44070983, 0.56261700, 0.72295684, 1.0),
    ],
)


def _unpacked(b: Builder, packed: Node, bits: int, length: Dim) -> Node:
    """Unpacks `length` numbers from each row of bytes, lowest bits first."""
    check(packed.dtype == UINT8, f"packed numbers are uint8, not {packed.dtype}")
    if bits not in (2, 4, 8):
        raise UnsupportedError(f"{bits} bits")
    *rows, size = packed.shape
    b.require(size, "==", ceil_div(length * bits, 8), f"{packed} does not hold rows of {length}")
    packed = b.reshape(packed, (*rows, size, 1))
    parts = [b.apply("and", b.apply("shr", packed, n), 2**bits - 1) for n in range(0, 8, bits)]
    numbers = b.reshape(b.concat(parts, len(rows) + 1), (*rows, size * 8 // bits))
    return b.cast(b.narrow(numbers, len(rows), 0, length), UINT8 if bits == 8 else UINT4)


def _matmul_nbits(s: Site) -> Node:
    b, depth, columns, block = s.b, s.attr("K"), s.attr("N"), s.attr("block_size")
    bits, zero = s.attr("bits", 4), s.optional(3)
    if s.attr("weight_prepacked", 0):
        raise UnsupportedError("weights that were packed for a GPU")
    check(min(depth, columns) > 0 and block > 0 == block % 8, "K, N or block_size is not valid")
    blocks = -(-depth // block)

    def by_column(packed: Node, length: int) -> Node:
        return _unpacked(b, b.reshape(packed, (columns, packed.size // columns)), bits, length)

    def by_block(x: Node) -> Node:
        x = b.reshape(x, (columns, blocks))
        if groups := s.optional(4):  # GPTQ's reordering names each row's block
            return b.emit("gather", x, b.reshape(groups, (depth,)), axis=1)
        return repeated(b, x, 1, block, depth)

    codes = b.narrow(by_column(s[1], blocks * block), 1, 0, depth)
    if zero is None:
        weights = dequantise(b, codes, by_block(s[2]), b.constant(1 << bits - 1, codes.dtype))
    elif zero.dtype == UINT8:
        weights = dequantise(b, codes, by_block(s[2]), by_block(by_column(zero, blocks)))
    else:
        centred = b.apply("sub", b.cast(codes, FLOAT32), by_block(zero))
        weights = b.apply("mul", centred, by_block(s[2]))
    # The level allows activations of fewer bits. Only bytes gain anything, and a pass picks them.
    if s.attr("accuracy_level", 0) == _BYTE_ACCURACY and weights.op == "mul":
        weights = b.emit("mul", *weights.inputs, takes_bytes=True)
    result = matmul(b, s[0], b.swap_last(weights))
    return b.apply("add", result, s[5]) if s.optional(5) else result


def _matmul_bnb4(s: Site) -> Node:
    b, shape, block, kind = (
        s.b,
        (s.attr("N"), s.attr("K")),
        s.attr("block_size"),
        s.attr("quant_type"),
    )
    s.attr("training_mode", None)
    check(min(*shape, block) > 0 and kind in (0, 1), "K, N, block_size or quant_type is not valid")
    count, packed = shape[0] * shape[1], b.reshape(s[1], (s[1].size,))
    swapped = b.apply("or", b.apply("shl", packed, 4), b.apply("shr", packed, 4))  # high bits lead
    codes = b.cast(_unpacked(b, swapped, 4, count), INT32)
    values = b.emit("gather", b.constant(_CODE_TABLES[kind], FLOAT32), codes, axis=0)
    scales = repeated(b, b.reshape(s[2], (ceil_div(count, block),)), 0, block, count)
    weights = b.reshape(b.apply("mul", values, scales), shape)
    return matmul(b, s[0], b.swap_last(weights) if s.attr("transB", 1) else weights)


def _gather_block_quantized(s: Site) -> Node:
    """Gathers from the dequantised table. A pass then has it widen only the rows that it picks."""
    b, codes, scale, zero, bits = s.b, s[0], widened(s.b, s[2]), s.optional(3), s.attr("bits", 4)
    axis = axis_in(s.attr("quantize_axis", 1), codes.rank)
    check(scale.rank == codes.rank, f"the scales {scale} do not fit {codes}")
    check(not zero or zero.dtype == codes.dtype, f"the zero point is not {codes.dtype}")
    if is_packed := codes.dtype == UINT8:
        codes = _unpacked(b, codes, bits, codes.shape[-1] * 8 // bits)
        zero = zero and _unpacked(b, zero, bits, scale.shape[-1])
    length = codes.shape[axis]
    block: Any = s.attr("block_size", 128) or length
    check(isinstance(block, int) and block > 0, f"the block size {block} is not valid")

    def by_block(x: Node) -> Node:
        b.require(x.shape[axis], "==", ceil_div(length, block), f"{x} does not fit the blocks")
        return b.broadcast(repeated(b, x, axis, block, length), codes.shape)

    middle = b.constant(1 << bits - 1, codes.dtype) if is_packed else None
    table = dequantise(b, codes, by_block(scale), by_block(zero) if zero else middle)
    rows = b.emit("gather", table, s[1], axis=axis_in(s.attr("gather_axis", 0), codes.rank))
    return rounded_to(b, rows, s[2].dtype)


CONVERTERS: dict[str, Converter] = {
    "com.microsoft.MatMulNBits": in_float32(_matmul_nbits),
    "com.microsoft.MatMulBnb4": in_float32(_matmul_bnb4),
    "com.microsoft.GatherBlockQuantized": _gather_block_quantized,
}
