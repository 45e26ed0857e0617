"""The thread pool, as generated code.

Each worker is dealt an even range of a job's tasks and takes them from the front, which keeps it
near data that it has fetched ahead. A worker that runs dry steals from the backs of the others'
ranges. A job ends when its tasks are done, not when all workers have shown up, so a slow or
sleeping worker delays nobody.

A range is one word with three fields: the job's number of workers, the next task and the end. A
worker claims a task with a single compare-and-swap. It reads the job only after a claim, since the
job cannot end while a claimed task is unfinished.
"""

from __future__ import annotations

import time

from kernweave.contract import abi
from kernweave.contract.abi import Frame, Job, Trace
from kernweave.contract.pool_records import LAUNCH, WORKER, WORKER_WORDS, Pool, Worker
from kernweave.loopir.function import I32, I64, POINTER, U8, Function, Value

_FIELD_BITS = 24
_FIELD = (1 << _FIELD_BITS) - 1
_SPINS_BEFORE_YIELD = 256
_IDLE_NANOSECONDS = 300_000  # spent spinning after a job, before going to sleep


def worker_record(pool: Value, number: Value) -> Value:
    return pool.at(number * WORKER_WORDS + Pool.WORKERS, I64)


def now(f: Function) -> Value:
    """Reads the monotonic clock, in nanoseconds."""
    stamp = f.local(I64, 2)
    f.call("clock_gettime", f.value(time.CLOCK_MONOTONIC, I32), stamp, returns=I32)
    return stamp.word(0) * 1_000_000_000 + stamp.word(1)


def _spin(f: Function, address: Value, until: Value, equal: bool) -> Value:
    """Spins until a word equals `until` or, if not `equal`, differs from it.

    After a short while it gives up and lets other threads run. Returns whether the wait is over.
    """
    over = f.variable(0, until.eq(0).type)
    with f.loop(0, _SPINS_BEFORE_YIELD):
        seen = f.atomic("load", address)
        over.set(seen.eq(until) if equal else seen.ne(until))
        f.leave_if(over.get())
        f.effect("pause")
    with f.when(~over.get()):
        f.call("sched_yield", returns=I32)
    return over.get()


def _advance(worker: Value, epochs: int) -> None:
    """Changes the word that a worker watches, and wakes the worker if it sleeps."""
    f = worker.function
    f.atomic("add", worker.at(Worker.EPOCH, I64), epochs)
    with f.when(f.atomic("load", worker.at(Worker.ASLEEP, I64)).ne(0)):
        f.call("pthread_mutex_lock", worker.at(Worker.MUTEX, I64), returns=I32)
        f.atomic("swap", worker.at(Worker.ASLEEP, I64), 0)
        f.call("pthread_mutex_unlock", worker.at(Worker.MUTEX, I64), returns=I32)
        f.call("pthread_cond_signal", worker.at(Worker.CONDITION, I64), returns=I32)


def dismiss(worker: Value) -> None:
    """Tells a worker's thread to end, which it does when it sees a negative epoch."""
    _advance(worker, -(1 << 63))


def _run_tasks() -> Function:
    """Builds `run_tasks(job, worker, first, end)`, which times each task if the job is traced."""
    f = Function("run_tasks", [POINTER, I64, I64, I64])
    job, worker, first, end = f.parameters
    scratch = job.word(Job.SCRATCH).to(POINTER).at(worker * job.word(Job.SCRATCH_STRIDE), U8)
    kernel, frame, arguments, trace = (
        job.word(word).to(POINTER) for word in (Job.KERNEL, Job.FRAME, Job.ARGUMENTS, Job.TRACE)
    )
    with f.loop(first, f.min(end, job.word(Job.TASKS))) as task:
        f.leave_if(f.atomic("load", frame.at(Frame.CHECK, I64)).eq(abi.STOP))
        with f.when(trace.to(I64).eq(0)):
            f.call(kernel, frame, arguments, scratch, task)
        with f.otherwise():
            start = now(f)
            f.call(kernel, frame, arguments, scratch, task)
            span = (job.word(Job.STEP), worker, task, start, now(f))
            number = f.atomic("add", trace.at(Trace.COUNT, I64), 1)
            with f.when(number < trace.word(Trace.CAPACITY)):
                for word, value in enumerate(span):
                    f.store(trace.at(number * abi.SPAN_WORDS + Trace.SPANS + word, I64), value)
    return f


