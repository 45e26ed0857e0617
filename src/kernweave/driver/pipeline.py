"""The stages of a compile, in order.

1. Convert: a frontend turns the model's file into a graph.
2. Split: a graph with control flow or sizes from data is cut into segments.
3. Optimise: the passes rewrite each graph for the target.
4. Plan: the nodes are fused into kernels, which are generated and given their memory.
5. Write: LLVM compiles the kernels, and the code and the weights go into an artifact.
6. Load: the runtime links the artifact into this process.
"""

from __future__ import annotations

import logging
import os
from collections.abc import Sequence
from dataclasses import replace
from typing import BinaryIO, NamedTuple

from kernweave.backend.emit import Progress, no_progress, write_programs
from kernweave.driver.cache import compiled_once
from kernweave.driver.options import CompileOptions, read_table
from kernweave.frontends.akg.file import description_of
from kernweave.frontends.imported import Imported
from kernweave.frontends.model_file import ModelFile
from kernweave.ir.control import is_segmented
from kernweave.ir.graph import Graph
from kernweave.ir.segments import split
from kernweave.kernels.borrowing import Lender
from kernweave.machine.target import Target, resolve_target, target_names
from kernweave.passes.loops.pipeline import optimise_loops
from kernweave.passes.pipeline import optimise
from kernweave.passes.precision.narrowing import can_be_kept, check_kept_layers
from kernweave.passes.precision.rounding import Precision
from kernweave.passes.sensitivity import OutputUses, uses_across_segments
from kernweave.plan.program import Planned, Program, SegmentedProgram, lender_of, plan_program
from kernweave.runtime.base import RuntimeModel
from kernweave.runtime.interrupts import no_lost_interrupts
from kernweave.runtime.loading import model_of
from kernweave.runtime.targets import processor_for
from kernweave.runtime.threads import thread_count
from kernweave.support.errors import ModelError, UnsupportedError, memory_to_compile
from kernweave.support.pinned_file import content_digest
from kernweave.support.printable import printable
from kernweave.tuning.tables.schedules import TableSchedules

AKG_TABLE_VARIABLE = "MS_GRAPH_KERNEL_TILING"


class Build(NamedTuple):
    """What the planner needs to know for one target. An artifact may hold several builds."""

    target: Target
    precision: Precision
    schedules: TableSchedules | None = None
    lender: Lender | None = None  # has kernels that need not be generated again


def plan_graph(graph: Graph, build: Build, progress: Progress = no_progress) -> Planned:
    """Splits, optimises and plans a graph."""
    graph = optimise_loops(graph, build.target)
    if not is_segmented(graph):
        return _plan_one_call(graph, build, progress)
    parts = split(graph)
    segments = parts.segments
    # A CPU's segments share one frame. On a GPU each is a model of its own.
    symbols = None if build.target.is_gpu else list(parts.origins)
    layers = [node for segment in segments for node in segment.nodes if can_be_kept(node)]
    check_kept_layers(layers, build.precision)
    uses_by_segment = uses_across_segments(parts.routine.script(), segments)
    programs: list[Program] = []
    for segment, uses in zip(segments, uses_by_segment, strict=True):
        progress("Optimising", len(programs), len(segments))
        precision = _precision_within(segment, build.precision)
        own = build._replace(precision=precision)
        programs.append(_plan_one_call(segment, own, uses=uses, symbols=symbols))
    used = {x for program in programs for x in program.target.features}
    used |= set(build.target.needed_for(()).features)  # there may be no segment at all
    features = tuple(feature for feature in build.target.features if feature in used)
    return SegmentedProgram(replace(build.target, features=features), parts, programs)


def _with_general(plan: Planned, graph: Graph, build: Build, progress: Progress) -> Planned:
    """Adds the build in which sizes of 1 stretch. If that is refused, the sizes must be equal."""
    build = build._replace(schedules=None, lender=lender_of(plan))
    try:
        return replace(plan, general=plan_graph(graph, build, progress))
    except (ModelError, UnsupportedError):
        return plan


