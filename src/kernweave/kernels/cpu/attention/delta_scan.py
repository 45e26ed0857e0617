"""The gated delta rule, which is the recurrence of a linear-attention layer.

Each head has a state matrix, [key features, value features], that every token updates and reads:

    change = (value - key @ state * decay) * rate
    state = state * decay + outer(key, change)
    result = query @ state

The columns of a state are independent. So a unit of work takes a strip of them through all the
tokens, while the strip stays in the L1 cache. A token that is its sequence's only one, as in
decoding, waits for memory instead. Its unit is a whole head, which goes row by row from the old
state to the new one. Both ways do the same arithmetic in the same order.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from kernweave.contract.symbolic import Dim, estimate, unravel
from kernweave.fusion.groups import Group
from kernweave.ir.graph import Node
from kernweave.ir.ops.caches import offset_limit, row_bytes
from kernweave.kernels.cpu.attention.cache_copies import read_rows
from kernweave.kernels.cpu.attention.cached_rows import CachedRows, checked_entry, start_of
from kernweave.kernels.cpu.denormals import flush_denormals
from kernweave.kernels.cpu.schedule import CACHE_LINE, task_count
from kernweave.kernels.emitter import Context, Emitter, Kernel
from kernweave.loopir.function import BIT, F32, U8, Value, Variable
from kernweave.loopir.math import fma

_STREAM_BYTES = 1 << 19  # A layer's state of this size leaves the caches before the next step.


class _Head:
    """One head's share of a scan. `saved` is the updated cache, if the graph asks for that."""

    def __init__(self, e: Emitter, saved: Node | None, head: Dim) -> None:
        assert e.group.anchor is not None
        self.e, self.f, self.indices, self.vector = e, e.f, e.indices, F32.of(e.indices.lanes)
        self.q, self.k, self.v, self.decay, self.rate, *where = e.group.anchor.inputs
        self.states, self.offsets, self.sequences, self.kept, self.kept_offsets = where
        self.heads, self.depth, self.width = map(estimate, self.states.shape[1:])
        self.saved, self.head, self.key_head = saved, head, head // (self.heads // self.q.shape[1])
        self.cached = CachedRows.of(e, self.states, self.width)

    def _sequence_of(self, token: Dim) -> Dim:
        count = self.offsets.shape[0]
        return self.indices.bind(checked_entry(self.e, self.sequences, (token,), count), count)

    def is_lone(self, token: Dim, slot: Dim) -> Value:
        """Tells whether a kept token is its sequence's only one, with an old state and a new."""
        e, f, tokens, place = self.e, self.f, self.q.shape[0], self.indices.value(token)
        result = e.read(self.offsets, (self._sequence_of(token),)) >= 0
        for other in (f.max(place - 1, 0), f.min(place + 1, self.indices.value(tokens - 1))):
            sequence = e.read(self.sequences, (self.indices.bind(other, tokens),))
            result &= other.eq(place) | sequence.ne(e.read(self.sequences, (token,)))
        return result & (e.read(self.kept_offsets, (slot,)) >= 0)

    def _start(self, cache: Node, offsets: Node, item: Dim) -> Value:
        """Returns the address of the head's state at an offset, which it checks."""
        offset = checked_entry(self.e, offsets, (item,), offset_limit(cache, self.depth))
        return start_of(self.e, cache, self.head, 0).at(offset, U8)

    def _row(self, start: Value, row: Dim) -> Value:
        return start.at(self.indices.value(row * self.width))

    def _change(self, token: Dim, column: Dim, recalled: Value) -> Value:
        decay, rate = (self.e.read(x, (token, self.head)) for x in (self.decay, self.rate))
        return (self.e.read(self.v, (token, self.head, column)) - recalled * decay) * rate


