"""Runs steps of a compiled language model, each for any number of sequences in one native call."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from itertools import groupby
from operator import attrgetter
from typing import Any

import numpy as np

from kernweave.frontends.decoder.caches import STATES, caches_of, switch_input, switches_of
from kernweave.frontends.decoder.config import DecoderConfig
from kernweave.frontends.decoder.ngram_tables import NGramTables
from kernweave.generation.blocks import Block, Pool, Table
from kernweave.generation.held import Held, Mark, Piece
from kernweave.generation.snapshot_file import Identity
from kernweave.ir.ops.caches import BLOCK
from kernweave.runtime.resident import ResidentCall
from kernweave.runtime.single_call import SingleCallModel
from kernweave.support.errors import ContextError, InputError, whole_number

Arrays = dict[str, np.ndarray]

MOST_CHECKPOINTS = 16  # the recurrent states that one step keeps for a sequence
_ADDRESSES = 1 << 52  # No block lies above this.
_PAST_GRAIN = 32  # The size `past` is rounded up to this, so that steps share their sizing.


@dataclass(frozen=True)
class Engine:
    """The compiled model and its pools of blocks, which all the sequences of one decoder share.

    Threads may run steps at the same time, for different sequences.
    """

    model: SingleCallModel
    config: DecoderConfig
    chunk: int  # the most tokens that a state feeds in one step
    identity: Identity
    ngram_tables: NGramTables | None = None

    def __reduce__(self) -> tuple[type[Engine], tuple[object, ...]]:
        """A pickle leaves out the pools, whose memory belongs to this process."""
        return Engine, tuple(getattr(self, field.name) for field in fields(self))

    @cached_property
    def _all_pools(self) -> dict[str, Pool]:
        pool_of = attrgetter("pool")
        groups = groupby(sorted(caches_of(self.model.signature), key=pool_of), pool_of)
        spares = {STATES: MOST_CHECKPOINTS + 1}
        return {name: Pool(list(caches), spares.get(name, 1)) for name, caches in groups}

    @cached_property
    def pools(self) -> dict[str, Pool]:
        """The pools of the caches that have rows for positions."""
        return {name: pool for name, pool in self._all_pools.items() if name != STATES}

    @cached_property
    def states(self) -> Pool | None:
        """The pool of recurrent states, if the model has any."""
        return self._all_pools.get(STATES)

    @cached_property
    def switches(self) -> list[int]:
        """The lengths past which a sequence has to be computed again, as LongRoPE needs."""
        return switches_of(self.model.signature)

    @cached_property
    def _call(self) -> ResidentCall:
        pools = self._all_pools.values()
        starts = {name: start for pool in pools for name, start in pool.starts.items()}
        rooms = {x.room: _ADDRESSES // x.size for pool in pools for x in pool.caches}
        return ResidentCall(self.model, starts, rooms)

    def switches_passed(self, length: int) -> int:
        return bisect_left(self.switches, length)

    def empty(self, final_length: int = 0) -> Held:
        """Returns a sequence without tokens, to be computed as one of `final_length` would be."""
        return Held(0, [], (Table(),) * len(self.pools), {}, self.switches_passed(final_length), {})

    @property
    def needs_marks(self) -> bool:
        return bool(self.states) or any(pool.window for pool in self.pools.values())

    def checked(self, tokens: Any, past: int, context: int | None = None) -> list[int]:
        """Returns the tokens as a list, if they are valid and fit after `past` others."""
        config = self.config
        given = tokens.tolist() if hasattr(tokens, "tolist") else tokens
        if not isinstance(given, list | tuple | range) or not given:
            raise InputError("tokens must be a list of one or more token numbers")
        if (length := past + len(given)) > (longest := context or config.longest):
            whose = "the model's" if longest == config.longest else "the context of"
            raise ContextError(f"{length} tokens are more than {whose} {longest}")
        numbers = [x if type(x) is int and x >= 0 else whole_number("a token", x) for x in given]
        if max(numbers) >= config.vocabulary:
            raise InputError.unknown_token("tokens", max(numbers), config.vocabulary)
        return numbers

    def room(self, length: int) -> int:
        """Returns the most tokens that one step can add without changing the first one's logits.

        All the tokens of a feed are computed as the sequence's length at its end demands.
        """
        switches = [limit for limit in self.switches if limit > length]
        return min(self.config.longest, length + self.chunk, *switches) - length

    def rewound(self, held: Held, length: int) -> Held:
        """Returns the longest start of a sequence, of at most `length` tokens, that can go on."""
        marks = {n: mark for n, mark in held.marks.items() if n <= length}
        tables, checkpoints, length = held.tables, held.checkpoints, min(length, held.length)
        if self.states:
            length = max((n for n in checkpoints if n <= length), default=0)
        pools = zip(self.pools.values(), tables, strict=True)
        if any(pool.first_seen(length) < table.first for pool, table in pools):
            length = 0
        if max(marks, default=0) > length:
            tables, checkpoints = marks[length := max(marks)]
        if not length:
            return self.empty()
        tables = tuple([table.up_to(length) for table in tables])
        checkpoints = {n: block for n, block in checkpoints.items() if n <= length}
        return Held(length, held.numbers, tables, checkpoints, held.switches, marks)

    def _marks(self, piece: Piece, after: Held) -> dict[int, Mark]:
        """Returns the marks that a piece leaves. `after` is the sequence that it has extended."""
        marks = {}
        for length in piece.marks or ():
            if length in after.marks:
                marks[length] = after.marks[length]
            elif piece.held.length <= length <= after.length:
                pools = zip(self.pools.values(), after.tables, strict=True)
                tables = tuple([pool.at(table, length) for pool, table in pools])
                state = {length: after.checkpoints[length]} if self.states else {}
                marks[length] = Mark(tables, state)
        return marks

    @staticmethod
    def _kept_places(piece: Piece) -> list[int]:
        """Returns the places among a piece's tokens after which the recurrent state is kept."""
        undoable = () if piece.is_final else piece.wanted
        places = sorted({*undoable, len(piece.tokens) - 1})[-MOST_CHECKPOINTS:]
        if piece.marks:
            marked = (length - piece.held.length - 1 for length in piece.marks)
            return sorted({*places, *(x for x in marked if 0 <= x < len(piece.tokens))})
        return places

    def growth(self, piece: Piece) -> int:
        """Returns the bytes that a piece takes. A plain step's new state replaces an old one."""
        held, total = piece.held, 0
        for pool, table in zip(self.pools.values(), held.tables, strict=True):
            total += pool.size * pool.new_blocks(
                table, held.length, held.length + len(piece.tokens)
            )
        if self.states:
            own = [n for n, x in held.checkpoints.items() if not (x.is_shared or n in held.marks)]
            freed = sum(n < held.length - piece.undo for n in own)
            total += self.states.size * max(len(self._kept_places(piece)) - freed, 0)
        return total

    def _checkpoints(self, piece: Piece, row: int, words: dict[str, list[int]]) -> dict[int, Block]:
        """Returns the checkpoints that a piece will leave, and adds their places to the inputs."""
        assert self.states is not None
        past, before = piece.held.length, piece.held.checkpoints
        checkpoints = {n: block for n, block in before.items() if n >= past - piece.undo}
        words["first_rows"].append(row)
        words[STATES].append(before[past].address if past else -1)
        for place in self._kept_places(piece):
            checkpoints[past + place + 1] = block = self.states.take()
            words["kept"].append(row + place)
            words["kept_states"].append(block.address)
        return checkpoints

    def step(
        self, pieces: Sequence[Piece], feeds: Arrays | None = None
    ) -> tuple[list[Held], Arrays]:
        """Extends some different sequences in one native call. Returns them, and the outputs.

        The rows of the step are the pieces' tokens, one piece after another. Logits have a row for
        each wanted token. `feeds` has any inputs that the model's layers declared for themselves.

        The products push Python out of the processor's caches between two steps, which makes every
        function call here slow. So this one is written out.
        """
        words: dict[str, list[int]] = {"first_rows": [], STATES: [], "kept": [], "kept_states": []}
        tokens: list[int] = []
        positions: list[int] = []
        sequences: list[int] = []
        wanted: list[int] = []
        results, longest, pools = [], 0, self.pools
        if self.ngram_tables:
            looked_up = self.ngram_tables.feeds([(x.held.tokens, x.tokens) for x in pieces])
            feeds = looked_up | (feeds or {})
        for number, piece in enumerate(pieces):
            (past, numbers, tables, checkpoints, switches, marks), new, places, _, marked, _ = piece
            row, end = len(tokens), past + len(new)
            numbers[past:] = new
            tokens += new
            positions += range(past, end)
            sequences += [number] * len(new)
            wanted += [row + place for place in places]
            tables = tuple([x.extended(y, past, end) for x, y in zip(pools.values(), tables)])  # noqa: B905
            if self.states:
                checkpoints = self._checkpoints(piece, row, words)
            held = Held(end, numbers, tables, checkpoints, switches, marks)
            results.append(
                held if marked is None else held._replace(marks=self._marks(piece, held))
            )
            longest = max(longest, end)
        blocks = -(-longest // BLOCK)
        for number, name in enumerate(pools):
            table = words.setdefault(name, [])
            for held in results:
                table += (addresses := held.tables[number].addresses)
                table += [0] * (blocks - len(addresses))
        for number, length in enumerate(self.switches):
            words[switch_input(length)] = [held.switches > number for held in results]
        past = max(longest - len(tokens), 0)
        past += -past % _PAST_GRAIN
        words.update(tokens=tokens, positions=positions, sequences=sequences, wanted=wanted)
        words["past"] = [past]
        sizes = {"tokens": len(tokens), "sequences": len(pieces), "wanted": len(wanted)}
        sizes.update(past=past, blocks=blocks, kept=len(words["kept"]))
        # A step writes only past the sequences' ends, so it may be stopped or started again.
        return results, self._call(words, sizes, feeds)
