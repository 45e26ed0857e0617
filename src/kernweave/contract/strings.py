"""The codes that stand for strings in compiled code, which only moves and compares them.

The strings that a model holds have fixed codes, and the empty string has 0. Any other gets the next
free code when a call first meets it. So within a call, two strings are equal if their codes are.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from contextvars import ContextVar
from typing import Any

import numpy as np

from kernweave.support.errors import InputError

STRING = np.dtype(object)  # of the arrays that callers see


def text_of(value: Any) -> str:
    """Bytes that are not UTF-8 are kept apart from all others, and so can still be compared."""
    return value.decode(errors="surrogateescape") if isinstance(value, bytes) else str(value)


def string_array(name: str, value: Any) -> np.ndarray:
    """Returns an input as an array of objects, or refuses it."""
    if isinstance(value, list | tuple | str | bytes):
        # NumPy's own strings would lose their last NULs, and each be as long as the longest.
        with suppress(ValueError):
            array = np.array(value, STRING)
            kinds = set(map(type, array.flat))
            is_ragged = any(issubclass(x, list | tuple | np.ndarray) for x in kinds)
            if any(issubclass(x, str | bytes) for x in kinds) and not is_ragged:
                return array
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise InputError(f"input {name!r} is not an array: {error}") from None
    if array.dtype.kind not in "OSTU" and array.size:
        raise InputError(f"input {name!r} must hold strings, but is {array.dtype}")
    return array.astype(STRING, copy=False)


class FixedStrings:
    """A model's own strings."""

    def __init__(self, strings: Sequence[str]) -> None:
        self.strings, self.array = strings, np.array(strings, STRING)
        self.codes = {string: code for code, string in enumerate(strings)}


class Codes:
    """The code of each string that one call has met."""

    def __init__(self, fixed: FixedStrings) -> None:
        self._fixed, self._fresh = fixed, dict[str, int]()

    def of(self, strings: list[str]) -> np.ndarray:
        """No Python code runs for a string that the model holds, as most are."""
        codes, fresh, first = (
            list(map(self._fixed.codes.get, strings)),
            self._fresh,
            len(self._fixed.array),
        )
        if None in codes:
            codes = [
                fresh.setdefault(string, first + len(fresh)) if code is None else code
                for string, code in zip(strings, codes, strict=True)
            ]
        return np.array(codes, np.int64)

    def encoded(self, array: np.ndarray) -> np.ndarray:
        """Like ONNX Runtime, this takes the text of any object that is no string, such as NaN."""
        items = array.ravel().tolist()
        are_strings = {str}.issuperset(map(type, items))
        return self.of(items if are_strings else list(map(text_of, items))).reshape(array.shape)

    def strings(self, codes: np.ndarray) -> list[str]:
        """Returns the strings of a tensor's codes, in one list."""
        fixed, fresh, first = self._fixed.strings, list(self._fresh), len(self._fixed.strings)
        return [fixed[n] if n < first else fresh[n - first] for n in codes.ravel().tolist()]

    def decoded(self, codes: np.ndarray) -> np.ndarray:
        if self._fresh:
            return np.array(self.strings(codes), STRING).reshape(codes.shape)
        return self._fixed.array.take(codes.ravel()).reshape(codes.shape)


# Those of the running call, for its steps that work on text.
CALL_CODES: ContextVar[Codes] = ContextVar("codes")
