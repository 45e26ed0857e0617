"""The records of the thread pool."""

from enum import IntEnum

# void kw_launch(pool, job): runs all tasks of a job. void *kw_worker(worker): never returns.
LAUNCH, WORKER = "kw_launch", "kw_worker"


class Pool(IntEnum):
    """The thread pool's state. Words that different threads write lie on separate cache lines."""

    BUSY = 0
    JOB = 1
    GRAIN = 2
    DONE = 16
    WORKERS = 32  # Worker records; the first stands for the calling thread


class Worker(IntEnum):
    """The state of one thread of the pool."""

    RANGE = 0
    EPOCH = 1
    ASLEEP = 2
    NUMBER = 3
    MUTEX = 16
    CONDITION = 32


WORKER_WORDS = 48
