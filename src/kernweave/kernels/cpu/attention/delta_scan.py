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
        self.q, self.k, self.v, self.decay, self.rate, self.state = e.group.anchor.inputs
        self.kept = e.group.anchor.attrs["kept"]
        heads, self.depth, self.width = map(estimate, self.state.shape)
        self.tokens, self.key_head = self.q.shape[0], head // (heads // self.q.shape[1])

    def _at(self, row: Dim, n: int) -> Value:
        return self.held.at(self.indices.value((row * self.vectors + n) * self.indices.lanes))

    def _columns(self) -> Iterator[tuple[int, Dim]]:
        """Yields each vector's number in the strip, and its index among the state's columns."""
        for n in range(self.vectors):
            number = self.indices.value(self.number * self.vectors + n)
            with self.indices.vector(number, self.width) as column:
                yield n, column

    def load(self) -> None:
        with self.indices.loop(self.depth) as row:
            for n, column in self._columns():
                place = self._at(row, n)
                initial = self.e.read(self.state, (self.head, row, column))
                self.f.store(place, self.f.value(initial, self.vector))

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
        """Writes the state out after each of the last `kept` tokens. It follows the results."""
        f, indices = self.f, self.indices
        slot = indices.value(token - self.tokens + self.kept)
        with f.when(slot >= 0), indices.loop(self.depth) as row:
            line = self.tokens + indices.bind(slot, self.kept) * self.depth + row
            for n, column in self._columns():
                self.e.epilogue((self.head, line, column), f.load(self._at(row, n), self.vector))


def generate_delta_scan(group: Group, context: Context) -> Kernel:
    assert group.anchor is not None
    e, (q, *_, state) = Emitter(group, context), group.anchor.inputs
    (heads, depth, width), tokens, lanes = map(estimate, state.shape), q.shape[0], e.indices.lanes
    all_vectors = -(-width // lanes)
    vectors = max(n for n in range(1, 5) if all_vectors % n == 0)  # in one strip
    held, strips = e.scratch(depth * vectors * lanes * 4), all_vectors // vectors
    work = 4 * tokens * state.size
    tasks = task_count(context.knobs, heads * strips, work + 32 * state.size)
    flush_denormals(e)
    with e.indices.share(heads * strips, e.task, tasks) as unit:
        strip = _Strip(e, held, vectors, *unravel(unit, (heads, strips)))
        strip.load()
        with e.indices.loop(tokens) as token:
            strip.advance(token)
            strip.save_if_kept(token)
    return e.finish("delta_scan", tasks, 2 * work)
