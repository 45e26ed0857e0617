"""A program's entry points. The steps are a table, so the code does not grow with the graph."""

from __future__ import annotations

from kernweave.contract import abi
from kernweave.contract.abi import Call, Frame, Job
from kernweave.contract.symbolic import Dim
from kernweave.loopir.function import I64, POINTER, U8, Function, Value
from kernweave.loopir.indices import THREADS, Indices
from kernweave.plan.program import Program, Region

_STEP_WORDS = 4  # kernel, task count, and its range of the argument table


def _word(record: Value, number: Value | int) -> Value:
    return record.function.load(record.at(number, I64), I64)


def _measure(program: Program, task_counts: list[Dim]) -> Function:
    """Fills in the arena's levels, the task counts, and one worker's scratch size."""
    f = Function("measure", [POINTER, POINTER], I64)
    frame, values = f.parameters
    ix = Indices(f, frame, program.signature.symbols)
    levels: list[Value] = []
    for ends in program.arena.levels:
        height = f.value(0, I64)
        for level, size in ends:
            height = f.max(height, levels[level] + ix.value(size))
        levels.append(height)
    scratch = f.value(0, I64)
    for size in dict.fromkeys(step.kernel.scratch_bytes for step in program.steps):
        scratch = f.max(scratch, ix.value(size))
    for number, value in enumerate([*levels, *map(ix.value, task_counts), scratch]):
        f.store(values.at(number, I64), value)
    f.give(levels[program.arena.top] + scratch * ix.value(THREADS.expr))
    return f


def entry_points(program: Program) -> list[Function]:
    arena = program.arena
    kernels: dict[Function, int] = {}
    counts: dict[Dim, int] = {}
    steps: list[int] = []
    places: list[int] = []
    for step in program.steps:
        steps.append(kernels.setdefault(step.kernel.function, len(kernels)))
        steps.append(len(arena.levels) + counts.setdefault(step.kernel.tasks, len(counts)))
        steps += [len(places) // 2, len(places) // 2 + len(step.places)]
        for region, where in step.places:
            places += [region, arena.starts[where] if region == Region.ARENA else where]
    measure, scratch_slot = _measure(program, list(counts)), len(arena.levels) + len(counts)

    workspace = Function(abi.WORKSPACE, [POINTER], I64)
    workspace.give(
        workspace.call(measure, *workspace.parameters, workspace.local(I64, scratch_slot + 1))
    )

    f = Function(abi.RUN, [POINTER], I64)
    (call,) = f.parameters
    frame, values = _word(call, Call.FRAME).to(POINTER), f.local(I64, scratch_slot + 1)
    f.call(measure, frame, values)
    arguments = f.local(I64, max((len(step.places) for step in program.steps), default=1))
    job, memory = f.local(I64, len(Job)), _word(call, Call.WORKSPACE)
    f.store(job.at(Job.FRAME, I64), frame)
    f.store(job.at(Job.ARGUMENTS, I64), arguments)
    f.store(job.at(Job.SCRATCH, I64), memory.to(POINTER).at(_word(values, arena.top), U8))
    f.store(job.at(Job.SCRATCH_STRIDE, I64), _word(values, scratch_slot))
    f.store(job.at(Job.TRACE, I64), _word(call, Call.TRACE))
    step_table, place_table, kernel_table = f.table(steps), f.table(places), f.table(list(kernels))
    with f.loop(0, len(program.steps)) as number:
        kernel, count, first, end = (
            _word(step_table, number * _STEP_WORDS + i) for i in range(_STEP_WORDS)
        )
        with f.loop(first, end) as argument:
            kind, position = (_word(place_table, argument * 2 + i) for i in range(2))
            slot = arguments.at(argument - first, I64)
            with f.when(kind.eq(Region.PORT)):
                f.store(slot, _word(call, position + Call.PORTS))
            with f.when(kind.eq(Region.WEIGHTS)):
                f.store(slot, _word(call, Call.WEIGHTS) + position)
            with f.when(kind.eq(Region.ARENA)):
                f.store(slot, memory + _word(values, position))
        f.store(job.at(Job.KERNEL, I64), _word(kernel_table, kernel))
        f.store(job.at(Job.TASKS, I64), _word(values, count))
        f.store(job.at(Job.STEP, I64), number)
        f.call(_word(call, Call.LAUNCH).to(POINTER), _word(call, Call.POOL).to(POINTER), job)
        with f.when(_word(frame, Frame.CHECK).ne(0)):
            f.give(number + 1)
    f.give(0)
    return [workspace, f]
