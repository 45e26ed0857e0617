"""A compiled model, ready to be called."""

from __future__ import annotations

import ctypes
import math
import os
import struct
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from kernweave.contract import abi
from kernweave.contract.abi import Call, Frame
from kernweave.contract.container import Artifact
from kernweave.contract.script import SIZES
from kernweave.contract.signature import Signature, TensorSpec
from kernweave.contract.symbolic import Dim, evaluate, from_json
from kernweave.runtime.interrupts import Pace
from kernweave.runtime.native import Code, Memory
from kernweave.runtime.recycling import LARGE_OUTPUT, SMALL_ARENA, Kept, Recycler
from kernweave.runtime.threads import shared_pool, thread_count
from kernweave.support.errors import ArtifactError, InputError, memory_to
from kernweave.support.limits import LARGEST_STEP
from kernweave.support.output_files import atomic_write
from kernweave.support.printable import printable

_ENTRY = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p)
_REMEMBERED_SHAPES = 256
# A call's bytes and operations, added up. One thread does so many in about a millisecond, and even
# the slowest kernels, which miss the caches at each element, do in a fraction of a second.
_SURELY_SHORT = 3e7
_UNBOUNDED_STEPS = {"suppress"}  # whose work depends on the values, and can be quadratic
_from_buffer: Callable[[Any], ctypes.c_char] = ctypes.c_char.from_buffer
_addressof = ctypes.addressof


class Sizing(NamedTuple):
    """All that follows from the inputs' sizes."""

    symbols: dict[str, int]
    frame: tuple[int, ...]
    outputs: list[tuple[str, tuple[int, ...], np.dtype[Any], int]]  # the last is in bytes
    placeholders: dict[str, np.ndarray]
    workspace_bytes: int
    pace: Pace | None = None  # unless Ctrl-C may wait for the call's end


