"""A kernel's schedule as named whole numbers, called knobs, which a tuning table may override.

A generator asks for each knob as it needs it, and gives its default and the values that are legal
there. The tuner learns its search space from those calls. A table can never produce a wrong kernel,
because a value that is not legal is replaced by the nearest one that is.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TypeAlias

Schedule: TypeAlias = Mapping[str, int]


@dataclass(frozen=True)
class Knob:
    """The record of one choice that a generator made."""

    value: int
    default: int
    options: tuple[int, ...]  # the legal values, in rising order
    searched: bool = True  # whether the tuner tries the options; a table's hint may still set it


def doublings(low: int, high: int) -> list[int]:
    """Returns `low`, 2 * `low`, 4 * `low` and so on below `high`, and then `high` itself."""
    return [*(low << n for n in range(high.bit_length()) if low << n < high), high]


class Knobs:
    """Answers one group's generators from the `wanted` schedule, and records what was `chosen`."""

    def __init__(self, wanted: Schedule | None = None) -> None:
        self.wanted = wanted or {}
        self.chosen: dict[str, Knob] = {}

    def choose(self, name: str, default: int, options: Iterable[int], searched: bool = True) -> int:
        """Returns the legal value that is nearest to the wanted one, on a logarithmic scale."""
        legal = tuple(sorted({default, *options}))
        wanted = math.log(2 * max(self.wanted.get(name, default), 0) + 1)
        value = min(legal, key=lambda option: abs(math.log(2 * option + 1) - wanted))
        self.chosen[name] = Knob(value, default, legal, searched)
        return value

    def switch(self, name: str, default: bool, searched: bool = True) -> bool:
        """Returns a knob that is either on or off."""
        return bool(self.choose(name, int(default), (0, 1), searched))


def overrides(chosen: Mapping[str, Knob]) -> dict[str, int]:
    """Returns the shortest schedule that gives these values."""
    return {name: knob.value for name, knob in chosen.items() if knob.value != knob.default}


def departures(wanted: Schedule, chosen: Mapping[str, Knob]) -> dict[str, str]:
    """Returns the reason for each wanted value that was not taken as it is."""
    reasons = {}
    for name, value in wanted.items():
        if name not in chosen:
            reasons[name] = f"dropped, since this kernel has no {name} to set"
        elif chosen[name].value != value:
            options = ", ".join(map(str, chosen[name].options))
            reasons[name] = f"adjusted to {chosen[name].value}, since this kernel takes {options}"
    return reasons
