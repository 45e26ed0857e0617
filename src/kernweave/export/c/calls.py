"""Generated code that makes one call of a model's entry points, for C's tensors."""

from __future__ import annotations

from enum import IntEnum

from kernweave.backend.entry_points import entry_points
from kernweave.backend.faults import pass_on
from kernweave.backend.pool.system import now
from kernweave.contract import abi
from kernweave.contract.abi import Call, Frame, Offer, Outcome, RoutineCall
from kernweave.export.c import workspaces
from kernweave.export.c.buffers import check_buffer, collect_buffers, tensor_at
from kernweave.export.c.messages import fail, fail_if
from kernweave.export.c.records import Status, Tensor
from kernweave.export.c.sizes import (
    describe_inputs,
    describe_outputs,
    explain_fault,
    output_records,
    tensor_bytes,
)
from kernweave.export.c.weights import DATA_START
from kernweave.export.c.workers import Crew, ensure_workers
from kernweave.export.c.workspaces import Slot
from kernweave.loopir.function import I32, I64, POINTER, Function, Value
from kernweave.plan.program import Planned, Program


class OpenModel(IntEnum):
    """The words of an open model."""

    WEIGHTS = 0
    PEAK = 1  # the workspace that the latest run of a routine needed
    SLOTS = 8  # a `workspaces.Store`
    CREW = 16


def _allocator() -> list[Function]:
    """Wraps the C library's two functions, so that a table can hold their addresses."""
    allocate = Function("allocate_block", [I64, I64], POINTER)
    allocate.give(allocate.call("aligned_alloc", *allocate.parameters, returns=POINTER))
    free = Function("free_block", [POINTER])
    free.call("free", *free.parameters)
    return [allocate, free]


