"""Generated code that joins texts, and that returns an error with its message.

Nothing is a format string, so a name from a model is only ever copied.
"""

from __future__ import annotations

from functools import cache
from typing import NamedTuple, TypeAlias

from kernweave.export.c.records import MAX_RANK, MESSAGE_BYTES, Status, Tensor
from kernweave.loopir.function import I64, POINTER, U8, U64, Function, Value
from kernweave.support.printable import printable

_DIGITS = 20  # of the lowest int64, with its sign


class ShapeOf(NamedTuple):
    """A part of a message that shows the shape of a `kernweave_tensor`."""

    tensor: Value


Part: TypeAlias = str | Value | ShapeOf  # a value is a C string or an int64, by its type


@cache
def _append_text() -> Function:
    """Builds `append_text(buffer, text)`, which drops whatever does not fit."""
    f = Function("append_text", [POINTER, POINTER])
    buffer, text = f.parameters
    used = f.call("strlen", buffer, returns=I64)
    f.call("strncat", buffer, text, MESSAGE_BYTES - 1 - used, returns=POINTER)
    return f


@cache
def _append_number() -> Function:
    f = Function("append_number", [POINTER, I64])
    buffer, number = f.parameters
    digits, start = f.local(U8, _DIGITS + 1), f.variable(_DIGITS)
    rest = f.variable(f.select(number < 0, 0 - number, number).to(U64))

    def prepend(character: Value) -> None:
        start.set(start.get() - 1)
        f.store(digits.at(start.get(), U8), character)

    f.store(digits.at(_DIGITS, U8), f.value(0, U8))
    with f.forever():
        prepend((rest.get() % 10).to(U8) + ord("0"))
        rest.set(rest.get() / 10)
        f.leave_if(rest.get().eq(0))
    with f.when(number < 0):
        prepend(f.value(ord("-"), U8))
    append(buffer, digits.at(start.get(), U8))
    return f


@cache
def _append_shape() -> Function:
    f = Function("append_shape", [POINTER, POINTER])
    buffer, tensor = f.parameters
    rank = tensor.word(Tensor.RANK)
    with f.when((rank < 0) | (rank > MAX_RANK)):
        append(buffer, "rank ", rank)
    with f.otherwise():
        append(buffer, "[")
        with f.loop(0, rank) as axis:
            with f.when(axis > 0):
                append(buffer, ", ")
            append(buffer, tensor.word(axis + Tensor.SHAPE))
        append(buffer, "]")
    return f


def append(buffer: Value, *parts: Part) -> None:
    """Appends to the text in a buffer of `MESSAGE_BYTES`."""
    f = buffer.function
    for part in parts:
        if isinstance(part, str):
            f.call(_append_text(), buffer, f.text(printable(part)))
        elif isinstance(part, ShapeOf):
            f.call(_append_shape(), buffer, part.tensor)
        else:
            f.call(_append_text() if part.type == POINTER else _append_number(), buffer, part)


def write(buffer: Value, *parts: Part) -> Value:
    """Replaces the text in a buffer of `MESSAGE_BYTES`. Returns the buffer."""
    buffer.function.store(buffer, buffer.function.value(0, U8))
    append(buffer, *parts)
    return buffer


def fail(error: Value, status: Status, *parts: Part) -> None:
    """Makes the generated function return the status, with the message in `error` unless null."""
    with error.function.when(error.ne(0)):
        write(error, *parts)
    error.function.give(status)


def fail_if(condition: Value, error: Value, status: Status, *parts: Part) -> None:
    with error.function.when(condition):
        fail(error, status, *parts)
