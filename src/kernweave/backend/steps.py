"""Generated code that runs the steps of one program.

The steps are a table that one loop walks, so this code does not grow with the graph.
"""

from __future__ import annotations

from functools import cache

from kernweave.backend.faults import Faults
from kernweave.contract.abi import STOPPED, Call, Frame, Job
from kernweave.contract.faults import Cause
from kernweave.contract.symbolic import Dim
from kernweave.loopir.function import I64, POINTER, U8, Function, Operand, Value
from kernweave.loopir.indices import THREADS, Indices
from kernweave.plan.program import Program, Region

# A step is its kernel, its task count's slot, and its first and end among the places.
_STEP_WORDS = 4
# The first slots of the array that `StepTable.lay_out` fills. The arena's levels follow them.
_SCRATCH_START, _SCRATCH_STRIDE, _LEVELS = range(3)


@cache
def _run_steps() -> Function:
    """Builds `run_steps(call, ports, arena, slots, steps, count, places, arguments, serial)`.

    It returns 0, or one more than the number of the step that was stopped or failed a check. A
    trace numbers the steps from `serial` on.
    """
    f = Function("run_steps", [*[POINTER] * 5, I64, POINTER, POINTER, I64], I64)
    call, ports, arena, slots, steps, count, places, arguments, serial = f.parameters
    frame, job = call.word(Call.FRAME).to(POINTER), f.local(I64, len(Job))
    scratch, trace = arena.at(slots.word(_SCRATCH_START), U8), call.word(Call.TRACE)
    job.set_word(Job.FRAME, frame)
    job.set_word(Job.ARGUMENTS, arguments)
    job.set_word(Job.SCRATCH, scratch)
    job.set_word(Job.SCRATCH_STRIDE, slots.word(_SCRATCH_STRIDE))
    job.set_word(Job.TRACE, trace)
    with f.loop(0, count) as number:
        kernel, slot, first, end = (steps.word(number * _STEP_WORDS + i) for i in range(4))
        with f.loop(first, end) as argument:
            region, position = (places.word(argument * 2 + i) for i in range(2))
            with f.when(region.eq(Region.PORT)):
                arguments.set_word(argument - first, ports.word(position))
            with f.when(region.eq(Region.WEIGHTS)):
                arguments.set_word(argument - first, call.word(Call.WEIGHTS) + position)
            with f.when(region.eq(Region.LINKED)):
                weights = call.word(Call.WEIGHTS)
                offset = (weights + position).to(POINTER).word(0)
                arguments.set_word(argument - first, weights + offset)
            with f.when(region.eq(Region.ARENA)):
                arguments.set_word(argument - first, arena.at(slots.word(position), U8))
        with f.when(slots.word(slot).eq(1) & trace.eq(0)):  # a lone task needs no pool
            f.call(kernel.to(POINTER), frame, arguments, scratch, 0)
        with f.otherwise():
            job.set_word(Job.KERNEL, kernel)
            job.set_word(Job.TASKS, slots.word(slot))
            job.set_word(Job.STEP, serial + number)
            f.call(call.word(Call.LAUNCH).to(POINTER), call.word(Call.POOL).to(POINTER), job)
        with f.when(f.atomic("load", frame.at(Frame.CHECK, I64)).ne(0)):
            f.give(number + 1)
    f.give(0)
    return f


class StepTable:
    """A program's steps as data. What depends on the sizes lies in numbered slots of an array."""

    def __init__(self, program: Program) -> None:
        self._program, arena = program, program.arena
        self._counts: dict[Dim, int] = {}  # the slot of each count of tasks
        self._steps: list[int | Function] = []
        self._places: list[int] = []  # a region and a position in it, for each argument
        for step in program.steps:
            new_slot = _LEVELS + len(arena.levels) + len(self._counts)
            slot, first = (
                self._counts.setdefault(step.kernel.tasks, new_slot),
                len(self._places) // 2,
            )
            self._steps += [step.kernel.function, slot, first, first + len(step.places)]
            for region, where in step.places:
                position = _LEVELS + arena.starts[where] if region == Region.ARENA else where
                self._places += [region, position]
        self.slot_count = _LEVELS + len(arena.levels) + len(self._counts)
        self.most_arguments = max((len(step.places) for step in program.steps), default=0)

    def lay_out(self, indices: Indices, slots: Value) -> Value:
        """Fills the slots for the frame's sizes. Returns the bytes of the arena and the scratch."""
        f, program = indices.f, self._program
        levels: list[Value] = []
        for ends in program.arena.levels:
            height = f.value(0, I64)
            for level, size in ends:
                height = f.max(height, levels[level] + indices.value(size))
            levels.append(height)
        top, scratch = levels[program.arena.top], f.value(0, I64)
        for size in dict.fromkeys(step.kernel.scratch_bytes for step in program.steps):
            scratch = f.max(scratch, indices.value(size))
        for slot, value in enumerate([top, scratch, *levels, *map(indices.value, self._counts)]):
            slots.set_word(slot, value)
        return top + scratch * indices.value(THREADS.expr)

    def run(
        self,
        indices: Indices,
        faults: Faults,
        memory: tuple[Value, Value, Value, Value],
        serial: Operand = 0,
    ) -> None:
        """Runs the steps. `memory` is the call's record, the ports, the arena and the slots.

        The generated function returns a status if a step is stopped or fails a check.
        """
        f, frame, steps = indices.f, indices.frame, self._program.steps
        tables = (f.table(self._steps), len(steps), f.table(self._places))
        sizes = self._program.long_sizes
        arguments = f.local(I64, len(sizes) + self.most_arguments + 1).at(len(sizes), I64)
        for number, size in enumerate(sizes):
            arguments.set_word(-1 - number, indices.value(size))
        failed = f.call(_run_steps(), *memory, *tables, arguments, serial)
        with f.when(failed.ne(0)):
            for number, step in enumerate(steps, 1):
                for check, (node, limit) in enumerate(step.kernel.checks, 1):
                    with f.when(failed.eq(number) & frame.word(Frame.CHECK).eq(check)):
                        faults.report(
                            frame,
                            Cause.INDEX,
                            *(f"{node.where}: index ", frame.word(Frame.INDEX)),
                            *(" is out of range for an axis of size ", indices.value(limit)),
                        )
            f.give(STOPPED)
