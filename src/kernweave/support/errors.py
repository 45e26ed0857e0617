"""The errors a user can cause. Anything else that escapes is a fault of Kernweave."""

import errno
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from numbers import Integral
from typing import Any, Self

from kernweave.support.printable import printable


class KernweaveError(Exception):
    """The base class of every error that a user can cause, with a model, an option or an input.

    The message names the file, node or input at fault, with any control characters escaped.
    Tracebacks show a subclass, such as `InputError` or `UnsupportedError`; catch this class.
    """

    def __str__(self) -> str:
        return printable(super().__str__())

    def is_within(self, place: str) -> bool:
        """Whether the message already starts with this place."""
        return str(self).startswith(printable(f"{place}: "))

    def within(self, place: str) -> Self:
        """Puts the place before the message. A message made by `lines` keeps its line breaks."""
        self.args = (f"{place}: " + str(self),)
        return self


class ModelError(KernweaveError):
    """The model cannot be read, or breaks the rules of its own format."""


class UnsupportedError(KernweaveError):
    """The model or option is valid, but Kernweave cannot compile it."""


class InputError(KernweaveError):
    """The arrays given to a call do not fit the model."""

    @classmethod
    def out_of_range(cls, where: str, index: int, size: int) -> "InputError":
        return cls(f"{where}: index {index} is out of range for an axis of size {size}")

    @classmethod
    def unknown_token(cls, where: str, token: int, size: int) -> "InputError":
        return cls(f"{where}: index {token} is out of range for a vocabulary of {size} tokens")


class SizeError(InputError):
    """The inputs' open sizes do not go together."""


class ContextError(InputError):
    """A sequence is longer than a language model's context."""


class ArtifactError(KernweaveError):
    """A compiled model or a snapshot cannot be written, or cannot be loaded here."""


class TableError(KernweaveError):
    """A tuning table cannot be read or written, or breaks the rules of its format."""


def one_line(error: BaseException) -> str:
    """Returns another library's message on one line, to be quoted in one of Kernweave's."""
    return " ".join(str(error).split())


def _is_lack_of_memory(fault: Exception) -> bool:
    if isinstance(fault, RuntimeError):  # no room for a thread's stack, or for a PyTorch tensor
        return any(x in str(fault) for x in ("can't start new thread", "can't allocate memory"))
    return isinstance(fault, MemoryError) or getattr(fault, "errno", None) == errno.ENOMEM


@contextmanager
def memory_to(purpose: str, error: type[KernweaveError] = InputError) -> Iterator[None]:
    """Reports a lack of memory as an error of Kernweave's. It also decorates a function."""
    try:
        yield
    except Exception as fault:
        if not _is_lack_of_memory(fault):
            raise
        traceback.clear_frames(fault.__traceback__)  # The frames would keep their memory alive.
        detail = f" ({fault})" if str(fault) else ""
        raise error(f"not enough memory to {purpose}{detail}") from None


# Decorates each function through which a user starts a compile.
memory_to_compile = memory_to("compile the model", UnsupportedError)


def whole_number(name: str, value: Any, least: int = 0) -> int:
    """Checks that an argument is a whole number of at least `least`, and returns it."""
    is_whole = type(value) is int or (not isinstance(value, bool) and isinstance(value, Integral))
    if not is_whole or value < least:
        raise InputError(f"{name} must be a whole number of {least} or more, not {value!r}")
    return int(value)


def check(condition: bool, message: str) -> None:
    """Raises a `ModelError` unless the condition holds."""
    if not condition:
        raise ModelError(message)
