"""Takes a call's inputs as leniently as ONNX Runtime does, and refuses them with its errors."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from kernweave.onnxruntime_api import errors
from kernweave.onnxruntime_api.describing import Description
from kernweave.onnxruntime_api.element_types import dtype_for
from kernweave.onnxruntime_api.errors import failure
from kernweave.onnxruntime_api.values import unwrapped
from kernweave.support.errors import KernweaveError, SizeError


def check_present(description: Description, feed: Any) -> None:
    if not isinstance(feed, Mapping):
        message = f"inputs must be a mapping of name to array, not {type(feed)}"
        raise failure(errors.InvalidArgument, message, TypeError)
    names = description.input_names
    if missing := [x for x in names if x not in feed and x not in description.optional]:
        problems = ", ".join(f"missing input {name!r}" for name in missing)
        raise failure(errors.InvalidArgument, f"{problems}; the model takes {names}", ValueError)


def adapted(description: Description, feed: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the inputs as a compiled model takes them. That model refuses what does not fit."""
    check_present(description, feed)
    feeds: dict[str, Any] = dict.fromkeys(description.optional)
    for name, value in feed.items():
        if type(value) is not np.ndarray:
            value, code = unwrapped(value), description.types.get(name)
            if value is None and (code is None or name in description.overridable):
                continue
            if isinstance(value, list) and code:
                with suppress(ValueError, TypeError, OverflowError):
                    value = np.array(value, dtype_for(code))  # Any numbers in a list are converted.
        feeds[name] = value
    return feeds


def are_as_given(description: Description, feeds: dict[str, Any], given: Mapping[str, Any]) -> bool:
    """Whether `adapted` has changed nothing, and no initializer is overridden."""
    is_same = feeds.keys() == given.keys() and all(x is given[name] for name, x in feeds.items())
    return is_same and description.overridable.isdisjoint(feeds)


def shape_of(value: Any) -> tuple[int, ...]:
    """Returns () for a value that is no array, since the model has a better error for it."""
    try:
        return np.asarray(value).shape
    except (ValueError, TypeError, RuntimeError):
        return ()


def refusal(description: Description, feeds: Mapping[str, Any], error: KernweaveError) -> Any:
    """Returns a failed call's error. ONNX Runtime tells a declared shape from other size rules."""
    for name in feeds.keys() & description.types.keys() if isinstance(error, SizeError) else ():
        wanted, shape = description.declared_shape(name), shape_of(feeds[name])
        if wanted and (
            len(wanted) != len(shape)
            or any(a not in (None, b) for a, b in zip(wanted, shape, strict=True))
        ):
            return failure(errors.InvalidArgument, error)
    return errors.translated(error)
