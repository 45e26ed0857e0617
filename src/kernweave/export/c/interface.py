"""Builds the functions that the header declares."""

from __future__ import annotations

from collections.abc import Sequence
from enum import IntEnum

from kernweave.backend.codegen import EXPORTED
from kernweave.contract import abi
from kernweave.contract.abi import Call, Frame
from kernweave.contract.signature import Port, Signature
from kernweave.export.c import linux, workspaces
from kernweave.export.c.buffers import collect_buffers, tensor_at
from kernweave.export.c.cores import default_threads
from kernweave.export.c.messages import fail, fail_if, pass_on
from kernweave.export.c.processor import check_processor
from kernweave.export.c.records import DTYPE_CODES, MAX_RANK, Status, Tensor
from kernweave.export.c.sizes import frame_words, lack_memory, report_index, settle_sizes
from kernweave.export.c.weights import DATA_START, WeightsHeader, map_weights
from kernweave.export.c.workers import Crew, crew_words, end_workers, ensure_workers
from kernweave.export.c.workspaces import Slot
from kernweave.loopir.function import I32, I64, POINTER, Function, Type, Value
from kernweave.plan.program import Program

_PUBLIC = f"{EXPORTED}c_"  # becomes the user's prefix


class _Model(IntEnum):
    """The words of an open model."""

    WEIGHTS = 0
    SLOTS = 8  # a `workspaces.Store`
    CREW = 16


def _public(name: str, parameters: Sequence[Type], returns: Type | None) -> Function:
    return Function(_PUBLIC + name, parameters, returns)


def _model_bytes(threads: Value) -> Value:
    return 8 * (crew_words(threads) + _Model.CREW)


def _describe(
    side: str, ports: Sequence[Port], updated: Sequence[str], zeros: Sequence[str]
) -> Function:
    """Builds `input(number)` or `output(number)`, which returns a `kernweave_port` or null."""

    def record(port: Port) -> list[int | str]:
        shape = [size if isinstance(size, int) else -1 for size in port.shape]
        return [
            *(port.name, port.dtype.name, DTYPE_CODES[port.dtype.name], port.dtype.itemsize),
            *(port.name in updated, port.name in zeros, len(shape)),
            *(*shape, *[0] * (MAX_RANK - len(shape))),
        ]

    f = _public(side, [I32], POINTER)
    for number, port in enumerate(ports):
        with f.when(f.parameters[0].eq(number)):
            f.give(f.table(record(port)))
    f.give(0)
    return f


def _open(program: Program, weights: WeightsHeader) -> Function:
    f = _public("open", [POINTER, POINTER, I32, POINTER], I32)
    result, path, requested, error = f.parameters
    fail_if(result.eq(0), error, Status.BAD_ARGUMENT, "the place for the model is null")
    result.set_word(0, 0)
    fail_if(path.eq(0), error, Status.BAD_ARGUMENT, "the path of the weights is null")
    fail_if(
        (requested < 0) | (requested > abi.MAX_THREADS),
        error,
        Status.BAD_ARGUMENT,
        *(f"threads must be from 0 to {abi.MAX_THREADS}, not ", requested.to(I64)),
    )
    pass_on(f.call(check_processor(program.target), error))
    pages, threads = f.variable(0, POINTER), f.variable(requested.to(I64))
    pass_on(f.call(map_weights(weights), path, pages.address, error))
    with f.when(requested.eq(0)):
        threads.set(f.call(default_threads()))
    model = linux.map_memory(_model_bytes(threads.get()))
    with f.when(model.eq(0)):
        linux.unmap(pages.get(), weights.length)
        fail(error, Status.NO_MEMORY, "not enough memory to open the model")
    crew = model.at(_Model.CREW, I64)
    model.set_word(_Model.WEIGHTS, pages.get())
    crew.set_word(Crew.THREADS, threads.get())
    f.call(ensure_workers(), crew)
    f.store(result, model)
    f.give(Status.OK)
    return f


def _threads() -> Function:
    f = _public("threads", [POINTER], I32)
    (model,) = f.parameters
    with f.when(model.eq(0)):
        f.give(0)
    f.give(model.word(_Model.CREW + Crew.THREADS).to(I32))
    return f


