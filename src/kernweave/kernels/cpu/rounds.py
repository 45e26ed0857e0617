"""Shares rounds of work among the tasks of one kernel, where each round needs all of the last.

This replaces a barrier, which would hang because tasks need not run at the same time. Each task
does its own part of a round and then any part that is still unclaimed, so it only ever waits for
work that a running thread has claimed.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from kernweave.loopir.function import I32, I64, Value
from kernweave.loopir.indices import Indices

COUNTER_WORDS = 16  # keeps counters out of each other's cache lines
_SPINS_BEFORE_YIELD = 256


def _wait_for(counter: Value, least: Value) -> None:
    f = counter.function
    spins = f.variable(0)
    with f.forever():
        f.leave_if(f.atomic("load", counter) >= least)
        f.effect("pause")
        spins.set(spins.get() + 1)
        with f.when((spins.get() % _SPINS_BEFORE_YIELD).eq(0)):
            f.call("sched_yield", returns=I32)


@contextmanager
def shared_rounds(
    indices: Indices, counters: Value, rounds: Value, parts: Value, own_part: Value
) -> Iterator[tuple[Value, Value]]:
    """Loops over the work that falls to this task, and yields each round's number and part.

    `counters` holds `parts + 1` counters, which must start at 0. The first counts the finished
    parts of all rounds. Each other one counts the rounds in which its part has been claimed.
    """
    f = counters.function
    with f.loop(0, rounds) as number:
        indices.leave_if_stopped()
        _wait_for(counters, number * parts)
        with f.loop(own_part, own_part + parts) as turn:
            part = f.select(turn < parts, turn, turn - parts)
            claimed = counters.at((part + 1) * COUNTER_WORDS, I64)
            with f.when(f.atomic("load", claimed).eq(number)):
                with f.when(f.atomic("compare_swap", claimed, number, number + 1).eq(number)):
                    yield number, part
                    f.atomic("add", counters, 1)
