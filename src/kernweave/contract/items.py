"""Lists the tensors in a call's inputs or outputs, some of which may be sequences or absent."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from kernweave.contract.layouts import element_name


def tensors_in(values: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """Returns each tensor by name. A sequence `s` gives `s[0]` and so on, and None nothing.

    Dictionaries give a matrix of their values, and strings an array that a file can hold.
    """
    tensors: dict[str, np.ndarray] = {}
    for name, value in values.items():
        if isinstance(value, list) and value and isinstance(value[0], dict):
            tensors[name] = np.array([list(row.values()) for row in value], np.float32)
        elif isinstance(value, list):
            tensors |= tensors_in({element_name(name, n): item for n, item in enumerate(value)})
        elif value is not None:
            tensors[name] = value.astype(str) if value.dtype == object else value
    return tensors


def sequence_of(name: str) -> str | None:
    """Returns the sequence of which this would be the name of an item."""
    match = re.fullmatch(r"(.*)\[[0-9]+\]", name, re.DOTALL)
    return match[1] if match else None
