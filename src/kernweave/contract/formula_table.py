"""A manifest as JSON text, in which the long parts of formulas are stored only once.

They stand in the list "formulas", each as `[function, left, right]`. Wherever one is used, in the
manifest or in a later entry of the list, it is written `{"$formula": its position}`.
"""

from __future__ import annotations

import json
from typing import Any

from kernweave.contract.formula_graph import unfinished
from kernweave.contract.symbolic import Call, call_from_json, call_to_json

_TABLE, _REFERENCE = "formulas", "$formula"


def manifest_text(manifest: dict[str, Any]) -> str:
    """Returns the JSON text of a manifest that holds results of `symbolic.to_json`."""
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
    return json.dumps({_TABLE: list(map(call_to_json, positions)), **manifest}, default=reference)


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
        calls.append(call_from_json(decoder.decode(json.dumps(entry))))
    return decoder.decode(json.dumps(manifest))
