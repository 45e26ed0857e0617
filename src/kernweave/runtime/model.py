"""A compiled model, ready to be called."""

from __future__ import annotations

import ctypes
import math
import os
import struct
from collections import Counter
from collections.abc import Callable, Mapping
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from kernweave.artifact import abi
from kernweave.artifact.abi import Call, Frame
from kernweave.artifact.container import Artifact, atomic_write
from kernweave.errors import ArtifactError, InputError
from kernweave.limits import LARGEST_STEP
from kernweave.printable import printable
from kernweave.runtime.interrupts import interruptible
from kernweave.runtime.native import Code, Memory
from kernweave.runtime.recycling import LARGE_OUTPUT, Recycler
from kernweave.runtime.threads import shared_pool, thread_count
from kernweave.signature import Signature, TensorSpec
from kernweave.symbolic import Dim, evaluate, from_json

_ENTRY = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p)
_REMEMBERED_SHAPES = 256
_LONG_CALL = 4e10  # bytes and operations for each thread: about half a second
_STOP = -1  # as a frame's failed check, it ends a call after the running step
_from_buffer: Callable[[Any], ctypes.c_char] = ctypes.c_char.from_buffer
_addressof = ctypes.addressof


class Sizing(NamedTuple):
    """All that follows from the inputs' sizes."""

    symbols: dict[str, int]
    frame: tuple[int, ...]
    outputs: list[tuple[str, tuple[int, ...], np.dtype[Any], int]]  # the last is in bytes
    placeholders: dict[str, np.ndarray]
    workspace_bytes: int
    is_long: bool = False  # whether Ctrl-C should not have to wait for the call's end


class _Slot:
    """What one running call owns."""

    def __init__(self, words: int, workspace_bytes: int) -> None:
        self.record = (ctypes.c_int64 * words)()
        self.address = _addressof(self.record)
        self.workspace = Memory(workspace_bytes)


