"""What the integer formats share: codes that are packed into words, and groups along a row."""

from __future__ import annotations

import math
from collections.abc import Collection
from functools import partial
from typing import NamedTuple

import numpy as np

from kernweave.frontends.decoder.storage import Codes, Stored
from kernweave.frontends.decoder.tensors import ReadRows, Tensors
from kernweave.ir.dtypes import UINT8
from kernweave.ir.formats.blocks import SHORTEST_BLOCK, BlockFormat
from kernweave.ir.graph import FLOAT32, FLOAT64, DType
from kernweave.support.errors import UnsupportedError
from kernweave.support.json_fields import Field

WORDS = ["I32"]  # the type of a tensor of packed codes


def read_bits(option: Field, supported: Collection[int]) -> int:
    if option.integer() not in supported:
        choices = ", ".join(map(str, supported))
        problem = f"{option.value} bits are not supported; Kernweave takes {choices}"
        option.fail(problem, UnsupportedError)
    return option.integer()


def read_group(option: Field) -> int | None:
    """Returns how many weights of a row share a scale, or None if they all do."""
    return None if option.value == -1 else option.integer(1)


def words_for(count: int, bits: int) -> int:
    return -(-count * bits // 32)


def unpacked(words: np.ndarray, bits: int, count: int) -> np.ndarray:
    """Returns the first `count` codes of each row of words. The lowest bits come first."""
    data = np.ascontiguousarray(words).view(UINT8)
    if 8 % bits:  # Eight codes fill `bits` bytes.
        data = np.pad(data, [(0, 0), (0, -data.shape[1] % bits)]).reshape(len(data), -1, bits)
        data = np.pad(data, [(0, 0), (0, 0), (0, 8 - bits)]).view("<u8")[..., 0]
    codes = np.empty((*data.shape, 8 if 8 % bits else 8 // bits), UINT8)
    for place in range(codes.shape[-1]):
        codes[..., place] = data >> bits * place & (1 << bits) - 1
    return codes.reshape(len(codes), -1)[:, :count]


class Groups(NamedTuple):
    """Rows of `depth` codes. Each run of `size` has a scale and a zero point, even a short last."""

    bits: int
    size: int
    depth: int

    @staticmethod
    def of(bits: int, size: int | None, depth: int) -> Groups:
        return Groups(bits, min(size or depth, depth), depth)

    @property
    def in_row(self) -> int:
        return -(-self.depth // self.size)

    def order(self, tensors: Tensors, name: str) -> np.ndarray | None:
        """Returns the order that brings each group together, if a tensor says that they are not.

        The tensor gives the group of each place in a row. This is what act-order leaves.
        """
        if name not in tensors:
            return None
        groups = tensors.take(name, (self.depth,), ["I32", "I64"]).read()
        order = np.argsort(groups, kind="stable")
        if not np.array_equal(groups[order], np.arange(self.depth) // self.size):
            tensors.fail(name, f"is damaged: it does not form groups of {self.size}")
        return None if np.array_equal(groups, groups[order]) else order

    def stored(
        self,
        tensors: Tensors,
        name: str,
        codes: ReadRows,
        scales: tuple[DType, ReadRows],
        zeros: ReadRows | None,
        order: np.ndarray | None = None,
    ) -> Stored:
        """Describes unsigned codes. Without `zeros`, the middle code stands for zero."""
        block = math.gcd(self.size, self.depth)
        if block % SHORTEST_BLOCK:
            problem = f"has rows of {self.depth} in groups of {self.size}"
            wanted = f"both have to be multiples of {SHORTEST_BLOCK}"
            tensors.fail(name, f"{problem}, and {wanted}", UnsupportedError)
        dtype = FLOAT32 if scales[0] == FLOAT64 else scales[0]

        def by_block(read: ReadRows, dtype: DType, rows: slice) -> np.ndarray:
            return read(rows).astype(dtype)[:, np.arange(0, self.depth, block) // self.size]

        parts = [codes if order is None else lambda rows: np.take(codes(rows), order, 1)]
        parts += [partial(by_block, scales[1], dtype)]
        parts += [partial(by_block, zeros, UINT8)] if zeros else []
        zero, minima = (0, UINT8) if zeros else (1 << self.bits - 1, None)
        format = BlockFormat(f"int{self.bits}", self.bits, block, zero, None, 1, dtype, minima)
        places = b"" if order is None else np.argsort(order).astype(np.int64).tobytes()
        return Stored(Codes(format, places), parts)


def the_one_that_fits(tensors: Tensors, name: str, fitting: set[Groups], first: Groups) -> Groups:
    """Chooses among a config's schemes. If none fits, taking the `first` will say what is wrong."""
    if len(fitting) > 1:
        tensors.fail(name, "fits several of the config's schemes", UnsupportedError)
    return fitting.pop() if fitting else first
