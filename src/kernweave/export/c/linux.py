"""Calls to the C library that need constants: Linux's, which x86-64 and AArch64 share."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from kernweave.loopir.function import I32, I64, POINTER, U8, Function, Operand, Value

_PROT_READ, _PROT_WRITE = 1, 2
_MAP_PRIVATE, _MAP_ANONYMOUS = 2, 0x20
_MADV_HUGEPAGE, _MADV_WIPEONFORK = 14, 18
_IPC_PRIVATE, _IPC_RMID, _SHM_STAT, _SHM_INFO, _SHM_RDONLY = 0, 0, 13, 14, 0o10000
# A `struct shmid_ds`: its length, the byte offsets of three 32-bit fields, and the size's word.
_SEGMENT_WORDS, _OWNER, _CREATOR, _MODE, _SIZE_WORD = 16, 4, 12, 20, 6
_LOCK_EX, _LOCK_NB, _LOCK_UN = 2, 4, 8
_EWOULDBLOCK = 11
_SEEK_SET, _SEEK_END = 0, 2
_SIG_SETMASK = 2
SIGNAL_SET_WORDS = 16


def _or_null(address: Value) -> Value:
    return address.function.select(address.to(I64).eq(-1), 0, address)


def map_memory(size: Value) -> Value:
    """Zeroed pages, of which a forked child gets its own copy; or null."""
    f = size.function
    numbers = (_PROT_READ | _PROT_WRITE, _MAP_PRIVATE | _MAP_ANONYMOUS, -1)
    how = (f.value(x, I32) for x in numbers)
    return _or_null(f.call("mmap", f.value(0, POINTER), size, *how, 0, returns=POINTER))


def _attach(segment: Value, flags: int) -> Value:
    f = segment.function
    anywhere = f.value(0, POINTER)
    return _or_null(f.call("shmat", segment, anywhere, f.value(flags, I32), returns=POINTER))


def _control(segment: Value, command: int, record: Value) -> Value:
    f = segment.function
    result: Value = f.call("shmctl", segment, f.value(command, I32), record, returns=I32)
    return result


def new_shared_memory(size: Value) -> Value:
    """A System V segment that only this user can attach; or null. `unmap` detaches it.

    It is marked as removed at once. Linux still lets other processes attach it, and frees it with
    the last of them, so not even a killed process leaves it behind.
    """
    f = size.function
    segment = f.call("shmget", f.value(_IPC_PRIVATE, I32), size, f.value(0o600, I32), returns=I32)
    pages = _attach(segment, 0)
    _control(segment, _IPC_RMID, f.value(0, POINTER))
    return pages


@contextmanager
def each_shared_memory(size: Value) -> Iterator[Value]:
    """A loop over this user's private segments of that size, each attached for reading."""
    f = size.function
    record, user = f.local(I64, _SEGMENT_WORDS), f.call("geteuid", returns=I32)
    last = _control(f.value(0, I32), _SHM_INFO, record)
    with f.loop(0, last.to(I64) + 1) as place:
        segment = _control(place.to(I32), _SHM_STAT, record)
        owner, creator, mode = (f.load(record.at(x, U8), I32) for x in (_OWNER, _CREATOR, _MODE))
        is_own = owner.eq(user) & creator.eq(user) & (mode & 0o777).eq(0o600)
        with f.when((segment >= 0) & is_own & record.word(_SIZE_WORD).eq(size)):
            pages = _attach(segment, _SHM_RDONLY)
            with f.when(pages.ne(0)):
                yield pages


def make_read_only(address: Value, size: Operand) -> None:
    f = address.function
    f.call("mprotect", address, size, f.value(_PROT_READ, I32), returns=I32)


def unmap(address: Value, size: Operand) -> None:
    address.function.call("munmap", address, size, returns=I32)


def advise_huge_pages(address: Value, size: Value) -> None:
    f = address.function
    f.call("madvise", address, size, f.value(_MADV_HUGEPAGE, I32), returns=I32)


def keep_from_children(address: Value, size: Value) -> None:
    """A forked child sees zeros there, and so holds none of these pages."""
    f = address.function
    f.call("madvise", address, size, f.value(_MADV_WIPEONFORK, I32), returns=I32)


def open_file(path: Value) -> Value:
    """For reading, and closed on exec; or null. Unlike `open`, `fopen` is not variadic."""
    file: Value = path.function.call("fopen", path, path.function.text("re"), returns=POINTER)
    return file


def read_file(file: Value, buffer: Value, most: Operand) -> Value:
    """Returns how many bytes came."""
    count: Value = file.function.call("fread", buffer, 1, most, file, returns=I64)
    return count


def file_size(file: Value) -> Value:
    f = file.function
    f.call("fseek", file, 0, f.value(_SEEK_END, I32), returns=I32)
    size: Value = f.call("ftell", file, returns=I64)
    return size


def seek_file(file: Value, position: int) -> None:
    f = file.function
    f.call("fseek", file, position, f.value(_SEEK_SET, I32), returns=I32)


def _flock(file: Value, operation: int) -> Value:
    f = file.function
    descriptor = f.call("fileno", file, returns=I32)
    result: Value = f.call("flock", descriptor, f.value(operation, I32), returns=I32)
    return result


def is_locked_by_another(file: Value) -> Value:
    """Locks the file if it can, without waiting."""
    return _flock(file, _LOCK_EX | _LOCK_NB).ne(0) & _errno(file.function).eq(_EWOULDBLOCK)


def unlock_file(file: Value) -> None:
    """Closing it is not enough if another thread has forked meanwhile."""
    _flock(file, _LOCK_UN)


def close_file(file: Value) -> None:
    file.function.call("fclose", file, returns=I32)


def _errno(f: Function) -> Value:
    return f.load(f.call("__errno_location", returns=POINTER), I32)


def last_error(f: Function) -> Value:
    """The text for `errno`."""
    text: Value = f.call("strerror", _errno(f), returns=POINTER)
    return text


def set_signal_mask(mask: Value, earlier: Value) -> None:
    f = mask.function
    f.call("pthread_sigmask", f.value(_SIG_SETMASK, I32), mask, earlier, returns=I32)
