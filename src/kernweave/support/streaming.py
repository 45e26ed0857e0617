"""Working through weights on several threads, while holding only a few at a time."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

_AHEAD_BYTES = 96 << 20  # of results; making one takes several times its size
_AHEAD_JOBS = 32


def in_order(make: Callable[[T], R], jobs: Iterable[T], size: Callable[[T], int]) -> Iterator[R]:
    """Each job's result. NumPy releases the GIL, so later ones are made in the meantime."""
    threads = min(os.cpu_count() or 1, 4)
    pending: deque[tuple[Future[R], int]] = deque()
    pool = ThreadPoolExecutor(threads)
    try:
        for job in jobs:
            own = size(job)
            while len(pending) >= _AHEAD_JOBS or (
                pending and own + sum(held for _, held in pending) > _AHEAD_BYTES
            ):
                yield pending.popleft()[0].result()
            pending.append((pool.submit(make, job), own))
        while pending:
            yield pending.popleft()[0].result()
    finally:
        pool.shutdown(cancel_futures=True)
