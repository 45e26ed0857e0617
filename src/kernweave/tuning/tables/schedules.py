"""Takes the passes' choices and the kernels' schedules from a table, and reports what was taken."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from kernweave.contract.symbolic import estimate, product
from kernweave.frontends.akg.description import Description
from kernweave.fusion.groups import Group
from kernweave.kernels.knobs import Knob, Schedule, departures
from kernweave.kernels.library import Generated
from kernweave.machine.target import GPUS, schedule_family
from kernweave.tuning.tables.hints import Hint, hints_for
from kernweave.tuning.tables.kernel_keys import kernel_keys
from kernweave.tuning.tables.keys import Keys, description_keys
from kernweave.tuning.tables.layers import Choices
from kernweave.tuning.tables.lookup import look_up
from kernweave.tuning.tables.measurement import Measurement
from kernweave.tuning.tables.table import Table


def keys_of(group: Group, description: Description | None) -> Keys:
    """Returns a kernel's keys. All the kernels of an AKG description have that description's."""
    return description_keys(description) if description else kernel_keys(group)


def _weight(group: Group) -> tuple[bool, bool, int]:
    """Ranks a group: by whether it has an anchor, then whether it reduces, then by size."""
    return group.anchor is not None, bool(group.axes), estimate(product(group.domain))


def main_group(groups: Sequence[Group]) -> Group:
    """Returns the main loop nest of a description, for which alone its attrs are meant."""
    largest = max(_weight(x)[2] for x in groups)
    return max((x for x in groups if x.anchor or _weight(x)[2] == largest), key=_weight)


@dataclass(frozen=True)
class TableSchedules:
    """A table, as it applies to one model on one target."""

    table: Table
    description: Description | None
    target: str
    processor: str  # the name of this machine's processor for the target
    threads: int
    any_processor: bool  # whether to accept measurements from other processors of this target
    given: Mapping[str, Any] = field(default_factory=dict)  # the caller's own attrs

    @cached_property
    def _attrs(self) -> dict[str, Any]:
        return look_up(self.table, self.description, self.given).attrs if self.description else {}

    @cached_property
    def choices(self) -> Choices:
        """Answers the passes."""

        def wanted(keys: Keys, digest: str) -> Schedule:
            return best.schedule if (best := self._best(keys, digest)) else {}

        return Choices(wanted)

    def _measurements(self, keys: Keys, digest: str) -> list[Measurement]:
        return [x for x in self.table.measurements(keys) if x.kernel == digest]

    def measured(self, group: Group, digest: str) -> Measurement | None:
        return self._best(keys_of(group, self.description), digest)

    def _best(self, keys: Keys, digest: str) -> Measurement | None:
        """Returns the measurement that suits a kernel or a layer best, if there is one.

        This processor's comes before another's, then the nearest thread count, then the latest.
        """
        usable = [
            x
            for x in self._measurements(keys, digest)
            if schedule_family(x.target) == schedule_family(self.target)
            and (self.any_processor or x.cpu == self.processor)
        ]

        def distance(x: Measurement) -> tuple[bool, float]:
            return x.cpu != self.processor, abs(math.log(x.threads) - math.log(self.threads))

        return min(reversed(usable), key=distance, default=None)

    def _hints(self, group: Group, groups: Sequence[Group]) -> list[Hint]:
        if not self._attrs:
            return []
        is_main = group is main_group(groups)
        return hints_for(self._attrs, group, self.target in GPUS) if is_main else []

    def schedule(self, groups: Sequence[Group], group: Group, digest: str) -> Schedule:
        """Returns a kernel's measured schedule or, if it has none, what AKG's attrs hint at."""
        if measured := self.measured(group, digest):
            return measured.schedule
        return {hint.knob: hint.value for hint in self._hints(group, groups) if hint.knob}

    def _notes(self, kind: str, keys: Keys, digest: str, knobs: Mapping[str, Knob]) -> list[str]:
        """Returns notes on the measurements of one kernel or layer."""
        label = f"{kind} {digest[:12]}"
        if measured := self._best(keys, digest):
            taken = ", ".join(f"{name}={value}" for name, value in measured.schedule.items())
            changes = departures(measured.schedule, knobs).items()
            return [
                f"{label}: {taken or 'the default'}, as measured on {measured.cpu}",
                *(f"{label}: {name} is {change}" for name, change in changes),
            ]
        others = self._measurements(keys, digest)[-1:]
        return [f"{label}: not used, since it was measured on {x.cpu} ({x.target})" for x in others]

    def account(self, kernels: Mapping[Group, Generated]) -> list[str]:
        """Returns notes on what was taken from the table, and on why anything was not."""
        notes = []
        for layer in self.choices.layers.values():
            notes += self._notes(layer.kind, layer.keys, layer.digest, layer.knobs.chosen)
        for group, generated in kernels.items():
            keys, changes = (
                keys_of(group, self.description),
                departures(generated.wanted, generated.knobs),
            )
            measured = self._best(keys, generated.digest)
            notes += self._notes(generated.kind, keys, generated.digest, generated.knobs)
            for hint in self._hints(group, list(kernels)):
                if not hint.knob or measured:
                    reason = hint.reason or "a measured schedule comes first"
                    notes.append(f"{hint.attr}: dropped, since {reason}")
                else:
                    outcome = changes.get(hint.knob, "used")
                    notes.append(f"{hint.attr}: {hint.knob}={hint.value} is {outcome}")
        return list(dict.fromkeys(notes)) or ["it has nothing for this model"]
