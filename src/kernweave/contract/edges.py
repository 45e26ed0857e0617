"""Converts the inputs and outputs that are not numbers, before and after compiled code runs.

A model's edges are data in its manifest:

- `strings` lists the model's own strings, in the order of their codes. See `strings.py`.
- `inputs` and `outputs` have an entry for each of the model's ports, in order. It is None for a
  port that needs nothing, and "strings" for one whose tensors hold codes.
- An input's entry `{keys, values, carriers}` is a map. It gives the dtypes of the keys and the
  values, and the names of the two vectors that carry them.
- An output's entry `{labels}` is a matrix, which the caller gets as a dictionary for each row.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import repeat
from numbers import Integral
from operator import setitem
from typing import Any, TypeAlias

import numpy as np

from kernweave.contract.signature import TensorSpec
from kernweave.contract.strings import CALL_CODES, STRING, Codes, FixedStrings, string_array
from kernweave.support.errors import InputError, UnsupportedError

EdgeData: TypeAlias = Mapping[str, Any]
STRINGS = "strings"
_FEW_ROWS = 32


def refuse_edges(edges: EdgeData | None) -> None:
    """Refuses a model that has edges, for a purpose that has no Python around the compiled code."""
    if edges:
        ports = [name for side in ("inputs", "outputs") for name, x in edges[side].items() if x]
        place = f"{ports[0]!r} holds strings or maps" if ports else "it works on text or images"
        raise UnsupportedError(f"{place}, which only a model that runs from Python can do")


def _map_carriers(name: str, value: Any, entry: Mapping[str, Any], codes: Codes) -> list[Any]:
    if isinstance(value, list | tuple | np.ndarray) and np.shape(value) == (1,):
        value = value[0]
    if not isinstance(value, Mapping):
        raise InputError(f"input {name!r} is a map, so pass one dictionary, not {type(value)}")
    if not all(isinstance(key, str if entry["keys"] == STRINGS else Integral) for key in value):
        raise InputError(f"the keys of input {name!r} must be {entry['keys']}")
    try:
        return [
            codes.encoded(np.fromiter(items, STRING))
            if dtype == STRINGS
            else np.fromiter(items, dtype)
            for items, dtype in ((value.keys(), entry["keys"]), (value.values(), entry["values"]))
        ]
    except (TypeError, ValueError, OverflowError) as error:
        raise InputError(f"input {name!r} does not map to {entry['values']}: {error}") from None


def _dictionaries(labels: Sequence[Any], matrix: np.ndarray) -> list[dict[Any, float]]:
    """This takes longer than many models do, so each case has the form that is fastest for it."""
    if len(labels) == 2:
        (first, second), values = labels, iter(matrix.ravel().tolist())
        return [{first: x, second: next(values)} for x in values]
    if len(matrix) < _FEW_ROWS:
        return list(map(dict, map(zip, repeat(labels), matrix.tolist())))
    rows: list[dict[Any, Any]] = list(map(dict.copy, repeat(dict.fromkeys(labels), len(matrix))))
    for label, column in zip(labels, matrix.T.tolist(), strict=True):
        deque(map(setitem, rows, repeat(label), column), maxlen=0)
    return rows


def _decoded(value: Any, codes: Codes) -> Any:
    if isinstance(value, list):
        return list(map(codes.decoded, value))
    return None if value is None else codes.decoded(value)


class Edges:
    """Applies a model's edges to its calls."""

    def __init__(self, data: EdgeData) -> None:
        self._fixed, self._data = FixedStrings(data["strings"]), data
        self._inputs = {name: entry for name, entry in data["inputs"].items() if entry}
        outputs = data["outputs"].items()
        self._strings = [name for name, entry in outputs if entry == STRINGS]
        self._labels = [(name, x["labels"]) for name, x in outputs if isinstance(x, Mapping)]
        self._needs_codes = bool(self._inputs or self._strings or data["has_steps"])

    def visible_specs(self, side: str, specs: Sequence[TensorSpec]) -> list[TensorSpec]:
        """Describes the "inputs" or the "outputs". Strings and dictionaries count as objects."""
        by_name, found = {spec.name: spec for spec in specs}, []
        for name, entry in self._data[side].items():
            if isinstance(entry, Mapping):
                found.append(
                    TensorSpec(name, STRING, by_name[name].shape[:1] if "labels" in entry else ())
                )
            elif name in by_name:
                found.append(replace(by_name[name], dtype=STRING) if entry else by_name[name])
        return found

    def _encoded(self, feeds: Mapping[str, Any], codes: Codes) -> Mapping[str, Any]:
        if not self._inputs or not isinstance(feeds, Mapping):
            return feeds
        tensors = dict(feeds)
        for name, entry in self._inputs.items():
            if name not in feeds:
                takes = list(self._data["inputs"])
                raise InputError(f"missing input {name!r}; the model takes {takes}")
            if entry == STRINGS:
                tensors[name] = codes.encoded(string_array(name, feeds[name]))
            else:
                carriers = _map_carriers(name, tensors.pop(name), entry, codes)
                tensors.update(zip(entry["carriers"], carriers, strict=True))
        return tensors

    def call(
        self, run: Callable[[Mapping[str, Any]], dict[str, Any]], feeds: Mapping[str, Any]
    ) -> dict[str, Any]:
        """Makes a call, given the function that runs the model on plain tensors."""
        if self._needs_codes:
            token = CALL_CODES.set(codes := Codes(self._fixed))
            try:
                outputs = run(self._encoded(feeds, codes))
            finally:
                CALL_CODES.reset(token)
            for name in self._strings:
                outputs[name] = _decoded(outputs[name], codes)
        else:
            outputs = run(feeds)
        for name, labels in self._labels:
            outputs[name] = _dictionaries(labels, outputs[name])
        return outputs
