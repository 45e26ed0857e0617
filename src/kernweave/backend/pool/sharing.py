"""Shares the workers out among the callers.

A caller keeps its team from job to job, and the team keeps its workers, so their caches stay warm.
Workers move only in a *review*, when a caller arrives or has gone. The callers count against the
pool's threads, and the rest go to the teams in turn until each has all that it wants.

The pool sees jobs and not whole calls, so a caller has gone once its team has been idle for a
moment. A lone caller reads no clock and takes no lock.
"""

from __future__ import annotations

from functools import cache

from kernweave.backend.pool import system
from kernweave.backend.pool.records import (
    add,
    read,
    replace,
    seat_of,
    team_and_place,
    team_bit,
    team_count,
    team_record,
    update,
    worker_record,
    write,
)
from kernweave.contract.pool_records import MAX_TEAMS, Pool, Team, Worker
from kernweave.loopir.function import I64, POINTER, Function, Operand, Value

_GONE_NANOSECONDS = 200_000  # outlasts most steps of one task, and the gap between two calls
_REVIEW_NANOSECONDS = 50_000  # between two searches for callers that have gone


def _is_shared(pool: Value) -> Value:
    return read(pool, Pool.CALLERS) > 1


def lock(pool: Value) -> None:
    f = pool.function
    with f.forever():
        f.leave_if(replace(pool, Pool.LOCK, 0, 1))
        system.let_others_run(f)


def assign(worker: Value, seat: Operand) -> None:
    write(worker, Worker.SEAT, seat)
    system.wake(worker)


def start_worker(pool: Value, number: Value) -> None:
    """Starts the worker that follows the last one."""
    worker = worker_record(pool, number)
    worker.set_word(Worker.POOL, pool.to(I64))
    system.start_thread(worker, read(pool, Pool.ROUTINE).to(POINTER))
    pool.set_word(Pool.STARTED, number)


def _count_callers(pool: Value, teams: Value) -> Value:
    """Frees the teams whose callers have gone, and counts the others."""
    f, now = pool.function, system.now(pool.function)
    write(pool, Pool.NEXT_REVIEW, now + _REVIEW_NANOSECONDS)
    callers = f.variable(0)
    with f.loop(0, teams) as team, f.when(read(pool, team + Pool.WANTED) > 0):
        callers.set(callers.get() + 1)
        busy, bit = read(pool, Pool.BUSY), team_bit(team)
        with f.when((busy & bit).eq(0)):
            with f.when(now > read(team_record(pool, team), Team.ENDED) + _GONE_NANOSECONDS):
                # No caller may take the team meanwhile, and believe that it still has workers.
                with f.when(replace(pool, Pool.BUSY, busy, busy | bit)):
                    write(pool, team + Pool.WANTED, 0)
                    write(pool, team + Pool.CALLER, 0)
                    add(pool, Pool.BUSY, 0 - bit)
                    callers.set(callers.get() - 1)
    return callers.get()


def _fair_shares(pool: Value, teams: Value, callers: Value) -> Value:
    """Returns an array of the number of workers that each team should have."""
    f = pool.function
    shares = f.local(I64, MAX_TEAMS)
    with f.loop(0, teams) as team:
        shares.set_word(team, 0)
    # When every team is taken, there may be any number of callers that have none.
    spare = f.variable(f.select(callers < teams, read(pool, Pool.THREADS) - callers, 0))
    with f.forever():
        before = spare.get()
        with f.loop(0, teams) as team:
            with f.when((shares.word(team) < read(pool, team + Pool.WANTED)) & (spare.get() > 0)):
                shares.set_word(team, shares.word(team) + 1)
                spare.set(spare.get() - 1)
        f.leave_if(spare.get().eq(before))
    return shares


def _move_workers(pool: Value, teams: Value, shares: Value) -> None:
    """Seats workers in places 1 to `shares[team]` of each team, and moves as few as it can."""
    f = pool.function
    with f.loop(1, pool.word(Pool.STARTED) + 1) as number:
        worker = worker_record(pool, number)
        team, place = team_and_place(read(worker, Worker.SEAT))
        with f.when(place > shares.word(team)):
            assign(worker, 0)
    last = f.variable(0)  # No worker up to this one is free.
    with f.loop(0, teams) as team:
        had = f.atomic("swap", pool.at(team + Pool.GRANTED, I64), shares.word(team))
        with f.loop(had, shares.word(team)) as filled:
            with f.forever():
                last.set(last.get() + 1)
                f.leave_if(read(worker_record(pool, last.get()), Worker.SEAT).eq(0))
            assign(worker_record(pool, last.get()), seat_of(team, filled + 1))
            with f.when(last.get() > pool.word(Pool.STARTED)):
                start_worker(pool, last.get())


@cache
def _review() -> Function:
    """Builds `review(pool, has_new_wish)`, which is called with the lock and releases it."""
    f = Function("review", [POINTER, I64])
    pool, has_new_wish = f.parameters
    teams = team_count(pool)
    callers = _count_callers(pool, teams)
    with f.when(has_new_wish.ne(0) | callers.ne(read(pool, Pool.CALLERS))):
        write(pool, Pool.CALLERS, callers)
        _move_workers(pool, teams, _fair_shares(pool, teams, callers))
    write(pool, Pool.LOCK, 0)
    return f


def review_if_due(pool: Value) -> None:
    """Hands on the workers of callers that have gone. It never waits for another's review."""
    f = pool.function
    with f.when(_is_shared(pool)), f.when(system.now(f) > read(pool, Pool.NEXT_REVIEW)):
        with f.when(replace(pool, Pool.LOCK, 0, 1)):
            f.call(_review(), pool, 0)


def _free_team(pool: Value, busy: Value, caller: Value) -> Value:
    """Returns the caller's last team if that is free, or else another free one, or else -1."""
    f, is_lone = pool.function, ~_is_shared(pool)
    found = f.variable(-1)
    with f.loop(0, team_count(pool)) as team, f.when((busy & team_bit(team)).eq(0)):
        user = read(pool, team + Pool.CALLER)
        # Threads that only ever call one after another pass the same team on.
        is_vacant = (found.get() < 0) & (user.eq(0) | is_lone)
        found.set(f.select(user.eq(caller) | is_vacant, team, found.get()))
        f.leave_if(user.eq(caller))
    return found.get()


def take_team(pool: Value, wanted: Value) -> Value:
    """Takes a team for one job, and asks for workers. Returns its number, or -1 if none is free."""
    f, caller = pool.function, system.this_thread(pool.function)
    review_if_due(pool)
    found = f.variable(-1)
    with f.forever():
        busy = read(pool, Pool.BUSY)
        found.set(_free_team(pool, busy, caller))
        f.leave_if(found.get() < 0)
        f.leave_if(replace(pool, Pool.BUSY, busy, busy | team_bit(found.get())))
    team = found.get()
    with f.when(team >= 0):
        update(pool, team + Pool.CALLER, caller)
        # A lone caller keeps the workers that it does not need now, for its other models.
        before = read(pool, team + Pool.WANTED)
        with f.when((wanted > before) | ((wanted < before) & _is_shared(pool))):
            lock(pool)
            write(pool, team + Pool.WANTED, wanted)
            f.call(_review(), pool, 1)
    return team


def release_team(pool: Value, team: Value) -> None:
    f = pool.function
    with f.when(_is_shared(pool)):
        write(team_record(pool, team), Team.ENDED, system.now(f))
    add(pool, Pool.BUSY, 0 - team_bit(team))
