"""Builds the functions that the header declares."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from operator import and_

from kernweave.backend.codegen import EXPORTED
from kernweave.backend.faults import pass_on
from kernweave.contract import abi
from kernweave.contract.signature import Port
from kernweave.export.c import linux, workspaces
from kernweave.export.c.calls import Caller, OpenModel
from kernweave.export.c.cores import default_threads
from kernweave.export.c.messages import fail, fail_if
from kernweave.export.c.processor import check_processor
from kernweave.export.c.records import DTYPE_CODES, MAX_RANK, Status
from kernweave.export.c.weights import WeightsHeader, map_weights
from kernweave.export.c.workers import Crew, crew_words, end_workers, ensure_workers
from kernweave.loopir.function import I32, I64, POINTER, Function, Type, Value
from kernweave.machine.target import Target
from kernweave.plan.program import Planned, Program

_PUBLIC = f"{EXPORTED}c_"  # becomes the user's prefix


def _public(name: str, parameters: Sequence[Type], returns: Type | None) -> Function:
    return Function(_PUBLIC + name, parameters, returns)


def _model_bytes(threads: Value) -> Value:
    return 8 * (crew_words(threads) + OpenModel.CREW)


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


def _open(target: Target, weights: WeightsHeader) -> Function:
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
    pass_on(f.call(check_processor(target), error))
    pages, threads = f.variable(0, POINTER), f.variable(requested.to(I64))
    pass_on(f.call(map_weights(weights), path, pages.address, error))
    with f.when(requested.eq(0)):
        threads.set(f.call(default_threads()))
    model = linux.map_memory(_model_bytes(threads.get()))
    with f.when(model.eq(0)):
        linux.unmap(pages.get(), weights.length)
        fail(error, Status.NO_MEMORY, "not enough memory to open the model")
    crew = model.at(OpenModel.CREW, I64)
    model.set_word(OpenModel.WEIGHTS, pages.get())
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
    f.give(model.word(OpenModel.CREW + Crew.THREADS).to(I32))
    return f


def _close(weights: WeightsHeader) -> Function:
    f = _public("close", [POINTER], None)
    (model,) = f.parameters
    with f.when(model.ne(0)):
        crew = model.at(OpenModel.CREW, I64)
        end_workers(crew)
        workspaces.free_all(model.at(OpenModel.SLOTS, I64))
        linux.unmap(model.word(OpenModel.WEIGHTS).to(POINTER), weights.length)
        linux.unmap(model, _model_bytes(crew.word(Crew.THREADS)))
    return f


def _first_that_fits(name: str, builds: list[Function], plan: Planned) -> Function:
    """Builds a public function that goes on to the next build if one refuses the inputs' sizes.

    A routine checks a size from data once it is known, and may fail in other ways before that.
    """
    refusals = [Status.BAD_SIZES, Status.BAD_INPUT]
    refusals += [] if isinstance(plan, Program) else [Status.BAD_INDEX, Status.NO_MEMORY]
    f = _public(name, [x.type for x in builds[0].parameters], I32)
    if name == "run":
        model, *_, error = f.parameters
        fail_if(model.eq(0), error, Status.BAD_ARGUMENT, "the model is null")
    for build in builds[:-1]:
        status = f.call(build, *f.parameters)
        with f.when(reduce(and_, map(status.ne, refusals))):
            f.give(status)
    f.give(f.call(builds[-1], *f.parameters))
    return f


def public_functions(
    plan: Planned, callers: Sequence[Caller], weights: WeightsHeader, prefix: str
) -> dict[Function, str]:
    """Returns the header's functions, each with its name in C.

    None of them runs a kernel on a processor that `open` has not accepted.
    """
    signature = plan.signature
    # A routine may find only in mid-run that it needs the general build, whose shapes always hold.
    shaping = callers if isinstance(plan, Program) else callers[-1:]
    functions = [
        _describe("input", signature.inputs, signature.updated, ()),
        _describe("output", signature.outputs, (), signature.placeholders),
        _first_that_fits("output_shapes", [caller.output_shapes() for caller in shaping], plan),
        _open(plan.target, weights),
        _threads(),
        _first_that_fits("run", [caller.run() for caller in callers], plan),
        _close(weights),
    ]
    return {f: f"{prefix}_{f.name.removeprefix(_PUBLIC)}" for f in functions}
