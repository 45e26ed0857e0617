"""Builds the report on a model that is compiled to code, for a CPU or a GPU."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

from kernweave.backend.emit import Progress, with_weights_in
from kernweave.contract.layouts import flattened
from kernweave.contract.symbolic import evaluate
from kernweave.driver.options import CompileOptions
from kernweave.driver.pipeline import Compilation
from kernweave.frontends.decoder.file import DecoderFile
from kernweave.ir.graph import Graph, Node
from kernweave.kernels.knobs import departures
from kernweave.loopir.indices import THREADS
from kernweave.machine.target import Target, missing_features
from kernweave.plan.program import Planned, Program, Region, Step
from kernweave.plan.sharing import WeightStore
from kernweave.reports.explain.fusion import Member, describe_fusion, origins_by_label, source_ops
from kernweave.reports.explain.language_model import step_feeds
from kernweave.reports.explain.listings import list_code
from kernweave.reports.explain.measuring import profiled_calls, with_times
from kernweave.reports.explain.memory import describe_memory
from kernweave.reports.explain.report import (
    Kernel,
    Memory,
    Phase,
    Report,
    Schedule,
    Setting,
    Timing,
    input_types,
    tensor_type,
)
from kernweave.reports.segments import SegmentRuns, Sizes, runs_by_interpreter, runs_in_profile
from kernweave.runtime.targets import gpu_here
from kernweave.support.errors import UnsupportedError
from kernweave.tuning.tables.schedules import TableSchedules
from kernweave.workload.workload import Feeds, Workload


@dataclass(frozen=True)
class CpuOptions:
    compiling: CompileOptions  # without shapes, which the workload gives
    measure: bool  # whether to run the model and time its kernels
    rounds: int | None  # how many calls to time
    code: bool  # whether to list the generated code


def _schedule(step: Step, table: TableSchedules | None) -> Schedule:
    generated = step.generated
    settings = [Setting(n, x.value, x.default, x.options) for n, x in generated.knobs.items()]
    changes = departures(generated.wanted, generated.knobs)
    notes = [f"The table's {name} is {change}." for name, change in changes.items() if table]
    if table and (measured := table.measured(step.group, generated.digest)):
        place = f"Tuned on {measured.cpu}, at a thread count of {measured.threads}."
        return Schedule("table measurement", settings, [place, *notes])
    has_hints = table and table.description and generated.wanted
    return Schedule("table hints" if has_hints else "default model", settings, notes)


def _kernels(
    segments: Sequence[SegmentRuns], compilation: Compilation, code: list[list[int]]
) -> list[Kernel]:
    """A kernel's tensors and tasks are shown at the sizes of its segment's largest run."""
    kernels: list[Kernel] = []
    first_alike: dict[Hashable, int] = {}
    for segment in segments:
        steps, sizes = segment.program.steps, segment.largest_sizes
        members = [Member(x.group, x.sources, dict(x.kernel.arguments)) for x in steps]
        fusions = describe_fusion(members, partial(_type_of, sizes), segment.first_step)
        size_of = {**(sizes or {}), THREADS.name: compilation.threads}.__getitem__
        for step, fusion in zip(steps, fusions, strict=True):
            alike = segment.number, step.kernel.function
            kernels.append(
                Kernel(
                    kind=step.kernel.kind,
                    fusion=fusion,
                    schedule=_schedule(step, compilation.schedules),
                    flops=segment.total(step.kernel.flops),
                    bytes=segment.total(step.bytes_touched),
                    tasks=evaluate(step.kernel.tasks, size_of) if segment.count else 0,
                    first_alike=first_alike.setdefault(alike, len(kernels)),
                    code=code[len(kernels)],
                    segment=segment.number,
                    runs=segment.count,
                )
            )
    return kernels


def _type_of(sizes: Sizes | None, node: Node) -> str:
    return tensor_type(node.dtype, node.shape, sizes)


def _memory(plan: Planned, segments: Sequence[SegmentRuns]) -> Memory:
    """Shows the arena of each segment's largest run. Tensors between segments lie elsewhere."""
    arena_bytes, least, blocks = 0, 0, []
    for segment in segments:
        if (sizes := segment.largest_sizes) is None:
            continue
        tensors = {
            place.where: node
            for step in segment.program.steps
            for (node, _), place in zip(step.kernel.arguments, step.places, strict=True)
            if place.region == Region.ARENA
        }
        names = [f"{x.op} {_type_of(sizes, x)}" for _, x in sorted(tensors.items())]
        own, start = describe_memory(segment.program.arena, names, sizes, 0), segment.first_step
        arena_bytes, least = max(arena_bytes, own.arena_bytes), max(least, own.lower_bound_bytes)
        blocks += [replace(x, first=x.first + start, last=x.last + start) for x in own.blocks]
    with_weights_in(store := WeightStore(), plan)
    return Memory(arena_bytes, least, sum(weight.size for weight, _ in store.placed), blocks)


