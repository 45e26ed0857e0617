"""Builds a CPU program's entry points, which the runtime calls.

The steps are a table that one loop walks, so this code does not grow with the graph.
"""

from __future__ import annotations

from typing import NamedTuple

from kernweave.contract import abi
from kernweave.contract.abi import Call, Frame, Job
from kernweave.contract.symbolic import Dim
from kernweave.loopir.function import I64, POINTER, U8, Function, Value
from kernweave.loopir.indices import THREADS, Indices
from kernweave.plan.program import Program, Region

_STEP_WORDS = 4  # the kernel's number, its task count's slot, and its first and end in `places`


class _Tables(NamedTuple):
    """A program's steps as data. A slot is a place in the array that `measure` fills."""

    steps: list[int]  # `_STEP_WORDS` words for each step
    places: list[int]  # a region and a position in it, for each argument of each step
    kernels: list[Function]
    task_counts: list[Dim]
    scratch_slot: int  # the last slot


def _tabulate(program: Program) -> _Tables:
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
    return _Tables(steps, places, list(kernels), list(counts), len(arena.levels) + len(counts))


def _measure(program: Program, task_counts: list[Dim]) -> Function:
    """Builds `measure(frame, values)`, which returns the workspace's size in bytes.

    It fills `values` with the arena's levels, the task counts and one worker's scratch size.
    """
    f = Function("measure", [POINTER, POINTER], I64)
    frame, values = f.parameters
    indices = Indices(f, frame, program.signature.symbols)
    levels: list[Value] = []
    for ends in program.arena.levels:
        height = f.value(0, I64)
        for level, size in ends:
            height = f.max(height, levels[level] + indices.value(size))
        levels.append(height)
    scratch = f.value(0, I64)
    for size in dict.fromkeys(step.kernel.scratch_bytes for step in program.steps):
        scratch = f.max(scratch, indices.value(size))
    for number, value in enumerate([*levels, *map(indices.value, task_counts), scratch]):
        f.store(values.at(number, I64), value)
    f.give(levels[program.arena.top] + scratch * indices.value(THREADS.expr))
    return f


def _workspace_function(measure: Function, value_count: int) -> Function:
    """Builds `workspace(frame)`, which returns the bytes of memory that a call needs."""
    f = Function(abi.WORKSPACE, [POINTER], I64)
    f.give(f.call(measure, *f.parameters, f.local(I64, value_count)))
    return f


def _run_function(program: Program, tables: _Tables, measure: Function) -> Function:
    """Builds `run(call)`, which launches each step in turn as a job on the thread pool.

    It returns 0, or one more than the number of the step that was stopped or failed a check.
    """
    f = Function(abi.RUN, [POINTER], I64)
    (call,) = f.parameters
    frame, values = call.word(Call.FRAME).to(POINTER), f.local(I64, tables.scratch_slot + 1)
    f.call(measure, frame, values)
    arguments = f.local(I64, max((len(step.places) for step in program.steps), default=1))
    job, memory = f.local(I64, len(Job)), call.word(Call.WORKSPACE)
    f.store(job.at(Job.FRAME, I64), frame)
    f.store(job.at(Job.ARGUMENTS, I64), arguments)
    f.store(job.at(Job.SCRATCH, I64), memory.to(POINTER).at(values.word(program.arena.top), U8))
    f.store(job.at(Job.SCRATCH_STRIDE, I64), values.word(tables.scratch_slot))
    f.store(job.at(Job.TRACE, I64), call.word(Call.TRACE))
    steps, places, kernels = f.table(tables.steps), f.table(tables.places), f.table(tables.kernels)
    with f.loop(0, len(program.steps)) as number:
        kernel, count, first, end = (
            steps.word(number * _STEP_WORDS + i) for i in range(_STEP_WORDS)
        )
        with f.loop(first, end) as argument:
            region, position = (places.word(argument * 2 + i) for i in range(2))
            slot = arguments.at(argument - first, I64)
            with f.when(region.eq(Region.PORT)):
                f.store(slot, call.word(position + Call.PORTS))
            with f.when(region.eq(Region.WEIGHTS)):
                f.store(slot, call.word(Call.WEIGHTS) + position)
            with f.when(region.eq(Region.ARENA)):
                f.store(slot, memory + values.word(position))
        f.store(job.at(Job.KERNEL, I64), kernels.word(kernel))
        f.store(job.at(Job.TASKS, I64), values.word(count))
        f.store(job.at(Job.STEP, I64), number)
        f.call(call.word(Call.LAUNCH).to(POINTER), call.word(Call.POOL).to(POINTER), job)
        with f.when(frame.word(Frame.CHECK).ne(0)):
            f.give(number + 1)
    f.give(0)
    return f


def entry_points(program: Program) -> list[Function]:
    """Returns the function that sizes a call's workspace, and the one that runs the program."""
    tables = _tabulate(program)
    measure = _measure(program, tables.task_counts)
    return [
        _workspace_function(measure, tables.scratch_slot + 1),
        _run_function(program, tables, measure),
    ]
