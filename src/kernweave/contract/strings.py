"""The codes that stand for strings in compiled code, which only moves and compares them.

The strings that a model holds have fixed codes, and the empty string has 0. Any other gets the next
free code when a call first meets it. So within a call, two strings are equal if their codes are.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np

from kernweave.support.errors import InputError, ModelError

STRING = np.dtype(object)  # of the arrays that callers see


def text_of(value: Any) -> str:
    """Bytes that are not UTF-8 are kept apart from all others, and so can still be compared."""
    return value.decode(errors="surrogateescape") if isinstance(value, bytes) else str(value)


def string_array(name: str, value: Any) -> np.ndarray:
    """Returns an input as an array of objects, or refuses it."""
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
        self.array = np.array(strings, STRING)
        self.codes = {string: code for code, string in enumerate(strings)}


class Codes(dict[Any, int]):
    """The code of each string that one call has met."""

    def __init__(self, fixed: FixedStrings) -> None:
        self._fixed, self._fresh = fixed, list[str]()

    def __missing__(self, string: str) -> int:
        if (code := self._fixed.codes.get(string)) is None:
            code = len(self._fixed.array) + len(self._fresh)
            self._fresh.append(string)
        self[string] = code
        return code

    def of(self, strings: Iterable[str]) -> np.ndarray:
        return np.fromiter(map(self.__getitem__, strings), np.int64)

    def encoded(self, array: np.ndarray) -> np.ndarray:
        """Like ONNX Runtime, this takes the text of any object that is no string, such as NaN."""
        items = array.ravel().tolist()
        are_strings = {str}.issuperset(map(type, items))
        return self.of(items if are_strings else map(text_of, items)).reshape(array.shape)

    def decoded(self, codes: np.ndarray) -> np.ndarray:
        fixed, flat = self._fixed.array, codes.ravel()
        try:
            if not self._fresh:
                return fixed.take(flat).reshape(codes.shape)
            strings, is_fresh = fixed.take(flat, mode="clip"), flat >= len(fixed)
            strings[is_fresh] = np.array(self._fresh, STRING)[flat[is_fresh] - len(fixed)]
        except IndexError:
            raise ModelError("the model uses a number as a string") from None
        return strings.reshape(codes.shape)


# Those of the running call, for its steps that work on text.
CALL_CODES: ContextVar[Codes] = ContextVar("codes")
