"""The steps that Python runs between segments: those that look inside strings, or decode images.

A script names a step by its key in `_STEPS`, and gives its settings as plain data. A step takes and
returns arrays, in which strings are codes.
"""

from __future__ import annotations

import math
import re
import struct
from collections.abc import Callable, Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np

from kernweave.contract import patterns
from kernweave.contract.images import decode_image
from kernweave.contract.signature import dtype_named
from kernweave.contract.strings import CALL_CODES
from kernweave.support.errors import InputError, KernweaveError, one_line

_WORD = 2**32 - 1
_LEADING_INTEGER = re.compile(r"\s*[+-]?\d+", re.ASCII)
_LEADING_FLOAT = re.compile(r"\s*[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|inf|nan)", re.ASCII | re.I)
_LEADING_HEX = re.compile(r"(?ai)\s*[+-]?0x([\da-f]+\.?[\da-f]*|\.[\da-f]+)(p[+-]?\d+)?")


def _strings(codes: np.ndarray) -> list[str]:
    return CALL_CODES.get().strings(codes)


def _coded(strings: list[str], shape: Sequence[int]) -> list[np.ndarray]:
    return [CALL_CODES.get().of(strings).reshape(shape)]


def _padded(rows: Sequence[list[str]], shape: Sequence[int], pad: str) -> list[np.ndarray]:
    """Returns the rows along a new last axis, and the length of each."""
    codes, lengths = CALL_CODES.get(), np.fromiter(map(len, rows), np.int64)
    table, width = codes.of(list(chain.from_iterable(rows))), max(map(len, rows), default=0)
    if table.size < len(rows) * width:
        tokens, table = table, np.full((len(rows), width), codes.of([pad]))
        table[np.arange(width) < lengths[:, None]] = tokens
    return [table.reshape(*shape, width), lengths.reshape(shape)]


def _in_case(text: str, case: str) -> str:
    """Changes each character by itself and into one other, as the C library does."""
    if case == "NONE":
        return text
    change = str.lower if case == "LOWER" else str.upper
    if text.isascii():
        return change(text)
    return "".join(y[0] if len(y := change(x)) == 1 or case == "LOWER" else x for x in text)


def _normalise(
    x: np.ndarray, *, case: str, stopwords: Sequence[str], heeds_case: bool
) -> list[np.ndarray]:
    strings, compared = _strings(x), "NONE" if heeds_case else "LOWER"
    if stops := {_in_case(word, compared) for word in stopwords}:
        strings = [text for text in strings if _in_case(text, compared) not in stops] or [""]
    return _coded([_in_case(text, case) for text in strings], (*x.shape[:-1], len(strings)))


def _join(x: np.ndarray, y: np.ndarray) -> list[np.ndarray]:
    return _coded(list(map(str.__add__, _strings(x), _strings(y))), x.shape)


def _split(x: np.ndarray, *, delimiter: str, most: int) -> list[np.ndarray]:
    def parts(text: str) -> list[str]:
        if delimiter:
            return text.split(delimiter, most) if text else []
        if not (text := text.strip(" ")):
            return []
        return re.split(" +", text, maxsplit=max(most, 0)) if most else [text]

    return _padded(list(map(parts, _strings(x))), x.shape, "")


def _full_match(x: np.ndarray, *, pattern: str) -> list[np.ndarray]:
    matches = map(patterns.compiled(pattern).fullmatch, _strings(x))
    return [np.fromiter(map(bool, matches), bool).reshape(x.shape)]


def _tokenise(
    x: np.ndarray, *, pattern: str, separators: Sequence[str], shortest: int, mark: bool, pad: str
) -> list[np.ndarray]:
    if pattern == "." or list(separators) == [""]:
        rows = list(map(list, _strings(x)))
    elif separators:
        rows = [[text] for text in _strings(x)]
        for separator in separators:
            cut = ((y for text in row for y in patterns.pieces(separator, text)) for row in rows)
            rows = [[token for token in row if len(token) >= shortest] for row in cut]
    else:
        rows = list(map(patterns.finder(pattern, shortest), _strings(x)))
    if mark and any(rows):
        rows = [["\x02", *row, "\x03"] for row in rows]
    return _padded(rows, x.shape, pad)


def _format(x: np.ndarray, *, float_form: str) -> list[np.ndarray]:
    def of_float(number: float) -> str:
        return "NaN" if math.isnan(number) else format(number, float_form).replace("inf", "INF")

    write: Callable[[Any], str] = of_float if x.dtype.kind == "f" else "{:d}".format
    return _coded(list(map(write, x.ravel().tolist())), x.shape)


def _parse(x: np.ndarray, *, dtype: str) -> list[np.ndarray]:
    """As in C, the number may be followed by anything."""
    wanted, numbers = dtype_named(dtype), []
    form, read = (_LEADING_FLOAT, float) if wanted.kind == "f" else (_LEADING_INTEGER, int)
    for text in _strings(x):
        if wanted.kind == "f" and (match := _LEADING_HEX.match(text)):
            numbers.append(float.fromhex(match.group()))
        elif match := form.match(text):
            numbers.append(read(match.group()))
        else:
            raise InputError(f"{text!r} is not a number")
    return [np.array(numbers, wanted).reshape(x.shape)]


def _murmur(data: bytes, seed: int) -> int:
    """Returns the 32-bit MurmurHash3."""

    def turned(word: int, bits: int) -> int:
        return (word << bits | (word & _WORD) >> (32 - bits)) & _WORD

    def scrambled(word: int) -> int:
        return turned(word * 0xCC9E2D51, 15) * 0x1B873593 & _WORD

    state, whole = seed & _WORD, len(data) // 4
    for word in struct.unpack_from(f"<{whole}I", data):
        state = (turned(state ^ scrambled(word), 13) * 5 + 0xE6546B64) & _WORD
    state ^= scrambled(int.from_bytes(data[4 * whole :], "little")) ^ len(data)
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
        state = (state ^ state >> shift) * factor & _WORD
    return state


def _hash(x: np.ndarray, *, seed: int, of_strings: bool) -> list[np.ndarray]:
    if of_strings:
        items = [text.encode(errors="surrogateescape") for text in _strings(x)]
    else:
        items = [number.tobytes() for number in x.ravel()]
    return [np.array([_murmur(item, seed) for item in items], np.uint32).reshape(x.shape)]


_STEPS: dict[str, Callable[..., list[np.ndarray]]] = {
    "normalise": _normalise,
    "join": _join,
    "split": _split,
    "full_match": _full_match,
    "tokenise": _tokenise,
    "format": _format,
    "parse": _parse,
    "hash": _hash,
    "decode_image": decode_image,
}


def run_text_step(
    name: str, settings: Mapping[str, Any], operands: Sequence[np.ndarray], source: str
) -> list[np.ndarray]:
    """Runs a step. `source` names its node in an error."""
    try:
        return _STEPS[name](*operands, **settings)
    except KernweaveError as error:
        raise error.within(source) from None
    except (ValueError, OverflowError) as error:  # a number that is too long, or broken Unicode
        raise InputError(f"{source}: {one_line(error)}") from None
