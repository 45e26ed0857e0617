"""Converts between a caller's values, such as sequences, and the plain tensors of compiled code."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from kernweave.contract.signature import TensorSpec

# For outputs that are sequences or optional: the tensors in each, or None for one that is absent.
Layout: TypeAlias = Mapping[str, Any]


def element_name(sequence: str, number: int) -> str:
    """Returns the name of the tensor that stands for one item of a sequence."""
    return f"{sequence}[{number}]"


def flattened(feeds: Mapping[str, Any], layout: Layout | None) -> Mapping[str, Any]:
    """Returns the tensors that stand for a call's inputs."""
    return feeds


def arranged(tensors: dict[str, np.ndarray], layout: Layout | None) -> dict[str, Any]:
    """Groups flat output tensors into the sequences and optionals that the model declares."""
    if not layout:
        return tensors
    return {
        name: [tensors[x] for x in part] if isinstance(part, list) else part and tensors[part]
        for name, part in layout.items()
    }


def visible_specs(specs: Sequence[TensorSpec], layout: Layout | None) -> Sequence[TensorSpec]:
    """Describes the inputs or the outputs as a caller sees them, given their tensors' specs."""
    return specs
