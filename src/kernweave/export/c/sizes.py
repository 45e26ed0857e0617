"""Generated code between C's tensors and a model's own checks of sizes, in both directions."""

from __future__ import annotations

from collections.abc import Iterator
from enum import IntEnum

from kernweave.backend.faults import pass_on
from kernweave.contract.faults import Cause, Fault, Part, fault_status
from kernweave.contract.signature import Port, Signature
from kernweave.export.c.buffers import check_buffer, tensor_at
from kernweave.export.c.messages import ShapeOf, append, fail_if, write
from kernweave.export.c.records import DTYPE_CODES, Status, Tensor
from kernweave.loopir.function import I32, I64, POINTER, Function, Value
from kernweave.support.printable import printable

_STATUSES = {
    Cause.SHAPE: Status.BAD_INPUT,
    Cause.SIZES: Status.BAD_SIZES,
    Cause.DATA: Status.BAD_SIZES,
    Cause.INDEX: Status.BAD_INDEX,
    Cause.MEMORY: Status.NO_MEMORY,
}


class _Shows(IntEnum):
    """The kinds of part in a fault's message."""

    TEXT = 0
    WORD = 1
    SHAPE = 2


def output_records(signature: Signature, outcome: Value) -> Iterator[tuple[Port, Value]]:
    """Yields each output with its place in the outcome: its address, and then its sizes."""
    for port, place in zip(signature.outputs, signature.output_bounds, strict=False):
        yield port, outcome.at(place, I64)


def describe_inputs(signature: Signature) -> Function:
    """Builds `describe_inputs(inputs, outputs, records, error)`, which returns a status.

    It checks the inputs' dtypes, and writes the records that `kw_sizes` takes.
    """
    f, place = Function("describe_inputs", [POINTER] * 4, I32), 0
    inputs, outputs, records, error = f.parameters
    for name, tensors, ports in (
        ("inputs", inputs, signature.inputs),
        ("outputs", outputs, signature.outputs),
    ):
        if ports:
            fail_if(tensors.eq(0), error, Status.BAD_ARGUMENT, f"the array of {name} is null")
    for number, port in enumerate(signature.inputs):
        tensor, label = tensor_at(inputs, number), f"input {port.name!r}"
        code, given = DTYPE_CODES[port.dtype.name], tensor.word(Tensor.DTYPE)
        wanted = f"{label} must be {port.dtype.name} (dtype {code}), but has dtype "
        fail_if(given.ne(code), error, Status.BAD_INPUT, wanted, given)
        if read := [x.position for x in signature.value_symbols if x.input == port.name]:
            needed = (max(read) + 1) * port.dtype.itemsize
            alignment = port.dtype.alignment
            pass_on(f.call(check_buffer(), tensor, needed, alignment, f.text(label), error))
        for word in (Tensor.DATA, Tensor.RANK, *(Tensor.SHAPE + n for n in range(len(port.shape)))):
            records.set_word(place, tensor.word(word))
            place += 1
    f.give(Status.OK)
    return f


def tensor_bytes(tensor: Value, port: Port) -> Value:
    """Returns the bytes that a checked shape needs, or -1 if one of its sizes is not known yet."""
    f = tensor.function
    size, least = f.value(port.dtype.itemsize, I64), f.value(0, I64)
    for axis in range(len(port.shape)):
        length = tensor.word(Tensor.SHAPE + axis)
        size, least = size * length, f.min(least, length)
    return f.select(least < 0, -1, size)


def describe_outputs(signature: Signature) -> Function:
    """Builds `describe_outputs(outcome, outputs, sizes)`, which sets the outputs' types and shapes.

    It also writes each output's bytes to `sizes`.
    """
    f = Function("describe_outputs", [POINTER] * 3)
    outcome, outputs, sizes = f.parameters
    for number, (port, record) in enumerate(output_records(signature, outcome)):
        tensor = tensor_at(outputs, number)
        tensor.set_word(Tensor.DTYPE, DTYPE_CODES[port.dtype.name])
        tensor.set_word(Tensor.RANK, len(port.shape))
        for axis in range(len(port.shape)):
            tensor.set_word(Tensor.SHAPE + axis, record.word(1 + axis))
        sizes.set_word(number, tensor_bytes(tensor, port))
    return f


def _entry(part: Part) -> tuple[int, int | str]:
    if isinstance(part, str):
        return _Shows.TEXT, printable(part)
    return (_Shows.WORD, part) if isinstance(part, int) else (_Shows.SHAPE, part[0])


def explain_fault(faults: list[Fault]) -> Function:
    """Builds `explain_fault(status, frame, inputs, error)`, which returns a status of C's."""
    f = Function("explain_fault", [I64, POINTER, POINTER, POINTER], I32)
    status, frame, inputs, error = f.parameters
    number, ends = fault_status(0) - status, [0]
    for fault in faults:
        ends.append(ends[-1] + len(fault.parts))
    parts = f.table([word for fault in faults for part in fault.parts for word in _entry(part)])
    bounds = f.table(ends)
    with f.when(error.ne(0)):
        write(error)
        with f.loop(bounds.word(number), bounds.word(number + 1)) as part:
            kind, detail = parts.word(part * 2), parts.word(part * 2 + 1)
            with f.when(kind.eq(_Shows.TEXT)):
                append(error, detail.to(POINTER))
            with f.when(kind.eq(_Shows.WORD)):
                append(error, frame.word(detail))
            with f.when(kind.eq(_Shows.SHAPE)):
                append(error, ShapeOf(tensor_at(inputs, detail)))
    f.give(f.table([_STATUSES[fault.cause] for fault in faults]).word(number).to(I32))
    return f
