"""GGUF's types of tensors, and how to unpack the blocks of the quantised ones.

The gguf package only turns blocks into floats, whereas the integer kernels need their codes and
scales. Unpacking them gives the same values as the package does.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import gguf
import numpy as np

from kernweave.ir.dtypes import BFLOAT16
from kernweave.ir.formats.blocks import BlockFormat, Blocks
from kernweave.ir.formats.mxfp4 import MXFP4, block_codes, block_scales
from kernweave.ir.graph import FLOAT16, FLOAT32, DType

FLOATS: dict[str, DType] = {"F32": FLOAT32, "F16": FLOAT16, "BF16": BFLOAT16}


class Quantised(NamedTuple):
    """A quantised type. `split` takes an array with the bytes of one span in each row."""

    format: BlockFormat
    split: Callable[[np.ndarray], Blocks]

    def unpack(self, rows: np.ndarray) -> Blocks:
        """Takes an array with the bytes of one row of weights in each row."""
        _, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[self.format.name]]
        parts = self.split(rows.reshape(-1, size))
        spans = rows.shape[1] // size
        return Blocks._make(
            None if x is None else x.reshape(len(rows), spans * x.shape[1]) for x in parts
        )


def _half(spans: np.ndarray, at: int) -> np.ndarray:
    return spans[:, at : at + 2].copy().view(FLOAT16)


def _fields(packed: np.ndarray, bits: int, run: int) -> np.ndarray:
    """Unpacks fields of so many bits. Each `run` of bytes gives its lowest fields first."""
    count, size = packed.shape
    word = np.dtype(f"u{min(run, 8)}")  # Shifting whole words is several times as fast.
    words = np.ascontiguousarray(packed).view(word).reshape(-1, run // word.itemsize)
    mask = np.full(word.itemsize, (1 << bits) - 1, np.uint8).view(word)[0]
    fields = np.empty((len(words), 8 // bits, words.shape[1]), word)
    for place in range(8 // bits):
        fields[:, place] = (words >> place * bits) & mask
    return fields.view(np.uint8).reshape(count, size * 8 // bits)


def _five_bits(packed: np.ndarray) -> np.ndarray:
    """Unpacks 32 codes from four bytes of their top bits and sixteen of their low halves."""
    top = np.unpackbits(packed[:, :4].ravel(), bitorder="little").reshape(-1, 32)
    return np.asarray(_fields(packed[:, 4:], 4, 16) | top * np.uint8(16))


def _joined(low: np.ndarray, high: np.ndarray, low_bits: int = 4) -> np.ndarray:
    return np.asarray(low | high * np.uint8(1 << low_bits))


def _signed_steps(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    return _joined(low, high).view(np.int8) - np.int8(32)


def _q8_0(x: np.ndarray) -> Blocks:
    return Blocks(x[:, 2:] ^ np.uint8(128), _half(x, 0))


def _q4_0(x: np.ndarray) -> Blocks:
    return Blocks(_fields(x[:, 2:], 4, 16), _half(x, 0))


def _q4_1(x: np.ndarray) -> Blocks:
    return Blocks(_fields(x[:, 4:], 4, 16), _half(x, 0), -_half(x, 2))


def _q5_0(x: np.ndarray) -> Blocks:
    return Blocks(_five_bits(x[:, 2:]), _half(x, 0))


def _q5_1(x: np.ndarray) -> Blocks:
    return Blocks(_five_bits(x[:, 4:]), _half(x, 0), -_half(x, 2))


def _q2_k(x: np.ndarray) -> Blocks:
    steps, minimum_steps = (x[:, :16] & 15).view(np.int8), x[:, :16] >> 4
    return Blocks(_fields(x[:, 16:80], 2, 32), _half(x, 80), _half(x, 82), steps, minimum_steps)


def _q3_k(x: np.ndarray) -> Blocks:
    codes = _joined(_fields(x[:, 32:96], 2, 32), _fields(x[:, :32], 1, 32), 2)
    steps = _signed_steps(_fields(x[:, 96:104], 4, 8), _fields(x[:, 104:108], 2, 4))
    return Blocks(codes, _half(x, 108), steps=steps)


def _with_six_bit_steps(x: np.ndarray, codes: np.ndarray) -> Blocks:
    """Reads the header of Q4_K and Q5_K.

    The first four steps of each kind have a byte each, whose spare bits top up the last four.
    """
    first = x[:, 4:12].reshape(-1, 2, 4)
    last = _joined(_fields(x[:, 12:16], 4, 4).reshape(-1, 2, 4), first >> 6)
    both = np.concatenate([first & 63, last], 2)
    return Blocks(codes, _half(x, 0), _half(x, 2), both[:, 0].view(np.int8), both[:, 1])


def _q4_k(x: np.ndarray) -> Blocks:
    return _with_six_bit_steps(x, _fields(x[:, 16:], 4, 32))


def _q5_k(x: np.ndarray) -> Blocks:
    return _with_six_bit_steps(x, _joined(_fields(x[:, 48:], 4, 32), _fields(x[:, 16:48], 1, 32)))


def _q6_k(x: np.ndarray) -> Blocks:
    codes = _joined(_fields(x[:, :128], 4, 64), _fields(x[:, 128:192], 2, 32))
    return Blocks(codes, _half(x, 208), steps=x[:, 192:208].copy().view(np.int8))


def _iq4_xs(x: np.ndarray) -> Blocks:
    steps = _signed_steps(_fields(x[:, 4:8], 4, 1), _fields(x[:, 2:4], 2, 1))
    return Blocks(_fields(x[:, 8:], 4, 16), _half(x, 0), steps=steps)


def _mxfp4(x: np.ndarray) -> Blocks:
    return Blocks(block_codes(_fields(x[:, 1:], 4, 16), x[:, :1]), block_scales(x[:, :1]))


_NONLINEAR = tuple(gguf.quants.IQ4_NL.kvalues)
QUANTISED = {
    format.name: Quantised(format, split)
    for format, split in (
        (BlockFormat("Q8_0", 8, 32, zero=128), _q8_0),
        (BlockFormat("Q4_0", 4, 32, zero=8), _q4_0),
        (BlockFormat("Q4_1", 4, 32, minima=FLOAT16), _q4_1),
        (BlockFormat("Q5_0", 5, 32, zero=16), _q5_0),
        (BlockFormat("Q5_1", 5, 32, minima=FLOAT16), _q5_1),
        (BlockFormat("Q2_K", 2, 16, group=16, minima=FLOAT16), _q2_k),
        (BlockFormat("Q3_K", 3, 16, zero=4, group=16), _q3_k),
        (BlockFormat("Q4_K", 4, 32, group=8, minima=FLOAT16), _q4_k),
        (BlockFormat("Q5_K", 5, 32, group=8, minima=FLOAT16), _q5_k),
        (BlockFormat("Q6_K", 6, 16, zero=32, group=16), _q6_k),
        (BlockFormat("IQ4_NL", 4, 32, table=_NONLINEAR), _q4_0),
        (BlockFormat("IQ4_XS", 4, 32, table=_NONLINEAR, group=8), _iq4_xs),
        (MXFP4, _mxfp4),
    )
}
