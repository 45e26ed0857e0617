"""Builds a CPU model's entry points, which `contract/abi.py` describes."""

from __future__ import annotations

from typing import NamedTuple

from kernweave.backend.faults import Faults
from kernweave.backend.heap import finish_function
from kernweave.backend.routine import routine_function
from kernweave.backend.sizing import ChangingSizes, SizeChecks, bind_inputs
from kernweave.backend.steps import StepTable
from kernweave.contract import abi
from kernweave.contract.abi import Call, Outcome
from kernweave.contract.signature import Signature
from kernweave.loopir.function import I64, POINTER, Function, Value
from kernweave.loopir.indices import Indices
from kernweave.plan.program import Planned, Program, SegmentedProgram


class EntryPoints(NamedTuple):
    sizes: Function  # uses no vector instruction, and so may be compiled for any processor
    others: list[Function]
    faults: Faults


def _begin_sizes(signature: Signature, faults: Faults) -> tuple[SizeChecks, Value]:
    """Begins `kw_sizes`, up to where the frame has the inputs' symbols. Returns the outcome."""
    f = Function(abi.SIZES, [POINTER] * 3, I64)
    inputs, frame, outcome = f.parameters
    with f.when(inputs.ne(0)):
        bind_inputs(signature, inputs, frame, faults)
    return SizeChecks(f, frame, faults), outcome


def _end_sizes(signature: Signature, checks: SizeChecks, outcome: Value) -> Function:
    for port, place in zip(signature.outputs, signature.output_bounds, strict=False):
        for axis, size in enumerate(port.shape, 1):
            outcome.set_word(place + axis, checks.value(size) if signature.fixes(size) else -1)
    checks.f.give(0)
    return checks.f


def _of_one_program(program: Program) -> EntryPoints:
    signature, table = program.signature, StepTable(program)
    faults = Faults(signature.symbols, signature.origins)

    lay_out = Function("lay_out", [POINTER, POINTER], I64)
    frame, slots = lay_out.parameters
    lay_out.give(table.lay_out(Indices(lay_out, frame, faults.symbols), slots))

    checks, outcome = _begin_sizes(signature, faults)
    outcome.set_word(Outcome.WORK, checks.check_program(program))
    slots = checks.f.local(I64, table.slot_count)
    outcome.set_word(Outcome.PEAK, checks.f.call(lay_out, checks.frame, slots))

    f = Function(abi.RUN, [POINTER], I64)
    (call,) = f.parameters
    frame, slots = call.word(Call.FRAME).to(POINTER), f.local(I64, table.slot_count)
    f.call(lay_out, frame, slots)
    memory = (call, call.at(Call.PORTS, I64), call.word(Call.WORKSPACE).to(POINTER), slots)
    table.run(ChangingSizes(f, frame, faults), faults, memory)
    f.give(0)
    return EntryPoints(_end_sizes(signature, checks, outcome), [f], faults)


def _of_segments(plan: SegmentedProgram) -> EntryPoints:
    signature, origins = plan.signature, plan.split.origins
    faults = Faults(list(origins), origins)
    checks, outcome = _begin_sizes(signature, faults)
    checks.require(signature.requirements)
    known = [port for port in signature.outputs if all(map(signature.fixes, port.shape))]
    checks.limit([*signature.inputs, *known])
    sizes = _end_sizes(signature, checks, outcome)
    return EntryPoints(sizes, [routine_function(plan, sizes, faults), finish_function()], faults)


def entry_points(planned: Planned) -> EntryPoints:
    return _of_one_program(planned) if isinstance(planned, Program) else _of_segments(planned)
