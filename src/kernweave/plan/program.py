"""Turns an optimised graph into a program: kernels in order, with a place for each argument."""

from __future__ import annotations

import enum
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple, Protocol, TypeAlias

import numpy as np

from kernweave.contract.edges import EdgeData
from kernweave.contract.signature import Signature
from kernweave.contract.symbolic import Dim, estimate, total
from kernweave.fusion.fuser import fuse
from kernweave.fusion.groups import Group
from kernweave.ir.graph import Graph, Node, labels_of
from kernweave.ir.indexing import base_of
from kernweave.ir.interpreter import check_stored, evaluate_boxes
from kernweave.ir.ops.products import ends_within_a_word
from kernweave.ir.parts import Box, flat_parts, whole
from kernweave.ir.registry import op_of
from kernweave.ir.segments import Split
from kernweave.kernels.borrowing import Lender, Twins
from kernweave.kernels.emitter import Context, Kernel, aligned
from kernweave.kernels.knobs import Schedule
from kernweave.kernels.library import Generated, KernelLibrary, Scheduler
from kernweave.kernels.packing import Packing
from kernweave.loopir.function import Function
from kernweave.machine.target import Target
from kernweave.plan.arena import Arena, Block, plan_arena
from kernweave.plan.strides import choose_strides
from kernweave.plan.updates import place_updates
from kernweave.support.errors import UnsupportedError, memory_to

# Is shown each kernel's function as soon as that is generated, so that its compile can begin.
HeadStart: TypeAlias = Callable[[Function, Target], None]


class Region(enum.IntEnum):
    """The kind of memory that holds an argument. It says what `Place.where` counts."""

    PORT = 0  # numbered through the inputs and then the outputs
    WEIGHTS = 1  # by offset
    ARENA = 2  # by block
    LINKED = 3  # by the offset of a word among the weights, which holds the weight's own offset


class Place(NamedTuple):
    region: Region
    where: int


@dataclass(frozen=True)
class Step:
    """One run of a kernel. `sources` are the labels of the model nodes that it computes."""

    kernel: Kernel
    places: list[Place]
    sources: tuple[str, ...]
    bytes_touched: Dim
    group: Group
    generated: Generated


@dataclass(frozen=True)
class StoredWeight:
    """A constant in the form in which the artifact holds it."""

    node: Node
    packing: Packing | None

    @property
    def size(self) -> int:
        if self.packing:
            return self.packing.size(self.node)
        return estimate(self.node.size) * self.node.dtype.itemsize

    def _made(self, node: Node, box: Box) -> np.ndarray:
        owner, packing = self.node.where or "the model", self.packing
        with memory_to(f"pack the weights {self.node} of {owner}", UnsupportedError):
            made = packing.apply(node, box) if packing else evaluate_boxes([(node, box)])[0]
            return np.ascontiguousarray(made)

    def array(self) -> np.ndarray:
        if not self.packing:
            check_stored(self.node)
        return self._made(self.node, whole(self.node))

    def pieces(self) -> list[Callable[[], np.ndarray]]:
        """Returns functions that make the bytes of `array`, each a small run of them, in order."""
        if self.packing:
            return [partial(self._made, self.node, box) for box in self.packing.boxes(self.node)]
        check_stored(self.node)
        return [partial(self._made, *part) for part in flat_parts(self.node)]


@dataclass(frozen=True)
class Program:
    """All that the back end needs for one native call."""

    target: Target
    signature: Signature
    steps: list[Step]
    arena: Arena
    weights: dict[StoredWeight, int]  # offsets, in the order of first use
    long_sizes: Sequence[Dim]  # which the kernels read rather than compute
    table_notes: Sequence[str] = ()  # what a tuning table gave, and why anything was left
    general: Planned | None = None  # for the calls in which an open size of 1 has to broadcast
    state: Mapping[str, str] = field(default_factory=dict)  # as in `Imported`
    edges: EdgeData | None = None

    @property
    def segments(self) -> list[Program]:
        return [self]

    def with_weights_at(self, offsets: Mapping[int, int], links: Container[int] = ()) -> Program:
        """Returns the program with each weight read from a new offset, given by its old one.

        The new offsets that are in `links` hold links to their weights.
        """

        def moved(place: Place) -> Place:
            if place.region != Region.WEIGHTS:
                return place
            offset = offsets[place.where]
            return Place(Region.LINKED if offset in links else Region.WEIGHTS, offset)

        steps = [replace(step, places=list(map(moved, step.places))) for step in self.steps]
        return replace(self, steps=steps)


@dataclass(frozen=True)
class SegmentedProgram:
    """A program for each segment of a model, with the routine that joins them."""

    target: Target
    split: Split
    segments: list[Program]
    table_notes: Sequence[str] = ()
    general: Planned | None = None
    state: Mapping[str, str] = field(default_factory=dict)
    edges: EdgeData | None = None

    @property
    def signature(self) -> Signature:
        return self.split.signature

    @property
    def steps(self) -> list[Step]:
        """The steps of all the segments, in the order in which a profile numbers them."""
        return [step for segment in self.segments for step in segment.steps]


Planned: TypeAlias = Program | SegmentedProgram


