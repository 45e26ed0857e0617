"""The process's one thread pool, and how many threads to use by default."""

from __future__ import annotations

import ctypes
import os
import threading
from collections.abc import Sequence
from importlib import import_module
from numbers import Integral

from kernweave.contract import abi
from kernweave.contract.pool_records import LAUNCH, WORKER, WORKER_WORDS, Pool, Worker
from kernweave.machine import system
from kernweave.machine.target import baseline_target, host_architecture
from kernweave.runtime.native import Code, Memory
from kernweave.support.errors import KernweaveError


def thread_count(requested: int | None) -> int:
    """Checks a requested number of threads. None asks for the cores that this process may use."""
    if requested is None:
        return min(system.physical_cores(), abi.MAX_THREADS, *system.cpu_quotas())
    if not isinstance(requested, Integral) or not 1 <= int(requested) <= abi.MAX_THREADS:
        raise KernweaveError(f"threads must be from 1 to {abi.MAX_THREADS}, not {requested!r}")
    return int(requested)


class ThreadPool:
    """Native worker threads, which run generated code and never take the GIL.

    `threads` counts the calling thread too. A forked child starts again with no workers.
    """

    def __init__(self, objects: Sequence[bytes]) -> None:
        self._code = Code(objects, [LAUNCH, WORKER])
        self.launch: int = self._code[LAUNCH]
        self._state = Memory(8 * (Pool.WORKERS + abi.MAX_THREADS * WORKER_WORDS))
        self.address, self.threads, self._lock = self._state.address, 1, threading.Lock()
        # Workers run this code until the process is gone, so it must outlive the interpreter.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))
        os.register_at_fork(after_in_child=self._forget_workers)

    def _forget_workers(self) -> None:
        ctypes.memset(self.address, 0, 8 * (Pool.WORKERS + self.threads * WORKER_WORDS))
        self.threads, self._lock = 1, threading.Lock()

    def grow(self, threads: int) -> None:
        libc, pointer = ctypes.CDLL(None), ctypes.c_void_p
        with self._lock:
            while self.threads < threads:
                record = self.address + 8 * (Pool.WORKERS + self.threads * WORKER_WORDS)
                ctypes.c_int64.from_address(record + 8 * Worker.NUMBER).value = self.threads
                libc.pthread_mutex_init(pointer(record + 8 * Worker.MUTEX), None)
                libc.pthread_cond_init(pointer(record + 8 * Worker.CONDITION), None)
                # A worker that cannot be started is no error: the others steal its tasks.
                routine = pointer(self._code[WORKER])
                libc.pthread_create(ctypes.byref(pointer()), None, routine, pointer(record))
                self.threads += 1


_pools: list[ThreadPool] = []


def shared_pool() -> ThreadPool:
    """Returns this process's pool."""
    if not _pools:
        pool, codegen = (import_module(f"kernweave.backend.{x}") for x in ("pool", "codegen"))
        target = baseline_target(host_architecture())
        _pools.append(ThreadPool(codegen.compile_functions(pool.pool_functions(), target)))
    return _pools[0]
