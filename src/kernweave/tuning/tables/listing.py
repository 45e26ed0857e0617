"""Lists a table's entries as plain data, with their keys decoded."""

from __future__ import annotations

from typing import Any

from kernweave.support.errors import TableError
from kernweave.support.json_fields import Field
from kernweave.tuning.tables.decode import decode_compute, decode_shapes, expand_runs
from kernweave.tuning.tables.measurement import read_measurements
from kernweave.tuning.tables.table import TILING_FIELDS, Table, attrs_of, entries
from kernweave.tuning.tables.wiring import TooManyReadings


def _computation(key: str) -> dict[str, Any]:
    blank: dict[str, Any] = {
        "inputs": None,
        "expressions": [],
        "readings": None,
        "ambiguous_at": [],
    }
    try:
        found = decode_compute(key)
    except TableError as error:
        return blank | {"notes": [f"cannot be decoded: {error}"]}
    except TooManyReadings:
        return blank | {"notes": ["too long to decode"]}
    notes = []
    if places := ", ".join(found.ambiguous_at):
        count = f"{found.readings} readings" if found.searched else "too many readings to search"
        notes.append(f"ambiguous at {places}: {count}")
    if unused := ", ".join(f"t{tensor}" for tensor in found.unused):
        hint = ", perhaps because a key shows only the first operand of a group"
        notes.append(f"no use shown for {unused}{hint * found.live}")
    return {
        "inputs": found.inputs,
        "expressions": found.lines(),
        "readings": found.readings if found.searched else None,
        "ambiguous_at": found.ambiguous_at,
        "notes": notes,
    }


def _attrs(level: Field) -> dict[str, Any]:
    return {name: attr.value for name, attr in attrs_of(level).items()}


def _leaf(shape: str, dtype: str, leaf: Field) -> dict[str, Any]:
    try:
        shapes = decode_shapes(shape)
    except TableError:
        shapes = None
    return {
        "shape": shape,
        "dtype": dtype,
        "shapes": shapes,
        "dtypes": expand_runs(dtype),
        "attrs": _attrs(leaf),
        **{name: leaf.get(name).value for name in TILING_FIELDS},
        "measurements": [measurement.stored() for measurement in read_measurements(leaf)],
    }


def list_entries(table: Table) -> list[dict[str, Any]]:
    return [
        {
            "entry": number,
            "compute": key,
            **_computation(key),
            "attrs": _attrs(entry),
            "leaves": [
                _leaf(shape, dtype, leaf)
                for shape, level in entries(entry).items()
                for dtype, leaf in entries(level).items()
            ],
        }
        for number, (key, entry) in enumerate(entries(table.root).items(), 1)
    ]
