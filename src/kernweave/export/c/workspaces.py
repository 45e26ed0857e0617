"""Generated code that lends each running call a workspace.

A model has a list of slots that only grows, so it needs no lock, which a fork could leave held.
A thread, the sweeper, frees the memory that no call has needed for a few seconds. It starts with
the first large workspace.
"""

from __future__ import annotations

import time
from enum import IntEnum
from functools import cache

from kernweave.backend.pool.system import now
from kernweave.export.c import linux
from kernweave.export.c.workers import is_owner, starting_threads
from kernweave.loopir.function import I32, I64, POINTER, Function, Value
from kernweave.runtime.recycling import IDLE_SECONDS, SMALL_ARENA

_HUGE_PAGE, _PAGE = 2 << 20, 1 << 12


class Store(IntEnum):
    """The words that a model has for its workspaces."""

    FIRST_SLOT = 0
    OWNER = 1  # the process that the sweeper belongs to
    THREAD = 2
    IS_CLOSING = 3
    SEMAPHORE = 4  # four words; it wakes the sweeper


class Slot(IntEnum):
    """The words of one entry in the list of workspaces."""

    NEXT = 0
    BUSY = 1
    MAPPING = 2
    MAPPED_BYTES = 3
    START = 4  # of the aligned part
    BYTES = 5
    LEAST = 6  # a call that uses fewer bytes does not keep the memory; 0 if it is kept for good
    EXPIRY = 7  # on the monotonic clock; 0 for never


@cache
def _claim() -> Function:
    """Builds `claim_slot(store)`, which takes an idle slot or adds one. Failure returns null."""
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
    """Frees a slot's memory.

    The record changes first, so that a child forked meanwhile never unmaps the pages again.
    """
    f = slot.function
    mapping = f.atomic("swap", slot.at(Slot.MAPPING, I64), 0)
    slot.set_word(Slot.BYTES, 0)
    f.atomic("swap", slot.at(Slot.EXPIRY, I64), 0)
    with f.when(mapping.ne(0)):
        linux.unmap(mapping.to(POINTER), slot.word(Slot.MAPPED_BYTES))


def _has_expired(slot: Value) -> Value:
    f = slot.function
    expiry = f.atomic("load", slot.at(Slot.EXPIRY, I64))
    return expiry.ne(0) & (expiry < now(f))


def _release(slot: Value) -> None:
    slot.function.atomic("swap", slot.at(Slot.BUSY, I64), 0)


def _renew(slot: Value) -> None:
    f = slot.function
    f.atomic("swap", slot.at(Slot.EXPIRY, I64), now(f) + int(IDLE_SECONDS * 1e9))


@cache
def _sweeper() -> Function:
    """Builds the sweeper's routine.

    It looks at the slots once a second while any memory may expire, and otherwise sleeps.
    """
    f = Function("sweep_workspaces", [POINTER], POINTER)
    (store,) = f.parameters
    semaphore, until = store.at(Store.SEMAPHORE, I64), f.local(I64, 2)
    with f.forever():
        f.leave_if(f.atomic("load", store.at(Store.IS_CLOSING, I64)).ne(0))
        cursor, pending = f.variable(f.atomic("load", store).to(POINTER)), f.variable(0)
        with f.forever():
            slot = cursor.get()
            f.leave_if(slot.eq(0))
            with f.when(_has_expired(slot)):
                with f.when(f.atomic("compare_swap", slot.at(Slot.BUSY, I64), 0, 1).eq(0)):
                    with f.when(_has_expired(slot)):
                        _empty(slot)
                    _release(slot)
            pending.set(pending.get() | f.atomic("load", slot.at(Slot.EXPIRY, I64)))
            cursor.set(slot.word(Slot.NEXT).to(POINTER))
        with f.when(pending.get().eq(0)):
            f.call("sem_wait", semaphore, returns=I32)
        with f.otherwise():
            f.call("clock_gettime", f.value(time.CLOCK_REALTIME, I32), until, returns=I32)
            until.set_word(0, until.word(0) + 1)
            f.call("sem_timedwait", semaphore, until, returns=I32)
    f.give(0)
    return f


