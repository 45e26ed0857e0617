"""Changes to one value, whatever format holds it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from random import Random

HOSTILE_NAMES = [
    'qz"; ret void }',
    "qz\nqz",
    "../../qz",
    "/qz",
    "@llvm.qz",
    "qz\0qz",
    "</script>qz",
    "qz{0}%s\\",
    "$qz[0]",
    "qz\u202e\U0001f600",
]
_EDGES = [2**power + step for power in (31, 32, 40, 48, 62, 63) for step in (-1, 0)]
_NUMBERS = [0, 0, 1, 1, -1, -1, -2, 2, 3, 4, 5, 7, 8, 16, 17, 33, 64, 255, 1000, 65536, 10**6]
_FLOATS = [0.0, -0.0, -1.0, 0.5, 1.5, 1e-45, 1e-9, 1e9, 3e38, 1e308, math.inf, -math.inf, math.nan]
_FRAGMENTS = [b"\0", b"\xff", b"\n", b'"', b"-", b"9" * 30, b"[" * 2000, b"\xef\xbb\xbf", b"e999"]


def other_integer(rng: Random, old: int) -> int:
    kind = rng.randrange(4)
    if kind == 0:
        return rng.choice([old + 1, old - 1, -old, 2 * old, old // 2])
    return rng.choice(_EDGES) * rng.choice([1, 1, -1]) if kind == 1 else rng.choice(_NUMBERS)


def other_float(rng: Random) -> float:
    return rng.choice(_FLOATS)


def other_text(rng: Random, old: str, words: Sequence[str]) -> str:
    """`words` are texts that mean something where this one stands."""
    kind, at = rng.randrange(8), rng.randrange(len(old) + 1)
    if kind < 4 and words:
        return rng.choice(words)
    if kind < 6:
        piece = rng.choice(["", ".", "_", "-", "0", "9" * 12, str(other_integer(rng, 1)), old])
        return old[:at] + piece + old[at + rng.randrange(3) :]
    return rng.choice([*HOSTILE_NAMES, "", "", old * 50, *map(str, _EDGES[:4]), "-1", "0"])


def other_bytes(rng: Random, old: bytes) -> bytes:
    data, at = bytearray(old), rng.randrange(len(old) + 1)
    span = slice(at, at + rng.choice([1, 1, 2, 4, 8, 32]))
    kind = rng.randrange(8)
    if kind < 3 and at < len(data):
        data[at] ^= 1 << rng.randrange(8)
    elif kind < 5:
        width = len(data[span])
        data[span] = (other_integer(rng, 0) % 256**width).to_bytes(width, "little")
    elif kind == 5:
        data[span] = data[span] * rng.choice([0, 2, 8])
    elif kind == 6:
        data[at:at] = rng.choice(_FRAGMENTS)
    else:
        del data[at:]
    return bytes(data)
