"""All that the thread pool asks of the operating system."""

from __future__ import annotations

import time
from collections.abc import Callable
from functools import cache

from kernweave.contract.pool_records import Worker
from kernweave.loopir.function import I32, I64, POINTER, Function, Value

_MUTEX, _CONDITION = Worker.SYSTEM, Worker.SYSTEM + 16


@cache
def _clock() -> Function:
    f = Function("clock", [], I64)
    stamp = f.local(I64, 2)
    f.call("clock_gettime", f.value(time.CLOCK_MONOTONIC, I32), stamp, returns=I32)
    f.give(stamp.word(0) * 1_000_000_000 + stamp.word(1))
    return f


def now(f: Function) -> Value:
    """Reads the monotonic clock, in nanoseconds."""
    nanoseconds: Value = f.call(_clock())
    return nanoseconds


def this_thread(f: Function) -> Value:
    """Returns a number that is not 0, and that no other running thread has."""
    thread: Value = f.call("pthread_self", returns=I64)
    return thread


def let_others_run(f: Function) -> None:
    f.call("sched_yield", returns=I32)


def start_thread(worker: Value, routine: Value) -> None:
    """Starts `routine(worker)`. A failure is no error, since others take that worker's tasks."""
    f = worker.function
    null, handle = f.value(0, POINTER), worker.at(Worker.THREAD, I64)
    f.call("pthread_mutex_init", worker.at(_MUTEX, I64), null, returns=I32)
    f.call("pthread_cond_init", worker.at(_CONDITION, I64), null, returns=I32)
    with f.when(f.call("pthread_create", handle, null, routine, worker, returns=I32).ne(0)):
        handle.set_word(0, 0)


def join_thread(worker: Value) -> None:
    f, handle = worker.function, worker.word(Worker.THREAD)
    with f.when(handle.ne(0)):
        f.call("pthread_join", handle, f.value(0, POINTER), returns=I32)
    f.call("pthread_cond_destroy", worker.at(_CONDITION, I64), returns=I32)
    f.call("pthread_mutex_destroy", worker.at(_MUTEX, I64), returns=I32)


def sleep_until(worker: Value, has_news: Callable[[], Value]) -> None:
    """Lets this worker sleep. Whoever makes `has_news` true must call `wake` afterwards.

    The worker says that it sleeps before it looks for news, and a waker does the reverse. All
    atomic operations have one order, so at least one of the two sees what the other wrote.
    """
    f, asleep, mutex = worker.function, worker.at(Worker.ASLEEP, I64), worker.at(_MUTEX, I64)
    f.call("pthread_mutex_lock", mutex, returns=I32)
    with f.forever():
        f.atomic("swap", asleep, 1)
        f.leave_if(has_news())
        f.call("pthread_cond_wait", worker.at(_CONDITION, I64), mutex, returns=I32)
    f.atomic("swap", asleep, 0)
    f.call("pthread_mutex_unlock", mutex, returns=I32)


@cache
def _rouse() -> Function:
    f = Function("rouse", [POINTER])
    (worker,) = f.parameters
    f.call("pthread_mutex_lock", worker.at(_MUTEX, I64), returns=I32)
    f.atomic("swap", worker.at(Worker.ASLEEP, I64), 0)
    f.call("pthread_mutex_unlock", worker.at(_MUTEX, I64), returns=I32)
    f.call("pthread_cond_signal", worker.at(_CONDITION, I64), returns=I32)
    return f


def wake(worker: Value) -> None:
    """Wakes a worker if it sleeps."""
    f = worker.function
    with f.when(f.atomic("load", worker.at(Worker.ASLEEP, I64)).ne(0)):
        f.call(_rouse(), worker)
