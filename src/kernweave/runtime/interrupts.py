"""Ctrl-C, in the two places where Python alone would not honour it."""

from __future__ import annotations

import _thread
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager


def _gets_signals() -> bool:
    return threading.current_thread() is threading.main_thread()


@contextmanager
def no_lost_interrupts() -> Iterator[None]:
    """Python discards a Ctrl-C that arrives in a finaliser, such as LLVM's. It is sent again."""
    if not _gets_signals():
        yield
        return
    earlier = sys.unraisablehook

    def hook(lost: sys.UnraisableHookArgs) -> None:
        if lost.exc_type is KeyboardInterrupt:
            threading.Timer(0.05, _thread.interrupt_main).start()  # once this hook is over
        else:
            earlier(lost)

    sys.unraisablehook = hook
    try:
        yield
    finally:
        sys.unraisablehook = earlier


def interruptible(run: Callable[[], int], stop: Callable[[], None]) -> int:
    """Runs native code on another thread, since signal handlers wait for this one to be free.

    If one raises, `stop` asks the code to end, and the exception goes on once it has.
    """
    if not _gets_signals():
        return run()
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
        except RuntimeError:  # no thread is to be had
            return run()
        # The system may hand a signal to another thread, which would not end a wait without limit.
        while not done.acquire(timeout=0.1):
            pass
        return results[0]
    except BaseException:
        is_wanted = False
        while True:  # the code still uses the caller's arrays, so a second Ctrl-C has to wait
            try:
                stop()
                with running:
                    break
            except BaseException:
                continue
        raise
