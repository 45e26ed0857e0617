"""Searches for the readings of a compute key's digits, in which "12" may be 1 and 2, or 12."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from functools import reduce
from operator import and_, or_

Numbers = tuple[int, ...]

_SPLIT_STEPS = 5_000  # for one field
_LIVENESS_STEPS = 100_000  # for one key


class TooManyReadings(Exception):
    """The search would take too long."""


def splits(digits: str, least: int, most: int, count: int | None) -> list[Numbers]:
    """Returns each way to read the digits as up to `count` rising numbers, `least` to `most`."""
    found: list[Numbers] = []
    pending: list[tuple[int, Numbers]] = [(0, ())]
    for _ in range(_SPLIT_STEPS):
        if not pending:
            return sorted(found)
        start, numbers = pending.pop()
        if start == len(digits):
            found.append(numbers)
        elif len(numbers) != count:
            widest = 1 if digits[start] == "0" else len(str(most))
            for end in range(start + 1, min(start + widest, len(digits)) + 1):
                if (numbers[-1] if numbers else least) <= (n := int(digits[start:end])) <= most:
                    pending.append((end, (*numbers, n)))
    raise TooManyReadings


def _mask(tensors: Iterable[int]) -> int:
    return reduce(or_, (1 << tensor for tensor in tensors), 0)


def live_choices(
    fields: Sequence[Sequence[Numbers]], needed: Iterable[int]
) -> tuple[list[list[Numbers]], int]:
    """Returns the choices that belong to a live reading, and the number of such readings.

    Each field offers several choices of tensors to use. A reading takes one choice from each field,
    and is live if it uses every `needed` tensor.

    This is dynamic programming. A state is the bit mask of the tensors that are still unused, so
    readings that lead to the same state are searched once.
    """
    masks = [[_mask(choice) for choice in field] for field in fields]
    certain = reduce(or_, (reduce(and_, field) for field in masks), 0)
    reachable = [0]
    for field in masks:
        reachable.append(reduce(or_, field, reachable[-1]))
    layers = [Counter({_mask(needed) & ~certain: 1})]
    steps = 0
    # Count from the outputs backwards, so that a wrong choice soon leaves a tensor out of reach.
    for field, within_reach in zip(masks[::-1], reachable[-2::-1], strict=True):
        steps += len(layers[-1]) * len(field)
        if steps > _LIVENESS_STEPS:
            raise TooManyReadings
        layer: Counter[int] = Counter()
        for unused, ways in layers[-1].items():
            for choice in field:
                if not unused & ~choice & ~within_reach:
                    layer[unused & ~choice] += ways
        layers.append(layer)
    # Then go forwards, and keep the choices that lead to a state from which all can be used.
    kept, solvable = [], {0}
    for choices, field, layer in zip(fields, masks, layers[-2::-1], strict=True):
        moves = [(x, i) for x in layer for i, mask in enumerate(field) if x & ~mask in solvable]
        kept.append([choices[i] for i in sorted({i for _, i in moves})])
        solvable = {unused for unused, _ in moves}
    return kept, layers[-1][0]
