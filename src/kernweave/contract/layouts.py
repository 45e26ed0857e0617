"""Converts between a caller's values, such as sequences, and the plain tensors of compiled code.

A layout has an entry for each of the model's inputs or outputs, which names the tensors that carry
it. `shape` says what is known of a tensor's or an item's shape, and inputs also have a `dtype`.

- A name is a plain tensor, a list of names is a sequence of fixed length, and None is absent.
- `{data, shapes, shape}` is a sequence. `data` has its items' elements end to end. `shapes` has a
  row for each item with its shape, filled up with -1.
- `{tensor, shape}` is a tensor that may be absent. An output that is a scalar comes as a vector.
- `{which, options}` is an output that is one of several entries. `which` has its number.
- An input whose entry also has `present` is optional. That tensor is 0 if the input is absent.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from kernweave.contract.signature import Port, TensorSpec, checked_array, dtype_named
from kernweave.support.errors import InputError, memory_to
from kernweave.support.limits import MOST_AXES, check_limit

Layout: TypeAlias = Mapping[str, Any]


def element_name(sequence: str, number: int) -> str:
    """Returns the name of the tensor that stands for one item of a sequence."""
    return f"{sequence}[{number}]"


def _item(name: str, value: Any, entry: Mapping[str, Any]) -> np.ndarray:
    array, wanted = (
        checked_array(Port(name, dtype_named(entry["dtype"]), ()), value),
        entry["shape"],
    )
    if wanted is None:
        check_limit(array.ndim, MOST_AXES, "an item of an input has {} axes", InputError)
    elif len(wanted) != array.ndim or any(
        isinstance(want, int) and want != got for want, got in zip(wanted, array.shape, strict=True)
    ):
        raise InputError(f"input {name!r} must have shape {wanted}, but has {list(array.shape)}")
    return array


def _carriers(name: str, value: Any, entry: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the tensors for an input that is a sequence or optional."""
    dtype, shape, tensors = dtype_named(entry["dtype"]), entry["shape"], {}
    if "present" in entry:
        tensors[entry["present"]] = np.array(value is not None, np.int64)
    if "tensor" in entry:
        if value is None:
            value = np.zeros([n if isinstance(n, int) else 0 for n in shape], dtype)
        return tensors | {entry["tensor"]: value}
    if value is None and "present" in entry:
        value = []
    if not isinstance(value, list | tuple):
        raise InputError(
            f"input {name!r} is a sequence, so pass a list of arrays, not {type(value)}"
        )
    items = [_item(element_name(name, n), x, entry) for n, x in enumerate(value)]
    width = MOST_AXES if shape is None else len(shape)
    rows = [x.shape + (-1,) * (width - x.ndim) for x in items]
    tensors[entry["shapes"]] = np.array(rows, np.int64).reshape(len(items), width)
    with memory_to(f"join the items of input {name!r}"):
        tensors[entry["data"]] = np.concatenate([np.empty(0, dtype), *items], axis=None)
    return tensors


def flattened(feeds: Mapping[str, Any], layout: Layout | None) -> Mapping[str, Any]:
    """Returns the tensors that stand for a call's inputs. An optional may be left out."""
    if not layout or not isinstance(feeds, Mapping):
        return feeds
    needed = (name for name, x in layout.items() if isinstance(x, str) or "present" not in x)
    problems = [f"missing input {name!r}" for name in needed if name not in feeds]
    problems += [f"unknown input {name!r}" for name in feeds if name not in layout]
    if problems:
        raise InputError(f"{', '.join(problems)}; the model takes {list(layout)}")
    tensors: dict[str, Any] = {}
    for name, entry in layout.items():
        value = feeds.get(name)
        tensors |= {entry: value} if isinstance(entry, str) else _carriers(name, value, entry)
    return tensors


def _value(entry: Any, tensors: Mapping[str, np.ndarray]) -> Any:
    if not isinstance(entry, Mapping):
        return [tensors[x] for x in entry] if isinstance(entry, list) else entry and tensors[entry]
    if "which" in entry:
        return _value(entry["options"][tensors[entry["which"]].item()], tensors)
    if "tensor" in entry:
        return tensors[entry["tensor"]] if entry["shape"] else tensors[entry["tensor"]].reshape(())
    items, data, start = [], tensors[entry["data"]], 0
    for row in tensors[entry["shapes"]].tolist():
        shape = [size for size in row if size >= 0]
        items.append(data[start : (start := start + math.prod(shape))].reshape(shape))
    return items


def arranged(tensors: dict[str, np.ndarray], layout: Layout | None) -> dict[str, Any]:
    """Puts the outputs that the model declares together from the tensors that carry them."""
    if not layout:
        return tensors
    return {name: _value(entry, tensors) for name, entry in layout.items()}


def _spec(entry: Any, specs: Mapping[str, TensorSpec]) -> TensorSpec | None:
    if not isinstance(entry, Mapping):
        return specs[entry[0] if isinstance(entry, list) else entry] if entry else None
    if "which" in entry:
        options = filter(None, (_spec(x, specs) for x in entry["options"]))
        return max(options, key=lambda x: len(x.shape), default=None)
    return replace(specs[entry.get("data") or entry["tensor"]], shape=tuple(entry["shape"] or ()))


def visible_specs(specs: Sequence[TensorSpec], layout: Layout | None) -> Sequence[TensorSpec]:
    """Describes the inputs or the outputs as a caller sees them, given their tensors' specs.

    A sequence is described by its items, and a tensor whose rank varies by its highest rank. An
    output that never holds a tensor is listed as a float32 scalar.
    """
    if not layout:
        return specs
    by_name, nothing = {x.name: x for x in specs}, TensorSpec("", np.dtype(np.float32), ())
    return [replace(_spec(entry, by_name) or nothing, name=name) for name, entry in layout.items()]
