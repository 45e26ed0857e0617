"""Makes `fork` wait until no other thread is inside LLVM.

llvmlite makes every call under a lock of its own. A child that was forked while another thread held
that lock would wait for it for ever. Kernweave therefore uses llvmlite only under the lock here,
which `fork` takes first. Threads that call LLVM without llvmlite's lock announce themselves with
`beside_others`, and `fork` waits for them too.
"""

from __future__ import annotations

import os
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

_lock = threading.RLock()
_inside: set[threading.Lock] = set()  # each is held by a thread that is in `beside_others`
_postponed: deque[Callable[[], None]] = deque()


def _before_fork() -> None:
    _lock.acquire()
    for held in list(_inside):
        with held:
            pass


os.register_at_fork(
    before=_before_fork, after_in_parent=_lock.release, after_in_child=_lock.release
)


def uses_llvm(function: Callable[P, T]) -> Callable[P, T]:
    """Decorates a function that calls llvmlite.

    Freeing one of llvmlite's objects is a call too, so the function must not return a short-lived
    one. Its local variables are freed while the lock is still held.
    """

    @wraps(function)
    def locked(*arguments: P.args, **keywords: P.kwargs) -> T:
        try:
            with _lock:
                return function(*arguments, **keywords)
        finally:
            _run_postponed()

    return locked


@contextmanager
def beside_others() -> Iterator[None]:
    """Keeps `fork` waiting, but no other thread. The block must not wait for `uses_llvm`."""
    with (held := threading.Lock()):
        try:
            with _lock:
                _inside.add(held)
            yield
        finally:
            _inside.discard(held)
    _run_postponed()


def when_llvm_is_free(action: Callable[[], None]) -> None:
    """Runs a finaliser's call of llvmlite now, or else when the thread that is in LLVM leaves it.

    A finaliser must not wait for the lock: the garbage collector may have started it on a thread
    that holds llvmlite's own lock, which the other thread needs.
    """
    _postponed.append(action)
    _run_postponed()


def _run_postponed() -> None:
    while _postponed and _lock.acquire(blocking=False):
        try:
            if _postponed:
                _postponed.popleft()()
        finally:
            _lock.release()
