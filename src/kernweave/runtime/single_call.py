"""The part of a call that the CPU and the GPU share: checking the inputs, and sizing the rest."""

from __future__ import annotations

import ctypes
import math
from abc import abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from kernweave.contract.container import Artifact
from kernweave.contract.symbolic import evaluate, from_json
from kernweave.runtime.base import ArtifactModel
from kernweave.runtime.sizing import Pacer, Sizing, remember
from kernweave.support.errors import InputError

# Together these give the address of a dense, writable array, faster than `array.ctypes.data` does.
from_buffer: Callable[[Any], ctypes.c_char] = ctypes.c_char.from_buffer
addressof = ctypes.addressof


class SingleCallModel(ArtifactModel):
    """A model that runs in one native call. A subclass makes that call on its device.

    `_call` and `_execute` run at every call, and a tiny model's whole call takes a few
    microseconds. They are therefore written out without helper functions.
    """

    def __init__(self, artifact: Artifact, threads: int | None) -> None:
        super().__init__(artifact, threads)
        signature = self.signature
        self._steps = artifact.manifest["steps"]
        self._expected = [(port.name, port.dtype) for port in signature.inputs]
        names = [port.name for port in signature.inputs]
        self._updated = [names.index(name) for name in signature.updated]
        self._valued = signature.valued_inputs
        self._sizings: dict[Any, Sizing] = {}  # by `Signature.sizes_key`
        self._pacer = Pacer(self._steps, signature.symbols)

    @abstractmethod
    def _workspace_bytes(self, symbols: dict[str, int], frame: tuple[int, ...]) -> int:
        """Returns the size of the arena that a call with these sizes needs."""

    @abstractmethod
    def _execute(self, addresses: list[int], sizing: Sizing, trace: int) -> dict[str, np.ndarray]:
        """Runs the code on the checked inputs at these host addresses. See `_call` for `trace`."""

    def _call(self, feeds: Mapping[str, Any], trace: int = 0) -> dict[str, np.ndarray]:
        """A `trace` other than 0 times the steps. On the CPU it is an `abi.Trace`'s address."""
        # Dense, writable arrays of the right types need no more checks than this loop makes.
        key: list[Any]
        arrays, addresses, key = [], [], []
        try:
            for name, dtype in self._expected:
                array = feeds[name]
                if type(array) is not np.ndarray or array.dtype != dtype:
                    raise TypeError
                addresses.append(addressof(from_buffer(array)))
                if addresses[-1] % dtype.itemsize:
                    raise TypeError
                arrays.append(array)
                key.append(array.shape)
            are_plain = len(feeds) == len(arrays)
        except (LookupError, TypeError, ValueError):
            are_plain = False
        if not are_plain or (self._updated and self._updates_overlap(arrays, addresses)):
            arrays = self.signature.arrays(feeds)
            addresses, key = [x.ctypes.data for x in arrays], [x.shape for x in arrays]
        for number in self._valued:
            key.append(arrays[number].tobytes())
        sizing = self._sizings.get(tuple(key)) or self._new_sizing(arrays)
        outputs = self._execute(addresses, sizing, trace)
        for number in () if are_plain else self._updated:
            given = feeds[self._expected[number][0]]
            if given is not arrays[number]:  # The code has updated a dense copy.
                np.asarray(given)[...] = arrays[number]
        return outputs

    def run_restartable(
        self, addresses: list[int], symbols: dict[str, int]
    ) -> dict[str, np.ndarray]:
        """Runs the code on inputs that the caller has checked.

        Unlike other calls that update their inputs, this one may be stopped half way, by Ctrl-C or
        to start again on another thread. The caller has to know that this does no harm.
        """
        sizing = self._sizing(symbols)._replace(pace=self._pacer.pace(symbols))
        return self._execute(addresses, sizing, 0)

    def _updates_overlap(self, arrays: list[np.ndarray], addresses: list[int]) -> bool:
        """Whether an updated input shares memory with any other input."""
        for updated in self._updated:
            start, end = addresses[updated], addresses[updated] + arrays[updated].nbytes
            for other, address in enumerate(addresses):
                if address < end and other != updated and start < address + arrays[other].nbytes:
                    return True
        return False

    def _new_sizing(self, arrays: list[np.ndarray]) -> Sizing:
        """Checks the sizes of inputs that have not been seen before, and remembers the result."""
        sizing = self._sizing(self.signature.bind(arrays))
        return remember(self._sizings, self.signature.sizes_key(arrays), sizing)

    def _sizing(self, symbols: dict[str, int]) -> Sizing:
        signature = self.signature
        frame = (0, 0, self._threads, *(symbols[name] for name in signature.symbols))
        pace = self._pacer.pace(symbols)
        if self._updated:  # A call that stopped half way would update some inputs, and not others.
            pace = None
        outputs, placeholders = [], {}
        for port in signature.outputs:
            shape = tuple(evaluate(size, symbols.__getitem__) for size in port.shape)
            outputs.append((port.name, shape, port.dtype, math.prod(shape) * port.dtype.itemsize))
            if port.name in signature.placeholders:
                zero = np.frombuffer(bytes(port.dtype.itemsize), port.dtype).reshape(())
                placeholders[port.name] = np.broadcast_to(zero, shape)
        workspace = self._workspace_bytes(symbols, frame)
        return Sizing(symbols, frame, outputs, placeholders, workspace, pace)

    def _index_error(self, step: int, check: int, index: int, sizing: Sizing) -> InputError:
        """Describes a failed bounds check. A step's checks are numbered from 1."""
        where, limit = self._steps[step]["checks"][check - 1]
        return InputError.out_of_range(
            where, index, evaluate(from_json(limit), sizing.symbols.__getitem__)
        )
