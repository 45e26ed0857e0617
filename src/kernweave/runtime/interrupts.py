"""Makes Ctrl-C work in finalisers and in native calls, and lets another thread stop such a call."""

from __future__ import annotations

import _thread
import ctypes
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Protocol

from kernweave.contract.abi import STOP
from kernweave.runtime.watcher import watch

_SHORT_SECONDS = 0.25  # After a call that is quicker than this, the next stays on the main thread.
_OVERRUN_SECONDS = 0.5  # A call that keeps the main thread for so long is stopped.
# This many calls then go to another thread. Moving them all costs about as much as one restart.
_CALLS_AFTER_OVERRUN = 1000


def _gets_signals() -> bool:
    return threading.current_thread() is threading.main_thread()


@contextmanager
def no_lost_interrupts() -> Iterator[None]:
    """Sends a Ctrl-C again if it arrived in a finaliser such as LLVM's, where Python drops it."""
    if not _gets_signals():
        yield
        return
    previous_hook = sys.unraisablehook

    def hook(lost: sys.UnraisableHookArgs) -> None:
        if lost.exc_type is KeyboardInterrupt:
            threading.Timer(0.05, _thread.interrupt_main).start()  # once this hook is over
        else:
            previous_hook(lost)

    sys.unraisablehook = hook
    try:
        yield
    finally:
        sys.unraisablehook = previous_hook


def _on_another_thread(run: Callable[[], int], check: ctypes.c_int64) -> int:
    """Runs native code on another thread, so that this one stays free to run signal handlers.

    If a handler raises an exception, the code is told to stop. The exception is passed on once the
    code has stopped.
    """
    running, done = threading.Lock(), threading.Lock()
    results: list[int] = []
    is_wanted = True

    def work() -> None:
        with running:
            if is_wanted:
                results.append(run())
        done.release()

    done.acquire()
    try:
        try:
            threading.Thread(target=work, name="kernweave call").start()
        except RuntimeError:  # The system cannot start a thread.
            return run()
        # The system may hand a signal to another thread, which would not end a wait without limit.
        while not done.acquire(timeout=0.1):
            pass
        return results[0]
    except BaseException:
        is_wanted = False
        while True:  # The code still uses the caller's arrays, so a second Ctrl-C has to wait.
            try:
                check.value = STOP
                with running:
                    break
            except BaseException:
                continue
        raise


class _Deadline:
    """Stops a call that is taking too long. The caller empties `checks` at the call's end."""

    __slots__ = ("__weakref__", "_at", "checks")

    def __init__(self, check: ctypes.c_int64) -> None:
        self.checks, self._at = [check], time.monotonic() + _OVERRUN_SECONDS

    def look(self, now: float) -> bool:
        if now >= self._at:
            # No other thread runs within this statement, so it cannot stop the frame's next call.
            with suppress(IndexError):
                self.checks[0].value = STOP
        return now < self._at


class Stopped(Exception):
    """A call has ended early, because its `stop_condition` held."""


class StopCondition(Protocol):
    @property
    def terminate(self) -> bool: ...


# A caller sets this around a call that is to stop once `terminate` is true. A call that is surely
# short runs to its end.
stop_condition: ContextVar[StopCondition | None] = ContextVar("stop_condition", default=None)


class _Stoppable:
    """Stops a running call if its condition holds. The caller empties `checks` at its end."""

    __slots__ = ("__weakref__", "_condition", "checks")

    def __init__(self, condition: StopCondition, check: ctypes.c_int64) -> None:
        self._condition, self.checks = condition, [check]

    def look(self, now: float) -> bool:
        if self._condition.terminate:
            with suppress(IndexError):  # This is one statement, as in `_Deadline`.
                self.checks[0].value = STOP
        return bool(self.checks)


_stoppable: set[_Stoppable] = set()


def check_stop_conditions() -> None:
    """Stops the calls whose conditions hold now, which the watcher would do a moment later."""
    for call in _stoppable.copy():
        call.look(0.0)


class Pace:
    """Runs the calls of about one size so that Ctrl-C does not have to wait for their end.

    No time is predicted. The main thread moves a call to another thread, unless the last call was
    short. If a call that the main thread runs itself turns out to be long, it is stopped and starts
    again on another thread.
    """

    def __init__(self, is_short: bool = False) -> None:
        self._calls_to_move = 0 if is_short else 1

    @property
    def is_short(self) -> bool:
        return not self._calls_to_move

    def run(self, run: Callable[[], int], check: ctypes.c_int64, may_repeat: bool) -> int:
        """Returns `run()`. `check` is the word of the call's frame to which STOP is written.

        `may_repeat` says whether the call may be stopped and started again.
        """
        if (condition := stop_condition.get()) is None:
            return self._run(run, check, may_repeat)
        call = _Stoppable(condition, check)
        try:
            _stoppable.add(call)
            watch(call)
            call.look(0.0)
            status = self._run(run, check, may_repeat)
        finally:
            call.checks.clear()
            _stoppable.discard(call)
        if check.value == STOP:
            raise Stopped
        return status

    def _run(self, run: Callable[[], int], check: ctypes.c_int64, may_repeat: bool) -> int:
        if not _gets_signals():
            return run()
        if not self._calls_to_move and may_repeat:
            deadline = _Deadline(check)
            try:
                watch(deadline)
                status = run()
            finally:
                deadline.checks.clear()
            condition = stop_condition.get()
            if not status or check.value != STOP or (condition and condition.terminate):
                return status
            check.value, self._calls_to_move = 0, _CALLS_AFTER_OVERRUN
        start = time.monotonic()
        status = _on_another_thread(run, check)
        is_short = time.monotonic() - start < _SHORT_SECONDS
        self._calls_to_move = max(self._calls_to_move - 1, 0 if is_short else 1)
        return status
