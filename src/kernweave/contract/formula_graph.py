"""Walks over formulas that share their parts.

Each layer of a model can use the size before it several times, so a formula that is written out
may double with every layer. These walks visit a shared part once and never recurse. They also
leave their results on the parts, so that the next layer's formula costs only what it adds.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, Protocol, Self, TypeVar


class Part(Protocol):
    facts: dict[Hashable, Any]  # what the walks have found out about it

    @property
    def inner(self) -> tuple[Self, ...]:
        """The parts that it uses directly."""


P = TypeVar("P", bound=Part)
T = TypeVar("T")


def unfinished(roots: Iterable[P], is_finished: Callable[[P], bool]) -> Iterator[P]:
    """Yields the unfinished parts, each after those it uses. The caller must finish each one."""
    stack = list(roots)[::-1]
    while stack:
        if is_finished(stack[-1]):
            stack.pop()
        elif waiting := [part for part in stack[-1].inner if not is_finished(part)]:
            stack += reversed(waiting)
        else:
            yield stack.pop()


def remembered(compute: Callable[[P], T]) -> Callable[[P], T]:
    """Decorates a function of a part, which may call itself on the inner parts at any depth."""

    def recall(root: P) -> T:
        if compute not in root.facts:
            for part in unfinished([root], lambda x: compute in x.facts):
                part.facts[compute] = compute(part)
        result: T = root.facts[compute]
        return result

    return recall


def results_for(
    roots: Iterable[P],
    job: str,
    arguments: Callable[[P], object],
    compute: Callable[[P, dict[P, T]], T],
) -> dict[P, T]:
    """Returns each root's result, which `compute` makes from those of its inner parts.

    A part keeps its latest result for each `job`, and that is used again while its `arguments`
    stay equal.
    """
    results: dict[P, T] = {}

    def is_finished(part: P) -> bool:
        if part not in results and (latest := part.facts.get(job)) and latest[0] == arguments(part):
            results[part] = latest[1]
        return part in results

    for part in unfinished(roots, is_finished):
        results[part] = compute(part, results)
        part.facts[job] = arguments(part), results[part]
    return results
