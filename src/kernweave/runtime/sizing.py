"""What follows from the sizes of a call's inputs. A model works it out once and remembers it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import numpy as np

from kernweave.contract.abi import UNBOUNDED_STEPS, Frame
from kernweave.contract.formula_json import from_json
from kernweave.contract.symbolic import Dim, evaluate
from kernweave.runtime.interrupts import Pace
from kernweave.support.errors import InputError
from kernweave.support.limits import LARGEST_STEP

T = TypeVar("T")
Output = tuple[str, tuple[int, ...], np.dtype[Any], int]  # name, shape, dtype and bytes

_REMEMBERED_SIZES = 256
# A call's bytes and operations, added up. One thread does so many in about a millisecond, and even
# the slowest kernels, which miss the caches at each element, do in a fraction of a second.
SURELY_SHORT = 30_000_000


class Sizing(NamedTuple):
    """Everything about a call that depends only on the sizes of its inputs."""

    names: Sequence[str]  # of the symbols, whose values end the frame
    frame: tuple[int, ...]  # the words of `abi.Frame`
    outputs: list[Output]
    placeholders: dict[str, np.ndarray]  # the outputs that no code writes
    workspace_bytes: int
    pace: Pace | None  # None if Ctrl-C may wait for the call's end

    @property
    def symbols(self) -> dict[str, int]:
        return dict(zip(self.names, self.frame[Frame.SYMBOLS :], strict=True))


def remember(table: dict[Any, T], key: Any, value: T) -> T:
    """Stores and returns the value. A table that has grown too large is emptied first."""
    if len(table) >= _REMEMBERED_SIZES:
        table.clear()
    table[key] = value
    return value


class Pacer:
    """Estimates the work of a call from its sizes, to decide whether Ctrl-C can wait for it."""

    def __init__(self, steps: Sequence[Mapping[str, Any]], symbols: Sequence[str]) -> None:
        self._steps, self._symbols = steps, symbols
        self._paces: dict[tuple[int, ...], Pace | None] = {}  # by the sizes' bit lengths

    @cached_property
    def _costs(self) -> Counter[Dim]:
        """The formulas for the steps' bytes and operations, with how often each occurs."""
        return Counter(from_json(step[key]) for step in self._steps for key in ("bytes", "flops"))

    def pace(self, sizes: dict[str, int]) -> Pace | None:
        """Returns None for a call that is surely short. An impossibly large call is refused."""
        # Both limits have room to spare, so sizes of the same magnitudes share one answer.
        magnitudes = tuple([sizes[name].bit_length() for name in self._symbols])
        with suppress(KeyError):
            return self._paces[magnitudes]
        costs = [(evaluate(cost, sizes.__getitem__), count) for cost, count in self._costs.items()]
        if (largest := max(costs, default=(0, 0))[0]) > LARGEST_STEP:
            raise InputError(f"not enough memory for the sizes {sizes}")
        is_short = sum(cost * count for cost, count in costs) <= SURELY_SHORT and not any(
            step["name"] in UNBOUNDED_STEPS for step in self._steps
        )
        pace = None if is_short else Pace()
        if largest < LARGEST_STEP >> 12:  # Near the limit, every new size has to be checked.
            remember(self._paces, magnitudes, pace)
        return pace