class Model:
    """Made by `kernweave.compile` or `kernweave.load`. Any number of threads may call it.

    It runs on the CPU. A GPU's subclass replaces `_load`, `_workspace_bytes` and `_execute`.
    """

    def __init__(self, artifact: Artifact, threads: int | None = None) -> None:
        self._artifact, self._threads, self._asked_threads = (
            artifact,
            thread_count(threads),
            threads,
        )
        self._signature = signature = Signature.from_json(artifact.manifest["signature"])
        self._expected = [(port.name, port.dtype) for port in signature.inputs]
        self._sizings: dict[Any, Sizing] = {}
        self._last_judged: tuple[list[int], bool] = [], False  # magnitudes, and `is_long`
        names = [port.name for port in signature.inputs]
        self._updated = [names.index(name) for name in signature.updated]
        self._valued = sorted({names.index(symbol.input) for symbol in signature.value_symbols})
        self._load(artifact.own_weights)

    def _load(self, weights: np.ndarray) -> None:
        artifact, signature = self._artifact, self._signature
        objects, split = artifact.own_objects, artifact.manifest["pool_objects"]
        try:
            self._pool = shared_pool(objects[:split])
            self._code = Code(objects[split:], [abi.RUN, abi.WORKSPACE])
        except RuntimeError as error:
            raise ArtifactError(f"{artifact.label}: cannot link its code here: {error}") from None
        self._run, self._measure = _ENTRY(self._code[abi.RUN]), _ENTRY(self._code[abi.WORKSPACE])
        self._weights = weights.ctypes.data
        # One record holds the call and, after it, the frame.
        self._frame_word = Call.PORTS + len(signature.inputs) + len(signature.outputs)
        self._words = self._frame_word + Frame.THREADS + 1 + len(signature.symbols)
        self._pack = struct.Struct(f"{self._words}q").pack_into
        self._idle: list[_Slot] = []
        self._recyclers = {port.name: Recycler() for port in signature.outputs}

    @property
    def inputs(self) -> list[TensorSpec]:
        return [port.spec for port in self._signature.inputs]

    @property
    def outputs(self) -> list[TensorSpec]:
        return [port.spec for port in self._signature.outputs]

    @property
    def updated(self) -> list[str]:
        """The inputs that a call overwrites."""
        return list(self._signature.updated)

    @property
    def threads(self) -> int:
        return self._threads

    @property
    def target(self) -> str:
        return str(self._artifact.manifest["target"]["name"])

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(x.name for x in side) for side in (self.inputs, self.outputs))
        text = f"<kernweave model ({inputs}) -> ({outputs}), {self.target}, {self._runs_on()}>"
        return printable(text)

    def _runs_on(self) -> str:
        return f"{self.threads} threads"

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the artifact. An older file of that name is replaced only by a whole one."""
        with atomic_write(Path(path)) as file:
            file.write(self._artifact.mapping)

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle is the artifact. As an array, it can travel without a copy."""
        from kernweave.runtime.loading import unpickle  # which makes these

        return unpickle, (np.frombuffer(self._artifact.mapping, np.uint8), self._asked_threads)

    def __call__(self, /, *positional: Any, **feeds: Any) -> dict[str, np.ndarray]:
        if positional:
            names = [name for name, _ in self._expected]
            raise InputError(f"inputs go by name, as keywords or through run(): {names}")
        return self._call(feeds, 0)

    def run(self, feeds: Mapping[str, Any]) -> dict[str, np.ndarray]:
        """The outputs by name, in the model's order, as new arrays. Updated inputs change."""
        return self._call(feeds, 0)

    @cached_property
    def _step_sizes(self) -> Counter[Dim]:
        steps = self._artifact.manifest["steps"]
        return Counter(from_json(step[key]) for step in steps for key in ("bytes", "flops"))

    def _judge(self, symbols: dict[str, int]) -> bool:
        """Whether such a call is long. One that is impossibly large is refused."""
        # Both limits have room to spare, so sizes of the last magnitudes get the last answer.
        magnitudes = [0, *[symbols[name].bit_length() for name in self._signature.symbols]]
        last, is_long = self._last_judged
        if magnitudes != last:
            steps = [(evaluate(x, symbols.__getitem__), n) for x, n in self._step_sizes.items()]
            if (largest := max(steps, default=(0, 0))[0]) > LARGEST_STEP:
                raise InputError(f"not enough memory for the sizes {symbols}")
            is_long = sum(size * count for size, count in steps) > _LONG_CALL * self._threads
            self._last_judged = magnitudes if largest < LARGEST_STEP >> 12 else [], is_long
        return is_long

    def _sizing(self, symbols: dict[str, int]) -> Sizing:
        signature = self._signature
        frame = (0, 0, self._threads, *(symbols[name] for name in signature.symbols))
        # A call that stopped half way would leave some inputs updated, and others not.
        is_long = self._judge(symbols) and not self._updated
        outputs, placeholders = [], {}
        for port in signature.outputs:
            shape = tuple(evaluate(size, symbols.__getitem__) for size in port.shape)
            outputs.append((port.name, shape, port.dtype, math.prod(shape) * port.dtype.itemsize))
            if port.name in signature.placeholders:
                zero = np.frombuffer(bytes(port.dtype.itemsize), port.dtype).reshape(())
                placeholders[port.name] = np.broadcast_to(zero, shape)
        workspace = self._workspace_bytes(symbols, frame)
        return Sizing(symbols, frame, outputs, placeholders, workspace, is_long)

    def _workspace_bytes(self, symbols: dict[str, int], frame: tuple[int, ...]) -> int:
        return int(self._measure(struct.pack(f"{len(frame)}q", *frame)))

    def _new_sizing(self, arrays: list[np.ndarray]) -> Sizing:
        """Checks the inputs' sizes, and remembers the result by their shapes and such values."""
        sizing = self._sizing(self._signature.bind(arrays))
        if len(self._sizings) >= _REMEMBERED_SHAPES:
            self._sizings.clear()
        self._sizings[self._key(arrays)] = sizing
        return sizing

    def _key(self, arrays: list[np.ndarray]) -> tuple[Any, ...]:
        values = [arrays[number].tobytes() for number in self._valued]
        return (*[array.shape for array in arrays], *values)

    def _updates_overlap(self, arrays: list[np.ndarray], addresses: list[int]) -> bool:
        for own in self._updated:
            start, end = addresses[own], addresses[own] + arrays[own].nbytes
            for other, address in enumerate(addresses):
                if address < end and other != own and start < address + arrays[other].nbytes:
                    return True
        return False

    def _call(self, feeds: Mapping[str, Any], trace: int) -> dict[str, np.ndarray]:
        # Dense, writable arrays of the right types need no more than this loop.
        shapes: list[Any]
        arrays, addresses, shapes = [], [], []
        try:
            for name, dtype in self._expected:
                array = feeds[name]
                if type(array) is not np.ndarray or array.dtype != dtype:
                    raise TypeError
                addresses.append(_addressof(_from_buffer(array)))
                if addresses[-1] % dtype.itemsize:
                    raise TypeError
                arrays.append(array)
                shapes.append(array.shape)
            plain = len(feeds) == len(arrays)
        except (LookupError, TypeError, ValueError):
            plain = False
        if not plain or (self._updated and self._updates_overlap(arrays, addresses)):
            arrays = self._signature.arrays(feeds)
            addresses, shapes = [x.ctypes.data for x in arrays], [x.shape for x in arrays]
        for number in self._valued:
            shapes.append(arrays[number].tobytes())
        sizing = self._sizings.get(tuple(shapes)) or self._new_sizing(arrays)
        outputs = self._execute(addresses, sizing, trace)
        for number in () if plain else self._updated:
            given = feeds[self._expected[number][0]]
            if given is not arrays[number]:  # the code has updated a dense copy
                np.asarray(given)[...] = arrays[number]
        return outputs

    def _execute(self, addresses: list[int], sizing: Sizing, trace: int) -> dict[str, np.ndarray]:
        try:
            slot = self._idle.pop()
        except IndexError:
            slot = None
        outputs = {}
        try:
            if slot is None or slot.workspace.size < sizing.workspace_bytes:
                slot = None  # free the smaller one first
                slot = _Slot(self._words, sizing.workspace_bytes)
            for name, shape, dtype, size in sizing.outputs:
                if name in sizing.placeholders:
                    outputs[name], address = sizing.placeholders[name], 0
                elif size >= LARGE_OUTPUT:
                    outputs[name], address = self._recyclers[name].take(shape, dtype, size)
                else:
                    outputs[name] = array = np.empty(shape, dtype)
                    exports = size and dtype.isbuiltin == 1  # the quick way needs a buffer
                    address = _addressof(_from_buffer(array)) if exports else array.ctypes.data
                addresses.append(address)
        except (MemoryError, OSError, OverflowError, ValueError) as error:
            raise InputError(f"not enough memory for the sizes {sizing.symbols}: {error}") from None

        pool, frame = self._pool, slot.address + 8 * self._frame_word
        if pool.threads < self._threads:
            pool.grow(self._threads)
        head = (pool.launch, pool.address, self._weights, slot.workspace.address, trace, frame)
        self._pack(slot.record, 0, *head, *addresses, *sizing.frame)
        if sizing.is_long:
            stop = partial(slot.record.__setitem__, self._frame_word + Frame.CHECK, _STOP)
            failed_step = interruptible(partial(self._run, slot.address), stop)
        else:
            failed_step = self._run(slot.address)
        if failed_step:
            check = slot.record[self._frame_word + Frame.CHECK]
            index = slot.record[self._frame_word + Frame.INDEX]
            self._idle.append(slot)
            raise self._index_error(failed_step - 1, check, index, sizing)
        self._idle.append(slot)
        return outputs

    def _index_error(self, step: int, check: int, index: int, sizing: Sizing) -> InputError:
        where, limit = self._artifact.manifest["steps"][step]["checks"][check - 1]
        return InputError.out_of_range(
            where, index, evaluate(from_json(limit), sizing.symbols.__getitem__)
        )
