"""Linking object code into this process, and memory for it to work in."""

from __future__ import annotations

import ctypes
import mmap
import os
import weakref
from collections.abc import Sequence

import llvmlite.binding as llvm

from kernweave.machine.system import advise_huge_pages

_HUGE_PAGE = 2 << 20

# llvmlite makes every call under one lock, which a child must not inherit from another thread.
_llvm_lock = llvm.ffi.lib._lock._lock
os.register_at_fork(
    before=_llvm_lock.acquire, after_in_parent=_llvm_lock.release, after_in_child=_llvm_lock.release
)


def _unlink(library: llvm.ResourceTracker, linker: llvm.LLJIT) -> None:
    library.close()
    linker.close()


class Code:
    """Linked objects, which are freed with this. Indexing gives an export's address."""

    def __init__(self, objects: Sequence[bytes], exports: Sequence[str]) -> None:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        builder = llvm.JITLibraryBuilder().add_current_process()
        for code in objects:
            builder.add_object_img(code)
        for name in exports:
            builder.export_symbol(name)
        # A linker of its own, since one never forgets a library that it has linked.
        linker = llvm.create_lljit_compiler(use_jit_link=True)
        self._library = builder.link(linker, "kernweave")
        # The order matters, and the collector would choose its own.
        weakref.finalize(self, _unlink, self._library, linker).atexit = False

    def __getitem__(self, export: str) -> int:
        return int(self._library[export])


class Memory:
    """Zeroed, aligned pages that a forked child gets its own copy of.

    Memory of which a caller may hold any amount is `tight`: it is not rounded up to huge pages.
    """

    def __init__(self, size: int, tight: bool = False) -> None:
        large = size >= (_HUGE_PAGE if tight else _HUGE_PAGE // 4)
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
