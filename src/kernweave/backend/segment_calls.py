"""Generated code that runs one segment of a routine: it checks sizes, finds memory and steps."""

from __future__ import annotations

from enum import IntEnum

from kernweave.backend.faults import Faults, Shown
from kernweave.backend.heap import allocate, data_of, outcome_of, release
from kernweave.backend.sizing import ChangingSizes, SizeChecks, bytes_of
from kernweave.backend.steps import StepTable
from kernweave.contract.abi import NO_BUDGET, OVER_BUDGET, Call, Frame, Log, Outcome, RoutineCall
from kernweave.contract.faults import Cause
from kernweave.contract.symbolic import estimate
from kernweave.loopir.function import I64, POINTER, Function, Operand, Value
from kernweave.plan.program import Program

# What it costs to run a segment or to take a turn, beside the bytes and operations of any kernels.
_OVERHEAD = 1000


class Result(IntEnum):
    """Where one result of a segment lies. The caller may offer memory, with no block."""

    DATA = 0
    ROOM = 1  # the bytes that are on offer
    BLOCK = 2


def spend(call: Value, work: Operand) -> None:
    """Counts work that is about to be done. Over the call's budget, the function returns.

    The count stops at `NO_BUDGET`, so a call without a budget never exceeds it.
    """
    f, outcome = call.function, outcome_of(call)
    before = outcome.word(Outcome.WORK)
    spent = before + f.min(f.value(work, I64) + _OVERHEAD, NO_BUDGET - before)
    outcome.set_word(Outcome.WORK, spent)
    with f.when(spent > call.word(RoutineCall.BUDGET)):
        f.give(OVER_BUDGET)


def _log_run(call: Value, number: int, steps: int, symbols: int) -> Value:
    """Records the segment's number and its sizes if the call is profiled.

    Returns how many steps have run before, which numbers this run's steps in the trace.
    """
    f, log, serial = (
        call.function,
        call.word(RoutineCall.LOG).to(POINTER),
        call.function.variable(0),
    )
    with f.when(log.ne(0)):
        serial.set(log.word(Log.STEPS))
        log.set_word(Log.STEPS, serial.get() + steps)
        log.set_word(Log.COUNT, (count := log.word(Log.COUNT)) + 1)
        with f.when(count < log.word(Log.CAPACITY)):
            entry = log.at(count * (1 + symbols) + Log.ENTRIES, I64)
            entry.set_word(0, number)
            sizes = call.word(Call.FRAME).to(POINTER).at(Frame.SYMBOLS, I64)
            f.call("memcpy", entry.at(1, I64), sizes, 8 * symbols, returns=POINTER)
    return serial.get()


def _largest_step(program: Program) -> str:
    named = (step for step in program.steps if step.sources)
    largest = max(named, key=lambda step: estimate(step.bytes_touched), default=None)
    return f"; the largest step ends at {largest.sources[-1]}" if largest else ""


def segment_function(program: Program, number: int, sizes: list[str], faults: Faults) -> Function:
    """Builds `segment(call, heap, ports, results)`, which returns a status.

    The caller sets the inputs' addresses in `ports`, and gets a `Result` for each output. `sizes`
    are the symbols that the segment uses.
    """
    f, signature = Function("segment", [POINTER] * 4, I64), program.signature
    call, heap, ports, results = f.parameters
    frame, table = call.word(Call.FRAME).to(POINTER), StepTable(program)
    spend(call, SizeChecks(f, frame, faults).check_program(program))
    indices, slots = ChangingSizes(f, frame, faults), f.local(I64, table.slot_count)

    def allocated(size: Value, what: str) -> Value:
        block = allocate(heap, size)
        taken: list[Shown] = [f": {what} ", size, f" bytes{_largest_step(program)}"]
        faults.report_if(block.eq(0), frame, Cause.MEMORY, *faults.lack_of_memory(sizes), *taken)
        return block

    for place, port in enumerate(signature.outputs):
        result, size = results.at(place * len(Result), I64), indices.value(bytes_of(port))
        result.set_word(Result.BLOCK, 0)
        with f.when(f.max(size, 1) > result.word(Result.ROOM)):
            result.set_word(Result.BLOCK, block := allocated(size, "a result takes"))
            result.set_word(Result.DATA, data_of(block))
        ports.set_word(len(signature.inputs) + place, result.word(Result.DATA))
    arena = allocated(table.lay_out(indices, slots), "the intermediate tensors take")
    serial = _log_run(call, number, len(program.steps), len(faults.symbols))
    table.run(indices, faults, (call, ports, data_of(arena), slots), serial)
    release(heap, arena)
    f.give(0)
    return f