class _LoneToken(_Head):
    """Takes a head's whole state through one token. The columns' sums lie in the scratch."""

    def advance(self, token: Dim, slot: Dim) -> None:
        assert self.saved is not None
        e, f, indices, lanes = self.e, self.f, self.indices, self.indices.lanes
        old = self._start(self.states, self.offsets, self._sequence_of(token))
        new = self._start(self.saved, self.kept_offsets, slot)
        changes, results = (e.scratch(4 * (self.width + lanes)) for _ in range(2))
        decay = e.read(self.decay, (token, self.head))
        size = self.heads * self.depth * self.width * 4
        streams = self.width * 4 % CACHE_LINE == 0 and size >= _STREAM_BYTES

        def held(sums: Value, number: Value) -> Value:
            return f.load(sums.at(number * lanes), self.vector)

        def clear(_: Dim, number: Value, __: int) -> None:
            for sums in (changes, results):
                f.store(sums.at(number * lanes), f.value(0.0, self.vector))

        def recall(_: Dim, number: Value, __: int) -> None:
            total = fma(self.cached.vector(source, number), key, held(changes, number))
            f.store(changes.at(number * lanes), total)

        def change(column: Dim, number: Value, _: int) -> None:
            f.store(changes.at(number * lanes), self._change(token, column, held(changes, number)))

        def update(_: Dim, number: Value, __: int) -> None:
            state = fma(held(changes, number), key, self.cached.vector(source, number) * decay)
            if streams:
                f.stream(self.cached.place(target, number), state)
            else:
                f.store(self.cached.place(target, number), state, indices.mask)
            f.store(results.at(number * lanes), fma(state, query, held(results, number)))

        def finish(column: Dim, number: Value, _: int) -> None:
            e.epilogue((token, self.head, column), held(results, number))

        indices.sweep(self.width, clear)
        with indices.loop(self.depth) as row:
            self._prefetch_next(old, row, 0)
            source, key = self._row(old, row), e.read(self.k, (token, self.key_head, row))
            indices.sweep(self.width, recall, unroll=4)
        indices.sweep(self.width, change)
        with indices.loop(self.depth) as row:
            self._prefetch_next(old, row, 1)
            source, target = self._row(old, row), self._row(new, row)
            key, query = (e.read(x, (token, self.key_head, row)) for x in (self.k, self.q))
            indices.sweep(self.width, update, unroll=4)
        indices.sweep(self.width, finish)

    def _prefetch_next(self, old: Value, row: Dim, half: int) -> None:
        """Prefetches a row's share of one half of the next head's state, in several streams."""
        size = self.depth * row_bytes(self.states)
        lines = -(-row_bytes(self.states) // (2 * CACHE_LINE))
        with self.f.loop(0, lines) as stream:
            line = (stream + half * lines) * self.depth + self.indices.value(row)
            self.f.prefetch(old.at(size + line * CACHE_LINE, U8), level=2)


class _Strip(_Head):
    """Some vectors of columns of one head's state, which are held in the scratch."""

    def __init__(
        self, e: Emitter, saved: Node | None, vectors: int, head: Dim, number: Dim
    ) -> None:
        super().__init__(e, saved, head)
        self.vectors, self.number = vectors, number
        self.held = e.scratch(self.depth * vectors * e.indices.lanes * 4)
        self.sequence, self.slot = e.f.variable(-1), e.f.variable(0)

    def _at(self, row: Dim, n: int) -> Value:
        return self.held.at(self.indices.value((row * self.vectors + n) * self.indices.lanes))

    def _columns(self) -> Iterator[tuple[int, Value, Dim]]:
        """Yields each vector's number in the strip and in a row, and its index as a column."""
        for n in range(self.vectors):
            number = self.indices.value(self.number * self.vectors + n)
            with self.indices.vector(number, self.width) as column:
                yield n, number, column

    def take(self, token: Dim) -> None:
        """Takes the strip through the next token, unless that is a lone one."""
        e, f, count = self.e, self.f, self.kept.shape[0]
        slot = self.indices.bind(number := self.slot.get(), count)
        is_kept, is_lone = f.variable(False, BIT), f.variable(False, BIT)
        if self.saved:
            with f.when(number < self.indices.value(count)):
                with f.when(e.read(self.kept, (slot,)).eq(self.indices.value(token))):
                    self.slot.set(number + 1)
                    is_kept.set(e.read(self.kept_offsets, (slot,)) >= 0)
                    is_lone.set(self.is_lone(token, slot))
        with f.when(is_lone.get()):
            self.sequence.set(-1)
        with f.otherwise():
            self._load_if_first(token)
            self._advance(token)
            if self.saved:
                with f.when(is_kept.get()):
                    self._save(self._start(self.saved, self.kept_offsets, slot))

    def _load_if_first(self, token: Dim) -> None:
        """Loads the state of the token's sequence, unless the strip already holds that."""
        e, f, item = self.e, self.f, self._sequence_of(token)
        with f.when((sequence := self.indices.value(item)).ne(self.sequence.get())):
            self.sequence.set(sequence)
            rows = read_rows(e, self.states, self.offsets, item, (self.head,), self.depth)
            for row, address in rows:
                for n, number, _ in self._columns():
                    initial = 0.0 if address is None else self.cached.vector(address, number)
                    f.store(self._at(row, n), f.value(initial, self.vector))

    def _advance(self, token: Dim) -> None:
        """Updates the strip with one token, and stores the token's result."""
        e, f = self.e, self.f
        recalled = [f.variable(0.0, self.vector) for _ in range(self.vectors)]
        results = [f.variable(0.0, self.vector) for _ in range(self.vectors)]
        self._multiply_key(token, recalled)
        changes = [self._change(token, x, recalled[n].get()) for n, _, x in self._columns()]
        self._update_and_query(token, changes, e.read(self.decay, (token, self.head)), results)
        for n, _, column in self._columns():
            e.epilogue((token, self.head, column), results[n].get())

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

    def _save(self, start: Value) -> None:
        with self.indices.loop(self.depth) as row:
            for n, number, _ in self._columns():
                place = self.cached.place(self._row(start, row), number)
                self.f.store(place, self.f.load(self._at(row, n), self.vector), self.indices.mask)


def generate_delta_scan(group: Group, context: Context) -> Kernel:
    assert group.anchor is not None
    saved = next((x for x in group.stored if x.op == "delta_states"), None)
    e = Emitter(replace(group, stored=[x for x in group.stored if x is not saved]), context)
    q, *_, states, _, _, kept, _ = group.anchor.inputs
    heads, depth, width = map(estimate, states.shape[1:])
    tokens, indices, size = q.shape[0], e.indices, heads * depth * width
    all_vectors = -(-width // indices.lanes)
    vectors = max(n for n in range(1, 5) if all_vectors % n == 0)  # in one strip
    strips, work = all_vectors // vectors, 4 * tokens * size
    tasks = task_count(context.knobs, heads * strips, work + 32 * size * kept.size)
    flush_denormals(e)
    with indices.share(heads * strips, e.task, tasks) as unit:
        strip = _Strip(e, saved, vectors, *unravel(unit, (heads, strips)))
        with indices.loop(tokens) as token:
            strip.take(token)
    if saved:
        with indices.share(kept.size * heads, e.task, tasks) as unit:
            slot, head = unravel(unit, (kept.size, heads))
            place, lone = e.read(kept, (slot,)), _LoneToken(e, saved, head)
            with e.f.when((place >= 0) & (place < indices.value(tokens))):
                with e.f.when(lone.is_lone(token := indices.bind(place, tokens), slot)):
                    lone.advance(token, slot)
    return e.finish("delta_scan", tasks, 2 * work)
