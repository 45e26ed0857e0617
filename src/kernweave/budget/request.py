"""What a user asks of a search, checked before any slow work starts."""

from __future__ import annotations

from dataclasses import dataclass
from numbers import Real
from typing import Any

from kernweave.passes.precision.request import patterns_of
from kernweave.support.errors import InputError, UnsupportedError


@dataclass(frozen=True)
class Request:
    max_error: float
    samples: Any  # in any form that `GivenSamples.read` takes
    keep_float: tuple[str, ...]

    @staticmethod
    def of(max_error: Any, samples: Any, precision: Any, keep_float: Any) -> Request:
        is_number = isinstance(max_error, Real) and not isinstance(max_error, bool)
        if not is_number or not 0 < max_error < 1:
            raise UnsupportedError(
                "an error budget is a relative error above 0 and below 1, such as 1e-3; "
                f"it cannot be {max_error!r}"
            )
        if precision is not None:
            raise UnsupportedError(
                "an error budget chooses the precision, so give only one of them"
            )
        if samples is None:
            raise InputError("an error budget needs samples of real inputs to measure the error on")
        return Request(float(max_error), samples, patterns_of(keep_float))
