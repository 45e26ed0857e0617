"""The tuner's measurements, and the form in which a leaf stores them."""

from __future__ import annotations

import sys
from dataclasses import asdict, dataclass
from typing import Any

from kernweave.support.json_fields import Field

FIELD = "kernweave"  # the field of a leaf that holds its measurements
VERSION = 1
_IDENTITY = ("kernel", "cpu", "target", "threads", "sizes")


@dataclass(frozen=True)
class Trial:
    schedule: dict[str, int]
    speedup: float  # over the default; 0 for a candidate whose result was wrong


@dataclass(frozen=True)
class Measurement:
    """What the tuner learnt about one kernel on one processor."""

    kernel: str  # a digest of the generated kernel's description
    kind: str
    cpu: str
    target: str
    threads: int
    sizes: dict[str, int]
    schedule: dict[str, int]  # the winner; empty if nothing beat the default
    speedup: float
    trials: tuple[Trial, ...]

    @property
    def identity(self) -> list[object]:
        """What was measured, and where. A leaf holds one measurement of each identity."""
        return [getattr(self, name) for name in _IDENTITY]

    def stored(self) -> dict[str, Any]:
        return asdict(self) | {"trials": [asdict(trial) for trial in self.trials]}


def _integers(place: Field) -> dict[str, int]:
    return {name: value.integer() for name, value in place.members().items()}


def _speedup(place: Field) -> float:
    if not 0 <= place.number() <= sys.float_info.max:
        place.expect("a finite number of 0 or more")
    return place.number()


def _trial(place: Field) -> Trial:
    return Trial(_integers(place["schedule"]), _speedup(place["speedup"]))


def read_measurement(place: Field) -> Measurement:
    return Measurement(
        kernel=place["kernel"].text(),
        kind=place["kind"].text(),
        cpu=place["cpu"].text(),
        target=place["target"].text(),
        threads=place["threads"].integer(least=1),
        sizes=_integers(place["sizes"]),
        schedule=_integers(place["schedule"]),
        speedup=_speedup(place["speedup"]),
        trials=tuple(map(_trial, place["trials"].elements())),
    )


def read_measurements(leaf: Field) -> list[Measurement]:
    section = leaf.get(FIELD)
    if section.value is None:
        return []
    if (version := section["version"].integer(least=1)) > VERSION:
        section.fail(f"version {version} is newer than {VERSION}; upgrade Kernweave to read it")
    return [read_measurement(place) for place in section["measured"].elements()]


def store_measurement(leaf: dict[str, Any], new: dict[str, Any]) -> dict[str, int] | None:
    """Adds a measurement to a leaf, or merges it with the one that has the same identity.

    Returns the earlier winning schedule if that has been replaced. Both arguments are JSON, so that
    unknown fields survive.
    """
    if leaf.get(FIELD) is None:
        leaf[FIELD] = {"version": VERSION, "measured": []}
    measured = leaf[FIELD]["measured"]
    old = next((x for x in measured if all(x[name] == new[name] for name in _IDENTITY)), None)
    if old is None:
        measured.append(new)
        return None
    trials: dict[frozenset[tuple[str, int]], dict[str, Any]] = {}
    for trial in (*old["trials"], *new["trials"]):
        trials.setdefault(frozenset(trial["schedule"].items()), {}).update(trial)
    # The old winner stays if the new search found no winner and never tried the old one.
    retried = any(trial["schedule"] == old["schedule"] for trial in new["trials"])
    keeps_old = old["schedule"] and not new["schedule"] and not retried
    winner = {name: (old if keeps_old else new)[name] for name in ("schedule", "speedup")}
    replaced = old["schedule"] if old["schedule"] not in ({}, winner["schedule"]) else None
    old.update(new | winner | {"trials": list(trials.values())})
    return replaced
