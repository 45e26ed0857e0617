"""Generates calls to the C library, with the constants that x86-64 and AArch64 Linux share."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from kernweave.loopir.function import I32, I64, POINTER, U8, Function, Operand, Value

_PROT_READ, _PROT_WRITE = 1, 2
_MAP_PRIVATE, _MAP_ANONYMOUS = 2, 0x20
_MADV_HUGEPAGE, _MADV_WIPEONFORK = 14, 18
_IPC_PRIVATE, _IPC_RMID, _SHM_STAT, _SHM_INFO, _SHM_RDONLY = 0, 0, 13, 14, 0o10000
# A `struct shmid_ds`: its length, the byte offsets of three 32-bit fields, and the size's word.
_SHMID_DS_WORDS, _OWNER, _CREATOR, _MODE, _SIZE_WORD = 16, 4, 12, 20, 6
_LOCK_EX, _LOCK_NB, _LOCK_UN = 2, 4, 8
_EWOULDBLOCK = 11
_SEEK_SET, _SEEK_END = 0, 2
_SIG_SETMASK = 2
SIGNAL_SET_WORDS = 16


def _or_null(address: Value) -> Value:
    """Turns the address -1, by which `mmap` and `shmat` fail, into null."""
    return address.function.select(address.to(I64).eq(-1), 0, address)


def map_memory(size: Value) -> Value:
    """Maps zeroed pages, of which a forked child gets its own copy. Returns null on failure."""
    f = size.function
    numbers = (_PROT_READ | _PROT_WRITE, _MAP_PRIVATE | _MAP_ANONYMOUS, -1)
    arguments = (f.value(x, I32) for x in numbers)
    return _or_null(f.call("mmap", f.value(0, POINTER), size, *arguments, 0, returns=POINTER))


def _attach(identifier: Value, flags: int) -> Value:
    f = identifier.function
    anywhere = f.value(0, POINTER)
    return _or_null(f.call("shmat", identifier, anywhere, f.value(flags, I32), returns=POINTER))


def _control(identifier: Value, command: int, record: Value) -> Value:
    f = identifier.function
    result: Value = f.call("shmctl", identifier, f.value(command, I32), record, returns=I32)
    return result


def new_shared_memory(size: Value) -> Value:
    """Makes System V shared memory that only this user can attach. Returns null on failure.

    `unmap` detaches the memory. It is marked as removed at once. Linux still lets other processes
    attach it, and frees it with the last of them, so not even a killed process leaves it behind.
    """
    f = size.function
    identifier = f.call(
        "shmget", f.value(_IPC_PRIVATE, I32), size, f.value(0o600, I32), returns=I32
    )
    pages = _attach(identifier, 0)
    _control(identifier, _IPC_RMID, f.value(0, POINTER))
    return pages


@contextmanager
def each_shared_memory(size: Value) -> Iterator[Value]:
    """Loops over the shared memory of this size that is private to this user.

    It yields each one's address, attached for reading. The caller has to unmap it.
    """
    f = size.function
    record, user = f.local(I64, _SHMID_DS_WORDS), f.call("geteuid", returns=I32)
    last = _control(f.value(0, I32), _SHM_INFO, record)
    with f.loop(0, last.to(I64) + 1) as place:
        identifier = _control(place.to(I32), _SHM_STAT, record)
        owner, creator, mode = (f.load(record.at(x, U8), I32) for x in (_OWNER, _CREATOR, _MODE))
        is_own = owner.eq(user) & creator.eq(user) & (mode & 0o777).eq(0o600)
        with f.when((identifier >= 0) & is_own & record.word(_SIZE_WORD).eq(size)):
            pages = _attach(identifier, _SHM_RDONLY)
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
    """Makes a forked child see zeros in these pages, so that it holds none of them."""
    f = address.function
    f.call("madvise", address, size, f.value(_MADV_WIPEONFORK, I32), returns=I32)


def open_file(path: Value) -> Value:
    """Opens a file for reading, to be closed on exec. Returns null on failure.

    It uses `fopen` because `open` is variadic.
    """
    file: Value = path.function.call("fopen", path, path.function.text("re"), returns=POINTER)
    return file


def read_file(file: Value, buffer: Value, most: Operand) -> Value:
    """Reads at most `most` bytes, and returns how many it read."""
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
    """Tries to lock the file without waiting. Returns whether another holder prevented that."""
    return _flock(file, _LOCK_EX | _LOCK_NB).ne(0) & _errno(file.function).eq(_EWOULDBLOCK)


def unlock_file(file: Value) -> None:
    """Releases the lock. Closing the file would not, if another thread has forked meanwhile."""
    _flock(file, _LOCK_UN)


def close_file(file: Value) -> None:
    file.function.call("fclose", file, returns=I32)


def _errno(f: Function) -> Value:
    return f.load(f.call("__errno_location", returns=POINTER), I32)


def last_error(f: Function) -> Value:
    """Returns the C library's text for `errno`."""
    text: Value = f.call("strerror", _errno(f), returns=POINTER)
    return text


def set_signal_mask(mask: Value, earlier: Value) -> None:
    f = mask.function
    f.call("pthread_sigmask", f.value(_SIG_SETMASK, I32), mask, earlier, returns=I32)
