"""Finds the pool's records, and reads and writes the words that threads share."""

from __future__ import annotations

from kernweave.contract.abi import MAX_THREADS
from kernweave.contract.pool_records import (
    MAX_TEAMS,
    PLACE_WORDS,
    WORKER_WORDS,
    Pool,
    Team,
    team_start,
)
from kernweave.loopir.function import I64, Operand, Value

_PLACE_BITS = (MAX_THREADS - 1).bit_length()


def read(record: Value, word: Operand) -> Value:
    return record.function.atomic("load", record.at(word, I64))


def write(record: Value, word: Operand, value: Operand) -> None:
    record.function.atomic("swap", record.at(word, I64), value)


def update(record: Value, word: Operand, value: Value) -> None:
    """Writes a word that seldom changes. Reading it first costs far less than writing it."""
    with record.function.when(read(record, word).ne(value)):
        write(record, word, value)


def add(record: Value, word: Operand, amount: Operand) -> None:
    record.function.atomic("add", record.at(word, I64), amount)


def replace(record: Value, word: Operand, old: Operand, new: Operand) -> Value:
    """Writes `new` if the word holds `old`, and returns whether it did."""
    return record.function.atomic("compare_swap", record.at(word, I64), old, new).eq(old)


def pool_words(room: Value) -> Value:
    words: Value = team_start(room, room.function.min(room, MAX_TEAMS))
    return words


def team_count(pool: Value) -> Value:
    """Counts the teams in use. Further callers would find no thread left to help them."""
    return pool.function.min(read(pool, Pool.THREADS), MAX_TEAMS)


def team_bit(team: Value) -> Value:
    return team.function.op("shl", 1, team)


def worker_record(pool: Value, number: Value) -> Value:
    return pool.at(number * WORKER_WORDS + Pool.WORKERS, I64)


def team_record(pool: Value, team: Value) -> Value:
    return pool.at(team_start(pool.word(Pool.ROOM), team), I64)


def place_record(team: Value, place: Value) -> Value:
    return team.at(place * PLACE_WORDS + Team.PLACES, I64)


def seat_of(team: Value, place: Operand) -> Value:
    return (team << _PLACE_BITS) | place


def team_and_place(seat: Value) -> tuple[Value, Value]:
    return seat >> _PLACE_BITS, seat & ((1 << _PLACE_BITS) - 1)
