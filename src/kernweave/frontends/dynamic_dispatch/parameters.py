"""An op's parameters, which come from the user's overrides, else its attrs, else SDXL's values."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

from kernweave.frontends.dynamic_dispatch.metadata import Op
from kernweave.ir.formats.bfp16 import ROUNDINGS
from kernweave.support.errors import ModelError

# For each parameter, either its least value, which also gives its type, or its choices.
_KINDS: dict[str, int | float | Sequence[str]] = {
    "activation": 0,
    "approximate": ("none", "tanh"),
    "causal": 0,
    "channels_last": 0,
    "epsilon": 0.0,
    "groups": 1,
    "head_size": 1,
    "keys": 1,
    "num_heads": 1,
    "padding": 0,
    "scale": -math.inf,
    "stride": 1,
}
_FLAGS = ("activation", "causal", "channels_last")
_OF_THE_FILE = ("rounding", "subgraph")
_REDUNDANT = ("input_shape", "output_shape", "weight_shape")  # they repeat the tensors' records


def _parsed(name: str, value: Any) -> Any:
    """Parses a parameter's value. A ValueError's message says what was expected."""
    kind = ROUNDINGS if name == "rounding" else _KINDS[name]
    text = str(value).strip().lower()
    if not isinstance(kind, int | float):
        if text not in kind:
            raise ValueError(f"one of {', '.join(kind)}")
        return text
    if name in _FLAGS:
        if text not in ("0", "1", "false", "true"):
            raise ValueError("0 or 1")
        return text in ("1", "true")
    try:
        number = type(kind)(text)
    except ValueError:
        number = math.nan
    if not kind <= number or not abs(number) < 2**31:
        noun = "a whole number" if isinstance(kind, int) else "a finite number"
        raise ValueError(noun + f" of {kind:g} or more" * math.isfinite(kind))
    return number


class Parameters:
    """Looks up ops' parameters, and records which overrides and attrs have been used.

    An override's key is `NAME`, or `OPS.NAME` where `OPS` is an op type or a pattern for ops'
    names.
    """

    def __init__(self, overrides: Mapping[str, Any]) -> None:
        self._overrides: dict[str, Any] = {}
        for key, value in overrides.items():
            name = str(key).rpartition(".")[2]
            if name not in _KINDS and key not in _OF_THE_FILE:
                known = ", ".join([*_KINDS, *_OF_THE_FILE])
                raise ModelError(f"{key!r} is not a parameter; they are {known}")
            try:
                self._overrides[key] = str(value) if key == "subgraph" else _parsed(name, value)
            except ValueError as error:
                raise ModelError(f"the parameter {key} must be {error}, not {value!r}") from None
        self.subgraph: str | None = self._overrides.pop("subgraph", None)
        self.rounding: str | None = self._overrides.pop("rounding", None)
        self.applied: dict[str, dict[str, Any]] = {}  # by op
        self._used: set[str] = set()
        self._asked: set[tuple[str, str]] = set()

    def override(self, op: Op, name: str) -> Any:
        """Returns the last override that applies to this op, or None."""
        value = None
        for key, candidate in self._overrides.items():
            ops, _, parameter = key.rpartition(".")
            if parameter == name and (
                ops in ("", op.kind, op.type, op.name) or fnmatchcase(op.name, ops)
            ):
                self._used.add(key)
                self.applied.setdefault(op.name, {})[name] = value = candidate
        return value

    def get(self, op: Op, name: str, default: Any = None) -> Any:
        self._asked.add((op.name, name))
        if (value := self.override(op, name)) is not None:
            return value
        if name not in op.attrs:
            return default
        given = op.attrs[name]["value"]
        if len(given.elements()) != 1:
            given.expect("a list of one value")
        try:
            return _parsed(name, given.value[0])
        except ValueError as error:
            given.expect(str(error))

    def ignored_attrs(self, op: Op) -> list[str]:
        return [x for x in op.attrs if x not in _REDUNDANT and (op.name, x) not in self._asked]

    def unused(self) -> list[str]:
        return [key for key in self._overrides if key not in self._used]


def as_attr(value: float | str) -> dict[str, Any]:
    number = int(value) if isinstance(value, bool) else value
    return {"type": type(number).__name__, "value": [str(number)]}