def _plan_one_call(
    graph: Graph,
    build: Build,
    progress: Progress = no_progress,
    uses: OutputUses | None = None,
    symbols: Sequence[str] | None = None,
) -> Program:
    progress("Optimising", 0, 2)
    graph = optimise(graph, build.target, build.precision, uses)
    progress("Optimising", 1, 2)
    program = plan_program(graph, build.target, build.schedules, symbols, build.lender)
    progress("Optimising", 2, 2)
    return program


def _precision_within(segment: Graph, precision: Precision) -> Precision:
    """Drops the `keep_float` patterns that match no layer here, which the passes would refuse."""
    layers = filter(can_be_kept, segment.nodes)
    patterns = {pattern for layer in layers for pattern in precision.patterns_for(layer)}
    return replace(precision, keep_float=tuple(sorted(patterns)))


def check_language_target(name: str) -> None:
    if resolve_target(target_names(name)[0]).is_gpu:
        raise UnsupportedError(f"language models run only on CPUs, not on {name}")


class Compilation:
    """A model with its options. `load` runs every stage, and the other methods run some."""

    def __init__(
        self, model: ModelFile, options: CompileOptions, progress: Progress | None = None
    ) -> None:
        self._description = description_of(model)
        if options.table is None and self._description:
            options = replace(options, table=read_table(os.environ.get(AKG_TABLE_VARIABLE) or None))
        if model.is_language_model:
            check_language_target(options.target)
        self._model, self._options, self.progress = model, options, progress or no_progress
        self.threads = thread_count(options.threads)
        self._builds = [
            Build(target, options.precision, self._schedules_for(target))
            for target in options.targets()
        ]

    def _schedules_for(self, target: Target) -> TableSchedules | None:
        if self._options.table is None:
            return None
        return TableSchedules(
            self._options.table,
            self._description,
            target.name,
            processor_for(target.name),
            self.threads,
            any_processor=self._options.target != "cpu",
        )

    @property
    def _only_build(self) -> Build:
        if len(self._builds) > 1:
            resolve_target(self._options.target)  # This refuses a list of targets.
        return self._builds[0]

    @property
    def target(self) -> Target:
        return self._only_build.target

    @property
    def schedules(self) -> TableSchedules | None:
        return self._only_build.schedules

    def convert(self) -> Imported:
        return self._model.convert(self._options.shapes)

    def plan(self, graph: Graph) -> Program:
        """Optimises and plans a graph that runs in one native call, on a single target."""
        return _plan_one_call(graph, self._only_build, self.progress)

    def plan_builds(self, imported: Imported | None = None) -> list[Planned]:
        """Returns the model's plan for each target. It converts the model unless that is done."""
        imported = imported or self.convert()
        plans = [plan_graph(imported.graph, build, self.progress) for build in self._builds]
        if imported.general is None:
            return plans
        general = imported.general()
        return [
            _with_general(plan, general, build, self.progress)
            for plan, build in zip(plans, self._builds, strict=True)
        ]

    @memory_to_compile
    def load(self, program: Program | None = None) -> RuntimeModel:
        """Loads the model from the cache, compiling it first if it is not there.

        A caller that has already planned the model passes the `program`, to avoid planning twice.
        """
        digest = content_digest(self._model.contents())

        def write(file: BinaryIO) -> None:
            write_programs([program] if program else self.plan_builds(), file, self.progress)
            # Files are checked as they are read, but another thread may have written to an array.
            if content_digest(self._model.contents()) != digest:
                raise ModelError("the model's weights changed while it was compiled; try again")

        with no_lost_interrupts():
            model = model_of(compiled_once(digest, self._options, write), self._options.threads)
        for note in model.table_notes:
            logging.getLogger("kernweave").info("table: %s", printable(note))
        return model
