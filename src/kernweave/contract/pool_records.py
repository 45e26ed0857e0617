"""The records of the thread pool. No artifact depends on them, so they may change freely.

A pool is one block of zeroed words: a `Pool`, a `Worker` for each thread that it has room for, and
then the teams. Words that different threads write lie on separate cache lines.
"""

from enum import IntEnum
from typing import Any

# void kw_launch(pool, job): runs all tasks of a job. void *kw_worker(worker): a worker's thread.
LAUNCH, WORKER = "kw_launch", "kw_worker"
MAX_TEAMS = 64  # the bits of `Pool.BUSY`


class Pool(IntEnum):
    """The state of the whole pool. Its owner sets the first three words."""

    ROOM = 0  # the threads that the records have room for
    THREADS = 1  # how many may run at once, callers included; it may be raised up to `ROOM`
    ROUTINE = 2  # the address of `kw_worker`
    CALLERS = 3  # the teams that have a caller
    STARTED = 4  # workers, which are numbered from 1
    BUSY = 16  # a bit for each team that is running a job
    LOCK = 32  # held while workers are started, moved or dismissed
    NEXT_REVIEW = 33
    # These three have a word for each team.
    CALLER = 48  # the thread that used the team last, or 0
    WANTED = CALLER + MAX_TEAMS  # workers
    GRANTED = WANTED + MAX_TEAMS
    WORKERS = GRANTED + MAX_TEAMS


class Team(IntEnum):
    """One caller's job, and the places of the threads that work on it."""

    JOB = 0
    GRAIN = 1  # the tasks that one claim takes
    RANGES = 2  # how many places were dealt a range
    ENDED = 3  # when the last job did; a lone caller does not note it
    DONE = 16
    PLACES = 32  # the first is the caller's


class Place(IntEnum):
    """One thread's part in a team. Its number chooses the thread's scratch memory."""

    RANGE = 0
    EPOCH = 1  # counts the jobs that the holder was told of
    HOLDER = 2  # the address of a worker's record, or 0


class Worker(IntEnum):
    """The state of one thread. It starts with a `Place`, where the thread waits for a seat."""

    SEAT = 3  # the team and the place that it should hold; 0 for none, and negative to end
    ASLEEP = 4
    POOL = 5
    THREAD = 6  # the system's handle, or 0 if the thread could not be started
    SYSTEM = 16  # what the system needs to let the thread sleep


PLACE_WORDS, WORKER_WORDS = 16, 48


def team_start(room: Any, team: Any) -> Any:
    """Returns the word at which a team starts. It takes numbers, or values of the loop IR."""
    return room * WORKER_WORDS + team * (room * PLACE_WORDS + Team.PLACES) + Pool.WORKERS
