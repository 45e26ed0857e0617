"""What all kinds of work share: their options for the search, and their element-wise part."""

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
from kernweave.ir.registry import is_elementwise
from kernweave.mesh.formula import Formula, Local
from kernweave.mesh.grid import Extents, Grid
from kernweave.mesh.holding import Holding
from kernweave.mesh.machine import Mesh
from kernweave.mesh.plan import Access, Buffer, KernelRun, Phase

_TRANSCENDENTAL = frozenset(["exp", "log", "erf", "tanh", "sin", "cos", "pow"])
_NAMED_OPS = 4  # the most that a kernel's name lists

Sides = Sequence[Any]  # a block's length along each axis, for each of some options or cores


@dataclass(frozen=True)
class Choice:
    parts: tuple[int, ...]
    grains: tuple[int, ...]
    is_swapped: bool  # whether the left operand is the one in panels
    is_resident: bool  # whether each core keeps the constants that it needs


@dataclass(frozen=True)
class Options:
    """A row for each way to run a job, with estimates from its largest block."""

    parts: np.ndarray
    grains: np.ndarray
    is_swapped: np.ndarray
    is_resident: np.ndarray
    cycles: np.ndarray  # of all but the first exchange
    fetched: np.ndarray  # bytes in that exchange, for each of the job's operands
    work_bytes: np.ndarray
    resident_bytes: np.ndarray

    def __getitem__(self, rows: Any) -> Options:
        return Options(*(getattr(self, x.name)[rows] for x in fields(self)))

    def choice(self, row: int) -> Choice:
        cuts = (tuple(x[row].tolist()) for x in (self.parts, self.grains))
        return Choice(
            next(cuts), next(cuts), bool(self.is_swapped[row]), bool(self.is_resident[row])
        )

    @staticmethod
    def joined(some: Sequence[Options]) -> Options:
        return Options(
            *(np.concatenate([getattr(x, f.name) for x in some]) for f in fields(Options))
        )


def rounded_up(length: Any, grain: Any) -> Any:
    return -(-length // grain) * grain


def largest_sides(extents: Extents, parts: np.ndarray, grains: Sequence[int]) -> Sides:
    cuts = zip(extents, parts.T, grains, strict=True)
    return [np.minimum(rounded_up(-(-n // count), grain), n) for n, count, grain in cuts]


def block_bytes(access: Access, sides: Sides, whole: Sequence[int]) -> Any:
    """The access has all of its own extent along the axes in `whole`."""
    lengths = (n if a in whole or n == 1 else sides[a] for a, n in enumerate(access.extents))
    return math.prod(lengths) * access.tensor.dtype.itemsize + np.zeros_like(sides[0])


def kernel(name: str, cycles: Any) -> KernelRun:
    return KernelRun(name, np.ceil(cycles).astype(np.int64))


class Job(ABC):
    """One fused group. Its `finish` computes and stores all but its matrix products."""

    kind: str
    extents: Extents
    operands: list[Access]  # those that the search tries to find in place
    flops = 0
    pin: tuple[int, ...] | None = None

    def __init__(
        self, group: Group, axes: Sequence[Sequence[int]], mesh: Mesh, holding: Holding
    ) -> None:
        self.group, self.mesh, self.holding = group, mesh, holding
        self.finish = Formula(group, axes, holding)
        self.stored = dict(map(self.finish.stored, group.stored))
        nodes = sorted([*group.members, *group.inlined], key=lambda node: node.serial)
        self.sources = labels_of(nodes)
        is_work = [x for x in nodes if x.op == "reduce" or (is_elementwise(x) and x.op != "copy")]
        self._ops = [x.attrs["kind"] if x.op == "reduce" else x.op for x in is_work]
        self._walking = [
            op
            for op, x in zip(self._ops, is_work, strict=True)
            if x.op == "reduce" or x not in group.per_row
        ]

    @abstractmethod
    def options(self) -> Options: ...

    @abstractmethod
    def grids(self, choice: Choice) -> tuple[Grid, Grid]:
        """Where it reads its operands, and where it leaves its results."""

    @abstractmethod
    def phases(self, choice: Choice) -> list[Phase]: ...

    @property
    def reads(self) -> list[Access]:
        return list(dict.fromkeys([*self.operands, *self.finish.accesses]))

    @cached_property
    def signature(self) -> Hashable:
        """Equal for jobs that are alike, which are then searched and costed once."""
        held = tuple(access.tensor.dtype for access in (*self.reads, *self.stored))
        return describe_group(self.group, {}, ())[0], held, self.pin

    def schedule(self, choice: Choice) -> dict[str, str | int]:
        kept = {"constants": "in place" if choice.is_resident else "spread"}
        has_constants = any(access.tensor.is_constant for access in self.reads)
        return {
            "grid": "x".join(map(str, choice.parts)),
            "tiles": math.prod(choice.parts),
            **({"panels": "left"} if choice.is_swapped else {}),
            **(kept if has_constants else {}),
        }

    def _finishing(self, values: Any) -> dict[str, Any]:
        """The kernels that compute so many values of the domain, and their cycles."""
        mesh, held = self.mesh, self.holding.other.label
        reduces = bool(self.group.axes)
        name = "_".join(list(dict.fromkeys(self._ops))[:_NAMED_OPS])
        simple = mesh.simple_cycles
        if reduces and "sqrt" in self._ops:
            name, simple = "norm", mesh.norm_cycles  # its statistics are float32
        elif reduces:
            name = "softmax" if {"max", "exp"} <= set(self._ops) else f"reduce_{name}"
        each = sum(
            mesh.transcendental_cycles if op in _TRANSCENDENTAL else simple for op in self._walking
        )
        kernels = {f"{name}_{held}": mesh.call_of(values * each)} if each else {}
        if any("operand" in node.attrs for node in self.group.stored):
            cast = f"cast_{held}_{self.holding.dense.label}"
            kernels[cast] = mesh.call_of(values * mesh.simple_cycles)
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
        """Both ways to hold the constants. `first` and `later` give each access's bytes, in the
        first exchange and in the others; `cycles` and each phase's `work_bytes` omit them."""
        (parts, grains, is_swapped), both = cut, []
        count, mesh = len(parts), self.mesh
        constants = {access.tensor for access in self.reads if access.tensor.is_constant}
        spread = sum(tensor.size * tensor.dtype.itemsize for tensor in constants) / mesh.cores
        zeros = np.zeros(count)
        for is_resident in (False, True)[: 1 + bool(constants)]:
            stays = [x for x in self.reads if is_resident and x.tensor.is_constant]
            fetched = [zeros + (0 if x in stays else first.get(x, 0)) for x in self.reads]
            afterwards = sum((size for x, size in later if x not in stays), zeros)
            kept = sum((size for x, size in (*first.items(), *later) if x in stays), zeros)
            both.append(
                Options(
                    parts,
                    np.tile(grains, (count, 1)),
                    np.full(count, is_swapped),
                    np.full(count, is_resident),
                    cycles + afterwards / mesh.exchange_bytes_per_cycle,
                    np.array(fetched).reshape(-1, count).T,
                    np.maximum(work_bytes[0] + sum(fetched), work_bytes[1] + afterwards),
                    kept if is_resident else zeros + spread,
                )
            )
        return Options.joined(both)
