"""ONNX Runtime's exception classes. Each of them is a `KernweaveError` here."""

from __future__ import annotations

from functools import cache
from typing import Any

from kernweave.onnxruntime_api import installed
from kernweave.support.errors import (
    InputError,
    KernweaveError,
    ModelError,
    SizeError,
    UnsupportedError,
)


class Fail(KernweaveError):
    """A failure for which there is no other class, such as sizes that do not go together."""


class InvalidArgument(InputError):
    """An input, an output's name or an option does not fit the model."""


class NoSuchFile(ModelError):
    """The model's file does not exist."""


class InvalidProtobuf(ModelError):
    """The file is not an ONNX model."""


class InvalidGraph(ModelError):
    """The model breaks the rules of ONNX."""


class NotImplemented(UnsupportedError):
    """The model or the option is valid, but Kernweave lacks it."""


class ModelLoadCanceled(KernweaveError):
    """The options' flag for cancelling the load is set."""


# Programs name the rest in their `except` clauses. Kernweave raises none of them.
class DeviceReset(KernweaveError): ...


class EngineError(KernweaveError): ...


class EPFail(KernweaveError): ...


class ModelLoaded(KernweaveError): ...


class ModelRequiresCompilation(KernweaveError): ...


class NoModel(KernweaveError): ...


class NotFound(KernweaveError): ...


class RuntimeException(KernweaveError): ...


@cache
def _joined(kinds: tuple[Any, ...]) -> type[KernweaveError]:
    """Returns a class that an `except` clause for any of these catches. It has the first's name."""
    unique = dict.fromkeys(kinds)
    bases = tuple(x for x in unique if not any(y is not x and issubclass(y, x) for y in unique))

    def reduce(self: Exception) -> tuple[Any, ...]:
        return _new, (flat, self.args)

    # A pickle cannot name a class that is made here, so it names those that this one joins.
    flat = tuple(y for x in kinds for y in vars(x).get("kinds", (x,)))
    members = {"__module__": __name__, "__reduce__": reduce, "kinds": flat}
    return bases[0] if len(bases) == 1 else type(kinds[0].__name__, bases, members)


def _new(kinds: tuple[Any, ...], arguments: tuple[Any, ...]) -> Exception:
    return _joined(kinds)(*arguments)


def failure(kind: type[KernweaveError], what: str | KernweaveError, *also: Any) -> Any:
    """Returns an error of this kind, with a message or in place of one of Kernweave's own.

    `also` has the built-in classes that ONNX Runtime raises in the same place. A program that has
    imported the real ONNX Runtime can also catch the error as that one's class of the same name.
    """
    real = getattr(installed.imported("onnxruntime.capi._pybind_state"), kind.__name__, kind)
    own = [x for x in type(what).__mro__ if x.__module__ == KernweaveError.__module__]
    return _new((kind, *own, real, *also), (what,) if isinstance(what, str) else what.args)


def translated(error: KernweaveError, *also: Any) -> Any:
    """Returns one of Kernweave's errors as the class that ONNX Runtime has for it."""
    if type(error).__module__ == __name__:
        return _new((type(error), *also), error.args) if also else error
    kinds = {
        SizeError: Fail,
        InputError: InvalidArgument,
        UnsupportedError: NotImplemented,
        ModelError: InvalidGraph,
    }
    kind = next((theirs for ours, theirs in kinds.items() if isinstance(error, ours)), Fail)
    return failure(kind, error, *also).with_traceback(error.__traceback__)
