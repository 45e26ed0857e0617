"""Finds the cheapest way to put each of some items on one of two sides, by a minimum cut."""

from __future__ import annotations

from collections import Counter, defaultdict, deque
from collections.abc import Hashable, Mapping
from typing import TypeVar

T = TypeVar("T", bound=Hashable)


def best_to_move(gains: Mapping[T, int], ties: Mapping[tuple[T, T], int]) -> set[T]:
    """Returns the smallest set of items that has the greatest gain.

    Moving an item earns its gain, which may be negative. A tie costs its weight if just one of its
    two items moves. Gains flow along the ties to cancel losses, and what is left decides.
    """
    left = dict(gains)
    room: defaultdict[T, Counter[T]] = defaultdict(Counter)
    for (a, b), weight in ties.items():
        room[a][b] += weight
        room[b][a] += weight
    moved: set[T] = set()
    for start in gains:
        while left[start] > 0 and start not in moved:
            came_from, queue = {start: start}, deque([start])
            while queue and left[queue[0]] >= 0:
                item = queue.popleft()
                fresh = [x for x, n in room[item].items() if n and x not in came_from]
                came_from |= dict.fromkeys(fresh, item)
                queue += (x for x in fresh if x not in moved)
            if not queue:
                moved.update(came_from)
                break
            end = item = queue[0]
            path = []
            while item != start:
                path.append((came_from[item], item))
                item = came_from[item]
            flow = min(left[start], -left[end], *(room[a][b] for a, b in path))
            left[start], left[end] = left[start] - flow, left[end] + flow
            for a, b in path:
                room[a][b], room[b][a] = room[a][b] - flow, room[b][a] + flow
    return moved
