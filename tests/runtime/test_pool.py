"""How the pool shares its workers, shown with hand-made jobs on pools of their own."""

import ctypes
import os
import signal
import threading
import time
import tomllib
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache

import numpy as np
import pytest

from kernweave.backend.codegen import compile_functions
from kernweave.contract.abi import STOP, Frame, Job
from kernweave.contract.pool_records import MAX_TEAMS, Pool
from kernweave.loopir.function import I32, I64, POINTER, Function
from kernweave.machine.target import baseline_target, host_architecture
from kernweave.runtime import threads
from kernweave.runtime.native import Code
from kernweave.support.errors import KernweaveError
from scripts.pool_objects import ARCHITECTURES, pool_object
from tests import ROOT
from tests.helpers.processes import call_isolated

LAUNCH = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)
KERNEL = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 4)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_the_packaged_pool_is_what_its_source_compiles_to(architecture):
    is_current = threads.pool_object_path(architecture).read_bytes() == pool_object(architecture)
    assert is_current, "run `python -m scripts.pool_objects`"


def test_the_pools_objects_are_package_data():
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]
    patterns = settings["package-data"]["kernweave"]
    for path in map(threads.pool_object_path, ARCHITECTURES):
        assert any(path.match(pattern) for pattern in patterns)


def test_a_system_without_a_pool_is_refused(monkeypatch):
    monkeypatch.setattr(threads, "host_architecture", lambda: "riscv64")
    with pytest.raises(KernweaveError, match=r"no thread pool for this system.*riscv64"):
        threads.ThreadPool()


def pool_on(cores, asked=2):
    """Returns a new pool that takes the machine to have this many cores."""
    pool = threads.ThreadPool()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(threads, "thread_count", lambda _: cores)
        pool.grow(asked)
    return pool


def workers_started(pool):
    return ctypes.c_int64.from_address(pool.address + 8 * Pool.STARTED).value


def launch(pool, kernel, frame, tasks, arguments=0, scratch=0, stride=1):
    job = np.zeros(len(Job), np.int64)
    job[[Job.KERNEL, Job.FRAME, Job.TASKS]] = kernel, frame.ctypes.data, tasks
    job[[Job.ARGUMENTS, Job.SCRATCH, Job.SCRATCH_STRIDE]] = arguments, scratch, stride
    LAUNCH(pool.launch)(pool.address, job.ctypes.data)


def frame_for(count):
    frame = np.zeros(len(Frame), np.int64)
    frame[Frame.THREADS] = count
    return frame


class EndlessJob:
    """A job whose tasks take a millisecond each, and which shows who is at work on it."""

    def __init__(self, pool, count):
        self.frame, self.running, self.places_seen = frame_for(count), {}, set()
        self._kernel = KERNEL(self._task)
        address = ctypes.cast(self._kernel, ctypes.c_void_p).value
        self.caller = threading.Thread(target=launch, args=(pool, address, self.frame, 200_000))

    def _task(self, frame, arguments, place, task):
        self.places_seen.add(place)
        self.running[threading.get_ident()] = place
        time.sleep(0.001)
        del self.running[threading.get_ident()]


@contextmanager
def running(pool, *counts):
    jobs = [EndlessJob(pool, count) for count in counts]
    for job in jobs:
        job.caller.start()
    try:
        yield jobs
    finally:
        for job in jobs:
            job.frame[Frame.CHECK] = STOP
        for job in jobs:
            job.caller.join()
    for job, count in zip(jobs, counts, strict=True):
        assert job.places_seen <= set(range(count))


def assert_shares(jobs, expected):
    """Waits until the jobs have these numbers of threads, each in the lowest places."""
    wanted, deadline = sorted(list(range(count)) for count in expected), time.monotonic() + 20
    while (seen := sorted(sorted(job.running.copy().values()) for job in jobs)) != wanted:
        assert time.monotonic() < deadline, seen
        time.sleep(0.001)


