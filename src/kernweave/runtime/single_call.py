"""The part of a call that the CPU and the GPU share: checking the inputs, and sizing the rest."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np

from kernweave.contract.container import Artifact
from kernweave.contract.formula_json import from_json
from kernweave.contract.signature import checked_array
from kernweave.contract.symbolic import evaluate
from kernweave.runtime.base import ArtifactModel
from kernweave.runtime.buffers import Buffer, FeedsWithBuffers, address_of, addressof, from_buffer
from kernweave.runtime.sizing import Output, Pacer, Sizing, remember
from kernweave.support.errors import InputError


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

    @abstractmethod
    def _execute(self, addresses: list[int], sizing: Sizing, trace: int) -> dict[str, np.ndarray]:
        """Runs the code on the checked inputs at these host addresses. See `_call` for `trace`."""

    def _execute_into(
        self, addresses: list[int], sizing: Sizing, buffers: Mapping[str, Buffer]
    ) -> dict[str, np.ndarray]:
        """Runs the code as `_execute` does. A subclass may write outputs into the buffers."""
        return self._execute(addresses, sizing, 0)

    def _call(self, feeds: Mapping[str, Any], trace: int = 0) -> dict[str, np.ndarray]:
        """A `trace` other than 0 times the steps. On the CPU it is an `abi.Trace`'s address."""
        # Dense, writable arrays of the right types need no more checks than this loop makes.
        arrays: list[np.ndarray]
        key: list[Any]
        arrays, addresses, key = [], [], []
        try:
            for name, dtype in self._expected:
                array = feeds[name]
                if type(array) is not np.ndarray or array.dtype != dtype:
                    if type(array) is not list or self._updated:
                        raise TypeError
                    array = checked_array(self.signature.inputs[len(arrays)], array)
                addresses.append(addressof(from_buffer(array)))
                if addresses[-1] % dtype.itemsize:
                    raise TypeError
                arrays.append(array)
                key.append(array.shape)
            are_plain = len(feeds) == len(arrays)
        except (InputError, LookupError, TypeError, ValueError):
            are_plain = False
        if not are_plain or (self._updated and self._updates_overlap(arrays, addresses)):
            arrays = self.signature.arrays(feeds)
            addresses, key = list(map(address_of, arrays)), [x.shape for x in arrays]
        for number in self._valued:
            key.append(arrays[number].tobytes())
        sizing = self._sizings.get(tuple(key)) or self._remembered_sizing(tuple(key), arrays)
        if type(feeds) is FeedsWithBuffers:
            outputs = self._execute_into(addresses, sizing, feeds.buffers)
        else:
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
        key = tuple(symbols.values())  # A caller gives them in the same order each time.
        sizing = self._sizings.get(key) or remember(self._sizings, key, self._sizing(symbols))
        return self._execute(addresses, sizing, 0)

    def _updates_overlap(self, arrays: list[np.ndarray], addresses: list[int]) -> bool:
        """Whether an updated input shares memory with any other input."""
        for updated in self._updated:
            start, end = addresses[updated], addresses[updated] + arrays[updated].nbytes
            for other, address in enumerate(addresses):
                if address < end and other != updated and start < address + arrays[other].nbytes:
                    return True
        return False

    @abstractmethod
    def _new_sizing(self, arrays: list[np.ndarray]) -> Sizing:
        """Checks the sizes of inputs that have not been seen before."""

    @abstractmethod
    def _sizing(self, symbols: dict[str, int]) -> Sizing:
        """Returns what follows from the values of the symbols."""

    def _remembered_sizing(self, key: tuple[Any, ...], arrays: list[np.ndarray]) -> Sizing:
        sizing = self._new_sizing(arrays)
        if self._updated:  # A call that stopped half way would update some inputs, and not others.
            sizing = sizing._replace(pace=None)
        return remember(self._sizings, key, sizing)

    def _placeholders(self, outputs: list[Output]) -> dict[str, np.ndarray]:
        """Returns read-only zeros for the outputs that no code writes."""
        return {
            name: np.broadcast_to(np.frombuffer(bytes(dtype.itemsize), dtype).reshape(()), shape)
            for name, shape, dtype, _ in outputs
            if name in self.signature.placeholders
        }


class FormulaSizing(SingleCallModel):
    """Works a call's sizes out in Python, from the manifest's formulas, for code that does not."""

    @abstractmethod
    def _workspace_bytes(self, symbols: dict[str, int], frame: tuple[int, ...]) -> int:
        """Returns the size of the arena that a call with these sizes needs."""

    @cached_property
    def _pacer(self) -> Pacer:
        return Pacer(self._steps, self.signature.symbols)

    def _new_sizing(self, arrays: list[np.ndarray]) -> Sizing:
        return self._sizing(self.signature.bind(arrays))

    def _sizing(self, symbols: dict[str, int]) -> Sizing:
        signature, size_of = self.signature, symbols.__getitem__
        frame = (0, 0, self._threads, *map(size_of, signature.symbols))
        pace = self._pacer.pace(symbols)  # This refuses sizes that would overflow.
        outputs = []
        for port in signature.outputs:
            shape = tuple(evaluate(size, size_of) for size in port.shape)
            outputs.append((port.name, shape, port.dtype, math.prod(shape) * port.dtype.itemsize))
        needed = self._workspace_bytes(symbols, frame)
        return Sizing(signature.symbols, frame, outputs, self._placeholders(outputs), needed, pace)

    def _index_error(self, step: int, check: int, index: int, sizing: Sizing) -> InputError:
        """Describes a failed bounds check. A step's checks are numbered from 1."""
        where, limit = self._steps[step]["checks"][check - 1]
        return InputError.out_of_range(
            where, index, evaluate(from_json(limit), sizing.symbols.__getitem__)
        )