def is_scripted(split: Split, target: Target) -> bool:
    """Tells whether Python joins the segments by running a script, in place of compiled code."""
    return target.is_gpu or split.has_text_steps


def lender_of(planned: Planned) -> Lender:
    return Lender({step.group: step.generated.original for step in planned.steps})


class Planner:
    """Fuses an optimised graph once, and then plans it for any number of schedules."""

    def __init__(
        self,
        graph: Graph,
        target: Target,
        symbols: Sequence[str] | None = None,
        lender: Lender | None = None,
        twins: Twins | None = None,
    ) -> None:
        """`symbols` are those of the call's frame, if it has more than the graph's own."""
        self._signature, groups = graph.signature, fuse(graph)
        anchors = [group.anchor for group in groups if group.anchor]
        multiplying = (x for x in anchors if op_of(x).is_product or x.op == "attention")
        operands = {x.inputs[0].dtype for x in multiplying}
        if any(op_of(x).picks_integer_kernel(x) for x in anchors):
            operands |= {kernel.left for kernel in target.micro_kernels if kernel.is_integer}
        self._target = target = target.needed_for(operands)
        self._strides = {} if target.is_gpu else choose_strides(graph, groups)
        homes, copies = place_updates(graph, groups)
        self.groups = [*groups, *copies]
        numbered = enumerate([*graph.inputs.values(), *graph.outputs.values()])
        self._ports = {x: n for n, x in numbered if x.op in ("input", "copy")}  # no placeholders
        self._ports |= {new: self._ports[old] for new, old in homes.items()}
        symbols = self._signature.symbols if symbols is None else symbols
        self._context = Context(target, symbols, self._strides, {}, frozenset(homes))
        self._library = KernelLibrary(self._context, None, twins)
        self._borrowing = lender and KernelLibrary(self._context, lender, twins)

    def _kernels_for(self, group: Group, scheduler: Scheduler | None) -> Generated:
        """Takes the lender's kernels, unless the group has a schedule of its own."""
        if self._borrowing:
            borrowed = self._borrowing.kernels_for(group)
            if not (scheduler and scheduler(group, borrowed.digest)):
                return borrowed
        return self._library.kernels_for(group, scheduler)

    def plan(self, scheduler: Scheduler | None = None, start: HeadStart | None = None) -> Program:
        weights: dict[StoredWeight, int] = {}
        blocks: list[Block] = []
        block_of: dict[Node, int] = {}
        steps: list[Step] = []
        weight_bytes = 0
        anchors = (group.anchor for group in self.groups if group.anchor)
        overread = {base_of(x.inputs[0]) for x in anchors if ends_within_a_word(x)}

        def place(node: Node, packing: Packing | None) -> Place:
            nonlocal weight_bytes
            if node in self._ports:
                return Place(Region.PORT, self._ports[node])
            if node.static:
                weight = StoredWeight(node, packing)
                if weight not in weights:
                    weights[weight] = weight_bytes
                    weight_bytes += estimate(aligned(weight.size))
                return Place(Region.WEIGHTS, weights[weight])
            if node not in block_of:
                strides = self._strides.get(node)
                elements = node.shape[0] * strides[0] if strides else node.size
                block_of[node] = len(blocks)
                size = elements * node.dtype.itemsize + 3 * (node in overread)
                blocks.append(Block(aligned(size), len(steps), 0))
            blocks[block_of[node]] = replace(blocks[block_of[node]], last=len(steps))
            return Place(Region.ARENA, block_of[node])

        for group in self.groups:
            generated = self._kernels_for(group, scheduler)
            nodes = group.nodes
            sources = labels_of(nodes)
            read = {x: n for node in nodes for x, n in op_of(node).touches(node).items()}
            for kernel in generated.kernels:
                if start:
                    start(kernel.function, self._target)
                touched = kernel.is_used * total(
                    packing.size(x) if packing else read.get(x, x.size) * x.dtype.itemsize
                    for x, packing in kernel.arguments
                )
                places = [place(*item) for item in kernel.arguments]
                steps.append(Step(kernel, places, sources, touched, group, generated))
        long_sizes = [call.expr for call in self._context.long_sizes]
        return Program(
            self._target, self._signature, steps, plan_arena(blocks), weights, long_sizes
        )


class ScheduleTable(Protocol):
    """What the planner asks of a tuning table."""

    def schedule(self, groups: Sequence[Group], group: Group, digest: str) -> Schedule:
        """Returns the knobs to override for one of the groups."""

    def account(self, kernels: Mapping[Group, Generated]) -> list[str]:
        """Returns notes on what was taken from the table, and on why anything was not."""


def plan_program(
    graph: Graph,
    target: Target,
    table: ScheduleTable | None = None,
    symbols: Sequence[str] | None = None,
    lender: Lender | None = None,
    start: HeadStart | None = None,
    twins: Twins | None = None,
) -> Program:
    planner = Planner(graph, target, symbols, lender, twins)
    if table is None:
        return planner.plan(start=start)
    program = planner.plan(partial(table.schedule, planner.groups), start)
    notes = table.account({step.group: step.generated for step in program.steps})
    return replace(program, table_notes=notes)
