"""Tells how much memory sequences need, so that a scheduler can stay within a budget."""

from __future__ import annotations

from bisect import bisect_right

from kernweave.generation.engine import Engine
from kernweave.ir.ops.caches import BLOCK
from kernweave.machine.system import memory_bytes
from kernweave.support.errors import InputError

MOST_MARKS = 5  # of one sequence
_DEFAULT_SHARE = 4  # The default budget is the memory divided by this.
_MARKS_SHARE = 4  # A sequence's marks take at most the budget divided by this.


class Budget:
    """The bytes for all KV caches and recurrent states, whether they are running or cached."""

    def __init__(self, engine: Engine, size: int | None) -> None:
        self._engine = engine
        self.size = memory_bytes() // _DEFAULT_SHARE if size is None else size
        self._state = engine.states.size if engine.states else 0
        self.most_marks = 0
        if per_mark := self.of_mark(engine.config.longest):
            self.most_marks = min(self.size // _MARKS_SHARE // per_mark, MOST_MARKS)

    def of_mark(self, length: int) -> int:
        """Returns the most bytes that a mark at this length keeps."""
        pools = self._engine.pools.values()
        windows = (x.size * (min(x.window, length) // BLOCK + 3) for x in pools if x.window)
        return self._state + sum(windows)

    def of_sequence(self, length: int) -> int:
        """Returns the most bytes that a sequence takes on its way to this length, without marks."""
        if not length:
            return 0
        total, chunk = 3 * self._state, self._engine.chunk
        for pool in self._engine.pools.values():
            held = min(length, pool.window + chunk + 2 * BLOCK) if pool.window else length
            total += pool.size * -(-held // BLOCK)
        return total

    def longest(self, asked: int | None) -> int:
        """Returns the context: the one that was asked for, or else the longest that fits."""
        longest = self._engine.config.longest
        room = self.size - self.most_marks * self.of_mark(longest)
        fitting = bisect_right(range(1, longest + 1), room, key=self.of_sequence)
        if asked is not None and asked > longest:
            raise InputError(f"a context of {asked:,} tokens is more than the model's {longest:,}")
        if (needed := asked or 1) > fitting:
            raise InputError(
                f"a context of {needed:,} tokens does not fit in {self.size:,} bytes of cache "
                f"memory, which hold {fitting:,}; give it more, or choose a smaller cache type"
            )
        return asked or fitting