def _close(weights: WeightsHeader) -> Function:
    f = _public("close", [POINTER], None)
    (model,) = f.parameters
    with f.when(model.ne(0)):
        crew = model.at(_Model.CREW, I64)
        end_workers(crew)
        workspaces.free_all(model.at(_Model.SLOTS, I64))
        linux.unmap(model.word(_Model.WEIGHTS).to(POINTER), weights.length)
        linux.unmap(model, _model_bytes(crew.word(Crew.THREADS)))
    return f


def _output_shapes(signature: Signature, settle: Function) -> Function:
    f = _public("output_shapes", [POINTER] * 3, I32)
    inputs, outputs, error = f.parameters
    first, count = len(signature.inputs), len(signature.outputs)
    frame, port_bytes = f.local(I64, frame_words(signature)), f.local(I64, first + count)
    pass_on(f.call(settle, inputs, outputs, frame, port_bytes, error))
    with f.loop(0, count) as number:
        tensor_at(outputs, number).set_word(Tensor.BYTES, port_bytes.word(number + first))
    f.give(Status.OK)
    return f


def _run(program: Program, settle: Function) -> Function:
    f, signature = _public("run", [POINTER] * 4, I32), program.signature
    model, inputs, outputs, error = f.parameters
    fail_if(model.eq(0), error, Status.BAD_ARGUMENT, "the model is null")
    ports = len(signature.inputs) + len(signature.outputs)
    frame, port_bytes = f.local(I64, frame_words(signature)), f.local(I64, ports)
    call, crew = f.local(I64, Call.PORTS + ports), model.at(_Model.CREW, I64)
    addresses = call.at(Call.PORTS, I64)
    pass_on(f.call(settle, inputs, outputs, frame, port_bytes, error))
    pass_on(f.call(collect_buffers(signature), inputs, outputs, port_bytes, addresses, error))
    frame.set_word(Frame.CHECK, 0)
    frame.set_word(Frame.THREADS, crew.word(Crew.THREADS))
    # The program's entry points go by name, since they are compiled for the full target.
    size = f.call(abi.WORKSPACE, frame, returns=I64)
    slot = f.variable(0, POINTER)
    with f.when((size >= 0) & (size < 1 << 62)):
        slot.set(f.call(workspaces.borrow(), model.at(_Model.SLOTS, I64), size))
    with f.when(slot.get().eq(0)):
        lack_memory(signature, frame, error)
    f.call(ensure_workers(), crew)
    call.set_word(Call.LAUNCH, crew.word(Crew.LAUNCH))
    call.set_word(Call.POOL, crew.at(Crew.POOL, I64))
    call.set_word(Call.WEIGHTS, model.word(_Model.WEIGHTS) + DATA_START)
    call.set_word(Call.WORKSPACE, slot.get().word(Slot.START))
    call.set_word(Call.TRACE, 0)
    call.set_word(Call.FRAME, frame)
    failed_step = f.call(abi.RUN, call, returns=I64)
    workspaces.give_back(slot.get(), size)
    with f.when(failed_step.ne(0)):
        f.give(f.call(report_index(program), frame, failed_step - 1, error))
    for number, port in enumerate(signature.outputs, len(signature.inputs)):
        if port.name in signature.placeholders:
            data = addresses.word(number).to(POINTER)
            f.call("memset", data, f.value(0, I32), port_bytes.word(number), returns=POINTER)
    f.give(Status.OK)
    return f


def public_functions(program: Program, weights: WeightsHeader, prefix: str) -> dict[Function, str]:
    """Returns the header's functions, each with its name in C.

    None of them runs a kernel on a processor that `open` has not accepted.
    """
    signature, settle = program.signature, settle_sizes(program)
    functions = [
        _describe("input", signature.inputs, signature.updated, ()),
        _describe("output", signature.outputs, (), signature.placeholders),
        _output_shapes(signature, settle),
        _open(program, weights),
        _threads(),
        _run(program, settle),
        _close(weights),
    ]
    return {f: f"{prefix}_{f.name.removeprefix(_PUBLIC)}" for f in functions}
