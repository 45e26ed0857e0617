"""Generated code that starts and ends the threads of a model's pool.

A crew is the pool's record, with a few words before it.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum
from functools import cache

from kernweave.backend.pool import threads as pool_threads
from kernweave.backend.pool.records import pool_words
from kernweave.backend.pool.sharing import start_worker
from kernweave.backend.pool.system import let_others_run
from kernweave.contract.pool_records import Pool
from kernweave.export.c import linux
from kernweave.loopir.function import I32, I64, POINTER, Function, Value


class Crew(IntEnum):
    """The words of a crew, up to the start of the pool's record."""

    THREADS = 0
    OWNER = 1  # the process whose workers these are; negated while it starts them
    LAUNCH = 2
    POOL = 16


def crew_words(threads: Value) -> Value:
    return pool_words(threads) + Crew.POOL


def _process(f: Function) -> Value:
    number: Value = f.call("getpid", returns=I32)
    return number.to(I64)


def is_owner(owner: Value) -> Value:
    """Returns whether the word at `owner` says that this process has started the threads."""
    return owner.word(0).eq(_process(owner.function))


@contextmanager
def starting_threads(owner: Value) -> Iterator[None]:
    """Opens a block that starts threads, and that runs only once in each process.

    A forked child inherits the records but not the threads, so the word at `owner` holds the ID of
    the process that has run the block.
    """
    f, process = owner.function, _process(owner.function)
    all_signals, earlier_mask = (f.local(I64, linux.SIGNAL_SET_WORDS) for _ in range(2))
    with f.forever():
        seen = f.atomic("load", owner)
        f.leave_if(seen.eq(process))
        with f.when(seen.eq(0 - process)):
            let_others_run(f)
        with f.otherwise():
            with f.when(f.atomic("compare_swap", owner, seen, 0 - process).eq(seen)):
                # Threads inherit a full mask, so the program's signals go to its own threads.
                f.call("sigfillset", all_signals, returns=I32)
                linux.set_signal_mask(all_signals, earlier_mask)
                yield
                linux.set_signal_mask(earlier_mask, f.value(0, POINTER))
                f.atomic("swap", owner, process)


def _start(crew: Value) -> None:
    f, threads, pool = crew.function, crew.word(Crew.THREADS), crew.at(Crew.POOL, I64)
    code = f.table([pool_threads.launch(), pool_threads.worker_routine()])
    crew.set_word(Crew.LAUNCH, code.word(0))
    # A parent's threads may have held any of its locks at the fork.
    f.call("memset", pool, f.value(0, I32), 8 * pool_words(threads), returns=POINTER)
    pool.set_word(Pool.ROOM, threads)
    pool.set_word(Pool.THREADS, threads)
    pool.set_word(Pool.ROUTINE, code.word(1))
    # The pool would start them as they are needed, but then with its caller's signal mask.
    with f.loop(1, threads) as number:
        start_worker(pool, number)


@cache
def ensure_workers() -> Function:
    """Builds `ensure_workers(crew)`, which starts the workers unless this process already has."""
    f = Function("ensure_workers", [POINTER])
    (crew,) = f.parameters
    with starting_threads(crew.at(Crew.OWNER, I64)):
        _start(crew)
    return f


def end_workers(crew: Value) -> None:
    """Ends the workers and waits for them, if this process started them."""
    with crew.function.when(is_owner(crew.at(Crew.OWNER, I64))):
        pool_threads.end_workers(crew.at(Crew.POOL, I64))
