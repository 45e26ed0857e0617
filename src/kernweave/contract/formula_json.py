"""Formulas as JSON, and a manifest as text in which their long parts are stored only once.

They stand in the list "formulas", each as `[function, left, right]`. Wherever one is used, in the
manifest or in a later entry of the list, it is written `{"$formula": its position}`.
"""

from __future__ import annotations

import json
import operator
from typing import Any

from kernweave.contract.formula_graph import unfinished
from kernweave.contract.symbolic import FUNCTIONS, Atom, Call, Dim, Symbol, collected
from kernweave.support.errors import ModelError

_TABLE, _REFERENCE = "formulas", "$formula"


def _call_to_json(call: Call) -> list[Any]:
    return [call.function, *map(to_json, call.operands)]


def _call_from_json(data: Any) -> Call:
    function, left, right = data
    if function not in FUNCTIONS:
        raise ValueError(f"{function!r} is not a function of sizes")
    try:
        return Call(function, from_json(left), from_json(right))
    except ModelError as error:  # No compile writes a formula that is past the limits.
        raise ValueError(str(error)) from None


def to_json(value: Dim) -> Any:
    """Returns an integer, or a list of terms of the form `[factor, atom...]`.

    An atom is a symbol's name, or `[function, left, right]`. A long call stays as it is, so only
    `manifest_text` can write the result as text.
    """
    if isinstance(value, int):
        return value

    def item(atom: Atom) -> Any:
        if isinstance(atom, Call):
            return atom if atom.is_long else _call_to_json(atom)
        return str(atom)

    return [[factor, *map(item, atoms)] for atoms, factor in value.terms]


def from_json(data: Any) -> Dim:
    """Reverses `to_json`. The symbols lose their ranges, so only evaluate or print the result."""
    if isinstance(data, int):
        return data

    def atom(item: Any) -> Atom:
        if isinstance(item, str):
            return Symbol(item, signed=True)
        return item if isinstance(item, Call) else _call_from_json(item)

    return collected(
        (tuple(sorted(map(atom, atoms))), operator.index(factor)) for factor, *atoms in data
    )


def manifest_text(manifest: dict[str, Any]) -> str:
    """Returns the JSON text of a manifest that holds results of `to_json`."""
    positions: dict[Call, int] = {}

    def reference(value: object) -> dict[str, int]:
        if not isinstance(value, Call):
            raise TypeError(f"a manifest cannot hold a {type(value).__name__}")
        for call in unfinished([value], positions.__contains__):
            positions[call] = len(positions)
        return {_REFERENCE: positions[value]}

    text = json.dumps(manifest, default=reference)  # which also fills the table
    if not positions:
        return text
    return json.dumps({_TABLE: list(map(_call_to_json, positions)), **manifest}, default=reference)


def parse_manifest(text: bytes) -> Any:
    """Reverses `manifest_text`. A damaged table raises an error that `well_formed` reports."""
    manifest = json.loads(text)
    if _TABLE not in manifest:
        return manifest
    calls: list[Call] = []

    def resolved(fields: dict[str, Any]) -> Any:
        if fields.keys() != {_REFERENCE}:
            return fields
        # An entry sees only the earlier ones, so there can be no cycle.
        if type(position := fields[_REFERENCE]) is not int or not 0 <= position < len(calls):
            raise ValueError(f"formula {position!r} is used, but is not defined before")
        return calls[position]

    decoder = json.JSONDecoder(object_hook=resolved)
    for entry in manifest.pop(_TABLE):
        calls.append(_call_from_json(decoder.decode(json.dumps(entry))))
    return decoder.decode(json.dumps(manifest))
