"""Repeated calls in which most inputs are the same arrays, as a decoder's KV caches are."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from kernweave.runtime.single_call import SingleCallModel


class ResidentCall:
    """Calls a model with some inputs fixed, and checks those resident arrays only once.

    They have to include every input that the model updates.
    """

    def __init__(self, model: SingleCallModel, resident: Mapping[str, np.ndarray]) -> None:
        self._model, signature = model, model.signature
        ports = tuple(port for port in signature.inputs if port.name in resident)
        fixed = replace(signature, inputs=ports, requirements=(), value_symbols=())
        self._arrays = fixed.arrays(resident)  # These are held, since only addresses are passed.
        assert all(x is resident[port.name] for x, port in zip(self._arrays, ports, strict=True))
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
        # Rows that a stopped call wrote lie past the caches' ends, so it may end or start again.
        return self._model.run_restartable(addresses, self._rest.bind(arrays, self._sizes))
