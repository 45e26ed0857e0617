"""Calls to the C library that need constants: Linux's, which x86-64 and AArch64 share."""

from __future__ import annotations

from kernweave.kernels.loop import I32, I64, POINTER, Function, Operand, Value

_PROT_READ, _PROT_WRITE = 1, 2
_MAP_PRIVATE, _MAP_ANONYMOUS = 2, 0x20
_MADV_HUGEPAGE = 14
_SEEK_END = 2
_SIG_SETMASK = 2
SIGNAL_SET_WORDS = 16


def _map(f: Function, size: Operand, access: int, flags: int, descriptor: Operand) -> Value:
    numbers = (f.value(x, I32) for x in (access, flags, descriptor))
    address: Value = f.call("mmap", f.value(0, POINTER), size, *numbers, 0, returns=POINTER)
    return f.select(address.to(I64).eq(-1), 0, address)


def map_memory(size: Value) -> Value:
    """Zeroed pages, of which a forked child gets its own copy; or null."""
    return _map(size.function, size, _PROT_READ | _PROT_WRITE, _MAP_PRIVATE | _MAP_ANONYMOUS, -1)


def map_file(file: Value, size: Operand) -> Value:
    """Read-only pages that outlive the open file; or null."""
    f = file.function
    return _map(f, size, _PROT_READ, _MAP_PRIVATE, f.call("fileno", file, returns=I32))


def unmap(address: Value, size: Operand) -> None:
    address.function.call("munmap", address, size, returns=I32)


def advise_huge_pages(address: Value, size: Value) -> None:
    f = address.function
    f.call("madvise", address, size, f.value(_MADV_HUGEPAGE, I32), returns=I32)


def open_file(path: Value) -> Value:
    """For reading, and closed on exec; or null. Unlike `open`, `fopen` is not variadic."""
    file: Value = path.function.call("fopen", path, path.function.text("re"), returns=POINTER)
    return file


def read_file(file: Value, buffer: Value, most: int) -> Value:
    """Returns how many bytes came."""
    count: Value = file.function.call("fread", buffer, 1, most, file, returns=I64)
    return count


def file_size(file: Value) -> Value:
    f = file.function
    f.call("fseek", file, 0, f.value(_SEEK_END, I32), returns=I32)
    size: Value = f.call("ftell", file, returns=I64)
    return size


def close_file(file: Value) -> None:
    file.function.call("fclose", file, returns=I32)


def last_error(f: Function) -> Value:
    """The text for `errno`."""
    number = f.load(f.call("__errno_location", returns=POINTER), I32)
    text: Value = f.call("strerror", number, returns=POINTER)
    return text


def set_signal_mask(mask: Value, earlier: Value) -> None:
    f = mask.function
    f.call("pthread_sigmask", f.value(_SIG_SETMASK, I32), mask, earlier, returns=I32)
