"""A kernel's schedule as named whole numbers, which a tuning table may override.

A generator asks for each number as it needs it, giving its default and the values that are legal
there. That one question defines the tuner's search space and keeps any table from doing harm.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TypeAlias

Schedule: TypeAlias = Mapping[str, int]


@dataclass(frozen=True)
class Knob:
    value: int
    default: int
    options: tuple[int, ...]  # rising
    searched: bool = True  # false where only a table's hint would ever ask for another value


def doublings(low: int, high: int) -> list[int]:
    """From `low` up to `high`, which is always among them."""
    return [*(low << n for n in range(high.bit_length()) if low << n < high), high]


class Knobs:
    def __init__(self, wanted: Schedule | None = None) -> None:
        self.wanted = wanted or {}
        self.chosen: dict[str, Knob] = {}

    def choose(self, name: str, default: int, options: Iterable[int], searched: bool = True) -> int:
        legal = tuple(sorted({default, *options}))
        wanted = math.log(2 * max(self.wanted.get(name, default), 0) + 1)
        value = min(legal, key=lambda option: abs(math.log(2 * option + 1) - wanted))
        self.chosen[name] = Knob(value, default, legal, searched)
        return value

    def switch(self, name: str, default: bool, searched: bool = True) -> bool:
        return bool(self.choose(name, int(default), (0, 1), searched))


def overrides(chosen: Mapping[str, Knob]) -> dict[str, int]:
    """The shortest schedule that gives these values."""
    return {name: knob.value for name, knob in chosen.items() if knob.value != knob.default}


def departures(wanted: Schedule, chosen: Mapping[str, Knob]) -> dict[str, str]:
    """Why each wanted value was not taken as it is."""
    reasons = {}
    for name, value in wanted.items():
        if name not in chosen:
            reasons[name] = f"dropped, since this kernel has no {name} to set"
        elif chosen[name].value != value:
            options = ", ".join(map(str, chosen[name].options))
            reasons[name] = f"adjusted to {chosen[name].value}, since this kernel takes {options}"
    return reasons
