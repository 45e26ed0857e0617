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
import warnings
from dataclasses import replace
from typing import BinaryIO, NamedTuple

from kernweave.backend.codegen import Compiler
from kernweave.backend.emit import Progress, no_progress, write_programs
from kernweave.driver.cache import compiled_once
from kernweave.driver.deferring import DEFERRED, FIRST_BUILD
from kernweave.driver.options import CompileOptions, read_table
from kernweave.frontends.akg.file import description_of
from kernweave.frontends.imported import Imported
from kernweave.frontends.model_file import ModelFile
from kernweave.ir.graph import Graph
from kernweave.kernels.borrowing import Lender, Twins
from kernweave.machine.target import Target, resolve_target, target_names
from kernweave.passes.choices import by_default
from kernweave.passes.precision.request import MIXED, Precision
from kernweave.plan.program import HeadStart, Planned, Program, lender_of, plan_program
from kernweave.plan.segments import Segments
from kernweave.runtime.base import RuntimeModel
from kernweave.runtime.interrupts import no_lost_interrupts
from kernweave.runtime.loading import model_of
from kernweave.runtime.shared_weights import Shelf
from kernweave.runtime.targets import processor_for
from kernweave.runtime.threads import thread_count
from kernweave.support.collector import rare_collections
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
    start: HeadStart | None = None


def plan_graph(graph: Graph, build: Build, progress: Progress = no_progress) -> Planned:
    """Splits, optimises and plans a graph."""
    choose = build.schedules.choices if build.schedules else by_default
    segments = Segments(graph, build.target, build.precision, choose)
    return replace(plan_segments(segments, build, progress), edges=graph.edges)


def plan_segments(segments: Segments, build: Build, progress: Progress = no_progress) -> Planned:
    programs, twins = list[Program](), Twins()
    progress("Optimising", 0, stages := 2 * len(segments.graphs) or 1)
    for optimised in segments.optimised():
        progress("Optimising", 2 * len(programs) + 1, stages)
        programs.append(
            plan_program(
                optimised,
                build.target,
                build.schedules,
                segments.symbols,
                build.lender,
                build.start,
                twins,
            )
        )
        progress("Optimising", 2 * len(programs), stages)
    plan = segments.joined(programs)
    if build.schedules and not isinstance(plan, Program):
        kernels = {step.group: step.generated for step in plan.steps}
        return replace(plan, table_notes=build.schedules.account(kernels))
    return plan


def _with_general(plan: Planned, graph: Graph, build: Build, progress: Progress) -> Planned:
    """Adds the build in which sizes of 1 stretch. If that is refused, the sizes must be equal."""
    build = build._replace(lender=lender_of(plan))
    try:
        return replace(plan, general=plan_graph(graph, build, progress))
    except (ModelError, UnsupportedError):
        return plan


def check_language_target(name: str) -> None:
    if resolve_target(target_names(name)[0]).is_gpu:
        raise UnsupportedError(f"language models run only on CPUs, not on {name}")


def _check_choice(precision: Precision, model: ModelFile, targets: list[Target]) -> None:
    """Refuses a choice of formats where none applies, and warns if its error may differ."""
    if model.is_language_model or any(x.is_gpu for x in targets):
        what = "a language model" if model.is_language_model else "a GPU"
        raise UnsupportedError(f"{precision.label}: {what} takes one format for all its layers")
    others = [x.name for x in targets if precision.checked_on not in (None, x.name)]
    if others:
        warnings.warn(
            printable(
                f"{precision.label} was checked on {precision.checked_on}; on {others[0]} its "
                "formats may round differently, so check it there with `kernweave verify`"
            ),
            RuntimeWarning,
            stacklevel=2,
        )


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
        targets = options.targets()
        if options.precision.name == MIXED:
            _check_choice(options.precision, model, targets)
        if model.shares_weights:
            targets = [replace(x, shares_weights=not x.is_gpu) for x in targets]
        self._builds = [Build(x, options.precision, self._schedules_for(x)) for x in targets]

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

    def plan_builds(
        self, imported: Imported | None = None, start: HeadStart | None = None
    ) -> list[Planned]:
        """Returns the model's plan for each target. It converts the model unless that is done."""
        imported = imported or self.convert()
        builds = [build._replace(start=start) for build in self._builds]
        plans = [plan_graph(imported.graph, build, self.progress) for build in builds]
        plans = [replace(plan, state=imported.state) for plan in plans]
        if imported.general is None:
            return plans
        general = imported.general()
        return [
            _with_general(plan, general, build, self.progress)
            for plan, build in zip(plans, builds, strict=True)
        ]

    def write(
        self,
        builds: list[Planned] | None,
        file: BinaryIO,
        shelf: Shelf | None = None,
        may_defer: bool = False,
        uses_cache: bool = False,
    ) -> list[Planned]:
        """Writes the artifact. Without `builds` it plans them, and LLVM works meanwhile."""
        metadata = self._model.metadata()
        described: dict[str, object] = {"metadata": metadata} if metadata else {}
        with rare_collections(), Compiler(uses_cache) as compiler:
            if builds is None:
                convert = self._model.convert_without_general if may_defer else self._model.convert
                imported = convert(self._options.shapes)
                described |= {DEFERRED: True} if imported.is_general_deferred else {}
                builds = self.plan_builds(imported, compiler.start)
            shared = self._model.shared_parts
            write_programs(builds, file, self.progress, shelf, described, compiler, shared)
        return builds

    @memory_to_compile
    def load(self, plan: Planned | None = None, may_defer: bool = False) -> RuntimeModel:
        """Loads the model from the cache, compiling it first if it is not there.

        A caller that has already planned the model passes the `plan`, to avoid planning twice.
        """
        digest = content_digest(self._model.contents())
        may_defer = may_defer and self._model.is_slow_to_compile

        def write(file: BinaryIO, shelf: Shelf | None) -> None:
            self.write([plan] if plan else None, file, shelf, may_defer, uses_cache=True)
            # Files are checked as they are read, but another thread may have written to an array.
            if content_digest(self._model.contents()) != digest:
                raise ModelError("the model's weights changed while it was compiled; try again")

        with no_lost_interrupts():
            shares = all(build.target.shares_weights for build in self._builds)
            shares = shares or bool(self._model.shared_parts)
            artifact = compiled_once(
                digest, self._options, write, shares, *[FIRST_BUILD] * may_defer
            )
            model = model_of(artifact, self._options.threads)
        for note in model.table_notes:
            logging.getLogger("kernweave").info("table: %s", printable(note))
        return model
