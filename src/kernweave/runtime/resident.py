"""Repeated calls in which most inputs stay where they are, as a decoder's caches do."""

from __future__ import annotations

from array import array
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from kernweave.runtime.single_call import SingleCallModel


class ResidentCall:
    """Calls a model whose resident inputs lie at fixed addresses, and have fixed `sizes`.

    They have to include every input that the model updates. The caller answers for them, and for
    the call doing no harm if it is stopped half way or started again.
    """

    def __init__(
        self, model: SingleCallModel, resident: Mapping[str, int], sizes: Mapping[str, int]
    ) -> None:
        self._model, self._sizes, ports = model, dict(sizes), model.signature.inputs
        self._addresses = [resident.get(port.name, 0) for port in ports]
        self._others = [(n, port.name) for n, port in enumerate(ports) if port.name not in resident]

    def __call__(
        self,
        words: Mapping[str, list[int]],
        sizes: dict[str, int],
        feeds: Mapping[str, np.ndarray] | None = None,
    ) -> dict[str, np.ndarray]:
        """Runs the model. `words` has the elements of int64 inputs, which have to fit `sizes`.

        The remaining inputs are arrays in `feeds`, and are checked.
        """
        addresses, sizes = self._addresses.copy(), sizes | self._sizes
        held: list[object] = []  # only their addresses are passed
        fed = []
        for place, name in self._others:
            if name in words:
                held.append(numbers := array("q", words[name]))
                addresses[place] = numbers.buffer_info()[0]
            else:
                fed.append(place)
        if fed:
            whole = self._model.signature
            ports = tuple([whole.inputs[place] for place in fed])
            rest = replace(whole, inputs=ports, requirements=(), value_symbols=(), updated=())
            held.append(arrays := rest.arrays(feeds or {}))
            sizes = rest.bind(arrays, sizes)
            for place, given in zip(fed, arrays, strict=True):
                addresses[place] = given.ctypes.data
        return self._model.run_restartable(addresses, sizes)
