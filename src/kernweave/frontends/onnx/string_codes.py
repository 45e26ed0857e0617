"""Gives the strings of a model's file their fixed codes; see `contract/strings.py`."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np
import onnx

from kernweave.contract.strings import text_of
from kernweave.support.errors import check


class StringCodes:
    """All conversions of a file share one, so that all builds of a model agree on the codes."""

    def __init__(self) -> None:
        self.strings, self._codes = [""], {"": 0}
        self.has_steps = False  # whether some node needs Python to work on text

    def _code(self, string: str) -> int:
        if string not in self._codes:
            self._codes[string] = len(self.strings)
            self.strings.append(string)
        return self._codes[string]

    def of(self, strings: Iterable[bytes | str]) -> np.ndarray:
        return np.fromiter(map(self._code, map(text_of, strings)), np.int64)

    def of_tensor(self, tensor: onnx.TensorProto, shape: tuple[int, ...]) -> np.ndarray:
        fits = len(tensor.string_data) == np.prod(shape, dtype=object)
        check(fits, f"tensor {tensor.name!r} does not hold its shape")
        return self.of(tensor.string_data).reshape(shape)
