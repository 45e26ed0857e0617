"""Repeated calls in which most inputs are the same arrays, as a decoder's caches are."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from kernweave.runtime.model import Model


class ResidentCall:
    """Checks the resident arrays once. They include every input that the model updates."""

    def __init__(self, model: Model, resident: Mapping[str, np.ndarray]) -> None:
        self._model, signature = model, model._signature
        own = tuple(port for port in signature.inputs if port.name in resident)
        fixed = replace(signature, inputs=own, requirements=(), value_symbols=())
        self._arrays = fixed.arrays(resident)  # held, since only their addresses are passed
        assert all(x is resident[port.name] for x, port in zip(self._arrays, own, strict=True))
        self._sizes = fixed.bind(self._arrays)
        others = tuple(port for port in signature.inputs if port.name not in resident)
        self._rest = replace(signature, inputs=others, updated=())
        names = [port.name for port in signature.inputs]
        self._places = [names.index(port.name) for port in others]
        self._addresses = [resident[x].ctypes.data if x in resident else 0 for x in names]

    def __call__(self, feeds: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        arrays, addresses = self._rest.arrays(feeds), self._addresses.copy()
        for place, array in zip(self._places, arrays, strict=True):
            addresses[place] = array.ctypes.data
        sizing = self._model._sizing(self._rest.bind(arrays, self._sizes))
        # Rows that a stopped call wrote lie past the caches' ends, so it may end or start again.
        pace = self._model._pace(sizing.symbols)
        return self._model._execute(addresses, sizing._replace(pace=pace), 0)