class Caller:
    """Calls one build of a model. `suffix` keeps its entry points' names apart from another's."""

    def __init__(self, planned: Planned, suffix: str) -> None:
        self._planned, self._signature = planned, planned.signature
        self._sizes, self.kernels, faults = entry_points(planned)
        self._sizes.name += suffix
        self.kernels[0].name = self._run_name = abi.RUN + suffix
        self._frame_words, self._explain = faults.frame_words, explain_fault(faults.listed)
        self._lack_of_memory = "not enough memory for the intermediate tensors, which take "
        self._describe_inputs = describe_inputs(self._signature)
        self._describe_outputs = describe_outputs(self._signature)

    def _settle(
        self, tensors: tuple[Value, Value], records: Value, threads: Value | int, error: Value
    ) -> tuple[Value, Value, Value]:
        """Checks the inputs, and gives the outputs their shapes as far as those are known.

        Returns the frame, the outcome, and the bytes of each input and output.
        """
        f, signature, (inputs, outputs) = error.function, self._signature, tensors
        frame, outcome = f.local(I64, self._frame_words), f.local(I64, signature.output_bounds[-1])
        port_bytes = f.local(I64, len(signature.inputs) + len(signature.outputs) + 1)
        pass_on(f.call(self._describe_inputs, inputs, outputs, records, error))
        frame.set_word(Frame.CHECK, 0)
        frame.set_word(Frame.THREADS, threads)
        status = f.call(self._sizes, records, frame, outcome)
        with f.when(status.ne(0)):
            f.give(f.call(self._explain, status, frame, inputs, error))
        for number, port in enumerate(signature.inputs):
            port_bytes.set_word(number, tensor_bytes(tensor_at(inputs, number), port))
        f.call(self._describe_outputs, outcome, outputs, port_bytes.at(len(signature.inputs), I64))
        return frame, outcome, port_bytes

    def output_shapes(self) -> Function:
        """Builds `output_shapes(inputs, outputs, error)`, which returns a status."""
        f, signature = Function("output_shapes", [POINTER] * 3, I32), self._signature
        inputs, outputs, error = f.parameters
        records = f.local(I64, signature.input_bounds[-1] + 1)
        *_, port_bytes = self._settle((inputs, outputs), records, 1, error)
        with f.loop(0, len(signature.outputs)) as number:
            size = port_bytes.word(number + len(signature.inputs))
            tensor_at(outputs, number).set_word(Tensor.BYTES, size)
        f.give(Status.OK)
        return f

    def _start(self, model: Value, call: Value, frame: Value, size: Value, error: Value) -> Value:
        """Borrows a workspace of this size, and fills in the words that every call begins with."""
        f, crew = model.function, model.at(OpenModel.CREW, I64)
        slot = f.variable(0, POINTER)
        with f.when((size >= 0) & (size < 1 << 62)):
            slot.set(f.call(workspaces.borrow(), model.at(OpenModel.SLOTS, I64), size))
        fail_if(slot.get().eq(0), error, Status.NO_MEMORY, self._lack_of_memory, size, " bytes")
        f.call(ensure_workers(), crew)
        call.set_word(Call.LAUNCH, crew.word(Crew.LAUNCH))
        call.set_word(Call.POOL, crew.at(Crew.POOL, I64))
        call.set_word(Call.WEIGHTS, model.word(OpenModel.WEIGHTS) + DATA_START)
        call.set_word(Call.WORKSPACE, slot.get().word(Slot.START))
        call.set_word(Call.TRACE, 0)
        call.set_word(Call.FRAME, frame)
        return slot.get()

    def run(self) -> Function:
        """Builds `run(model, inputs, outputs, error)`, which returns a status."""
        f = Function("run", [POINTER] * 4, I32)
        (self._run_program if isinstance(self._planned, Program) else self._run_routine)(f)
        return f

    def _run_program(self, f: Function) -> None:
        (model, inputs, outputs, error), signature = f.parameters, self._signature
        records = f.local(I64, signature.input_bounds[-1] + 1)
        threads = model.word(OpenModel.CREW + Crew.THREADS)
        frame, outcome, port_bytes = self._settle((inputs, outputs), records, threads, error)
        call = f.local(I64, Call.PORTS + len(signature.inputs) + len(signature.outputs))
        addresses, size = call.at(Call.PORTS, I64), outcome.word(Outcome.PEAK)
        pass_on(f.call(collect_buffers(signature), inputs, outputs, port_bytes, addresses, error))
        slot = self._start(model, call, frame, size, error)
        # The entry point goes by name, since it is compiled for the full target.
        status = f.call(self._run_name, call, returns=I64)
        workspaces.give_back(slot, size)
        with f.when(status.ne(0)):
            f.give(f.call(self._explain, status, frame, inputs, error))
        for number, port in enumerate(signature.outputs, len(signature.inputs)):
            if port.name in signature.placeholders:
                data = addresses.word(number).to(POINTER)
                f.call("memset", data, f.value(0, I32), port_bytes.word(number), returns=POINTER)
        f.give(Status.OK)

    def _run_routine(self, f: Function) -> None:
        (model, inputs, outputs, error), signature = f.parameters, self._signature
        first, count = len(signature.inputs), len(signature.outputs)
        call = f.local(I64, RoutineCall.OFFERS + len(Offer) * count + signature.input_bounds[-1])
        records = call.at(RoutineCall.OFFERS + len(Offer) * count, I64)
        threads = model.word(OpenModel.CREW + Crew.THREADS)
        frame, outcome, port_bytes = self._settle((inputs, outputs), records, threads, error)
        for number in range(count):  # An output of unknown size may use all the room that it has.
            tensor, size = tensor_at(outputs, number), port_bytes.word(first + number)
            room = f.select(size < 0, f.max(tensor.word(Tensor.BYTES), 0), size)
            room = f.select(tensor.word(Tensor.DATA).eq(0), 0, room)  # `deliver` allocates it
            port_bytes.set_word(first + number, room)
            offer = call.at(RoutineCall.OFFERS + len(Offer) * number, I64)
            offer.set_word(Offer.DATA, tensor.word(Tensor.DATA))
            offer.set_word(Offer.ROOM, room)
        addresses = f.local(I64, first + count + 1)
        pass_on(f.call(collect_buffers(signature), inputs, outputs, port_bytes, addresses, error))

        peak = model.at(OpenModel.PEAK, I64)
        size = f.max(f.atomic("swap", peak, 0), abi.LEAST_WORKSPACE)  # a failure leaves it at 0
        slot = self._start(model, call, frame, size, error)
        allocator, seed = f.table(_allocator()), call.at(RoutineCall.SEED, I64)
        call.set_word(RoutineCall.WORKSPACE_BYTES, slot.word(Slot.BYTES))
        call.set_word(RoutineCall.ALLOCATE, allocator.word(0))
        call.set_word(RoutineCall.FREE, allocator.word(1))
        call.set_word(RoutineCall.BUDGET, abi.NO_BUDGET)
        call.set_word(RoutineCall.LOG, 0)
        call.set_word(RoutineCall.OUTCOME, outcome)
        seed.set_word(0, now(f))
        assert not isinstance(self._planned, Program)
        if self._planned.split.is_random:
            f.call("getentropy", seed, 8, returns=I32)
        status, result = f.call(self._run_name, call, returns=I64), f.variable(0, I32)
        with f.when(status.eq(0)):
            f.atomic("swap", peak, outcome.word(Outcome.PEAK))
            result.set(f.call(self._deliver(), outcome, outputs, error))
        with f.otherwise():
            result.set(f.call(self._explain, status, frame, inputs, error))
        f.call(abi.FINISH, call)
        workspaces.give_back(slot, outcome.word(Outcome.PEAK))
        f.give(result.get())

    def _deliver(self) -> Function:
        """Builds `deliver(outcome, outputs, error)`, which returns a status.

        It copies each of a routine's results to its output, unless it was written there. An output
        without data gets memory from `malloc`, and none is left allocated after a failure.
        """
        f, signature = Function("deliver", [POINTER] * 3, I32), self._signature
        outcome, outputs, error = f.parameters
        count = len(signature.outputs)
        sizes, fresh = f.local(I64, count + 1), f.local(I64, count + 1)
        f.call(self._describe_outputs, outcome, outputs, sizes)
        for number, port in enumerate(signature.outputs):
            tensor, label = tensor_at(outputs, number), f.text(f"output {port.name!r}")
            with f.when(tensor.word(Tensor.DATA).ne(0)):
                size, alignment = sizes.word(number), port.dtype.alignment
                pass_on(f.call(check_buffer(), tensor, size, alignment, label, error))
        with f.loop(0, count) as place:
            fresh.set_word(place, 0)
            with f.when(
                tensor_at(outputs, place).word(Tensor.DATA).eq(0) & (sizes.word(place) > 0)
            ):
                fresh.set_word(place, f.call("malloc", sizes.word(place), returns=POINTER))
                with f.when(fresh.word(place).eq(0)):
                    with f.loop(0, place) as earlier:
                        f.call("free", fresh.word(earlier).to(POINTER))
                    problem = "not enough memory for an output of "
                    fail(error, Status.NO_MEMORY, problem, sizes.word(place), " bytes")
        for number, (_, record) in enumerate(output_records(signature, outcome)):
            tensor, size = tensor_at(outputs, number), sizes.word(number)
            with f.when(fresh.word(number).ne(0)):
                tensor.set_word(Tensor.DATA, fresh.word(number))
                tensor.set_word(Tensor.BYTES, size)
            data, result = tensor.word(Tensor.DATA), record.word(0)
            with f.when(data.ne(result) & (size > 0)):
                f.call("memcpy", data.to(POINTER), result.to(POINTER), size, returns=POINTER)
        f.give(Status.OK)
        return f
