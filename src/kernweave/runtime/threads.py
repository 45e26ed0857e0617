"""The process's one thread pool, and how many threads to use by default."""

from __future__ import annotations

import ctypes
import os
import sys
import threading
from numbers import Integral
from pathlib import Path

from kernweave.contract import abi
from kernweave.contract.pool_records import (
    LAUNCH,
    MAX_TEAMS,
    PLACE_WORDS,
    WORKER,
    Pool,
    Team,
    team_start,
)
from kernweave.machine import system
from kernweave.machine.target import host_architecture
from kernweave.runtime.native import Code, Memory
from kernweave.support.errors import KernweaveError


def thread_count(requested: int | None) -> int:
    """Checks a requested number of threads. None asks for the cores that this process may use."""
    if requested is None:
        return min(system.physical_cores(), abi.MAX_THREADS, *system.cpu_quotas())
    if not isinstance(requested, Integral) or not 1 <= int(requested) <= abi.MAX_THREADS:
        raise KernweaveError(f"threads must be from 1 to {abi.MAX_THREADS}, not {requested!r}")
    return int(requested)


def pool_object_path(architecture: str) -> Path:
    """Returns where the package keeps `backend/pool/`, compiled for this operating system."""
    return Path(__file__).with_name("pool_objects") / f"{sys.platform}-{architecture}.o"


class ThreadPool:
    """Native worker threads, which run generated code and never take the GIL.

    `threads` is how many may run at once, callers included. The generated code starts a worker only
    when a caller can use it. A forked child starts again with no workers.
    """

    def __init__(self) -> None:
        try:
            content = pool_object_path(host_architecture()).read_bytes()
        except OSError as error:
            raise KernweaveError(f"there is no thread pool for this system: {error}") from None
        self._code = Code([content], [LAUNCH, WORKER])
        self.launch: int = self._code[LAUNCH]
        self._state = Memory(8 * team_start(abi.MAX_THREADS, MAX_TEAMS), sparse=True)
        self.address, self.threads = self._state.address, 1
        self._words = ctypes.cast(self.address, ctypes.POINTER(ctypes.c_int64))
        self._reset()
        # Workers run this code until the process is gone, so it must outlive the interpreter.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        """Clears the records that may have been used, and leaves the other pages untouched."""
        used = self._words[Pool.THREADS]
        ctypes.memset(self.address, 0, 8 * team_start(used, 0))
        for team in range(min(used, MAX_TEAMS)):
            start = self.address + 8 * team_start(abi.MAX_THREADS, team)
            ctypes.memset(start, 0, 8 * (Team.PLACES + used * PLACE_WORDS))
        self._words[Pool.ROOM], self._words[Pool.ROUTINE] = abi.MAX_THREADS, self._code[WORKER]
        self.threads, self._lock = 1, threading.Lock()

    def grow(self, threads: int) -> None:
        """Lets one caller have this many threads, and several callers all the cores together."""
        threads = max(threads, thread_count(None))
        with self._lock:
            if threads > self.threads:
                self._words[Pool.THREADS] = threads
                self.threads = threads


_pools: list[ThreadPool] = []


def shared_pool() -> ThreadPool:
    """Returns this process's pool. If threads race to make it, they all get the first."""
    if not _pools:
        _pools.append(ThreadPool())
    return _pools[0]
