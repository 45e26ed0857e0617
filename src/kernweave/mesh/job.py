"""The base class of jobs. A job is one fused group, with the ways to split it over the cores."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

import numpy as np

from kernweave.fusion.description import describe_group
from kernweave.fusion.groups import Group
from kernweave.ir.graph import labels_of
from kernweave.ir.ops.elementwise import REDUCTIONS
from kernweave.ir.registry import OPS, is_elementwise
from kernweave.mesh.formula import Formula, Local
from kernweave.mesh.grid import Extents, Grid
from kernweave.mesh.holding import Holding
from kernweave.mesh.machine import Mesh
from kernweave.mesh.plan import Access, Buffer, KernelRun, Phase

_NAMED_OPS = 4  # the most ops that a kernel's name lists

Sides = Sequence[Any]  # for each axis, an array of block lengths: one for each option or core


@dataclass(frozen=True)
class Choice:
    """One way to run a job."""

    parts: tuple[int, ...]  # the number of blocks along each axis
    grains: tuple[int, ...]  # along each axis, blocks start at multiples of this
    is_swapped: bool  # whether the left operand is the one in panels
    is_resident: bool  # whether each core keeps the constants that it needs


@dataclass(frozen=True)
class Options:
    """A table with a row for each way to run a job: a choice, and what it is estimated to cost.

    The estimates are for the core that has the largest block.
    """

    parts: np.ndarray
    grains: np.ndarray
    is_swapped: np.ndarray
    is_resident: np.ndarray
    cycles: np.ndarray  # without the first exchange, which depends on the job's producers
    fetched: np.ndarray  # bytes in the first exchange, with a column for each of `Job.reads`
    work_bytes: np.ndarray  # needed only while the job runs
    resident_bytes: np.ndarray  # constants, which stay on the core

    def __getitem__(self, rows: Any) -> Options:
        return Options(*(getattr(self, x.name)[rows] for x in fields(self)))

    def choice(self, row: int) -> Choice:
        parts, grains = tuple(self.parts[row].tolist()), tuple(self.grains[row].tolist())
        return Choice(parts, grains, bool(self.is_swapped[row]), bool(self.is_resident[row]))

    @staticmethod
    def joined(tables: Sequence[Options]) -> Options:
        return Options(
            *(np.concatenate([getattr(x, f.name) for x in tables]) for f in fields(Options))
        )


def rounded_up(length: Any, grain: Any) -> Any:
    return -(-length // grain) * grain


def largest_sides(extents: Extents, parts: np.ndarray, grains: Sequence[int]) -> Sides:
    """Returns the sides of the largest block, for each row of `parts`."""
    cuts = zip(extents, parts.T, grains, strict=True)
    return [np.minimum(rounded_up(-(-n // count), grain), n) for n, count, grain in cuts]


def block_bytes(access: Access, sides: Sides, whole: Sequence[int]) -> Any:
    """Returns the bytes that an access touches in a block. The axes in `whole` are not cut."""
    lengths = (n if a in whole or n == 1 else sides[a] for a, n in enumerate(access.extents))
    return math.prod(lengths) * access.tensor.dtype.itemsize + np.zeros_like(sides[0])


def kernel(name: str, cycles: Any) -> KernelRun:
    return KernelRun(name, np.ceil(cycles).astype(np.int64))


class Job(ABC):
    """One fused group, to be split over the cores.

    `finish` is the formula for all of the group but its anchor: the element-wise ops and
    reductions, and the stores of the results.
    """

    kind: str
    extents: Extents
    operands: list[Access]  # the reads that the search tries to find already on the right core
    flops = 0
    pin: tuple[int, ...] | None = None  # the grid that the user asked for

    def __init__(
        self, group: Group, axes: Sequence[Sequence[int]], mesh: Mesh, holding: Holding
    ) -> None:
        self.group, self.mesh, self.holding = group, mesh, holding
        self.finish = Formula(group, axes, holding)
        self.stored = dict(map(self.finish.stored, group.stored))
        nodes = group.nodes
        self.sources = labels_of(nodes)
        working = [x for x in nodes if x.op == "reduce" or (is_elementwise(x) and x.op != "copy")]
        self._ops = [x.attrs["kind"] if x.op == "reduce" else x.op for x in working]
        # The other ops run once for each row, which is too little to count.
        self._ops_per_value = [
            op
            for op, x in zip(self._ops, working, strict=True)
            if x.op == "reduce" or x not in group.per_row
        ]

    @abstractmethod
    def options(self) -> Options:
        """Returns every way to run the job that is worth considering."""

    @abstractmethod
    def grids(self, choice: Choice) -> tuple[Grid, Grid]:
        """Returns the grid on which the job reads its operands, and the grid of its results."""

    @abstractmethod
    def phases(self, choice: Choice) -> list[Phase]:
        """Returns the phases that run the job in the chosen way."""

    @property
    def reads(self) -> list[Access]:
        return list(dict.fromkeys([*self.operands, *self.finish.accesses]))

    @cached_property
    def signature(self) -> Hashable:
        """A key that is equal for equal jobs, so that they are searched and costed once."""
        held = tuple(access.tensor.dtype for access in (*self.reads, *self.stored))
        return describe_group(self.group, {}, ())[0], held, self.pin

    def schedule(self, choice: Choice) -> dict[str, str | int]:
        """Describes a choice for the reports."""
        kept = {"constants": "in place" if choice.is_resident else "spread"}
        has_constants = any(access.tensor.is_constant for access in self.reads)
        return {
            "grid": "x".join(map(str, choice.parts)),
            "tiles": math.prod(choice.parts),
            **({"panels": "left"} if choice.is_swapped else {}),
            **(kept if has_constants else {}),
        }

    def _finishing(self, values: Any) -> dict[str, Any]:
        """Returns the cycles of each kernel that applies `finish` to so many values."""
        mesh, label = self.mesh, self.holding.other.label
        reduces = bool(self.group.axes)
        name = "_".join(list(dict.fromkeys(self._ops))[:_NAMED_OPS])
        simple = mesh.simple_cycles
        if reduces and "sqrt" in self._ops:
            name, simple = "norm", mesh.norm_cycles  # its statistics are float32
        elif reduces:
            name = "softmax" if {"max", "exp"} <= set(self._ops) else f"reduce_{name}"
        per_value = sum(
            mesh.transcendental_cycles if OPS[REDUCTIONS.get(op, op)].is_costly else simple
            for op in self._ops_per_value
        )
        kernels = {f"{name}_{label}": mesh.kernel_cycles(values * per_value)} if per_value else {}
        if any("operand" in node.attrs for node in self.group.stored):
            cast = f"cast_{label}_{self.holding.dense.label}"
            kernels[cast] = mesh.kernel_cycles(values * mesh.simple_cycles)
        size = sum(access.tensor.dtype.itemsize for access in self.stored)
        return kernels or {"copy_u64": mesh.copy_cycles(values * size)}

    def _results(self, local: Local) -> list[np.ndarray]:
        return [value(local) for value in self.stored.values()]

    def _buffers(self, accesses: Sequence[Access], grid: Grid, choice: Choice) -> list[Buffer]:
        return [Buffer(x, grid, choice.is_resident and x.tensor.is_constant) for x in accesses]

    def _options(
        self,
        cut: tuple[np.ndarray, Sequence[int], bool],
        cycles: Any,
        work_bytes: tuple[Any, Any],
        first: dict[Access, Any],
        later: Sequence[tuple[Access, Any]] = (),
    ) -> Options:
        """Returns two options for each grid: with the constants spread, and with them resident.

        `cut` is a choice's `parts` (a row for each grid), `grains` and `is_swapped`. `first` and
        `later` give each access's bytes in the first exchange and in the later ones. `cycles`,
        and the `work_bytes` of the first phase and of the later ones, leave those bytes out.
        """
        parts, grains, is_swapped = cut
        count, mesh = len(parts), self.mesh
        constants = {access.tensor for access in self.reads if access.tensor.is_constant}
        spread = sum(tensor.size * tensor.dtype.itemsize for tensor in constants) / mesh.cores
        zeros, tables = np.zeros(count), []
        for is_resident in (False, True) if constants else (False,):
            resident = [x for x in self.reads if is_resident and x.tensor.is_constant]
            fetched = [zeros + (0 if x in resident else first.get(x, 0)) for x in self.reads]
            fetched_later = sum((size for x, size in later if x not in resident), zeros)
            kept = sum((size for x, size in (*first.items(), *later) if x in resident), zeros)
            most_work = np.maximum(work_bytes[0] + sum(fetched), work_bytes[1] + fetched_later)
            tables.append(
                Options(
                    parts=parts,
                    grains=np.tile(grains, (count, 1)),
                    is_swapped=np.full(count, is_swapped),
                    is_resident=np.full(count, is_resident),
                    cycles=cycles + fetched_later / mesh.exchange_bytes_per_cycle,
                    fetched=np.array(fetched).reshape(-1, count).T,
                    work_bytes=most_work,
                    resident_bytes=kept if is_resident else zeros + spread,
                )
            )
        return Options.joined(tables)
