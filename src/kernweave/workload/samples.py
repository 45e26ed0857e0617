"""Turns the real inputs that a user gives into samples, each of which is the inputs of one call."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from kernweave.contract.signature import TensorSpec
from kernweave.passes.precision.request import Precision, Samples
from kernweave.support.errors import InputError
from kernweave.support.pinned_file import content_digest
from kernweave.workload.array_files import read_input_sets
from kernweave.workload.workload import Feeds


@dataclass(frozen=True)
class GivenSamples:
    """Sets of arrays as the user gave them. A set may hold several samples."""

    sets: list[Feeds]
    is_batch: bool  # whether an open first axis counts samples, too

    @staticmethod
    def read(given: Any, inputs: Sequence[str]) -> GivenSamples:
        """Takes a mapping, a file, or a list of either. `inputs` are the model's names."""
        if isinstance(given, Mapping):
            return GivenSamples([dict(given)], is_batch=True)
        items = [given] if isinstance(given, str | os.PathLike) else given
        if isinstance(items, list | tuple):
            if not items:
                raise InputError("the list of samples is empty")
            if all(isinstance(x, Mapping) for x in items):
                return GivenSamples(list(map(dict, items)), is_batch=False)
            if all(isinstance(x, str | os.PathLike) for x in items):
                sets = read_input_sets(list(map(os.fsdecode, items)), inputs)
                return GivenSamples(sets, is_batch=len(sets) == 1)
        raise InputError(
            "samples is a mapping of input names to arrays, the path of a .npz file, or a list "
            f"of mappings or of paths; this {type(given).__name__} is none of those"
        )

    def digest(self) -> str:
        return _digest([self.is_batch, *self.sets])

    def split(self, inputs: Sequence[TensorSpec], whole: Collection[str]) -> list[Feeds]:
        """Returns the distinct samples. The `whole` inputs, such as sequences, are never split."""
        specs = {spec.name: spec for spec in inputs if spec.name not in whole}
        samples = [x for feeds in self.sets for x in _samples_in(feeds, specs, self.is_batch)]
        if not samples:
            raise InputError("the arrays are empty, so they hold no sample")
        return list({_digest(sample): sample for sample in samples}.values())


def with_samples(precision: Precision, given: Any, inputs: Callable[[], list[str]]) -> Precision:
    """Returns the precision with a user's samples, if there are any, to guide its rounding.

    `inputs` gives the names of the model's inputs, which only files need.
    """
    if given is None:
        return precision
    precision.check_takes_samples()
    # Part of a model may be compiled much later, and must not see the caller's changes.
    samples = deepcopy(GivenSamples.read(given, () if isinstance(given, Mapping) else inputs()))
    return replace(precision, samples=Samples(samples.digest(), partial(samples.split, whole=())))


def _contents(value: Any) -> Iterator[bytes]:
    if isinstance(value, Mapping):
        value = sorted(value.items(), key=lambda item: repr(item[0]))
    if isinstance(value, list | tuple):
        yield f"{len(value)} items".encode()
        for item in value:
            yield from _contents(item)
    elif hasattr(value, "__array__"):
        array = _array("a sample", value)
        yield f"{array.dtype}{array.shape}".encode()
        yield repr(array.tolist()).encode() if array.dtype == object else array.tobytes()
    else:
        yield repr(value).encode()


def _digest(value: Any) -> str:
    return content_digest(_contents(value))


def _array(what: str, value: Any) -> np.ndarray:
    try:
        return np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(
            f"{what} is not an array; give samples of different sizes as a list of mappings: "
            f"{error}"
        ) from None


def _pieces(spec: TensorSpec, value: Any, is_batch: bool) -> list[Any] | None:
    """Cuts an input along its first axis, or returns None if it is a single call's as it is."""
    if value is None or isinstance(value, Mapping):
        return None
    array = _array(f"input {spec.name!r}", value)
    rows_of = value if isinstance(value, list) else array  # Python's numbers take the input's type
    if array.ndim == len(spec.shape) + 1:
        return list(rows_of)
    if array.ndim != len(spec.shape) or not spec.shape:
        return None
    first = spec.shape[0]
    rows = first if isinstance(first, int) else int(is_batch)
    if not rows or len(array) == first or len(array) % rows:
        return None
    return [rows_of[start : start + rows] for start in range(0, len(array), rows)]


def _samples_in(feeds: Feeds, specs: Mapping[str, TensorSpec], is_batch: bool) -> list[Feeds]:
    """An input that holds one sample's values goes with every sample."""
    cut = {name: _pieces(specs[name], x, is_batch) for name, x in feeds.items() if name in specs}
    pieces = {name: x for name, x in cut.items() if x is not None}
    shared = feeds | {name: x[0] for name, x in pieces.items() if len(x) == 1}
    several = {name: x for name, x in pieces.items() if len(x) != 1}
    if len(counts := {len(x): name for name, x in several.items()}) > 1:
        found = " and ".join(f"{name!r} has {count}" for count, name in counts.items())
        raise InputError(
            f"the first axis counts the samples, but {found}; if they are one call's inputs, "
            "give each array one more axis in front"
        )
    numbers = range(max(counts, default=1))
    return [shared | {name: x[number] for name, x in several.items()} for number in numbers]
