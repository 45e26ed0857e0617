"""The parts of a step's graph that depend on where each token stands in its sequence.

Neighbouring rows of a step may belong to different sequences, so a layer must treat each row by
itself, and come here for anything that involves other tokens. Each method declares the inputs that
it needs. The engine learns from those inputs what each layer keeps, so a config need not say it.

These inputs hold int64:

    tokens, positions, sequences    for each token: its number, its place, and its sequence
    wanted                          the rows whose results are wanted
    past                            one number, such that no position reaches `past + tokens`
    blocks, window_N                for each sequence, the offsets of its blocks in one pool
    longer_than_N                   for each sequence, whether it has more than N tokens
    first_rows, states              for each sequence, its first row and its recurrent state
    kept, kept_states               the rows after which that state is saved, and where it goes
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from kernweave.contract.signature import Requirement, ValueSymbol
from kernweave.contract.symbolic import Dim, Symbol, estimate, minimum
from kernweave.frontends.decoder.caches import FULL, STATES, Cache, pool_for, switch_input
from kernweave.frontends.decoder.first_step import first_step
from kernweave.ir.builder import Builder
from kernweave.ir.dtypes import BFLOAT16, INT8
from kernweave.ir.graph import FLOAT32, INT64, DType, Graph, Node
from kernweave.ir.ops.caches import BLOCK, row_bytes, row_width
from kernweave.lowerings.reductions import mean

TOKENS, WANTED = (Symbol(name).expr for name in ("tokens", "wanted"))
_PAST, _SEQUENCES, _BLOCKS, _KEPT = (
    Symbol(x).expr for x in ("past", "sequences", "blocks", "kept")
)
_LONGEST = _PAST + TOKENS


@dataclass(frozen=True)
class Index:
    """What a layer's indexer gives to sparse attention, which reads only the best blocks of keys.

    `pool` takes the means of blocks of raw keys, [blocks, 1, width], and the position of each
    block's first token, [blocks]. It returns the keys that are scored, in the shape of the means.
    """

    queries: Node  # [tokens, heads, width], already rotated
    raw_keys: Node  # [tokens, width]
    pool: Callable[[Node, Node], Node]
    ratio: int  # tokens in a block
    budget: int  # the most tokens that a query's chosen blocks hold


class Sequences:
    """Builds what a step's tokens read from earlier tokens, and what they leave for later ones.

    Attributes:
        tokens: The token numbers, int64 [tokens].
        positions: Each token's position in its sequence, int64 [tokens].
    """

    def __init__(self, b: Builder, cache_dtype: DType) -> None:
        self._b, self._cache_dtype = b, cache_dtype
        self._updates: dict[str, Node] = {}
        self.tokens, self.positions, self._sequences = (
            self._input(name, TOKENS) for name in ("tokens", "positions", "sequences")
        )
        self._input("past", 1)
        b.value_symbols["past"] = ValueSymbol("past", "past", 0)
        # `require` assumes that no size is negative, so it would drop this check.
        b.requirements[_PAST, ">="] = Requirement(_PAST, ">=", 0, "input 'past'")

    def graph(self, outputs: dict[str, Node]) -> Graph:
        """Returns the finished graph. An output has a row for each token, or each wanted one."""
        return replace(self._b.graph(outputs), updates=self._updates, first_step=first_step)

    def wanted(self, x: Node) -> Node:
        """Takes [tokens, ...] to the [wanted, ...] rows whose results the caller asked for."""
        return self._pick(x, self._b.input("wanted", INT64, (WANTED,)))

    def is_longer_than(self, length: int) -> Node:
        """Tells for each token whether its whole sequence has more than `length` tokens.

        A sequence is computed again from its start whenever the answer changes.
        """
        flags = self._input(switch_input(length), _SEQUENCES)
        return self._b.apply("lt", 0, self._pick(flags, self._sequences))

    def earlier_rows(self, name: str, x: Node, distances: Sequence[int]) -> list[Node]:
        """Returns, for each distance, the row of [tokens, width] that far before each token.

        These are the taps of a causal convolution. Rows before a sequence's start are zeros. The
        last rows are kept between steps, and in snapshots, under `name`.
        """
        b, before, width = self._b, max(distances), estimate(x.shape[1])
        if not before:
            return [x] * len(distances)
        cache = self._declared(Cache(name, FLOAT32, (before, width), STATES))
        history = b.emit("read_cache", cache, self._input(STATES, _SEQUENCES), rows=before)
        rows = b.concat([x, b.reshape(history, (_SEQUENCES * before, width))], 0)
        first_rows = self._input("first_rows", _SEQUENCES)

        def earlier(tokens: Node, sequences: Node, distance: Node | int) -> Node:
            row = b.apply("sub", tokens, distance)
            in_step = b.apply("sub", row, self._pick(first_rows, sequences))
            end = b.apply("add", b.apply("mul", sequences, before), b.sizes(TOKENS + before))
            in_history = b.apply("add", end, in_step)
            return self._pick(rows, b.apply("select", b.apply("lt", in_step, 0), in_history, row))

        kept = b.reshape(self._input("kept", _KEPT), (_KEPT, 1))
        back = b.apply("sub", before - 1, b.iota((1, before), 1))
        last_rows = earlier(kept, self._pick(self._sequences, kept), back)
        self._write(last_rows, cache, self._input("kept_states", _KEPT))
        return [earlier(b.iota((TOKENS,), 0), self._sequences, n) if n else x for n in distances]

    def delta_scan(self, name: str, q: Node, k: Node, v: Node, decay: Node, rate: Node) -> Node:
        """Applies the gated delta rule, and returns its readings in the shape of `v`.

        The operands are those of the op `delta_scan`. The state is kept under `name`.
        """
        b, (heads, depth, width) = self._b, map(estimate, (v.shape[1], k.shape[2], v.shape[2]))
        cache = self._declared(Cache(name, FLOAT32, (heads, depth, width), STATES))
        starts = self._input(STATES, _SEQUENCES), self._sequences
        ends = self._input("kept", _KEPT), self._input("kept_states", _KEPT)
        readings = b.emit("delta_scan", q, k, v, decay, rate, cache, *starts, *ends)
        self._updates[name] = b.emit("delta_states", readings, *readings.inputs)
        return readings

    def attend(
        self,
        layer: str,
        q: Node,
        k: Node,
        v: Node,
        *,
        scale: float | None = None,
        window: int | None = None,
        cap: float | None = None,
        sinks: Node | None = None,
        index: Index | None = None,
    ) -> Node:
        """Adds keys and values to a layer's cache, and returns attention in the shape of `q`.

        Args:
            layer: The name under which the cache is kept, such as `layers.3`.
            q: The queries, [tokens, heads, width], already rotated.
            k: The keys, [tokens, KV heads, width], already rotated.
            v: The values, in the shape of the keys.
            scale: The factor of the scores. The default is `width ** -0.5`.
            window: How many positions a token sees, its own included. The default is all.
            cap: A soft cap, which turns each scaled score into `cap * tanh(score / cap)`.
            sinks: For each head, a float32 score that joins the softmax but has no value.
            index: The indexer's parts, which make attention sparse.
        """
        b, origins, (heads, width) = self._b, self._b.origins, map(estimate, k.shape[1:])
        extras = [b.reshape(sinks, q.shape[1:2])] if sinks else []
        extras += [self._chosen(layer, index)] if index else []
        b.origins, pool, cached = origins, pool_for(window), []
        shape = (heads, BLOCK, row_width(width, self._cache_dtype))
        for name, rows in (("keys", k), ("values", v)):
            cache = self._declared(Cache(f"{layer}.{name}", self._cache_dtype, shape, pool))
            offsets = self._offsets(cache, pool, self.positions)
            cached.append(self._write(b.reshape(rows, (TOKENS, heads, 1, width)), cache, offsets))
        return b.emit(
            "causal_attention",
            *(q, *cached, *self._where(pool), *extras),
            longest=_LONGEST,
            scale=width**-0.5 if scale is None else scale,
            window=window or None,
            cap=cap,
            ratio=index.ratio if index else 1,
        )

    def _chosen(self, layer: str, index: Index) -> Node:
        """Updates the indexer's caches of raw and pooled keys, and returns the chosen blocks."""
        b, ratio, origins = self._b, index.ratio, self._b.origins
        width = estimate(index.raw_keys.shape[1])
        # The index keys are few, and a coarse rounding of them would choose other blocks.
        dtype = BFLOAT16 if self._cache_dtype == INT8 else self._cache_dtype
        raw = self._declared(Cache(f"{layer}.raw", dtype, (BLOCK, width), FULL))
        new_rows = b.reshape(index.raw_keys, (TOKENS, 1, width))
        raw = self._write(new_rows, raw, self._offsets(raw, FULL, self.positions))

        # Only a token that completes a block reads that block's raw keys, and writes a pooled key.
        column = b.reshape(self.positions, (TOKENS, 1))
        completes = b.apply("eq", b.apply("rem", column, ratio), ratio - 1)
        first = b.apply("sub", column, b.apply("rem", column, ratio))
        members = b.apply("min", b.apply("add", first, b.iota((1, ratio), 1)), column)
        offsets = b.apply("select", completes, self._offsets(raw, FULL, members), -1)
        rows = b.emit("read_cache", raw, b.reshape(offsets, (TOKENS * ratio,)), rows=1)
        means = b.cast(
            b.cast(mean(b, b.reshape(rows, (TOKENS, ratio, width)), [1]), dtype), FLOAT32
        )
        keys = index.pool(means, b.reshape(first, (TOKENS,)))
        b.origins, shape = origins, (-(-BLOCK // ratio), width)
        pooled = self._declared(Cache(f"{layer}.pooled", dtype, shape, FULL, ratio))
        offsets = b.apply("select", completes, self._offsets(pooled, FULL, column, ratio), -1)
        pooled = self._write(keys, pooled, b.reshape(offsets, (TOKENS,)))

        operands = (index.queries, pooled, *self._where(FULL))
        scores = b.emit("block_scores", *operands, longest=_LONGEST, ratio=ratio)
        count = minimum(scores.shape[1], index.budget // ratio)
        return b.emit("top_k", b.apply("mul", scores, width**-0.5), count=count)

    def _input(self, name: str, *shape: Dim) -> Node:
        for size in shape:
            self._b.require(size, ">=", 1, f"input {name!r} is empty")
        return self._b.input(name, INT64, shape)

    def _declared(self, cache: Cache) -> Node:
        self._b.require(cache.input_shape[0], ">=", 1, f"input {cache.name!r} is empty")
        return self._b.input(cache.name, cache.dtype, cache.input_shape)

    def _pick(self, x: Node, *indices: Node) -> Node:
        return self._b.emit("gather", x, *indices, axis=0)

    def _where(self, pool: str) -> tuple[Node, Node, Node]:
        return self._input(pool, _SEQUENCES, _BLOCKS), self._sequences, self.positions

    def _offsets(self, cache: Node, pool: str, positions: Node, ratio: int = 1) -> Node:
        """Returns the offsets of a cache's rows for [tokens, ...] positions."""
        b, ones = self._b, (1,) * (positions.rank - 1)
        sequences = b.broadcast(b.reshape(self._sequences, (TOKENS, *ones)), positions.shape)
        blocks = self._pick(self._where(pool)[0], sequences, b.apply("div", positions, BLOCK))
        rows = b.apply("div", b.apply("rem", positions, BLOCK), ratio)
        return b.apply("add", blocks, b.apply("mul", rows, row_bytes(cache)))

    def _write(self, rows: Node, cache: Node, offsets: Node) -> Node:
        written = self._b.emit("write_cache", rows, cache, offsets)
        self._updates[cache.attrs["name"]] = written
        return written
