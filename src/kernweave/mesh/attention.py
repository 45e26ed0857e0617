"""Attention on one grid of heads x queries x keys, so that no score ever leaves its core.

Each core takes the softmax over its own keys. The cores' results are then merged, using each row's
largest score (its peak) and the sum of its weights.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from kernweave.contract.symbolic import estimate
from kernweave.fusion.groups import Group
from kernweave.ir.graph import FLOAT32
from kernweave.ir.indexing import generic_index
from kernweave.ir.ops.attention import apply_steps
from kernweave.ir.ops.elementwise import ELEMENTWISE
from kernweave.mesh.formula import Formula, Local
from kernweave.mesh.grid import COLUMNS, DEPTH, ROWS
from kernweave.mesh.holding import Holding
from kernweave.mesh.job import Choice, Options, Sides, kernel, rounded_up
from kernweave.mesh.machine import Mesh
from kernweave.mesh.plan import Access, KernelRun
from kernweave.mesh.product import gemm_kernels
from kernweave.mesh.split_job import SplitJob
from kernweave.support.splitting import even_blocks, useful_grids

_SOFTMAX_STEPS = 4  # simple operations on each score, besides the exponential


class AttentionJob(SplitJob):
    """Fused attention. The columns are the features, which stay whole; the depth is the keys."""

    kind = "attention"
    merge_name = "attention_merge"
    whole_axes = (COLUMNS,)
    row_statistics = 2  # the peak and the sum of the weights

    def __init__(self, group: Group, mesh: Mesh, holding: Holding) -> None:
        assert group.anchor is not None
        (q, k), self._attrs = group.anchor.inputs[:2], group.anchor.attrs
        *heads, query, feature = generic_index(group.domain)
        axes = [range(len(heads)), [len(heads)], [len(heads) + 1]]
        super().__init__(group, axes, mesh, holding)
        self.extents = (*self.finish.extents[:DEPTH], estimate(k.shape[-2]))
        self._width, self._format = estimate(q.shape[-1]), holding.other
        scores = math.prod(self.extents) // self.extents[COLUMNS]
        self.flops = 2 * scores * (self._width + self.extents[COLUMNS])
        self._terms, self._by_operand = [], []
        for number, operand in enumerate(group.anchor.inputs):
            formula = Formula(group, axes, holding)
            key, channel = formula.along(DEPTH, k.shape[-2]), formula.along(COLUMNS, self._width)
            # The last two indices of q, k and v, and of any further operand, such as a mask.
            indices = [(query, channel), (key, channel), (key, feature), (key, query)]
            self._terms.append(formula.read(operand, (*heads, *indices[min(number, 3)])))
            self._by_operand.append(formula.accesses)
        self.operands = [access for accesses in self._by_operand for access in accesses]

    def options(self) -> Options:
        grains = (1, self._format.row_multiple, self.extents[COLUMNS], self.mesh.panel_columns)
        return self._estimated(useful_grids(self.extents, grains, self.mesh.cores), grains, False)

    def _in_panels(self, is_swapped: bool) -> list[Access]:
        return self._by_operand[1] + self._by_operand[2]

    def _padded(self, sides: Sides, is_swapped: bool) -> dict[Access, Any]:
        (batch, rows, features, keys), panel_columns = sides, self.mesh.panel_columns
        width = rounded_up(self._width, self._format.panel_depth)
        padded_keys = rounded_up(keys, self._format.panel_depth)
        sizes = [
            rows * width,
            rounded_up(keys, panel_columns) * width,
            padded_keys * rounded_up(features, panel_columns),
        ]
        return {
            x: batch * n
            for accesses, n in zip(self._by_operand, sizes, strict=False)
            for x in accesses
        }

    def _spare_bytes(self, sides: Sides) -> Any:
        batch, rows, features, keys = sides
        return batch * rows * (keys + features) * self._format.dtype.itemsize

    def _softmax_cycles(self, sides: Sides) -> Any:
        mesh, steps = self.mesh, _SOFTMAX_STEPS + 1 + len(self._attrs["steps"])
        per_score = mesh.transcendental_cycles + steps * mesh.simple_cycles
        return mesh.kernel_cycles(sides[0] * sides[ROWS] * sides[DEPTH] * per_score)

    def _products(self, sides: Sides) -> list[Sides]:
        """Returns the sides of the two matmuls: queries by keys, and weights by values."""
        batch, rows, features, keys = sides
        return [(batch, rows, keys, np.full_like(keys, self._width)), (batch, rows, features, keys)]

    def _main_cycles(self, sides: Sides, is_swapped: bool) -> Any:
        gemms = (x[0] * self.mesh.gemm_cycles(self._format, *x[1:]) for x in self._products(sides))
        return sum(gemms) + self._softmax_cycles(sides)

    def _main_kernels(self, sides: Sides, choice: Choice) -> list[KernelRun]:
        blocks = even_blocks(self.extents[ROWS], choice.parts[ROWS], choice.grains[ROWS])
        scores, sums = (
            gemm_kernels(self.mesh, self._format, product, [size for size, _ in blocks])
            for product in self._products(sides)
        )
        softmax = kernel(f"attention_softmax_{self._format.label}", self._softmax_cycles(sides))
        return [*scores, softmax, *sums]

    def _partial(self, local: Local) -> list[np.ndarray]:
        (batch, rows, features, keys), held = (x.size for x in local.points), self._format.dtype
        q, k, v, *extras = (term(local) for term in self._terms)
        q = np.broadcast_to(q, (batch, rows, self._width, 1))[..., 0]
        k = np.broadcast_to(k, (batch, 1, self._width, keys))[:, 0]
        v = np.broadcast_to(v, (batch, 1, features, keys))[:, 0]
        scores = (q @ k * self._attrs["scale"]).astype(held).astype(FLOAT32)[:, :, None]
        scores = apply_steps(
            self._attrs["steps"], scores, extras, lambda op, *x: ELEMENTWISE[op].reference(*x)
        )
        peaks = scores.max(DEPTH, keepdims=True)
        weights = np.exp(scores - np.where(peaks == -np.inf, 0, peaks))
        totals = weights.sum(DEPTH, keepdims=True)
        weights = (weights / np.where(totals == 0, 1, totals)).astype(held).astype(FLOAT32)
        return [(weights[:, :, 0] @ v.swapaxes(1, 2)).astype(held)[..., None], peaks, totals]

    def _merged(self, partials: Sequence[np.ndarray]) -> np.ndarray:
        means, peaks, totals = partials
        shares = np.exp(peaks - peaks.max(DEPTH, keepdims=True)) * totals
        shares /= shares.sum(DEPTH, keepdims=True)
        result = (means * shares).sum(DEPTH, FLOAT32, keepdims=True)
        is_nan_row = np.isnan(shares).any(DEPTH, keepdims=True) & self._attrs["zero_nan"]
        return np.where(is_nan_row, 0, result)