def _why_not_timed(plan: Planned, target: Target, options: CpuOptions) -> str | None:
    if target.is_gpu:
        try:
            gpu_here()
        except UnsupportedError:
            return "the machine that made this report has no usable GPU"
        if not isinstance(plan, Program):
            return "on a GPU, only `kernweave bench --profile` times a model of several segments"
    elif missing := missing_features(target.architecture, target.features):
        return f"the machine that made this report lacks {', '.join(missing)}"
    return None if options.measure else "the report was made with --no-measure"


class _Explainer:
    """Reports on whichever build of a model it is given. The model is planned only once."""

    def __init__(self, workload: Workload, options: CpuOptions, progress: Progress) -> None:
        self._workload, self._options, self._progress = workload, options, progress
        model = workload.model_file
        shapes = None if model.is_language_model else workload.compile_shapes()
        self._compilation = Compilation(model, replace(options.compiling, shapes=shapes), progress)
        self._target = self._compilation.target  # This refuses a list of targets.
        self.imported = self._compilation.convert()

    @cached_property
    def _whole(self) -> Planned:
        return self._compilation.plan_builds(self.imported)[0]

    def explain(self, graph: Graph, feeds: Feeds) -> Report:
        options, is_general = self._options, graph is not self.imported.graph
        plan = self._whole.general if is_general else self._whole
        if plan is None:
            raise UnsupportedError("the model cannot be compiled for sizes that have to broadcast")
        if obstacle := _why_not_timed(plan, self._target, options):
            report = self._report(plan, feeds, runs_by_interpreter(plan, feeds))
            return replace(report, timing=Timing("none", f"No times were measured: {obstacle}."))
        model = self._compilation.load(self._whole)
        if is_general and model.general:
            model = model.general()
        calls = profiled_calls(model, feeds, options.rounds, self._progress)
        return with_times(self._report(plan, feeds, runs_in_profile(plan, calls[0])), model, calls)

    def _report(self, plan: Planned, feeds: Feeds, segments: Sequence[SegmentRuns]) -> Report:
        workload, compilation, target = self._workload, self._compilation, self._target
        layout = self.imported.graph.input_layout
        sizes = plan.signature.bind(plan.signature.arrays(flattened(feeds, layout)))
        listings, code = (
            list_code(plan, self._progress)
            if self._options.code
            else ([], [[] for _ in plan.steps])
        )
        return Report(
            model=workload.source.label,
            target=target.name,
            precision="as declared"
            if workload.source.options.declared_types
            else self._options.compiling.precision.name,
            worker="GPU" if target.is_gpu else "thread",
            workers=1 if target.is_gpu else compilation.threads,
            inputs=input_types(plan.signature.inputs, sizes),
            sizes=sizes,
            source_ops=source_ops(workload.model_file, self.imported),
            origins=origins_by_label(self.imported),
            timing=Timing("none", ""),
            kernels=_kernels(segments, compilation, code),
            phases=[Phase(number, []) for number in range(len(plan.steps))],
            loads=[],
            memory=_memory(plan, segments),
            listings=listings,
            table_notes=plan.table_notes,
            segments=[segment.summary() for segment in segments],
            is_general=plan is not self._whole,
        )


def explain_on_cpu(workload: Workload, options: CpuOptions, progress: Progress) -> Report:
    """Compiles the model and reports on it, with times if this machine can run it."""
    label, model = workload.source.label, workload.model_file
    if model.is_language_model and (workload.fixed or workload.files):
        raise UnsupportedError(f"{label} is a language model; --fixed and --input do not apply")
    explainer = _Explainer(workload, options, progress)
    if isinstance(model, DecoderFile):
        graph = explainer.imported.graph
        return explainer.explain(graph, step_feeds(workload, model.model.config, graph.signature))
    return workload.on_graph(explainer.imported, explainer.explain)
