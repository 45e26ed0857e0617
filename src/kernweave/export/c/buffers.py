"""Generated code that checks the memory which a caller gives for each port."""

from __future__ import annotations

from functools import cache

from kernweave.backend.faults import pass_on
from kernweave.contract.signature import Signature
from kernweave.export.c.messages import fail_if
from kernweave.export.c.records import TENSOR_WORDS, Status, Tensor
from kernweave.loopir.function import I32, I64, POINTER, Function, Operand, Value


def tensor_at(tensors: Value, number: Operand) -> Value:
    return tensors.at(number * TENSOR_WORDS, I64)


@cache
def check_buffer() -> Function:
    """Builds `check_buffer(tensor, bytes, alignment, label, error)`, which returns a status."""
    f = Function("check_buffer", [POINTER, I64, I64, POINTER, POINTER], I32)
    tensor, needed, alignment, label, error = f.parameters
    data, size = tensor.word(Tensor.DATA), tensor.word(Tensor.BYTES)
    with f.when(needed > 0):
        for condition, *why in (
            (data.eq(0), " has no data"),
            (size < needed, " needs ", needed, " bytes, but has ", size),
            ((data & alignment - 1).ne(0), " must be aligned to ", alignment, " bytes"),
        ):
            fail_if(condition, error, Status.BAD_BUFFER, label, *why)
    f.give(Status.OK)
    return f


def collect_buffers(signature: Signature) -> Function:
    """Builds `collect_buffers(inputs, outputs, port_bytes, addresses, error)`.

    It checks each port's memory, writes the port's address to `addresses` and returns a status.
    """
    f = Function("collect_buffers", [POINTER] * 5, I32)
    inputs, outputs, port_bytes, addresses, error = f.parameters
    ins, outs = signature.inputs, signature.outputs
    labels = f.table([*(f"input {x.name!r}" for x in ins), *(f"output {x.name!r}" for x in outs)])
    alignments = f.table([port.dtype.alignment for port in (*ins, *outs)])
    is_written = f.table([*(x.name in signature.updated for x in ins), *(True for _ in outs)])
    is_optional = f.table(
        [*(False for _ in ins), *(x.name in signature.placeholders for x in outs)]
    )
    count = len(ins) + len(outs)

    def label(port_number: Value) -> Value:
        return labels.word(port_number).to(POINTER)

    with f.loop(0, count) as number:
        tensor = f.select(
            number < len(ins), tensor_at(inputs, number), tensor_at(outputs, number - len(ins))
        )
        start = tensor.word(Tensor.DATA)
        with f.when(is_optional.word(number).ne(0) & start.eq(0)):
            port_bytes.set_word(number, 0)
        size = port_bytes.word(number)
        pass_on(f.call(check_buffer(), tensor, size, alignments.word(number), label(number), error))
        # Kernels never get a null pointer, even for a tensor without elements.
        addresses.set_word(number, f.select(size > 0, start, addresses.to(I64)))
        with f.loop(0, f.select(size > 0, number, 0)) as other:
            other_start, other_size = addresses.word(other), port_bytes.word(other)
            overlap = f.max(start, other_start) < f.min(start + size, other_start + other_size)
            fail_if(
                overlap & (is_written.word(number) | is_written.word(other)).ne(0),
                error,
                Status.BAD_BUFFER,
                *(
                    label(other),
                    " and ",
                    label(number),
                    " share memory, but one of them is written",
                ),
            )
    f.give(Status.OK)
    return f
