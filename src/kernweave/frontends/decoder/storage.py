"""The forms in which a checkpoint stores a weight, and the constant that each form becomes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from operator import attrgetter
from typing import NamedTuple, Protocol

import numpy as np

from kernweave.frontends.decoder.tensors import ReadRows, Tensors
from kernweave.frontends.safetensors_file import StoredTensor
from kernweave.ir.builder import Builder
from kernweave.ir.formats.blocks import BlockFormat, Blocks, block_weights
from kernweave.ir.formats.quantised import repeated
from kernweave.ir.graph import FLOAT32, DType, Node

Shape = tuple[int, ...]


def _floats(b: Builder, dtype: DType, shape: Shape, read: ReadRows) -> Node:
    """Returns a constant of its stored type followed by a cast, so narrow floats stay narrow."""
    everything = partial(read, slice(0, math.prod(shape[:-1])))
    return b.cast(b.weight(everything, dtype, shape, None, read), FLOAT32)


@dataclass(frozen=True)
class Floats:
    """Floats that stand for themselves."""

    dtype: DType

    def node(self, b: Builder, shape: Shape, parts: Sequence[ReadRows]) -> Node:
        return _floats(b, self.dtype, shape, *parts)


@dataclass(frozen=True)
class ScaledFloats:
    """Narrow floats, and a scale for each `group` of them along a row."""

    dtype: DType
    scales: DType
    group: int

    def node(self, b: Builder, shape: Shape, parts: Sequence[ReadRows]) -> Node:
        (read, read_scales), groups = parts, -(-shape[-1] // self.group)
        scales = _floats(b, self.scales, (*shape[:-1], groups), read_scales)
        scales = repeated(b, scales, -1, self.group, shape[-1]) if groups > 1 else scales
        return b.apply("mul", _floats(b, self.dtype, shape, read), scales)


@dataclass(frozen=True)
class Codes:
    """Blocks of codes. The parts are the first few of `Blocks`."""

    format: BlockFormat
    places: bytes = b""  # if the depth is reordered: each weight's place in its row, as int64
    is_transposed: bool = False  # whether the layers ask for the depth before the rows

    def node(self, b: Builder, shape: Shape, parts: Sequence[ReadRows]) -> Node:
        shape = (*shape[:-2], shape[-1], shape[-2]) if self.is_transposed else shape
        node = block_weights(b, self.format, shape, lambda rows: Blocks(*(x(rows) for x in parts)))
        if self.places:
            places = b.constant(np.frombuffer(self.places, np.int64))
            node = b.emit("gather", node, places, axis=len(shape) - 1)
        return b.swap_last(node) if self.is_transposed else node


class Stored(NamedTuple):
    """A weight's form, and a reader for each of that form's parts."""

    form: Floats | ScaledFloats | Codes
    parts: Sequence[ReadRows]

    def node(self, b: Builder, shape: Shape) -> Node:
        return self.form.node(b, shape, self.parts)


class Quantisation(Protocol):
    """A method of quantisation, with the settings that a config gives it."""

    def covers(self, tensors: Tensors, name: str) -> bool:
        """Tells whether a weight is stored quantised. The others are stored as plain floats."""

    def stored(self, tensors: Tensors, name: str, shape: Shape) -> Stored:
        """Takes and checks the tensors that hold a quantised weight."""


def plain(tensor: StoredTensor) -> Stored:
    return Stored(Floats(tensor.dtype), [tensor.read_rows])


def _across(readers: Sequence[ReadRows], count: int, rows: slice) -> np.ndarray:
    """Reads a run of rows from tensors that have `count` rows each."""
    pieces = [
        readers[n](slice(max(rows.start - n * count, 0), min(rows.stop - n * count, count)))
        for n in range(rows.start // count, -(-rows.stop // count))
    ]
    return np.concatenate(pieces) if pieces[1:] else pieces[0]


def can_be_stacked(weights: Sequence[Stored]) -> bool:
    """Tells whether one product can read them all as they are stored, or none is quantised."""
    forms = {x.form.format if isinstance(x.form, Codes) else x.form for x in weights}
    return len(forms) == 1 or all(isinstance(form, Floats) for form in forms)


def stacked(b: Builder, weights: Sequence[Stored], shape: Shape) -> Node:
    """Joins weights along a new first axis.

    Neighbours of one form become one constant, so the graph does not grow with their number.
    """
    nodes, count = [], math.prod(shape[1:-1])
    for form, run in groupby(weights, attrgetter("form")):
        members = [weight.parts for weight in run]
        parts = [partial(_across, readers, count) for readers in zip(*members, strict=True)]
        nodes.append(form.node(b, (len(members), *shape[1:]), parts))
    return b.concat(nodes, 0)
