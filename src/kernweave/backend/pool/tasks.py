"""Deals a job's tasks out to the places of a team, and claims and runs them.

Each thread is dealt an even range of the tasks and takes them from the front, which keeps it near
data that it has fetched ahead. A thread that runs dry steals from the backs of the others' ranges.
The caller goes on until every range is empty, so a worker may come late, leave early or never come.

A range is one word with three fields: the job's number of places, the next task and the end. A
thread claims a task with a single compare-and-swap, which thus also proves that the job has scratch
memory for its place. It reads the job only after a claim, since the job cannot end while a claimed
task is unfinished.
"""

from __future__ import annotations

from functools import cache

from kernweave.backend.pool.records import (
    add,
    place_record,
    read,
    replace,
    team_and_place,
    team_record,
    update,
    write,
)
from kernweave.backend.pool.sharing import review_if_due
from kernweave.backend.pool.system import now
from kernweave.contract import abi
from kernweave.contract.abi import Frame, Job, Trace
from kernweave.contract.pool_records import Place, Team, Worker
from kernweave.loopir.function import I64, POINTER, U8, Function, Value

_FIELD_BITS = 24
_FIELD = (1 << _FIELD_BITS) - 1


def deal(team: Value, job: Value, places: Value, ranges: Value) -> Value:
    """Deals the tasks to the first `ranges` places. Returns what `Team.DONE` will reach."""
    f, tasks = team.function, job.word(Job.TASKS)
    # If a field cannot count the tasks, each claim takes a unit of several.
    grain = (tasks >> _FIELD_BITS) + 1
    units = (tasks + grain - 1) / grain
    team.set_word(Team.JOB, job.to(I64))
    team.set_word(Team.GRAIN, grain)
    update(team, Team.RANGES, ranges)
    write(team, Team.DONE, 0)
    first = f.variable(0)
    with f.loop(0, ranges) as place:
        end = (units * (place + 1) + ranges - 1) / ranges
        word = (places << 2 * _FIELD_BITS) | (first.get() << _FIELD_BITS) | end
        write(place_record(team, place), Place.RANGE, word)
        first.set(end)
    return units


@cache
def run_tasks() -> Function:
    """Builds `run_tasks(job, place, first, end)`, which times each task if the job is traced."""
    f = Function("run_tasks", [POINTER, I64, I64, I64])
    job, place, first, end = f.parameters
    scratch = job.word(Job.SCRATCH).to(POINTER).at(place * job.word(Job.SCRATCH_STRIDE), U8)
    kernel, frame, arguments, trace = (
        job.word(word).to(POINTER) for word in (Job.KERNEL, Job.FRAME, Job.ARGUMENTS, Job.TRACE)
    )
    with f.loop(first, f.min(end, job.word(Job.TASKS))) as task:
        f.leave_if(read(frame, Frame.CHECK).eq(abi.STOP))
        with f.when(trace.to(I64).eq(0)):
            f.call(kernel, frame, arguments, scratch, task)
        with f.otherwise():
            start = now(f)
            f.call(kernel, frame, arguments, scratch, task)
            span = (job.word(Job.STEP), place, task, start, now(f))
            number = f.atomic("add", trace.at(Trace.COUNT, I64), 1)
            with f.when(number < trace.word(Trace.CAPACITY)):
                record = trace.at(number * abi.SPAN_WORDS + Trace.SPANS, I64)
                for word, value in enumerate(span):
                    record.set_word(word, value)
    return f


@cache
def work() -> Function:
    """Builds `work(pool, seat, worker)`, which claims and runs tasks until none is left.

    A worker stops early if it is given another seat. The caller's place has no `worker`.
    """
    f = Function("work", [POINTER, I64, POINTER])
    pool, seat, worker = f.parameters
    number, me = team_and_place(seat)
    team = team_record(pool, number)
    ranges = read(team, Team.RANGES)
    finished = f.variable(0)
    with f.loop(me, me + ranges) as turn:
        place = turn % ranges
        record, is_own_range = place_record(team, place), place.eq(me)
        with f.forever():
            word = read(record, Place.RANGE)
            first, end = (word >> _FIELD_BITS) & _FIELD, word & _FIELD
            f.leave_if((first >= end) | (me >= (word >> 2 * _FIELD_BITS)))
            with f.when(me > 0):
                f.leave_if(read(worker, Worker.SEAT).ne(seat))
            rest = f.select(is_own_range, word + (1 << _FIELD_BITS), word - 1)
            with f.when(replace(record, Place.RANGE, word, rest)):
                grain, unit = team.word(Team.GRAIN), f.select(is_own_range, first, end - 1)
                job = team.word(Team.JOB).to(POINTER)
                f.call(run_tasks(), job, me, unit * grain, (unit + 1) * grain)
                finished.set(finished.get() + 1)
                review_if_due(pool)
    with f.when(finished.get() > 0):
        add(team, Team.DONE, finished.get())
    return f
