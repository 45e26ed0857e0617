"""Constant matrices, rearranged once into the order in which the product loop reads them."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Packing:
    """[batch..., depth, groups * columns] becomes [batch..., group, panel, depth, width]."""

    width: int
    groups: int

    def shape(self, matrix: tuple[int, ...]) -> tuple[int, ...]:
        *batch, depth, total = matrix
        return (*batch, self.groups, -(-total // self.groups // self.width), depth, self.width)

    def apply(self, matrix: np.ndarray) -> np.ndarray:
        *batch, depth, total = matrix.shape
        columns = total // self.groups
        grouped = np.moveaxis(matrix.reshape(*batch, depth, self.groups, columns), -2, -3)
        packed = np.zeros(self.shape(matrix.shape), matrix.dtype)
        for panel in range(packed.shape[-3]):
            part = grouped[..., panel * self.width : (panel + 1) * self.width]
            packed[..., panel, :, : part.shape[-1]] = part
        return packed
