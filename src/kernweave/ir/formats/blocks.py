"""Weights that are quantised in blocks along each row, as in GGUF, GPTQ and AWQ files.

A frontend or a pass describes the format and gives a function that reads some rows. The graph sees
an ordinary float32 constant. `passes/precision/block_layers.py` finds the blocks behind it, and
multiplies their codes as integers.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from kernweave.ir.builder import Builder
from kernweave.ir.graph import FLOAT16, FLOAT32, DType, Node, Weight
from kernweave.support.limits import check_shape

SHORTEST_BLOCK = 16


@dataclass(frozen=True)
class BlockFormat:
    """A weight is `(table[code] - zero) * scale * step - minimum * minimum_step`.

    A scale and a minimum hold for `group` blocks. If those are several, each block has a step and
    a minimum step of its own, which are small integers. Otherwise the steps are 1.
    """

    name: str = field(compare=False)
    bits: int  # of an unsigned code: 2, 3, 4, 5, 6 or 8
    block: int  # weights, a multiple of `SHORTEST_BLOCK`
    zero: int = 0
    table: tuple[int, ...] | None = None  # sixteen int8 values. Without it a code stands for itself
    group: int = 1
    scales: DType = FLOAT16  # or float32, bfloat16 or a power of two
    minima: DType | None = None  # With uint8 they are zero points, and count in units of the scale.

    @property
    def span(self) -> int:
        """The weights that share a scale. A row's length is a multiple of it."""
        return self.block * self.group


class Blocks(NamedTuple):
    """The parts of some rows. Each has one row for each of them."""

    codes: np.ndarray  # uint8, one for each weight
    scales: np.ndarray  # one for each span
    minima: np.ndarray | None = None  # one for each span
    steps: np.ndarray | None = None  # int8, one for each block
    minimum_steps: np.ndarray | None = None  # uint8, one for each block

    def rows(self, picked: slice | np.ndarray) -> Blocks:
        return Blocks._make(None if part is None else part[picked] for part in self)

    @staticmethod
    def joined(pieces: Sequence[Blocks]) -> Blocks:
        parts = zip(*pieces, strict=True)
        return Blocks._make(None if x[0] is None else np.concatenate(x) for x in parts)

    def values(self, format: BlockFormat) -> np.ndarray:
        """Returns the weights in float32."""

        def for_each_block(first: np.ndarray, second: np.ndarray | None) -> np.ndarray:
            spread = np.repeat(first.astype(FLOAT32), format.group, 1)
            return (spread if second is None else spread * second)[..., None]

        levels = np.array(format.table or range(1 << format.bits), FLOAT32) - format.zero
        values = levels[self.codes].reshape(len(self.codes), -1, format.block)
        values *= for_each_block(self.scales, self.steps)
        if self.minima is not None:
            unit = self.scales.astype(FLOAT32) if format.minima == np.uint8 else 1
            values -= for_each_block(self.minima.astype(FLOAT32) * unit, self.minimum_steps)
        return np.asarray(values.reshape(self.codes.shape))


ReadRows = Callable[[slice], Blocks]  # takes a run of rows, with a start and a stop


@dataclass(frozen=True, eq=False, kw_only=True)
class BlockWeight(Weight):
    """A large constant whose blocks can also be read as they are stored."""

    format: BlockFormat
    read: ReadRows
    is_read_whole: bool = False  # whether reading a few rows costs about as much as reading all


def block_weights(
    b: Builder,
    format: BlockFormat,
    shape: tuple[int, ...],
    read: ReadRows,
    identity: Hashable = None,
    is_read_whole: bool = False,
) -> Node:
    """Returns the float32 constant [..., rows, depth]. `read` counts rows across the first axes."""
    check_shape(shape)
    assert format.block % SHORTEST_BLOCK == 0 == shape[-1] % format.span
    everything = slice(0, math.prod(shape[:-1]))

    def values(rows: slice = everything) -> np.ndarray:
        return read(rows).values(format)

    weight = BlockWeight(
        values,
        read_rows=values,
        format=format,
        read=read,
        identity=identity or object(),
        is_read_whole=is_read_whole,
    )
    return b.emit("constant", data=weight, dtype=FLOAT32, shape=shape)
