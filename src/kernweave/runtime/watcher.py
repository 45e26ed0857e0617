"""One background thread for timed work: freeing idle memory, and stopping calls that overrun.

The thread holds only weak references, and it ends once it has had nothing to watch for a while.
"""

from __future__ import annotations

import _thread
import math
import os
import threading
import time
import weakref
from contextlib import suppress
from typing import Protocol

_TICK_SECONDS = 0.25
_QUIET_TICKS = 8  # with nothing to watch, after which the thread ends


class Watched(Protocol):
    def look(self, now: float) -> bool:
        """Does what is due at this monotonic time. Returns whether to be looked at again."""


class _Watcher:
    def __init__(self) -> None:
        self._watched: set[weakref.ref[Watched]] = set()
        self._reset()
        os.register_at_fork(after_in_child=self._after_fork)

    def _reset(self) -> None:
        # The lock is reentrant, since a signal handler may call a model.
        self._is_running, self._quiet_ticks, self._lock = False, 0, threading.RLock()

    def _after_fork(self) -> None:
        """A forked child lacks the thread, so everything falls due at once."""
        self._reset()
        self._look(math.inf)

    def watch(self, thing: Watched) -> None:
        with self._lock:
            self._watched.add(weakref.ref(thing, self._watched.discard))
            self._quiet_ticks = 0
            if not self._is_running:
                with suppress(RuntimeError):  # If no thread can start, the next call tries again.
                    _thread.start_new_thread(self._run, ())  # It never delays the exit.
                    self._is_running = True

    def _look(self, now: float) -> None:
        for reference in self._watched.copy():
            if (thing := reference()) is None or not thing.look(now):
                self._watched.discard(reference)

    def _run(self) -> None:
        while True:
            time.sleep(_TICK_SECONDS)
            with suppress(MemoryError):
                self._look(time.monotonic())
            with self._lock:
                self._quiet_ticks = 0 if self._watched else self._quiet_ticks + 1
                if self._quiet_ticks >= _QUIET_TICKS:
                    self._is_running = False
                    return


watch = _Watcher().watch
