"""Merges tables."""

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
    """A place at which two tables had different values."""

    place: str
    kept: Any
    dropped: Any
    kept_from: str


def _same(a: Any, b: Any) -> bool:
    """Compares two values as JSON, where true is not 1."""
    return json.dumps(a, sort_keys=True) == json.dumps(b, sort_keys=True)


def _unite_measurements(leaf: dict[str, Any], section: Field) -> Iterable[Conflict]:
    for new in section["measured"].elements():
        dropped = store_measurement(leaf, deepcopy(new.value))
        if dropped is not None:
            schedule = new["schedule"]
            yield Conflict(schedule.place, schedule.value, dropped, new.label)


def _unshadow(leaf: dict[str, Any], later: Field) -> Iterable[Conflict]:
    """Removes the earlier attrs that would hide the later leaf's own tiling fields.

    A `dim` among a leaf's attrs takes precedence over the leaf's own `dim`.
    """
    attrs = (leaf.get("metadata") or {}).get("attrs") or {}
    later_attrs = later.get("metadata", {}).get("attrs", {})
    for name in TILING_FIELDS:
        field = later.get(name)
        shadowed = attrs.get(name) not in (None, "", field.value)
        if field.value and shadowed and not later_attrs.get(name).value:
            yield Conflict(field.place, field.value, attrs.pop(name), field.label)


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
    """Returns the merged table and the conflicts. A later value wins; measurements are united."""
    merged = Table.empty(label)
    conflicts = [conflict for table in tables for conflict in _merge(merged.content, table.root)]
    return merged, conflicts
