"""The weights file: writing it, and the generated code that checks and loads it.

A model never maps the file itself, which anyone may overwrite. It uses a copy in shared memory,
which every process of the same user that opens the same weights attaches.
"""

from __future__ import annotations

import hashlib
import struct
import zlib
from collections.abc import Callable
from functools import cache
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from kernweave.backend.emit import packed_weights
from kernweave.export.c import linux
from kernweave.export.c.messages import fail, fail_if
from kernweave.export.c.records import Status
from kernweave.loopir.function import I32, I64, POINTER, U8, U32, U64, Function, Value
from kernweave.plan.sharing import WeightStore

MAGIC = b"\x89KWEIGHT"
FORMAT_VERSION = 1
# Magic, version, file length, then the CRC-32 and the SHA-256 of all that follows the header.
_HEADER = struct.Struct("<8sQQQ32s")
DATA_START = _HEADER.size  # a cache line, to which every weight is aligned
_CRC_STEP = 16  # bytes
_CHUNK = 16 << 10  # bytes that are compared at once, on the caller's stack
_LOCK_TRIES, _LOCK_PAUSE_MICROSECONDS = 6000, 5000


class WeightsHeader(NamedTuple):
    """Identifies a weights file. The object holds a copy, and refuses a file with another."""

    length: int
    checksum: int
    digest: bytes

    def packed(self) -> bytes:
        return _HEADER.pack(MAGIC, FORMAT_VERSION, *self)

    def words(self) -> list[int]:
        return list(struct.unpack(f"<{DATA_START // 8}q", self.packed()))


def write_weights(
    file: BinaryIO, store: WeightStore, report: Callable[[int, int], None]
) -> WeightsHeader:
    checksum, digest = 0, hashlib.sha256()

    def put(data: Any) -> None:
        nonlocal checksum
        checksum = zlib.crc32(data, checksum)
        digest.update(data)
        file.write(data)

    file.write(bytes(DATA_START))
    for offset, array in packed_weights(store, report):
        put(bytes(DATA_START + offset - file.tell()))
        put(array.reshape(-1).view(np.uint8))
    put(bytes(-file.tell() % _CRC_STEP))
    header = WeightsHeader(file.tell(), checksum, digest.digest())
    file.seek(0)
    file.write(header.packed())
    return header


