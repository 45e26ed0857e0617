"""Several tables as one: a later value wins, and measurements are united."""

from __future__ import annotations

import json
from collections.abc import Iterable
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

from kernweave.support.json_fields import Field
from kernweave.tuning.tables.measurement import FIELD, store_measurement
from kernweave.tuning.tables.table import TILING_FIELDS, Table

_LEAF_DEPTH = 3


@dataclass(frozen=True)
class Conflict:
    place: str
    kept: Any
    dropped: Any
    kept_from: str


def _same(a: Any, b: Any) -> bool:
    """As JSON, where true is not 1."""
    return json.dumps(a, sort_keys=True) == json.dumps(b, sort_keys=True)


def _unite_measurements(leaf: dict[str, Any], section: Field) -> Iterable[Conflict]:
    for new in section["measured"].elements():
        dropped = store_measurement(leaf, deepcopy(new.value))
        if dropped is not None:
            schedule = new["schedule"]
            yield Conflict(schedule.place, schedule.value, dropped, new.label)


def _unshadow(leaf: dict[str, Any], later: Field) -> Iterable[Conflict]:
    """A `dim` among the attrs comes before the leaf's own, so an earlier one there has to go."""
    attrs = (leaf.get("metadata") or {}).get("attrs") or {}
    later_attrs = later.get("metadata", {}).get("attrs", {})
    for name in TILING_FIELDS:
        own = later.get(name)
        shadowed = attrs.get(name) not in (None, "", own.value)
        if own.value and shadowed and not later_attrs.get(name).value:
            yield Conflict(own.place, own.value, attrs.pop(name), own.label)


def _merge(into: dict[str, Any], later: Field) -> Iterable[Conflict]:
    in_entry = "metadata" not in later.path
    for name, member in later.members().items():
        old, new = into.get(name), member.value
        if old is None or old == "":
            into[name] = deepcopy(new)
        elif isinstance(old, dict) and isinstance(new, dict):
            yield from _merge(old, member)
        elif in_entry and member.path[_LEAF_DEPTH:] == (FIELD, "measured"):
            yield from _unite_measurements({FIELD: into}, later)
        elif new not in (None, "") and not _same(old, new):
            yield Conflict(member.place, new, old, member.label)
            into[name] = deepcopy(new)
    if in_entry and len(later.path) == _LEAF_DEPTH:
        yield from _unshadow(into, later)


def merge_tables(tables: Iterable[Table], label: str) -> tuple[Table, list[Conflict]]:
    merged = Table.empty(label)
    conflicts = [conflict for table in tables for conflict in _merge(merged.content, table.root)]
    return merged, conflicts
