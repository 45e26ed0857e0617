"""Inputs that are sequences or optional. A sequence's items are called `s[0]` and so on."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from kernweave.contract.items import sequence_of
from kernweave.contract.layouts import Layout, element_name
from kernweave.contract.signature import TensorSpec
from kernweave.workload.random_feeds import Ranges, Shapes, complete_feeds

_RANDOM_ITEMS = 2  # in a sequence whose items the command does not name


def structured_feeds(
    inputs: Sequence[TensorSpec],
    layout: Layout,
    given: Mapping[str, np.ndarray],
    shapes: Shapes,
    ranges: Ranges,
    seed: int,
) -> dict[str, Any]:
    """Returns what `complete_feeds` does, but a list for each sequence.

    What is said of a whole sequence holds for each of its items. If any array is given, an optional
    input that nothing names is absent, and its value is None.
    """
    shapes, ranges, named = dict(shapes), dict(ranges), {*given, *shapes, *ranges}
    specs: list[TensorSpec] = []
    members: dict[str, str | list[str] | None] = {}
    for spec in inputs:
        entry = layout.get(spec.name, spec.name)
        parts, count = (() if isinstance(entry, str) else entry), 0
        if "data" in parts:
            count = sum(sequence_of(name) == spec.name for name in named)
        if "present" in parts and given and not count and spec.name not in named:
            members[spec.name] = None
        elif "data" in parts:
            items = [element_name(spec.name, n) for n in range(count or _RANDOM_ITEMS)]
            members[spec.name] = items
            if (shape := shapes.pop(spec.name, None)) is not None:
                shapes = dict.fromkeys(items, shape) | shapes
            if bounds := ranges.pop(spec.name, None):
                ranges = dict.fromkeys(items, bounds) | ranges
            for item in items:  # Items may differ in any size, and the model checks them.
                own = given[item].shape if item in given else shapes.get(item, spec.shape)
                specs.append(replace(spec, name=item, shape=own))
        else:
            members[spec.name] = spec.name
            specs.append(spec)
    tensors = complete_feeds(specs, given, shapes, ranges, seed)
    return {
        name: [tensors[x] for x in member] if isinstance(member, list) else tensors.get(name)
        for name, member in members.items()
    }
