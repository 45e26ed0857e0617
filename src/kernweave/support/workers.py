"""Threads that only speed work up, so that the work is done even where they cannot be had."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import Executor, Future
from contextlib import suppress
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


class Workers(Executor):
    """A thread pool that runs a job on the caller's thread if Python's own pool refuses it.

    That pool refuses all jobs once the main thread has ended, though other threads and `atexit`
    handlers go on, and it fails if the system cannot start a thread. In that last case it may still
    run the job, so a job must be safe to do twice.
    """

    def __init__(self, count: int, name: str = "kernweave") -> None:
        self._pool: Executor | None = None
        with suppress(RuntimeError):  # Even the import fails after the main thread's end.
            from concurrent.futures import ThreadPoolExecutor

            self._pool = ThreadPoolExecutor(count, name)
        self._takes_jobs = True

    def submit(self, job: Callable[P, T], /, *arguments: P.args, **keywords: P.kwargs) -> Future[T]:
        if self._pool and self._takes_jobs:
            try:
                return self._pool.submit(job, *arguments, **keywords)
            except RuntimeError:
                self._takes_jobs = False
        (future := Future[T]()).set_result(job(*arguments, **keywords))
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        if self._pool:
            self._pool.shutdown(wait, cancel_futures=cancel_futures)
