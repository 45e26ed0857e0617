"""A plan: phases that each exchange data between cores, and then run kernels on every core."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np

from kernweave.fusion.groups import Group
from kernweave.ir.graph import DType, Graph, Node
from kernweave.mesh.grid import Extents, Grid, Points
from kernweave.mesh.machine import Mesh
from kernweave.plan.arena import Arena

NOTHING = -1  # in place of an element, where padding stands


@dataclass(frozen=True, eq=False)
class Tensor:
    name: str
    size: int
    dtype: DType  # as the cores hold it
    node: Node | None = None  # none for partial results

    @property
    def is_constant(self) -> bool:
        return self.node is not None and self.node.static


@dataclass(frozen=True, eq=False)
class Access:
    """The element of a tensor that stands at each point of a space."""

    tensor: Tensor
    extents: Extents
    elements: Callable[[Points], np.ndarray]

    @staticmethod
    def dense(tensor: Tensor, extents: Extents) -> Access:
        """The tensor is laid out as the space is."""
        _, rows, columns, depth = extents
        return Access(
            tensor, extents, lambda p: ((p[0] * rows + p[1]) * columns + p[2]) * depth + p[3]
        )


@dataclass(eq=False)
class Buffer:
    """On each core, the elements of its block, in order."""

    access: Access
    grid: Grid
    is_resident: bool = False  # loaded once, and kept between calls
    is_panels: bool = False  # whether the matrix unit loads it, and so needs its own order
    padded: np.ndarray | None = None  # each core's elements, where a kernel wants more than it has
    offsets: np.ndarray = field(init=False)  # on each core, once memory has been placed

    @property
    def sizes(self) -> np.ndarray:
        """Each core's bytes."""
        return np.asarray(self.grid.sizes(self.access.extents) * self.access.tensor.dtype.itemsize)

    @property
    def room(self) -> np.ndarray:
        if self.padded is None:
            return self.sizes
        return np.asarray(self.padded * self.access.tensor.dtype.itemsize)


@dataclass(frozen=True, eq=False)
class KernelRun:
    name: str
    cycles: np.ndarray  # predicted, for each core; 0 where it does not run


# All that one core computes in a phase, from its coordinates and the blocks in its own memory.
Program: TypeAlias = Callable[[Points, Mapping[Access, np.ndarray]], Sequence[np.ndarray]]


@dataclass(eq=False)
class Phase:
    grid: Grid
    extents: Extents
    fetched: list[Buffer]  # filled by its exchange, unless they are resident
    results: list[Buffer]
    program: Program
    kernels: list[KernelRun]
    kept: list[Buffer] = field(default_factory=list)  # read too, but fetched by an earlier phase
    spare_bytes: int = 0  # that its kernels work in
    # The planner fills in the rest.
    step: int = 0
    received: np.ndarray = field(init=False)  # bytes, for each core
    sent: np.ndarray = field(init=False)
    exchange_cycles: int = 0  # with its barrier. With 0, nothing crosses between cores

    @property
    def core_cycles(self) -> np.ndarray:
        return sum((kernel.cycles for kernel in self.kernels), np.zeros(self.grid.count, np.int64))

    @property
    def compute_cycles(self) -> int:
        return int(self.core_cycles.max())


@dataclass(frozen=True)
class MeshStep:
    """One fused group, which takes one phase or several."""

    group: Group
    sources: tuple[str, ...]
    kind: str
    extents: Extents
    schedule: dict[str, str | int]
    pinned: bool
    flops: int


@dataclass(frozen=True)
class MeshPlan:
    mesh: Mesh
    precision: str
    graph: Graph
    steps: list[MeshStep]
    phases: list[Phase]
    homes: dict[Tensor, Buffer]  # where each tensor is loaded or computed
    arena: Arena  # the same on every core. Resident buffers lie above it
    block_names: list[str]
    resident_bytes: int  # on the fullest core
    max_core_bytes: int

    @property
    def predicted_cycles(self) -> int:
        return sum(phase.exchange_cycles + phase.compute_cycles for phase in self.phases)

    def phases_by_step(self) -> list[list[Phase]]:
        phases: list[list[Phase]] = [[] for _ in self.steps]
        for phase in self.phases:
            phases[phase.step].append(phase)
        return phases
