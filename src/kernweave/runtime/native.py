"""Links object code into this process, and maps memory for that code to work in."""

from __future__ import annotations

import ctypes
import mmap
import weakref
from collections.abc import Sequence
from functools import partial

from kernweave.machine.llvm_functions import Pointer, call, checked
from kernweave.machine.llvm_lock import uses_llvm, when_llvm_is_free
from kernweave.machine.system import advise_huge_pages

_HUGE_PAGE = 2 << 20
_OBJECT, _LIBRARY = 2, 3  # the kinds of `_Element`


class _Element(ctypes.Structure):
    """Something to link. The library that has no name is this process."""

    _fields_ = [("kind", ctypes.c_uint8), ("value", ctypes.c_char_p), ("size", ctypes.c_size_t)]


class _Symbol(ctypes.Structure):
    _fields_ = [("name", ctypes.c_char_p), ("address", ctypes.c_uint64)]


def _unlink(library: Pointer, linker: Pointer) -> None:
    checked("LLJIT_Dylib_Tracker_Dispose", library, returns=None)
    call("LLJITDispose", linker)


class Code:
    """Object code that stays linked for as long as this lives. `code[name]` is an address."""

    @uses_llvm
    def __init__(self, objects: Sequence[bytes], exports: Sequence[str]) -> None:
        call("InitializeNativeTarget")
        call("InitializeNativeAsmPrinter")
        given = [_Element(_LIBRARY, b"", 0), *(_Element(_OBJECT, x, len(x)) for x in objects)]
        elements = (_Element * len(given))(*given)
        names = dict.fromkeys(exports)
        symbols = (_Symbol * len(names))(*(_Symbol(name.encode(), 0) for name in names))
        # Each library gets its own linker, since a linker never forgets what it has linked. The
        # arguments ask for this machine's target, for errors to be reported, and for JITLink.
        linker = checked("CreateLLJITCompiler", None, False, True)
        lists = [(elements, len(elements)), (None, 0), (symbols, len(symbols))]  # no imports
        arguments = [x for items, count in lists for x in (items, ctypes.c_size_t(count))]
        try:
            library = checked("LLJIT_Link", linker, b"kernweave", *arguments)
        except RuntimeError:
            call("LLJITDispose", linker)
            raise
        weakref.finalize(self, when_llvm_is_free, partial(_unlink, library, linker)).atexit = False
        self._addresses = {name: int(x.address) for name, x in zip(names, symbols, strict=True)}

    def __getitem__(self, export: str) -> int:
        return self._addresses[export]


class Memory:
    """Zeroed, aligned pages, of which a forked child gets its own copy.

    `tight` memory is not rounded up to huge pages. It suits outputs, since a caller may hold any
    number of them. `sparse` memory gets no huge pages at all, since little of it is ever touched.
    """

    def __init__(self, size: int, tight: bool = False, sparse: bool = False) -> None:
        large = not sparse and size >= (_HUGE_PAGE if tight else _HUGE_PAGE // 4)
        alignment = _HUGE_PAGE if large else mmap.PAGESIZE
        grain = mmap.PAGESIZE if tight else alignment
        self.size = -(-max(size, 1) // grain) * grain
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
        self._pages = mmap.mmap(-1, self.size + alignment, flags=flags)
        start = ctypes.addressof(ctypes.c_char.from_buffer(self._pages))
        self.address = start + -start % alignment
        if large:
            # Huge pages are physically contiguous, so blocks that fit a cache really stay in it.
            advise_huge_pages(self._pages, self.address - start, self.size)
