"""Splits a count into parts whose sizes differ by at most one.

A register tile's size must be known when its code is generated. An even split needs few sizes and
leaves no tiny tile at the end, so a kernel can hold code for each size and pick one at run time.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from kernweave.contract.symbolic import Dim
from kernweave.loopir.function import Value
from kernweave.support.splitting import even_blocks


@dataclass(frozen=True, eq=False)
class Part:
    """One part of an even split."""

    number: Value
    count: Value  # of all the parts
    start: Value
    size: Value


def even_sizes(count: Dim, most: int) -> list[int]:
    """Returns the sizes that can occur when `count` is split into parts of at most `most`."""
    if not isinstance(count, int):
        return list(range(1, most + 1))
    return [size for size, _ in even_blocks(count, max(-(-count // most), 1))]


def even_start(part: Value, count: Value, parts: Value) -> Value:
    """Returns where part number `part` begins when `count` is split into `parts`."""
    return part * (count / parts) + part.function.min(part, count % parts)


@contextmanager
def even_parts(total: Value, most: int) -> Iterator[Part]:
    """Loops over the fewest parts of at most `most` that cover `total`."""
    count = (total + (most - 1)) / most
    with total.function.loop(0, count) as number:
        start = even_start(number, total, count)
        yield Part(number, count, start, even_start(number + 1, total, count) - start)


def each_case(value: Value, cases: Iterable[int]) -> Iterator[int]:
    """Yields each case other than 0, inside a branch that runs when `value` equals that case."""
    for case in sorted(set(cases) - {0}, reverse=True):
        with value.function.when(value.eq(case)):
            yield case
