"""Packs constant matrices, once, into the order in which the register tile reads them.

A matrix is cut into panels of `width` columns, and a panel into steps of `dot` rows. A step holds
each column's `dot` numbers side by side, in the dtype in which they came. Where quantised rows
share scales or zero points in groups, each group's steps follow a header that holds those.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from kernweave.contract.symbolic import Dim, ceil_div, estimate
from kernweave.ir.dtypes import NIBBLES, bits_of
from kernweave.ir.graph import FLOAT32, DType, Node
from kernweave.ir.interpreter import evaluate_boxes
from kernweave.ir.parts import Box, along, boxes_in_order, whole
from kernweave.passes.precision.headroom import Fit, most_spills, split


class SpillTable(NamedTuple):
    """Offsets in bytes of three arrays of 32-bit words. Only the end depends on the spills."""

    sums: int  # of each column's weights in the panels
    starts: int  # for each vector of columns, the number of its first spill
    spills: int  # for each, a vector of weights and then the number of its step
    end: int


@dataclass(frozen=True)
class Packing:
    """The layout of one packed matrix."""

    width: int  # columns in a panel
    groups: int  # of a convolution; each has panels of its own
    lanes: int  # in a vector of the target
    held: DType = FLOAT32  # the dtype in which the micro-kernel takes the numbers
    codes: DType = FLOAT32  # the dtype of the stored numbers
    group: int = 0  # steps after each header; 0 for none
    header: tuple[tuple[str, DType], ...] = ()  # the dtypes of any "zero" and "scale", in order
    fit: Fit | None = None  # only with spills or outliers, whose table then follows the panels

    @staticmethod
    def of(right: Node, width: int, groups: int, lanes: int, held: DType) -> Packing:
        """Returns the layout for a product's right operand, which may be quantised."""
        if right.op != "widen":
            return Packing(width, groups, lanes, held, right.dtype)
        codes, *parts = right.inputs
        header = tuple(zip(right.attrs["parts"], (x.dtype for x in parts), strict=True))
        steps = right.attrs["group"] * held.itemsize // 4
        return Packing(width, groups, lanes, held, codes.dtype, steps, header)

    @property
    def dot(self) -> int:
        """The rows that one lane multiplies at once."""
        return max(4 // self.held.itemsize, 1)

    @property
    def widened(self) -> Packing:
        """The layout of the same panels after they are widened to what registers hold."""
        return replace(self, groups=1, codes=self.held, group=0, header=(), fit=None)

    @property
    def step_bytes(self) -> int:
        return self.width * self.dot * bits_of(self.codes) // 8

    @property
    def header_bytes(self) -> int:
        return self.width * sum(dtype.itemsize for _, dtype in self.header)

    def panel_bytes(self, steps: Dim) -> Dim:
        if not self.group:
            return steps * self.step_bytes
        return ceil_div(steps, self.group) * (self.header_bytes + self.group * self.step_bytes)

    def _panels_size(self, right: Node) -> int:
        *batch, depth, total = map(estimate, right.shape)
        panels = int(np.prod(batch)) * self.groups * -(-total // self.groups // self.width)
        return panels * estimate(self.panel_bytes(-(-depth // self.dot)))

    def spill_table(self, right: Node) -> SpillTable:
        """Returns where the parts of the table of spills lie."""
        assert self.fit
        depth, columns = map(estimate, right.shape)
        count = most_spills(depth, columns, self.lanes, self.fit.spills)
        sums, padded = self._panels_size(right), -(-columns // self.width) * self.width
        starts = sums + 4 * padded
        spills = starts + 4 * (padded // self.lanes + 1)
        return SpillTable(sums, starts, spills, spills + 4 * (self.lanes + 1) * count)

    def size(self, right: Node) -> int:
        """Returns the bytes that the packed matrix takes."""
        return self.spill_table(right).end if self.fit else self._panels_size(right)

    def _with_spills(self, right: Node, codes: np.ndarray, fit: Fit) -> np.ndarray:
        (kept, spills), table = split(codes, fit, self.lanes), self.spill_table(right)
        starts = np.searchsorted(spills.vectors, np.arange((table.spills - table.starts) // 4))
        words = np.ascontiguousarray(spills.weights).view("i4")[..., 0]
        entries = np.column_stack([words, spills.steps.astype("i4")])
        parts = (self._packed(kept), kept.sum(0, "i4"), starts.astype("i4"), entries)
        packed = np.zeros(table.end, np.uint8)
        for (start, end), part in zip(pairwise((0, *table)), parts, strict=True):
            packed[start:end][: part.nbytes] = part.ravel().view(np.uint8)
        return packed

    def _panels(self, matrix: np.ndarray, rows: int) -> np.ndarray:
        """Returns [matrices and groups, panel, row, column], padded with zeros to `rows` rows."""
        *batch, depth, total = matrix.shape
        columns, count = total // self.groups, int(np.prod(batch))
        grouped = np.moveaxis(matrix.reshape(count, depth, self.groups, columns), 2, 1)
        shape = (count, self.groups, -(-columns // self.width), rows, self.width)
        panels = np.zeros(shape, matrix.dtype)
        for panel in range(shape[2]):
            part = grouped[..., panel * self.width : (panel + 1) * self.width]
            panels[:, :, panel, :depth, : part.shape[-1]] = part
        return panels.reshape(count * self.groups, *shape[2:])

    def _nibbles(self, numbers: np.ndarray) -> np.ndarray:
        """Packs 4-bit numbers two to a byte, in the order that is quickest to widen.

        A vector's nibbles lie in a few 32-bit words, so that one shift brings a lane's numbers to
        the bottoms of its `dot` fields. Of n words, lane l uses word l % n.
        """
        words = max(self.lanes * self.dot // 8, 1)
        lanes = (numbers.view(np.uint8) & 15).reshape(-1, self.lanes // words, words, self.dot)
        pairs = np.ascontiguousarray(lanes.transpose(0, 2, 3, 1)).reshape(-1, 2)
        return np.asarray(pairs[:, 0] | pairs[:, 1] << 4)

    def boxes(self, right: Node) -> list[Box]:
        """Cuts a constant into matrices or runs of panels, whose packed bytes follow in order."""
        units = dict.fromkeys(range(right.rank - 2), 1)
        units |= {right.rank - 1: self.width} if self.groups == 1 else {}
        return [whole(right)] if self.fit else boxes_in_order(right, units)

    def apply(self, right: Node, box: Box | None = None) -> np.ndarray:
        """Returns the packed bytes of a constant matrix, or of one of its `boxes`."""
        box, depth = box or whole(right), right.rank - 2
        stored = right.inputs if self.group else [right]
        codes, *parts = evaluate_boxes([(x, along(box, depth, whole(x)[depth])) for x in stored])
        return (
            self._with_spills(right, codes, self.fit) if self.fit else self._packed(codes, *parts)
        )

    def _packed(self, codes: np.ndarray, *parts: np.ndarray) -> np.ndarray:
        blocks = parts[0].shape[-2] if parts else 1
        rows = blocks * self.group * self.dot if parts else codes.shape[-2]
        rows += -rows % self.dot
        panels = self._panels(codes, rows)
        lead = panels.shape[:2]
        if self.dot > 1:
            # One copy for each of the rows is much quicker than one transposed copy of them all.
            steps = panels.reshape(*lead, rows // self.dot, self.dot, self.width)
            panels = np.stack([steps[..., row, :] for row in range(self.dot)], -1)
        body = self._nibbles(panels) if self.codes in NIBBLES else panels
        if not parts:
            return np.ascontiguousarray(body).reshape(-1).view(np.uint8)
        body = np.ascontiguousarray(body).view(np.uint8).reshape(*lead, blocks, -1)
        return np.concatenate([*(self._panels(x, blocks).view(np.uint8) for x in parts), body], -1)
