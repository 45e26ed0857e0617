"""What a caller does to launch a job, and what a worker does all its life.

A job ends when its tasks are done, not when all workers have shown up, so a slow or sleeping worker
delays nobody. A review only tells a worker which seat to take. The worker itself gives up its old
place between tasks and then takes the new one, so no two threads ever share scratch memory.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache

from kernweave.backend.pool import sharing, system
from kernweave.backend.pool.records import (
    add,
    place_record,
    read,
    replace,
    seat_of,
    team_and_place,
    team_bit,
    team_record,
    worker_record,
    write,
)
from kernweave.backend.pool.tasks import deal, run_tasks, work
from kernweave.contract.abi import Frame, Job
from kernweave.contract.pool_records import LAUNCH, WORKER, Place, Pool, Team, Worker
from kernweave.loopir.function import BIT, I64, POINTER, Function, Value

_SPINS_BEFORE_YIELD = 256
_IDLE_NANOSECONDS = 300_000  # spent spinning after a job, before going to sleep


def _spin(f: Function, is_over: Callable[[], Value]) -> Value:
    """Spins for a short while, and then lets other threads run. Returns whether it is over."""
    over = f.variable(0, BIT)
    with f.loop(0, _SPINS_BEFORE_YIELD):
        over.set(is_over())
        f.leave_if(over.get())
        f.effect("pause")
    with f.when(~over.get()):
        system.let_others_run(f)
    return over.get()


def _run_in_team(pool: Value, number: Value, job: Value, places: Value) -> None:
    f, team = pool.function, team_record(pool, number)

    def threads() -> Value:
        return f.min(places, read(pool, number + Pool.GRANTED) + 1)

    units = deal(team, job, places, threads())
    # A worker that was granted during the deal may have looked too early, so it is told too.
    with f.loop(1, threads()) as place:
        record = place_record(team, place)
        add(record, Place.EPOCH, 1)
        holder = read(record, Place.HOLDER)
        with f.when(holder.ne(0)):
            system.wake(holder.to(POINTER))
    f.call(work(), pool, seat_of(number, 0), f.value(0, POINTER))
    with f.forever():
        f.leave_if(_spin(f, lambda: read(team, Team.DONE).eq(units)))


@cache
def launch() -> Function:
    """Builds `launch(pool, job)`, which deals out the tasks, joins in at place 0 and waits."""
    f = Function(LAUNCH, [POINTER, POINTER])
    pool, job = f.parameters
    tasks, threads = job.word(Job.TASKS), job.word(Job.FRAME).to(POINTER).word(Frame.THREADS)
    places = f.min(tasks, threads)
    with f.when(places > 1):
        team = sharing.take_team(pool, threads - 1)
        with f.when(team >= 0):
            _run_in_team(pool, team, job, places)
            sharing.release_team(pool, team)
            f.effect("return")
    f.call(run_tasks(), job, 0, 0, tasks)
    return f


def _serve(pool: Value, me: Value, seat: Value, place: Value) -> None:
    """Works on the team's job, and then spins and sleeps until it has another job or seat."""
    f, seen = pool.function, read(place, Place.EPOCH)

    def has_news() -> Value:
        return read(place, Place.EPOCH).ne(seen) | read(me, Worker.SEAT).ne(seat)

    with f.when(seat > 0):
        f.call(work(), pool, seat, me)
    deadline = system.now(f) + _IDLE_NANOSECONDS
    with f.forever():
        f.leave_if(_spin(f, has_news))
        sharing.review_if_due(pool)
        # Others may still be at a long task, and the next job follows it at once.
        is_busy = (read(pool, Pool.BUSY) & team_bit(team_and_place(seat)[0])).ne(0) & (seat > 0)
        with f.when(system.now(f) > deadline + f.select(is_busy, 8 * _IDLE_NANOSECONDS, 0)):
            system.sleep_until(me, has_news)


@cache
def worker_routine() -> Function:
    f = Function(WORKER, [POINTER], POINTER)
    (me,) = f.parameters
    pool = me.word(Worker.POOL).to(POINTER)
    with f.forever():
        seat = read(me, Worker.SEAT)
        with f.when(seat < 0):
            f.give(0)
        team, number = team_and_place(seat)
        place = f.select(seat > 0, place_record(team_record(pool, team), number), me)
        with f.when(replace(place, Place.HOLDER, 0, me.to(I64))):
            with f.forever():
                _serve(pool, me, seat, place)
                f.leave_if(read(me, Worker.SEAT).ne(seat))
            write(place, Place.HOLDER, 0)
        with f.otherwise():  # The last holder is finishing a task.
            system.let_others_run(f)
    return f


def end_workers(pool: Value) -> None:
    """Ends the workers of a pool that has no callers, and waits for them."""
    f = pool.function
    sharing.lock(pool)  # for good, so that no review gives a worker a seat again
    with f.loop(1, pool.word(Pool.STARTED) + 1) as number:
        sharing.assign(worker_record(pool, number), -1)
    with f.loop(1, pool.word(Pool.STARTED) + 1) as number:
        system.join_thread(worker_record(pool, number))
