"""Working through weights on several threads, while holding only a few at a time."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future
from typing import TypeVar

from kernweave.support.workers import Workers

T = TypeVar("T")
R = TypeVar("R")

_AHEAD_BYTES = 96 << 20  # of results; making one takes several times its size
_AHEAD_JOBS = 32


def in_order(
    make: Callable[[T], R], jobs: Iterable[T], size: Callable[[T], int]
) -> Generator[R, None, None]:
    """Yields `make(job)` for each job in order, while threads make the next few results.

    `size` gives a result's bytes, which bounds how many are held. The threads help because NumPy
    releases the GIL.
    """
    threads = min(os.cpu_count() or 1, 4)
    pending: deque[tuple[Future[R], int]] = deque()
    pool = Workers(threads)
    try:
        for job in jobs:
            job_bytes = size(job)
            while len(pending) >= _AHEAD_JOBS or (
                pending and job_bytes + sum(held for _, held in pending) > _AHEAD_BYTES
            ):
                yield pending.popleft()[0].result()
            pending.append((pool.submit(make, job), job_bytes))
        while pending:
            yield pending.popleft()[0].result()
    finally:
        pool.shutdown(cancel_futures=True)
