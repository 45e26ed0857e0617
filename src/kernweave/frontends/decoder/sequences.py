"""The parts of a step's graph that depend on where each token stands in its sequence.

Neighbouring rows of a step may belong to different sequences, so a layer must treat each row by
itself, and come here for anything that involves other tokens. Each method declares the inputs that
it needs. The engine learns from those inputs what each layer keeps, so a config need not say it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from kernweave.contract.signature import Requirement, ValueSymbol
from kernweave.contract.symbolic import Dim, Symbol, maximum, minimum
from kernweave.ir.builder import Builder
from kernweave.ir.graph import FLOAT32, INT64, DType, Graph, Node
from kernweave.lowerings.reductions import mean
from kernweave.support.errors import UnsupportedError

# The numbers of new tokens, of tokens already cached, and of tokens whose logits are wanted.
TOKENS, PAST, WANTED = (Symbol(name).expr for name in ("tokens", "past", "wanted"))
_CHECKPOINTS = minimum(WANTED, 16)  # the copies of the recurrent state that one step returns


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


def declare_counts(b: Builder) -> None:
    """Declares the input `counts`, which gives the sizes `PAST` and `WANTED` their values."""
    b.input("counts", INT64, (2,))
    for place, (count, least) in enumerate([(PAST, 0), (WANTED, 1)]):
        b.value_symbols[str(count)] = ValueSymbol(str(count), "counts", place)
        # `require` assumes that no size is negative, so it would drop the check on PAST.
        b.requirements[count - least, ">="] = Requirement(count, ">=", least, "input 'counts'")
    b.require(TOKENS, ">=", WANTED, "only the tokens given have logits")


def chosen_blocks(b: Builder, queries: Node, pooled: Node, ratio: int, budget: int) -> Node:
    """Returns each token's best blocks. Blocks that a token cannot see whole come last."""
    scores = b.apply("mul", b.emit("block_scores", queries, pooled), int(queries.shape[2]) ** -0.5)
    blocks = b.iota(scores.shape, 1)
    last = b.apply("add", b.apply("mul", blocks, ratio), ratio - 1)
    is_whole = b.apply("le", last, b.apply("add", b.iota(scores.shape, 0), b.sizes(PAST)))
    count = minimum(pooled.shape[0], budget // ratio)
    return b.emit("top_k", b.apply("select", is_whole, scores, -math.inf), count=count)


class Sequences:
    """Builds what a step's tokens read from earlier tokens, and what they leave for later ones.

    Attributes:
        tokens: The token numbers, int64 [tokens].
        positions: Each token's position in its sequence, int64 [tokens].
    """

    def __init__(self, b: Builder, cache_dtype: DType) -> None:
        self._b, self._cache_dtype = b, cache_dtype
        self._outputs: dict[str, Node] = {}
        self._updates: dict[str, Node] = {}
        self._earlier_tokens: dict[int, Node] = {}
        self.tokens = b.input("tokens", INT64, (TOKENS,))
        declare_counts(b)
        self.positions = b.apply("add", b.iota((TOKENS,), 0), b.sizes(PAST))

    def graph(self, outputs: dict[str, Node]) -> Graph:
        """Returns the finished graph. Each of `outputs` has a row for each wanted token."""
        return replace(self._b.graph(outputs | self._outputs), updates=self._updates)

    def wanted(self, x: Node) -> Node:
        """Takes [tokens, ...] to the [wanted, ...] rows whose results the caller asked for."""
        return self._b.narrow(x, 0, TOKENS - WANTED, WANTED)

    def is_longer_than(self, length: int) -> Node:
        """Tells for each token whether its whole sequence has more than `length` tokens.

        A sequence is computed again from its start whenever the answer changes.
        """
        b = self._b
        return b.broadcast(b.apply("lt", b.sizes(length), b.sizes(PAST + TOKENS)), (TOKENS,))

    def earlier_tokens(self, distance: int) -> Node:
        """Returns the token that stands `distance` before each token, or -1 where none does."""
        if distance not in self._earlier_tokens:
            name = f"tokens_before.{distance}"
            self._earlier_tokens[distance] = self._b.input(name, INT64, (TOKENS,))
        return self._earlier_tokens[distance]

    def earlier_rows(self, name: str, x: Node, distances: Sequence[int]) -> list[Node]:
        """Returns, for each distance, the row of [tokens, width] that far before each token.

        These are the taps of a causal convolution. Rows before a sequence's start are zeros. The
        last rows are kept between steps, and in snapshots, under `name`.
        """
        b, before = self._b, max(distances)
        rows = b.concat([b.input(name, FLOAT32, (before, x.shape[1])), x], 0)
        first, count = TOKENS - _CHECKPOINTS + 1, _CHECKPOINTS - 1 + before
        self._outputs[f"{name}s"] = b.narrow(rows, 0, first, count)
        return [b.narrow(rows, 0, before - distance, TOKENS) for distance in distances]

    def delta_scan(self, name: str, q: Node, k: Node, v: Node, decay: Node, rate: Node) -> Node:
        """Applies the gated delta rule, and returns its readings in the shape of `v`.

        The operands are those of the op `delta_scan`. The state is kept under `name`.
        """
        b, (_, heads, width), depth = self._b, v.shape, k.shape[2]
        state = b.input(name, FLOAT32, (heads, depth, width))
        scan = b.emit("delta_scan", q, k, v, decay, rate, state, kept=_CHECKPOINTS)
        states = b.narrow(scan, 1, TOKENS, _CHECKPOINTS * depth)
        states = b.reshape(states, (heads, _CHECKPOINTS, depth, width))
        self._outputs[f"{name}s"] = b.transpose(states, (1, 0, 2, 3))
        return b.transpose(b.narrow(scan, 1, 0, TOKENS), (1, 0, 2))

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
        b, origins = self._b, self._b.origins
        if window or cap or sinks:
            raise UnsupportedError("sliding windows, soft caps and sinks are not supported")
        if scale is not None:
            q = b.apply("mul", q, scale * int(q.shape[2]) ** 0.5)
        blocks = [self._chosen(layer, index)] if index else []
        b.origins = origins
        cached = [
            self._cached(f"{layer}.{name}", b.transpose(rows, (1, 0, 2)), PAST, PAST + TOKENS)
            for name, rows in (("keys", k), ("values", v))
        ]
        return b.emit("causal_attention", q, *cached, *blocks, ratio=index.ratio if index else 1)

    def _chosen(self, layer: str, index: Index) -> Node:
        """Updates the indexer's caches of raw and pooled keys, and returns the chosen blocks."""
        b, ratio, width, origins = self._b, index.ratio, index.raw_keys.shape[1], self._b.origins
        raw = self._cached(f"{layer}.raw", index.raw_keys, PAST, PAST + TOKENS)
        # Only the blocks that this step completes are pooled.
        first, end = PAST // ratio, (PAST + TOKENS) // ratio
        count = maximum(end - first, 0)
        members = b.reshape(b.narrow(raw, 0, first * ratio, count * ratio), (count, ratio, width))
        means = b.cast(mean(b, b.cast(members, FLOAT32), [1]), raw.dtype)
        positions = b.apply(
            "add", b.apply("mul", b.iota((count,), 0), ratio), b.sizes(first * ratio)
        )
        keys = b.reshape(index.pool(b.cast(means, FLOAT32), positions), (count, width))
        pooled = self._cached(f"{layer}.pooled", keys, first, end, f"_{ratio}")
        b.origins = origins
        return chosen_blocks(b, index.queries, pooled, ratio, index.budget)

    def _cached(self, name: str, rows: Node, start: Dim, end: Dim, suffix: str = "") -> Node:
        """Writes [..., rows, width] into a cache at `start`, and returns the cache up to `end`."""
        b, (*outer, _, width) = self._b, rows.shape
        capacity = Symbol(f"{name.rpartition('.')[2]}_room{suffix}").expr
        b.require(capacity, ">=", end, "the cache is too short")
        buffer = b.input(name, self._cache_dtype, (*outer, capacity, width))
        starts: Sequence[Dim] = (*[0] * len(outer), start, 0)
        self._updates[name] = b.emit("overlay", b.cast(rows, buffer.dtype), buffer, starts=starts)
        return b.narrow(self._updates[name], len(outer), 0, end)
