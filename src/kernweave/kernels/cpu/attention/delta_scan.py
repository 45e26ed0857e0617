"""The gated delta rule, which is the recurrence of a linear-attention layer.

Each head has a state matrix, [key features, value features], that every token updates and reads:

    change = (value - key @ state * decay) * rate
    state = state * decay + outer(key, change)
    result = query @ state

The columns of a state are independent. So a unit of work takes a strip of them through all the
tokens, while the strip stays in the L1 cache.
"""

from __future__ import annotations

from collections.abc import Iterator

from kernweave.contract.symbolic import Dim, estimate, unravel
from kernweave.fusion.groups import Group
from kernweave.kernels.cpu.attention.cache_copies import read_rows
from kernweave.kernels.cpu.attention.cached_rows import CachedRows, checked_entry
from kernweave.kernels.cpu.denormals import flush_denormals
from kernweave.kernels.cpu.schedule import task_count
from kernweave.kernels.emitter import Context, Emitter, Kernel
from kernweave.loopir.function import F32, Value, Variable
from kernweave.loopir.math import fma


class _Strip:
    """Some vectors of columns of one head's state, which are held in the scratch at `held`."""

    def __init__(self, e: Emitter, held: Value, vectors: int, head: Dim, number: Dim) -> None:
        assert e.group.anchor is not None
        self.e, self.f, self.indices, self.vector = e, e.f, e.indices, F32.of(e.indices.lanes)
        self.held, self.vectors, self.head, self.number = held, vectors, head, number
        self.q, self.k, self.v, self.decay, self.rate, *where = e.group.anchor.inputs
        self.states, self.offsets, self.sequences, self.kept = where
        heads, self.depth, self.width = map(estimate, self.states.shape[1:])
        self.sequence, self.slot = e.f.variable(-1), e.f.variable(0)
        self.tokens, self.key_head = self.q.shape[0], head // (heads // self.q.shape[1])

    def _at(self, row: Dim, n: int) -> Value:
        return self.held.at(self.indices.value((row * self.vectors + n) * self.indices.lanes))

    def _columns(self) -> Iterator[tuple[int, Dim]]:
        """Yields each vector's number in the strip, and its index among the state's columns."""
        for n in range(self.vectors):
            number = self.indices.value(self.number * self.vectors + n)
            with self.indices.vector(number, self.width) as column:
                yield n, column

    def load_if_first(self, token: Dim) -> None:
        """Loads the state of the token's sequence, unless the strip already holds that."""
        e, f, count = self.e, self.f, self.offsets.shape[0]
        sequence = checked_entry(e, self.sequences, (token,), count)
        cached, item = CachedRows.of(e, self.states, self.width), self.indices.bind(sequence, count)
        with f.when(sequence.ne(self.sequence.get())):
            self.sequence.set(sequence)
            rows = read_rows(e, self.states, self.offsets, item, (self.head,), self.depth)
            for row, address in rows:
                for n, _ in self._columns():
                    number = self.indices.value(self.number * self.vectors + n)
                    initial = 0.0 if address is None else cached.vector(address, number)
                    f.store(self._at(row, n), f.value(initial, self.vector))

    def advance(self, token: Dim) -> None:
        """Updates the strip with one token, and runs the epilogue on the token's result."""
        e, f = self.e, self.f
        decay, rate = (e.read(x, (token, self.head)) for x in (self.decay, self.rate))
        recalled = [f.variable(0.0, self.vector) for _ in range(self.vectors)]
        results = [f.variable(0.0, self.vector) for _ in range(self.vectors)]
        self._multiply_key(token, recalled)
        changes = [
            (e.read(self.v, (token, self.head, column)) - recalled[n].get() * decay) * rate
            for n, column in self._columns()
        ]
        self._update_and_query(token, changes, decay, results)
        for n, column in self._columns():
            e.epilogue((self.head, token, column), results[n].get())

    def _multiply_key(self, token: Dim, sums: list[Variable]) -> None:
        with self.indices.loop(self.depth) as row:
            key = self.e.read(self.k, (token, self.key_head, row))
            for n, total in enumerate(sums):
                total.set(fma(self.f.load(self._at(row, n), self.vector), key, total.get()))

    def _update_and_query(
        self, token: Dim, changes: list[Value], decay: Value, sums: list[Variable]
    ) -> None:
        """Writes the new state and multiplies the query by it, in one pass."""
        with self.indices.loop(self.depth) as row:
            key, query = (self.e.read(x, (token, self.key_head, row)) for x in (self.k, self.q))
            for n, total in enumerate(sums):
                new = fma(changes[n], key, self.f.load(self._at(row, n), self.vector) * decay)
                self.f.store(self._at(row, n), new)
                total.set(fma(new, query, total.get()))

    def save_if_kept(self, token: Dim) -> None:
        """Writes the state out if the token is the next one to keep. It follows the results."""
        e, f, indices, count = self.e, self.f, self.indices, self.kept.shape[0]
        slot = indices.bind(number := self.slot.get(), count)
        with f.when(number < indices.value(count)):
            with f.when(e.read(self.kept, (slot,)).eq(indices.value(token))):
                self.slot.set(number + 1)
                with indices.loop(self.depth) as row:
                    line = self.tokens + slot * self.depth + row
                    for n, column in self._columns():
                        e.epilogue((self.head, line, column), f.load(self._at(row, n), self.vector))


def generate_delta_scan(group: Group, context: Context) -> Kernel:
    assert group.anchor is not None
    e, (q, *_, states, _, _, kept) = Emitter(group, context), group.anchor.inputs
    heads, depth, width = map(estimate, states.shape[1:])
    tokens, lanes, size = q.shape[0], e.indices.lanes, heads * depth * width
    all_vectors = -(-width // lanes)
    vectors = max(n for n in range(1, 5) if all_vectors % n == 0)  # in one strip
    held, strips = e.scratch(depth * vectors * lanes * 4), all_vectors // vectors
    work = 4 * tokens * size
    tasks = task_count(context.knobs, heads * strips, work + 32 * size * kept.size)
    flush_denormals(e)
    with e.indices.share(heads * strips, e.task, tasks) as unit:
        strip = _Strip(e, held, vectors, *unravel(unit, (heads, strips)))
        with e.indices.loop(tokens) as token:
            strip.load_if_first(token)
            strip.advance(token)
            strip.save_if_kept(token)
    return e.finish("delta_scan", tasks, 2 * work)
