"""Packs block-quantised rows into panels, a piece at a time. No code or scale changes its value."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from kernweave.ir.builder import Builder
from kernweave.ir.dtypes import UINT8
from kernweave.ir.formats.blocks import BlockFormat, Blocks
from kernweave.ir.graph import Node, Weight
from kernweave.ir.panels import UNIT, UNIT_WORDS, PanelLayout
from kernweave.passes.precision.block_rows import ROW_BITS, Source

_PIECE_WEIGHTS = 1 << 24  # that are read at once
_BATCH_WEIGHTS = 1 << 18  # that are packed at once, and so stay in the cache
_LONGEST_GAP = 64  # rows that are not wanted, and are read all the same


def layout_of(format: BlockFormat, width: int) -> PanelLayout:
    is_whole = format.span % UNIT == 0
    return PanelLayout(
        width=width,
        bits=format.bits,
        zero=format.zero,
        table=format.table,
        pieces=1 if format.block % UNIT == 0 else 2,
        units=format.span // UNIT if is_whole else 1,
        span_scales=1 if is_whole else 2,
        has_steps=format.group > 1,
        scales=format.scales,
        minima=format.minima,
    )


def _read(sources: tuple[Source, ...], names: np.ndarray) -> Blocks:
    wanted, places = np.unique(names, return_inverse=True)
    pieces = []
    for run in np.split(wanted, np.flatnonzero(np.diff(wanted) > _LONGEST_GAP) + 1):
        weight, rows = sources[run[0] >> ROW_BITS].weight, run & (1 << ROW_BITS) - 1
        assert weight
        read = weight.read(slice(int(rows[0]), int(rows[-1]) + 1))
        pieces.append(read if len(read.codes) == len(rows) else read.rows(rows - rows[0]))
    blocks = Blocks.joined(pieces) if pieces[1:] else pieces[0]
    return blocks if np.array_equal(wanted, names) else blocks.rows(places)


def _packed_words(layout: PanelLayout, codes: np.ndarray) -> np.ndarray:
    """Turns words of four codes, [..., 8, width], into [..., bits, width]."""
    if layout.bits == UNIT_WORDS:
        return codes
    words = np.zeros((*codes.shape[:-2], layout.bits, layout.width), np.uint32)
    for number in range(UNIT_WORDS):
        for word, shift, bits, place in layout.fields(number):
            mask = 0x01010101 * ((1 << bits) - 1)
            words[..., word, :] |= (codes[..., number, :] >> place & mask) << shift
    return words


def _pack(layout: PanelLayout, blocks: Blocks, panels: np.ndarray) -> None:
    """Writes whole panels."""
    spans = panels.reshape(len(panels), -1, layout.span_bytes)
    depth, padded = blocks.codes.shape[1], layout.depth(panels.shape[1])

    def arranged(part: np.ndarray, *shape: int) -> np.ndarray:
        """Returns [panels, spans, *shape, width]. A number that holds for long is repeated."""
        count = spans.shape[1] * int(np.prod(shape))
        if (times := count * depth // padded // part.shape[1]) > 1:
            part = np.repeat(part, times, 1)
        if part.shape[1] < count:
            part = np.pad(part, [(0, 0), (0, count - part.shape[1])], "edge")
        columns = part.reshape(len(panels), layout.width, -1).swapaxes(1, 2)
        return np.ascontiguousarray(columns).reshape(*spans.shape[:2], *shape, layout.width)

    def joined(parts: list[np.ndarray], axes: int) -> np.ndarray:
        return np.concatenate([x.view(UINT8).reshape(*x.shape[:axes], -1) for x in parts], -1)

    floats = [(blocks.scales, layout.scales), (blocks.minima, layout.minima)]
    header = [arranged(x.astype(dtype), layout.span_scales) for x, dtype in floats if x is not None]
    steps = (x for x in (blocks.steps, blocks.minimum_steps) if x is not None)
    units = [arranged(x, layout.units, layout.pieces) for x in steps]
    codes = arranged(np.ascontiguousarray(blocks.codes).view("<u4"), layout.units, UNIT_WORDS)
    body = joined([*units, _packed_words(layout, codes)], 3)
    spans[..., : layout.header_bytes] = joined(header, 2)
    spans[..., layout.header_bytes :] = body.reshape(*spans.shape[:2], -1)


@dataclass(frozen=True)
class _Piece:
    """Loads some panels. Equal pieces are one constant, so tied weights are stored once."""

    layout: PanelLayout
    sources: tuple[Source, ...]
    names: bytes
    panel_bytes: int

    def __call__(self) -> np.ndarray:
        blocks, width = _read(self.sources, np.frombuffer(self.names, np.int64)), self.layout.width
        panels = np.empty((len(blocks.codes) // width, self.panel_bytes), UINT8)
        batch = max(_BATCH_WEIGHTS // (width * blocks.codes.shape[1]), 1)
        for first in range(0, len(panels), batch):
            rows = blocks.rows(slice(first * width, (first + batch) * width))
            _pack(self.layout, rows, panels[first : first + batch])
        return panels


def packed_panels(
    b: Builder, layout: PanelLayout, sources: tuple[Source, ...], names: np.ndarray, depth: int
) -> Node:
    """Returns the constant [panels, bytes] for the rows that `names` [matrices, columns] lists."""
    names = np.pad(names, [(0, 0), (0, -names.shape[1] % layout.width)], "edge")
    names = names.reshape(-1, layout.width).astype(np.int64)
    size = -(-depth // (layout.units * UNIT)) * layout.span_bytes
    step, pieces = max(_PIECE_WEIGHTS // (layout.width * depth), 1), []
    if any(x.weight and x.weight.is_read_whole for x in sources):
        step = len(names)
    for part in (names[first : first + step] for first in range(0, len(names), step)):
        piece = _Piece(layout, sources, part.tobytes(), size)
        weight = Weight(piece, identity=piece)
        pieces.append(b.emit("constant", data=weight, dtype=UINT8, shape=(len(part), size)))
    return b.concat(pieces, 0)
