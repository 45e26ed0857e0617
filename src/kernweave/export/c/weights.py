"""The weights file: writing it, and the generated code that checks and maps it."""

from __future__ import annotations

import hashlib
import struct
import zlib
from collections.abc import Callable
from functools import cache
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from kernweave.export.c import linux
from kernweave.export.c.messages import fail, fail_if
from kernweave.export.c.records import Status
from kernweave.kernels.loop import I32, I64, POINTER, U8, U32, U64, Function, Value
from kernweave.plan.program import Program, StoredWeight
from kernweave.streaming import in_order

MAGIC = b"\x89KWEIGHT"
FORMAT_VERSION = 1
# Magic, version, file length, then the CRC-32 and the SHA-256 of all that follows the header.
_HEADER = struct.Struct("<8sQQQ32s")
DATA_START = _HEADER.size  # a cache line, to which every weight is aligned
_CRC_STEP = 16  # bytes


class WeightsHeader(NamedTuple):
    """The object holds a copy, and takes no file that has another."""

    length: int
    checksum: int
    digest: bytes

    def packed(self) -> bytes:
        return _HEADER.pack(MAGIC, FORMAT_VERSION, *self)


def write_weights(
    file: BinaryIO, program: Program, report: Callable[[int, int], None]
) -> WeightsHeader:
    checksum, digest = 0, hashlib.sha256()

    def put(data: Any) -> None:
        nonlocal checksum
        checksum = zlib.crc32(data, checksum)
        digest.update(data)
        file.write(data)

    file.write(bytes(DATA_START))
    arrays = in_order(StoredWeight.array, program.weights, lambda weight: weight.size)
    for done, (offset, array) in enumerate(zip(program.weights.values(), arrays, strict=True), 1):
        put(bytes(DATA_START + offset - file.tell()))
        put(array.reshape(-1).view(np.uint8))
        report(done, len(program.weights))
    put(bytes(-file.tell() % _CRC_STEP))
    header = WeightsHeader(file.tell(), checksum, digest.digest())
    file.seek(0)
    file.write(header.packed())
    return header


@cache
def _crc32() -> Function:
    """zlib's checksum of a whole number of steps, with a table for each byte of a step."""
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
        for place in reversed(range(_CRC_STEP)):  # those that need not wait for the register first
            byte = (words[place // 8] >> place % 8 * 8) & 0xFF
            total = total ^ f.load(tables.at(byte.to(I64) + 256 * place, U32), U32)
        register.set(total.to(U64))
    f.give((register.get() ^ 0xFFFFFFFF).to(I64))
    return f


def _map_open_file(header: WeightsHeader) -> Function:
    f = Function("map_open_file", [POINTER] * 4, I32)
    file, path, result, error = f.parameters
    expected = np.frombuffer(header.packed(), "<i8").tolist()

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
    pages = linux.map_file(file, header.length)
    with f.when(pages.eq(0)):
        fail(error, Status.BAD_WEIGHTS, path, ": cannot map it: ", linux.last_error(f))
    is_damaged = f.call(_crc32(), pages.at(DATA_START, U8), size - DATA_START).ne(header.checksum)
    with f.when(is_damaged):
        linux.unmap(pages, header.length)
    refuse_if(is_damaged, "damaged: its checksum does not match")
    f.store(result, pages)
    f.give(Status.OK)
    return f


def map_weights(header: WeightsHeader) -> Function:
    """`status(path, result, error)`, where `result` gets the address of the file's first byte."""
    f = Function("map_weights", [POINTER] * 3, I32)
    path, result, error = f.parameters
    file = linux.open_file(path)
    with f.when(file.eq(0)):
        fail(error, Status.BAD_WEIGHTS, path, ": ", linux.last_error(f))
    status = f.call(_map_open_file(header), file, path, result, error)
    linux.close_file(file)
    f.give(status)
    return f
