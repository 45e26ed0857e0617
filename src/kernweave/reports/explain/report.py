"""The data behind the page, in one form for every target.

Times are seconds where they were measured, cycles where they are predicted, and otherwise None.
Kernels and phases refer to one another by their places in the report's lists, from 0.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal

from kernweave.contract.signature import Port
from kernweave.contract.symbolic import Shape, evaluate
from kernweave.fusion.groups import Stop
from kernweave.ir.graph import DType
from kernweave.reports.segments import SegmentSummary


@dataclass(frozen=True)
class Op:
    """One primitive op in a kernel."""

    op: str
    result: str  # its dtype and shape
    role: Literal["anchor", "epilogue", "member", "inlined"]
    stored: bool
    sources: tuple[str, ...]


@dataclass(frozen=True)
class Boundary:
    """A tensor that goes through memory to another kernel.

    `joining`, `uniting` and `inlining` are the three ways to fuse. Each holds the name of the
    `Stop` that prevented it.
    """

    tensor: str
    reader: int  # the kernel that reads it
    reader_op: str
    reader_sources: tuple[str, ...]
    joining: str | None  # all three are None for a reader that was added after fusion
    uniting: str | None
    inlining: str | None


@dataclass(frozen=True)
class Fusion:
    """The ops that one kernel fuses, and where its fusion stopped."""

    sources: list[str]
    views: list[str]  # source ops that only fold into the kernel's addresses
    ops: list[Op]
    boundaries: list[Boundary]
    is_partial: bool  # whether the next kernel goes on with the same ops


@dataclass(frozen=True)
class Setting:
    """One knob of a schedule."""

    name: str
    value: int | str
    default: int | None = None
    options: tuple[int, ...] = ()


@dataclass(frozen=True)
class Schedule:
    origin: Literal["default model", "table measurement", "table hints", "pinned", "searched"]
    settings: list[Setting]
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Kernel:
    kind: str
    fusion: Fusion
    schedule: Schedule
    flops: int
    bytes: int  # touched in memory; on a mesh, received in exchanges
    tasks: int  # on a mesh, the number of busy cores
    first_alike: int  # the first kernel that runs the same code on as much data
    code: list[int]  # places among the listings
    time: float | None = None
    idle: float | None = None  # the part of `time` in which the average worker computed nothing
    segment: int = 0
    runs: int = 1  # in one call; the FLOPs, bytes and times are summed over them


@dataclass(frozen=True)
class Stage:
    """One of the two parts of a phase: its exchange or its computing."""

    kind: Literal["compute", "exchange"]
    label: str
    time: float
    loads: int  # a place among the report's loads
    full_load: int  # the load of a worker that is busy throughout


@dataclass(frozen=True)
class Phase:
    kernel: int
    stages: list[Stage]


@dataclass(frozen=True)
class Block:
    """The part of the arena that holds one tensor."""

    name: str
    offset: int
    bytes: int
    first: int  # the phases in which it is live, inclusive
    last: int


@dataclass(frozen=True)
class Memory:
    arena_bytes: int
    lower_bound_bytes: int
    constant_bytes: int
    blocks: list[Block]
    limit_bytes: int | None = None  # on a mesh, the memory of one core


@dataclass(frozen=True)
class Timing:
    basis: Literal["measured", "predicted", "none"]
    note: str
    total: float | None = None
    peak_flops: float | None = None  # per second or per cycle, as is `peak_bytes`
    peak_bytes: float | None = None


@dataclass(frozen=True)
class Listing:
    name: str
    text: str


@dataclass(frozen=True)
class Report:
    model: str
    target: str
    precision: str
    worker: Literal["thread", "tile", "GPU"]  # the page calls a mesh's core a tile
    workers: int
    inputs: dict[str, str]
    sizes: Mapping[str, int]
    source_ops: list[str]
    origins: dict[str, tuple[str, str]]  # the kind and the name behind each source's label
    timing: Timing
    kernels: list[Kernel]
    phases: list[Phase]
    # A number for each worker: nanoseconds, cycles, or in an exchange bytes.
    loads: list[tuple[int, ...]]
    memory: Memory
    listings: list[Listing]
    table_notes: Sequence[str] = ()
    segments: Sequence[SegmentSummary] = ()
    is_general: bool = False  # whether this is the build in which sizes of 1 broadcast

    def to_json(self) -> dict[str, Any]:
        """Returns the report without the listings' text, and with the meaning of each stop."""
        return asdict(replace(self, listings=[])) | {
            "listings": [listing.name for listing in self.listings],
            "stops": {stop.name: stop.value for stop in Stop},
        }


def tensor_type(dtype: DType, shape: Shape, sizes: Mapping[str, int] | None) -> str:
    """Without `sizes`, the shape is shown as its formulas."""
    shown = shape if sizes is None else [evaluate(size, sizes.__getitem__) for size in shape]
    return f"{dtype}[{', '.join(map(str, shown))}]"


def input_types(inputs: Sequence[Port], sizes: Mapping[str, int]) -> dict[str, str]:
    return {port.name: tensor_type(port.dtype, port.shape, sizes) for port in inputs}
