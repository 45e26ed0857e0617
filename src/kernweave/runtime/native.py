"""Links object code into this process, and maps memory for that code to work in."""

from __future__ import annotations

import ctypes
import mmap
import weakref
from collections.abc import Sequence
from functools import partial

import llvmlite.binding as llvm

from kernweave.machine.llvm_lock import uses_llvm, when_llvm_is_free
from kernweave.machine.system import advise_huge_pages

_HUGE_PAGE = 2 << 20


def _unlink(library: llvm.ResourceTracker, linker: llvm.LLJIT) -> None:
    library.close()
    linker.close()


class Code:
    """Object code that stays linked for as long as this lives. `code[name]` is an address."""

    @uses_llvm
    def __init__(self, objects: Sequence[bytes], exports: Sequence[str]) -> None:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        builder = llvm.JITLibraryBuilder().add_current_process()
        for code in objects:
            builder.add_object_img(code)
        for name in exports:
            builder.export_symbol(name)
        # Each library gets its own linker, since a linker never forgets what it has linked.
        linker = llvm.create_lljit_compiler(use_jit_link=True)
        self._library = builder.link(linker, "kernweave")
        # The library has to be closed before its linker, and the collector might not do so.
        unlink = partial(_unlink, self._library, linker)
        weakref.finalize(self, when_llvm_is_free, unlink).atexit = False

    def __getitem__(self, export: str) -> int:
        return int(self._library[export])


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
