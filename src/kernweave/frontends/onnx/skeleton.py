"""Cuts the large initializers' data out of an ONNX file before it is parsed.

Protobuf would copy all the weights while it parses, and each one again whenever it is read.
"""

from __future__ import annotations

import os
from collections.abc import Iterator

import numpy as np

TOKEN_BYTES = 16
_PATH = (7, 5, 9)  # the numbers of ModelProto.graph, GraphProto.initializer, TensorProto.raw_data
_LEAST_CUT = 1 << 16  # bytes
_VARINT, _DELIMITED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}  # by wire type


def _varint(data: memoryview, at: int) -> tuple[int, int]:
    """Returns a number, and the position after it."""
    value = 0
    for shift in range(0, 70, 7):
        value |= ((byte := data[at]) & 127) << shift
        at += 1
        if byte < 128:
            return value, at
    raise IndexError


def _encoded(number: int) -> bytes:
    digits = [number >> shift & 127 for shift in range(0, max(number.bit_length(), 1), 7)]
    return bytes([*(digit | 128 for digit in digits[:-1]), digits[-1]])


def _long_fields(message: memoryview, number: int) -> Iterator[tuple[int, int, int]]:
    """Yields where each long field of this number has its length, its content and its end."""
    at = 0
    while at < len(message):
        tag, after_tag = _varint(message, at)
        if tag & 7 not in (_VARINT, _DELIMITED):
            at = after_tag + _FIXED_BYTES[tag & 7]
            continue
        length, at = _varint(message, after_tag)
        if tag & 7 == _DELIMITED:
            if at + length > len(message):
                raise IndexError
            if tag >> 3 == number and length >= _LEAST_CUT:
                yield after_tag, at, at + length
            at += length


def _cut(message: memoryview, path: tuple[int, ...], cut: dict[bytes, np.ndarray]) -> bytes:
    if not path:
        token = os.urandom(TOKEN_BYTES)  # No file can hold it.
        cut[token] = np.frombuffer(message, np.uint8)
        return token
    parts: list[bytes | memoryview] = []
    done = 0
    for length_at, start, end in _long_fields(message, path[0]):
        content = _cut(message[start:end], path[1:], cut)
        parts += [message[done:length_at], _encoded(len(content)), content]
        done = end
    return b"".join([*parts, message[done:]])


def skeleton_of(model: bytes | memoryview) -> tuple[bytes | memoryview, dict[bytes, np.ndarray]]:
    """Returns the model with tokens in place of long `raw_data`, and a view of each token's data.

    A model that is malformed or has little such data comes back as it is.
    """
    whole, cut = memoryview(model).toreadonly(), dict[bytes, np.ndarray]()
    try:
        skeleton = _cut(whole, _PATH, cut) if len(whole) > _LEAST_CUT else model
    except LookupError:
        return model, {}
    # The views keep the whole file in memory, beside what protobuf copies.
    return (skeleton, cut) if 2 * len(skeleton) < len(whole) else (model, {})
