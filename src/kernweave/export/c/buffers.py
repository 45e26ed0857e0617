"""Generated code that checks the memory which a caller gives for each port."""

from __future__ import annotations

from functools import cache

from kernweave.contract.signature import Signature
from kernweave.export.c.messages import fail_if, pass_on
from kernweave.export.c.records import TENSOR_WORDS, Status, Tensor
from kernweave.loopir.function import I32, I64, POINTER, Function, Operand, Value


def tensor_at(tensors: Value, number: Operand) -> Value:
    return tensors.at(number * TENSOR_WORDS, I64)


@cache
def check_buffer() -> Function:
    """`status(tensor, needed bytes, alignment, label, error)`."""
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
    """`status(inputs, outputs, each port's bytes, result, error)`: each port's checked address."""
    f = Function("collect_buffers", [POINTER] * 5, I32)
    inputs, outputs, needs, addresses, error = f.parameters
    ins, outs = signature.inputs, signature.outputs
    labels = f.table([*(f"input {x.name!r}" for x in ins), *(f"output {x.name!r}" for x in outs)])
    alignments = f.table([port.dtype.alignment for port in (*ins, *outs)])
    is_written = f.table([*(x.name in signature.updated for x in ins), *(True for _ in outs)])
    is_optional = f.table(
        [*(False for _ in ins), *(x.name in signature.placeholders for x in outs)]
    )
    count = len(ins) + len(outs)

    def label(number: Value) -> Value:
        return labels.word(number).to(POINTER)

    with f.loop(0, count) as own:
        tensor = f.select(
            own < len(ins), tensor_at(inputs, own), tensor_at(outputs, own - len(ins))
        )
        start = tensor.word(Tensor.DATA)
        with f.when(is_optional.word(own).ne(0) & start.eq(0)):
            needs.set_word(own, 0)
        size = needs.word(own)
        pass_on(f.call(check_buffer(), tensor, size, alignments.word(own), label(own), error))
        # Kernels never get a null pointer, even for a tensor without elements.
        addresses.set_word(own, f.select(size > 0, start, addresses.to(I64)))
        with f.loop(0, f.select(size > 0, own, 0)) as other:
            other_start, other_size = addresses.word(other), needs.word(other)
            meet = f.max(start, other_start) < f.min(start + size, other_start + other_size)
            fail_if(
                meet & (is_written.word(own) | is_written.word(other)).ne(0),
                error,
                Status.BAD_BUFFER,
                *(label(other), " and ", label(own), " share memory, but one of them is written"),
            )
    f.give(Status.OK)
    return f
