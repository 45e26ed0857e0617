"""A plan for a mesh: a list of phases, each an exchange of data followed by kernels.

The work of a phase is a space of four axes (batch, rows, columns and depth), which a grid cuts into
a block for each core.
"""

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

NOTHING = -1  # the element number of a point that falls on padding


@dataclass(frozen=True, eq=False)
class Tensor:
    """A value that is stored in the cores' memory. Its elements are numbered in row-major order."""

    name: str
    size: int
    dtype: DType  # as the cores hold it
    node: Node | None = None  # None for partial results

    @property
    def is_constant(self) -> bool:
        return self.node is not None and self.node.static


@dataclass(frozen=True, eq=False)
class Access:
    """Maps each point of a space to the element of a tensor that is read or written there."""

    tensor: Tensor
    extents: Extents
    elements: Callable[[Points], np.ndarray]

    @staticmethod
    def dense(tensor: Tensor, extents: Extents) -> Access:
        """Returns the access to a tensor that has the same layout as the space."""
        _, rows, columns, depth = extents
        return Access(
            tensor, extents, lambda p: ((p[0] * rows + p[1]) * columns + p[2]) * depth + p[3]
        )


@dataclass(eq=False)
class Buffer:
    """The memory for one access. Each core holds the elements of its own block, in order."""

    access: Access
    grid: Grid
    is_resident: bool = False  # loaded once, and kept between calls
    is_panels: bool = False  # whether the matrix unit loads it, which needs it rearranged
    padded: np.ndarray | None = None  # each core's count of elements, if a kernel needs padding
    offsets: np.ndarray = field(init=False)  # on each core, once memory has been placed

    @property
    def sizes(self) -> np.ndarray:
        """The bytes of data on each core."""
        return np.asarray(self.grid.sizes(self.access.extents) * self.access.tensor.dtype.itemsize)

    @property
    def room(self) -> np.ndarray:
        """The bytes that each core sets aside, padding included."""
        if self.padded is None:
            return self.sizes
        return np.asarray(self.padded * self.access.tensor.dtype.itemsize)


@dataclass(frozen=True, eq=False)
class KernelRun:
    name: str
    cycles: np.ndarray  # predicted, for each core; 0 where it does not run


# Computes one core's results in a phase, from its points and the blocks in its own memory.
Program: TypeAlias = Callable[[Points, Mapping[Access, np.ndarray]], Sequence[np.ndarray]]


@dataclass(eq=False)
class Phase:
    """One exchange between the cores, and the kernels that every core then runs."""

    grid: Grid
    extents: Extents
    fetched: list[Buffer]  # filled by its exchange, unless they are resident
    results: list[Buffer]
    program: Program
    kernels: list[KernelRun]
    kept: list[Buffer] = field(default_factory=list)  # read too, but fetched by an earlier phase
    spare_bytes: int = 0  # working space for its kernels
    # The planner fills in the rest.
    step: int = 0
    received: np.ndarray = field(init=False)  # bytes, for each core, as is `sent`
    sent: np.ndarray = field(init=False)
    exchange_cycles: int = 0  # barrier included; 0 if nothing moves between cores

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
    pinned: bool  # whether the user chose its grid
    flops: int


@dataclass(frozen=True)
class MeshPlan:
    """A model planned for a mesh: its phases, and the layout of each core's memory."""

    mesh: Mesh
    precision: str
    graph: Graph
    steps: list[MeshStep]
    phases: list[Phase]
    homes: dict[Tensor, Buffer]  # the buffer that each tensor is loaded or computed into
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