class _Slot:
    """What one running call owns."""

    def __init__(self, words: int, frame_word: int, is_first: bool) -> None:
        self.record = (ctypes.c_int64 * words)()
        self.address = _addressof(self.record)
        self.frame = self.address + 8 * frame_word
        self.check = ctypes.c_int64.from_buffer(self.record, 8 * (frame_word + Frame.CHECK))
        self.arena, self._is_first = Kept(None, 0, expires=False), is_first

    def new_arena(self, size: int) -> Memory:
        self.arena.memory = None  # free the smaller one first
        memory = Memory(size)
        self.arena = Kept(memory, size, expires=size >= SMALL_ARENA or not self._is_first)
        return memory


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
        self._target = str(artifact.manifest["target"]["name"])
        self._signature = signature = Signature.from_json(artifact.manifest["signature"])
        self._expected = [(port.name, port.dtype) for port in signature.inputs]
        self._sizings: dict[Any, Sizing] = {}
        self._paces: dict[tuple[int, ...], Pace | None] = {}  # by the sizes' magnitudes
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
        self._idle = [_Slot(self._words, self._frame_word, is_first=True)]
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
        return self._target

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
        try:
            return self._call(feeds, 0)
        except MemoryError:  # a `with` around the call would slow every call
            with memory_to("run the model"):
                raise

    def run(self, feeds: Mapping[str, Any]) -> dict[str, np.ndarray]:
        """The outputs by name, in the model's order, as new arrays. Updated inputs change."""
        try:
            return self._call(feeds, 0)
        except MemoryError:
            with memory_to("run the model"):
                raise

    @cached_property
    def _step_sizes(self) -> Counter[Dim]:
        steps = self._artifact.manifest["steps"]
        return Counter(from_json(step[key]) for step in steps for key in ("bytes", "flops"))

    def _pace(self, symbols: dict[str, int]) -> Pace | None:
        """None for a call that is surely short. One that is impossibly large is refused."""
        # Both limits have room to spare, so sizes of the same magnitudes share one answer.
        magnitudes = tuple([symbols[name].bit_length() for name in self._signature.symbols])
        with suppress(KeyError):
            return self._paces[magnitudes]
        steps = [(evaluate(x, symbols.__getitem__), n) for x, n in self._step_sizes.items()]
        if (largest := max(steps, default=(0, 0))[0]) > LARGEST_STEP:
            raise InputError(f"not enough memory for the sizes {symbols}")
        is_short = sum(size * count for size, count in steps) <= _SURELY_SHORT and not any(
            step["name"] in _UNBOUNDED_STEPS for step in self._artifact.manifest["steps"]
        )
        pace = None if is_short else Pace()
        if len(self._paces) >= _REMEMBERED_SHAPES:
            self._paces.clear()
        if largest < LARGEST_STEP >> 12:  # Near the limit, every new size has to be checked.
            self._paces[magnitudes] = pace
        return pace

    def _sizing(self, symbols: dict[str, int]) -> Sizing:
        signature = self._signature
        frame = (0, 0, self._threads, *(symbols[name] for name in signature.symbols))
        pace = self._pace(symbols)
        if self._updated:  # a call that stopped half way would update some inputs, and not others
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
            slot = _Slot(self._words, self._frame_word, is_first=False)
        _, frame, ports, placeholders, needed, pace = sizing
        outputs, workspace, name = {}, slot.arena.memory, None
        try:
            if workspace is None or workspace.size < needed:
                del workspace
                workspace = slot.new_arena(needed)
            for name, shape, dtype, size in ports:
                if name in placeholders:
                    outputs[name], address = placeholders[name], 0
                elif size >= LARGE_OUTPUT:
                    outputs[name], address = self._recyclers[name].take(shape, dtype, size)
                else:
                    outputs[name] = array = np.empty(shape, dtype)
                    exports = size and dtype.isbuiltin == 1  # the quick way needs a buffer
                    address = _addressof(_from_buffer(array)) if exports else array.ctypes.data
                addresses.append(address)
        except (MemoryError, OSError, OverflowError, ValueError):
            slot.arena.memory = None
            self._idle.append(slot)
            raise self._memory_error(name, sizing) from None

        pool = self._pool
        if pool.threads < self._threads:
            pool.grow(self._threads)
        head = (pool.launch, pool.address, self._weights, workspace.address, trace, slot.frame)
        self._pack(slot.record, 0, *head, *addresses, *frame)
        if pace is None:
            failed_step = self._run(slot.address)
        else:
            failed_step = pace.run(partial(self._run, slot.address), slot.check, not trace)
            # The arena of a call that took seconds has expired meanwhile, but it was not idle.
            if slot.arena.memory is None and needed >= slot.arena.least:
                slot.arena = Kept(workspace, needed)
        if needed >= slot.arena.least:
            slot.arena.is_needed = True
        if failed_step:
            check, index = slot.check.value, slot.record[self._frame_word + Frame.INDEX]
            self._idle.append(slot)
            raise self._index_error(failed_step - 1, check, index, sizing)
        self._idle.append(slot)
        return outputs

    def _memory_error(self, output: str | None, sizing: Sizing) -> InputError:
        """Without an output's name, it is the arena that did not fit."""
        size = {name: size for name, *_, size in sizing.outputs}.get(output or "")
        if size is None:
            what = f"the intermediate tensors take {sizing.workspace_bytes:,} bytes"
        elif any(name == SIZES for name, _ in self._expected):  # a segment's outputs are numbered
            what = f"a result takes {size:,} bytes"
        else:
            what = f"output {output!r} takes {size:,} bytes"
        largest = max(
            (step for step in self._artifact.manifest["steps"] if step["sources"]),
            key=lambda step: evaluate(from_json(step["bytes"]), sizing.symbols.__getitem__),
            default=None,
        )
        where = f"; the largest step ends at {largest['sources'][-1]}" if largest else ""
        return InputError(f"not enough memory for the sizes {sizing.symbols}: {what}{where}")

    def _index_error(self, step: int, check: int, index: int, sizing: Sizing) -> InputError:
        where, limit = self._artifact.manifest["steps"][step]["checks"][check - 1]
        return InputError.out_of_range(
            where, index, evaluate(from_json(limit), sizing.symbols.__getitem__)
        )