def _ensure_sweeper(store: Value) -> None:
    f, thread = store.function, store.at(Store.THREAD, I64)
    with starting_threads(store.at(Store.OWNER, I64)):
        zero, routine = f.value(0, I32), f.table([_sweeper()]).word(0).to(POINTER)
        f.call("sem_init", store.at(Store.SEMAPHORE, I64), zero, zero, returns=I32)
        null = f.value(0, POINTER)
        with f.when(f.call("pthread_create", thread, null, routine, store, returns=I32).ne(0)):
            thread.set_word(0, 0)


def _wake_sweeper(store: Value) -> None:
    store.function.call("sem_post", store.at(Store.SEMAPHORE, I64), returns=I32)


def give_back(slot: Value, used: Value) -> None:
    """Releases a slot after a call that used this many of its bytes.

    A steady stream of small calls may hold the slot whenever the sweeper looks, so such calls free
    expired memory themselves.
    """
    f, least = slot.function, slot.word(Slot.LEAST)
    with f.when(least.ne(0)):
        with f.when(used + 1 >= least):
            _renew(slot)
        with f.otherwise(), f.when(_has_expired(slot)):
            _empty(slot)
    _release(slot)


@cache
def borrow() -> Function:
    """Builds `borrow_workspace(store, bytes)`, which returns a slot that large, or null."""
    f = Function("borrow_workspace", [POINTER, I64], POINTER)
    store, wanted = f.parameters
    slot, wanted = f.call(_claim(), store), f.max(wanted, 1)
    with f.when(slot.eq(0)):
        f.give(0)
    with f.when(slot.word(Slot.BYTES) < wanted):
        _empty(slot)
        is_large = wanted >= _HUGE_PAGE // 4
        grain = f.select(is_large, _HUGE_PAGE, _PAGE)
        size = (wanted + grain - 1) & (0 - grain)
        mapping = linux.map_memory(size + grain).to(I64)
        with f.when(mapping.eq(0)):
            _release(slot)
            f.give(0)
        start = (mapping + grain - 1) & (0 - grain)
        with f.when(is_large):
            linux.advise_huge_pages(start.to(POINTER), size)
        linux.keep_from_children(mapping.to(POINTER), size + grain)
        slot.set_word(Slot.MAPPED_BYTES, size + grain)
        slot.set_word(Slot.START, start)
        slot.set_word(Slot.BYTES, size)
        f.atomic("swap", slot.at(Slot.MAPPING, I64), mapping)
        # Only a small workspace in the model's first slot, which ends the list, is kept for good.
        expires = (wanted >= SMALL_ARENA) | slot.word(Slot.NEXT).ne(0)
        slot.set_word(Slot.LEAST, f.select(expires, wanted / 2 + 1, 0))
        with f.when(expires):
            _renew(slot)
            _ensure_sweeper(store)
            _wake_sweeper(store)
    with f.otherwise(), f.when(slot.word(Slot.LEAST).ne(0)):
        _ensure_sweeper(store)  # in a forked child
    f.give(slot)
    return f


def free_all(store: Value) -> None:
    """Ends the sweeper, and frees every slot and its memory."""
    f, thread = store.function, store.word(Store.THREAD)
    with f.when(is_owner(store.at(Store.OWNER, I64)) & thread.ne(0)):
        f.atomic("swap", store.at(Store.IS_CLOSING, I64), 1)
        _wake_sweeper(store)
        f.call("pthread_join", thread, f.value(0, POINTER), returns=I32)
    with f.forever():
        slot = store.word(Store.FIRST_SLOT).to(POINTER)
        f.leave_if(slot.eq(0))
        store.set_word(Store.FIRST_SLOT, slot.word(Slot.NEXT))
        _empty(slot)
        f.call("free", slot)