@pytest.mark.parametrize(
    ("cores", "asked", "shares"),
    [
        (8, [8], [8]),
        (8, [8, 8], [4, 4]),
        (8, [8, 8, 8], [3, 3, 2]),
        (8, [2, 8], [2, 6]),
        (32, [4, 4], [4, 4]),
        (4, [4] * 4, [1] * 4),
        (4, [4] * 6, [1] * 6),
        (2, [6, 6], [3, 3]),
    ],
)
def test_callers_get_fair_shares_of_the_cores(cores, asked, shares):
    pool = pool_on(cores, max(asked))
    with running(pool, *asked) as jobs:
        assert_shares(jobs, shares)
    assert workers_started(pool) <= min(max(cores, *asked) - 1, sum(asked) - len(asked))


@pytest.mark.parametrize("cores", [2, 6])
def test_workers_leave_a_running_job_for_a_new_caller_and_come_back(cores):
    pool = pool_on(cores)
    with running(pool, cores) as first:
        for _ in range(2):
            assert_shares(first, [cores])
            with running(pool, cores) as second:
                assert_shares(first + second, [cores // 2] * 2)
        assert_shares(first, [cores])


def test_a_caller_gets_every_worker_once_a_crowd_has_gone():
    pool = pool_on(3)
    with running(pool, *[3] * 5) as crowd:
        assert_shares(crowd, [1] * 5)
    with running(pool, 3) as jobs:
        assert_shares(jobs, [3])


@cache
def counting_code():
    """Links a kernel that counts each task's runs, and adds 100 if its scratch memory is in use."""
    f = Function("kw_count", [POINTER, POINTER, POINTER, I64])
    _, runs, scratch, task = f.parameters
    others = f.atomic("add", scratch, 1)
    with f.when((task % 7).eq(3)):
        f.call("sched_yield", returns=I32)
    runs.set_word(task, runs.word(task) + 1 + 100 * others)
    scratch.set_word(1, 1)
    f.atomic("add", scratch, -1)
    return Code(compile_functions([f], baseline_target(host_architecture())), [f.name])


def run_random_jobs(pool, seed, jobs):
    random, kernel = np.random.default_rng(seed), counting_code()["kw_count"]
    for _ in range(jobs):
        count, tasks = random.integers(1, min(pool.threads, 8) + 1), random.integers(60)
        runs, scratch = np.zeros(64, np.int64), np.zeros((pool.threads, 2), np.int64)
        launch(pool, kernel, frame_for(count), tasks, runs.ctypes.data, scratch.ctypes.data, 16)
        assert runs.tolist() == [1] * tasks + [0] * (64 - tasks)
        assert not scratch[count:].any()
        if random.random() < 0.05:  # long enough for the pool to give this caller up
            time.sleep(0.001)
    return True


@pytest.mark.parametrize(("cores", "callers"), [(8, 1), (8, 3), (3, 7), (80, MAX_TEAMS + 6)])
def test_each_task_runs_once_in_scratch_memory_of_its_own(cores, callers):
    pool, _ = pool_on(cores), counting_code()
    with ThreadPoolExecutor(callers) as executor:
        runs = [executor.submit(run_random_jobs, pool, n, 600 // callers) for n in range(callers)]
        assert all(run.result() for run in runs)
    assert 0 < workers_started(pool) < cores


def exit_code_of_a_fork_among_callers():
    pool, _ = pool_on(6), counting_code()
    with running(pool, 6, 6) as jobs:
        assert_shares(jobs, [3, 3])
        if (child := os.fork()) == 0:
            try:
                signal.alarm(40)
                pool.grow(4)
                with running(pool, 4) as own:
                    assert_shares(own, [4])
                os._exit(not run_random_jobs(pool, 0, 50))
            finally:
                os._exit(1)
        assert_shares(jobs, [3, 3])
    return os.waitpid(child, 0)[1]


def test_a_child_forked_among_callers_gets_workers_of_its_own():
    assert call_isolated(exit_code_of_a_fork_among_callers) == 0