@cache
def _crc32() -> Function:
    """Builds `crc32(data, length)`, which gives zlib's checksum.

    It takes `_CRC_STEP` bytes at a time, with a table for each, so the length must be a multiple of
    that.
    """
    f = Function("crc32", [POINTER, I64], I64)
    data, length = f.parameters
    # What each byte adds to the register, given how many bytes of the step follow it.
    effects = [
        zlib.crc32(bytes([byte]) + bytes(later), 0xFFFFFFFF) ^ 0xFFFFFFFF
        for later in reversed(range(_CRC_STEP))
        for byte in range(256)
    ]
    tables = f.table(np.array(effects, "<u4").view("<i8").tolist())
    register = f.variable(0xFFFFFFFF, U64)
    with f.loop(0, length, _CRC_STEP) as start:
        first, second = (f.load(data.at(start + n, U8), U64) for n in (0, 8))
        words, total = (first ^ register.get(), second), f.value(0, U32)
        # The last bytes go first, since they need not wait for the register.
        for place in reversed(range(_CRC_STEP)):
            byte = (words[place // 8] >> place % 8 * 8) & 0xFF
            total = total ^ f.load(tables.at(byte.to(I64) + 256 * place, U32), U32)
        register.set(total.to(U64))
    f.give((register.get() ^ 0xFFFFFFFF).to(I64))
    return f


def _equals_file(header: WeightsHeader) -> Function:
    """Builds `equals_file(pages, file)`, which compares a copy with the file, byte by byte."""
    f = Function("equals_file", [POINTER] * 2, I32)
    pages, file = f.parameters
    chunk = f.local(I64, _CHUNK // 8)
    linux.seek_file(file, 0)
    with f.loop(0, header.length, _CHUNK) as start:
        wanted = f.min(header.length - start, _CHUNK)
        count = linux.read_file(file, chunk, wanted)
        differs = f.call("memcmp", chunk, pages.at(start, U8), wanted, returns=I32).ne(0)
        with f.when(count.ne(wanted) | differs):
            f.give(0)
    f.give(1)
    return f


def _shared_copy(header: WeightsHeader) -> Function:
    """Builds `shared_copy(file)`, which attaches another open model's copy, or returns null."""
    f = Function("shared_copy", [POINTER], POINTER)
    words = f.table(header.words())
    with linux.each_shared_memory(f.value(header.length, I64)) as pages:
        with f.when(f.call("memcmp", pages, words, DATA_START, returns=I32).eq(0)):
            with f.when(f.call(_equals_file(header), pages, f.parameters[0]).ne(0)):
                f.give(pages)
        linux.unmap(pages, header.length)
    f.give(0)
    return f


def _new_copy(header: WeightsHeader) -> Function:
    """Builds `new_copy(file, path, result, error)`, which reads and checks the weights."""
    f = Function("new_copy", [POINTER] * 4, I32)
    file, path, result, error = f.parameters
    length, data_size = f.value(header.length, I64), header.length - DATA_START
    memory = f.variable(0, POINTER)
    memory.set(linux.new_shared_memory(length))
    with f.when(memory.get().eq(0)):  # The system may have no shared memory to give.
        memory.set(linux.map_memory(length))
    pages = memory.get()
    fail_if(pages.eq(0), error, Status.NO_MEMORY, path, ": not enough memory for the weights")
    data = pages.at(DATA_START, U8)
    linux.seek_file(file, DATA_START)
    is_short = linux.read_file(file, data, data_size).ne(data_size)
    with f.when(is_short | f.call(_crc32(), data, data_size).ne(header.checksum)):
        linux.unmap(pages, length)
        fail(error, Status.BAD_WEIGHTS, path, ": damaged: its checksum does not match")
    # The header goes in last, so that no other process takes a copy that has not been checked.
    f.call("memcpy", pages, f.table(header.words()), DATA_START, returns=POINTER)
    linux.make_read_only(pages, length)
    f.store(result, pages)
    f.give(Status.OK)
    return f


def _map_open_file(header: WeightsHeader) -> Function:
    """Builds `map_open_file(file, path, result, error)`.

    It checks the file's header, and then finds a copy of the weights or makes one.
    """
    f = Function("map_open_file", [POINTER] * 4, I32)
    file, path, result, error = f.parameters
    expected = header.words()

    def refuse_if(condition: Value, *why: str | Value) -> None:
        fail_if(condition, error, Status.BAD_WEIGHTS, path, ": ", *why)

    found = f.local(I64, len(expected))
    f.call("memset", found, f.value(0, I32), DATA_START, returns=POINTER)
    count, size = linux.read_file(file, found, DATA_START), linux.file_size(file)
    refuse_if(found.word(0).ne(expected[0]), "not a file of Kernweave weights")
    refuse_if(count < DATA_START, "truncated: it has ", size, f" of {header.length} bytes")
    version = found.word(1)
    refuse_if(
        version.ne(FORMAT_VERSION),
        *("its format version is ", version, f", but this object reads {FORMAT_VERSION}"),
    )
    differs = f.call("memcmp", found, f.table(expected), DATA_START, returns=I32).ne(0)
    refuse_if(differs, "not the weights that were exported with this object")
    refuse_if(
        size.ne(header.length), "truncated or damaged: it has ", size, f" of {header.length} bytes"
    )
    pages = f.call(_shared_copy(header), file)
    with f.when(pages.ne(0)):
        f.store(result, pages)
        f.give(Status.OK)
    f.give(f.call(_new_copy(header), file, path, result, error))
    return f


def _wait_for_turn() -> Function:
    """Builds `wait_for_turn(file)`, which locks the file.

    Of the processes that open one file together, the first then makes the copy that all will use.
    """
    f = Function("wait_for_turn", [POINTER], I32)
    with f.loop(0, _LOCK_TRIES):
        with f.when(~linux.is_locked_by_another(f.parameters[0])):
            f.give(0)
        f.call("usleep", f.value(_LOCK_PAUSE_MICROSECONDS, I32), returns=I32)
    f.give(0)  # Going on without the lock costs only a second copy.
    return f


def map_weights(header: WeightsHeader) -> Function:
    """Builds `map_weights(path, result, error)`, which returns a status.

    `result` gets the address of the copy's first byte.
    """
    f = Function("map_weights", [POINTER] * 3, I32)
    path, result, error = f.parameters
    file = linux.open_file(path)
    with f.when(file.eq(0)):
        fail(error, Status.BAD_WEIGHTS, path, ": ", linux.last_error(f))
    f.call(_wait_for_turn(), file)
    status = f.call(_map_open_file(header), file, path, result, error)
    linux.unlock_file(file)
    linux.close_file(file)
    f.give(status)
    return f
