"""Generated code that lends each running call a workspace.

A model has a list of slots that only grows, so it needs no lock, which a fork could leave held.
"""

from __future__ import annotations

from enum import IntEnum
from functools import cache

from kernweave.export.c import linux
from kernweave.kernels.loop import I64, POINTER, Function, Value

_HUGE_PAGE, _PAGE = 2 << 20, 1 << 12


class Slot(IntEnum):
    NEXT = 0
    BUSY = 1
    MAPPING = 2
    MAPPED_BYTES = 3
    START = 4  # of the aligned part
    BYTES = 5


@cache
def _claim() -> Function:
    """An idle slot, or else a new one, or null."""
    f = Function("claim_slot", [POINTER], POINTER)
    (head,) = f.parameters
    slot = f.variable(f.atomic("load", head).to(POINTER))
    with f.forever():
        f.leave_if(slot.get().eq(0))
        with f.when(f.atomic("compare_swap", slot.get().at(Slot.BUSY, I64), 0, 1).eq(0)):
            f.give(slot.get())
        slot.set(slot.get().word(Slot.NEXT).to(POINTER))
    new = f.call("calloc", len(Slot), 8, returns=POINTER)
    with f.when(new.ne(0)):
        new.set_word(Slot.BUSY, 1)
        with f.forever():
            first = f.atomic("load", head)
            new.set_word(Slot.NEXT, first)
            f.leave_if(f.atomic("compare_swap", head, first, new.to(I64)).eq(first))
    f.give(new)
    return f


def _empty(slot: Value) -> None:
    """The record changes first, so that a child forked meanwhile never unmaps the pages again."""
    f = slot.function
    mapping = f.atomic("swap", slot.at(Slot.MAPPING, I64), 0)
    slot.set_word(Slot.BYTES, 0)
    with f.when(mapping.ne(0)):
        linux.unmap(mapping.to(POINTER), slot.word(Slot.MAPPED_BYTES))


def give_back(slot: Value) -> None:
    slot.function.atomic("swap", slot.at(Slot.BUSY, I64), 0)


@cache
def borrow() -> Function:
    """`slot(head, bytes)`: one with at least that much memory, or null."""
    f = Function("borrow_workspace", [POINTER, I64], POINTER)
    head, wanted = f.parameters
    slot, wanted = f.call(_claim(), head), f.max(wanted, 1)
    with f.when(slot.eq(0)):
        f.give(0)
    with f.when(slot.word(Slot.BYTES) < wanted):
        _empty(slot)
        is_large = wanted >= _HUGE_PAGE // 4
        grain = f.select(is_large, _HUGE_PAGE, _PAGE)
        size = (wanted + grain - 1) & (0 - grain)
        mapping = linux.map_memory(size + grain).to(I64)
        with f.when(mapping.eq(0)):
            give_back(slot)
            f.give(0)
        start = (mapping + grain - 1) & (0 - grain)
        with f.when(is_large):
            linux.advise_huge_pages(start.to(POINTER), size)
        slot.set_word(Slot.MAPPED_BYTES, size + grain)
        slot.set_word(Slot.START, start)
        slot.set_word(Slot.BYTES, size)
        f.atomic("swap", slot.at(Slot.MAPPING, I64), mapping)
    f.give(slot)
    return f


def free_all(head: Value) -> None:
    f = head.function
    with f.forever():
        slot = head.word(0).to(POINTER)
        f.leave_if(slot.eq(0))
        head.set_word(0, slot.word(Slot.NEXT))
        _empty(slot)
        f.call("free", slot)
