"""Builds the report on a model that is compiled to code, for a CPU or a GPU."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from kernweave.backend.emit import Progress
from kernweave.contract.signature import Signature
from kernweave.contract.symbolic import evaluate
from kernweave.driver.options import CompileOptions
from kernweave.driver.pipeline import Compilation
from kernweave.frontends.decoder.file import DecoderFile
from kernweave.kernels.knobs import departures
from kernweave.loopir.indices import THREADS
from kernweave.machine.target import Target, missing_features
from kernweave.plan.program import Program, Region, Step
from kernweave.reports.explain.fusion import Member, describe_fusion, origins_by_label, source_ops
from kernweave.reports.explain.language_model import step_feeds
from kernweave.reports.explain.listings import list_code
from kernweave.reports.explain.measuring import with_times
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
from kernweave.runtime.targets import gpu_here
from kernweave.support.errors import UnsupportedError
from kernweave.tuning.tables.schedules import TableSchedules
from kernweave.workload.workload import Workload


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
    notes = [f"The table's {name} is {change}." for name, change in changes.items()]
    if table and (measured := table.measured(step.group, generated.digest)):
        place = f"Tuned on {measured.cpu}, at a thread count of {measured.threads}."
        return Schedule("table measurement", settings, [place, *notes])
    return Schedule("table hints" if generated.wanted else "default model", settings, notes)


def _kernels(
    program: Program, compilation: Compilation, sizes: Mapping[str, int], code: list[list[int]]
) -> list[Kernel]:
    members = [Member(x.group, x.sources, dict(x.kernel.arguments)) for x in program.steps]
    fusions = describe_fusion(members, lambda node: tensor_type(node.dtype, node.shape, sizes))
    size_of = {**sizes, THREADS.name: compilation.threads}.__getitem__
    kernels: list[Kernel] = []
    first_alike: dict[Hashable, int] = {}
    for step, fusion, listing_numbers in zip(program.steps, fusions, code, strict=True):
        kernels.append(
            Kernel(
                kind=step.kernel.kind,
                fusion=fusion,
                schedule=_schedule(step, compilation.schedules),
                flops=evaluate(step.kernel.flops, size_of),
                bytes=evaluate(step.bytes_touched, size_of),
                tasks=evaluate(step.kernel.tasks, size_of),
                first_alike=first_alike.setdefault(step.kernel.function, len(kernels)),
                code=listing_numbers,
            )
        )
    return kernels


def _memory(program: Program, sizes: Mapping[str, int]) -> Memory:
    tensors = {
        place.where: node
        for step in program.steps
        for (node, _), place in zip(step.kernel.arguments, step.places, strict=True)
        if place.region == Region.ARENA
    }
    names = [f"{x.op} {tensor_type(x.dtype, x.shape, sizes)}" for _, x in sorted(tensors.items())]
    return describe_memory(program.arena, names, sizes, sum(x.size for x in program.weights))


def _feeds(workload: Workload, signature: Signature) -> dict[str, np.ndarray]:
    if isinstance(file := workload.model_file, DecoderFile):
        return step_feeds(workload, file.model.config, signature)
    return workload.feeds([port.spec for port in signature.inputs])


def _why_not_timed(target: Target, options: CpuOptions) -> str | None:
    if target.is_gpu:
        try:
            gpu_here()
        except UnsupportedError:
            return "the machine that made this report has no usable GPU"
    elif missing := missing_features(target.architecture, target.features):
        return f"the machine that made this report lacks {', '.join(missing)}"
    return None if options.measure else "the report was made with --no-measure"


def explain_on_cpu(workload: Workload, options: CpuOptions, progress: Progress) -> Report:
    """Compiles the model and reports on it, with times if this machine can run it."""
    label, model = workload.source.label, workload.model_file
    if model.is_language_model and (workload.fixed or workload.files):
        raise UnsupportedError(f"{label} is a language model; --fixed and --input do not apply")
    shapes = None if model.is_language_model else workload.compile_shapes()
    compilation = Compilation(model, replace(options.compiling, shapes=shapes), progress)
    imported = compilation.convert()
    signature = imported.graph.signature
    feeds = _feeds(workload, signature)
    signature.bind(signature.arrays(feeds))  # bad inputs are reported before the slow work
    program = compilation.plan(imported.graph)
    sizes = program.signature.bind(program.signature.arrays(feeds))
    listings, code = (
        list_code(program, progress) if options.code else ([], [[] for _ in program.steps])
    )
    obstacle = _why_not_timed(compilation.target, options)
    report = Report(
        model=label,
        target=compilation.target.name,
        precision="as declared"
        if workload.source.options.declared_types
        else options.compiling.precision.name,
        worker="GPU" if compilation.target.is_gpu else "thread",
        workers=1 if compilation.target.is_gpu else compilation.threads,
        inputs=input_types(program.signature.inputs, sizes),
        sizes=sizes,
        source_ops=source_ops(model, imported),
        origins=origins_by_label(imported),
        timing=Timing("none", f"No times were measured: {obstacle}."),
        kernels=_kernels(program, compilation, sizes, code),
        phases=[Phase(number, []) for number in range(len(program.steps))],
        loads=[],
        memory=_memory(program, sizes),
        listings=listings,
        table_notes=program.table_notes,
    )
    if obstacle:
        return report
    return with_times(report, compilation.load(program), feeds, options.rounds, progress)