def _work(run_tasks: Function) -> Function:
    """Builds `work(pool, worker)`, which claims and runs tasks until none is left."""
    f = Function("work", [POINTER, I64])
    pool, me = f.parameters
    finished, tried = f.variable(0), f.variable(0)
    workers = f.atomic("load", worker_record(pool, me).at(Worker.RANGE, I64)) >> 2 * _FIELD_BITS
    with f.forever():
        f.leave_if(tried.get() >= workers)
        address = worker_record(pool, (me + tried.get()) % workers).at(Worker.RANGE, I64)
        word, is_own_range = f.atomic("load", address), tried.get().eq(0)
        first, end = (word >> _FIELD_BITS) & _FIELD, word & _FIELD
        with f.when((first < end) & (me < (word >> 2 * _FIELD_BITS))):
            rest = f.select(is_own_range, word + (1 << _FIELD_BITS), word - 1)
            with f.when(f.atomic("compare_swap", address, word, rest).eq(word)):
                grain, unit = pool.word(Pool.GRAIN), f.select(is_own_range, first, end - 1)
                f.call(
                    run_tasks,
                    pool.word(Pool.JOB).to(POINTER),
                    me,
                    unit * grain,
                    (unit + 1) * grain,
                )
                finished.set(finished.get() + 1)
        with f.otherwise():
            tried.set(tried.get() + 1)
    with f.when(finished.get() > 0):
        f.atomic("add", pool.at(Pool.DONE, I64), finished.get())
    return f


def _launch(run_tasks: Function, work: Function) -> Function:
    """Builds `launch(pool, job)`, which deals out the tasks, joins in as worker 0 and waits."""
    f = Function(LAUNCH, [POINTER, POINTER])
    pool, job = f.parameters
    tasks = job.word(Job.TASKS)
    workers = f.min(tasks, job.word(Job.FRAME).to(POINTER).word(Frame.THREADS))
    alone = f.variable(workers <= 1)
    with f.when(~alone.get()):
        # While another thread's call holds the pool, this one does its own work.
        alone.set(f.atomic("compare_swap", pool.at(Pool.BUSY, I64), 0, 1).ne(0))
    with f.when(alone.get()):
        f.call(run_tasks, job, 0, 0, tasks)
        f.effect("return")
    # If a field cannot count the tasks, each claim takes a unit of several.
    grain = (tasks >> _FIELD_BITS) + 1
    units = (tasks + grain - 1) / grain
    f.store(pool.at(Pool.JOB, I64), job)
    f.store(pool.at(Pool.GRAIN, I64), grain)
    f.atomic("swap", pool.at(Pool.DONE, I64), 0)
    with f.loop(0, workers) as number:
        first, end = ((units * (number + i) + workers - 1) / workers for i in (0, 1))
        word = (workers << 2 * _FIELD_BITS) | (first << _FIELD_BITS) | end
        f.atomic("swap", worker_record(pool, number).at(Worker.RANGE, I64), word)
    with f.loop(1, workers) as number:
        _advance(worker_record(pool, number), 1)
    f.call(work, pool, 0)
    with f.forever():
        f.leave_if(_spin(f, pool.at(Pool.DONE, I64), units, equal=True))
    f.atomic("swap", pool.at(Pool.BUSY, I64), 0)
    return f


def _worker_loop(work: Function) -> Function:
    """Builds a worker thread's routine: it works, spins while it awaits a job, and then sleeps."""
    f = Function(WORKER, [POINTER], POINTER)
    (me,) = f.parameters
    number = me.word(Worker.NUMBER)
    pool = me.at(0 - (number * WORKER_WORDS + Pool.WORKERS), I64)
    epoch, asleep, mutex = (
        me.at(word, I64) for word in (Worker.EPOCH, Worker.ASLEEP, Worker.MUTEX)
    )
    with f.forever():
        seen = f.atomic("load", epoch)
        with f.when(seen < 0):
            f.give(0)
        f.call(work, pool, number)
        deadline = now(f) + _IDLE_NANOSECONDS
        with f.forever():
            f.leave_if(_spin(f, epoch, seen, equal=False))
            # Others may still be at a long task, and the next job follows it at once.
            patience = f.atomic("load", pool.at(Pool.BUSY, I64)) * 8 * _IDLE_NANOSECONDS
            with f.when(now(f) > deadline + patience):
                f.call("pthread_mutex_lock", mutex, returns=I32)
                with f.forever():
                    f.atomic("swap", asleep, 1)
                    f.leave_if(f.atomic("load", epoch).ne(seen))
                    f.call("pthread_cond_wait", me.at(Worker.CONDITION, I64), mutex, returns=I32)
                f.atomic("swap", asleep, 0)
                f.call("pthread_mutex_unlock", mutex, returns=I32)
    return f


def pool_functions() -> list[Function]:
    """Returns the function that launches a job, and the routine of a worker's thread."""
    run_tasks = _run_tasks()
    work = _work(run_tasks)
    return [_launch(run_tasks, work), _worker_loop(work)]
