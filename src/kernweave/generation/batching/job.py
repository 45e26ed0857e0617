"""One reply on its way through the scheduler."""

from __future__ import annotations

from concurrent.futures import Future
from functools import cached_property
from typing import NamedTuple

import numpy as np

from kernweave.generation.batching.entries import Key
from kernweave.generation.engine import Engine
from kernweave.generation.held import Held, Piece
from kernweave.generation.parts import Part
from kernweave.generation.prefixes import LONGEST_OPENING, question_end
from kernweave.generation.reply import Reply
from kernweave.generation.sampling import Score, score
from kernweave.generation.speculation.head import MultiTokenHead
from kernweave.generation.speculation.source import Drafter

_MOST_SCORED = 64  # tokens of a prompt in one step, since each needs a row of logits


class Update(NamedTuple):
    """What a step added to a reply. Any scores of the prompt's tokens come before all others."""

    reply: Reply
    parts: list[Part]
    scores: list[Score]
    is_last: bool
    error: Exception | None = None


class Job:
    """A reply, its tokens, and what is held of them.

    Reading a prompt and generating differ only in how many tokens are unread. So a job that has to
    give up its memory just reads its tokens again later.
    """

    def __init__(self, engine: Engine, reply: Reply, ends: list[int]) -> None:
        """`ends` are the lengths at which the prompt's turns end."""
        self._engine, self.reply, self.ends = engine, reply, ends
        self.tokens, self.held = list(reply.request.prompt), engine.empty()
        self.marks: list[int] = []  # those that the sequence is to have
        self.drafter: Drafter | None = None
        self.guesses: list[int] | None = None  # for the next step
        # While it waits: another job that is about to have read so many of its tokens.
        self.leader: tuple[Job, int] | None = None
        self.loading: Future[tuple[Held, int] | None] | None = None
        self.has_loaded = False
        self.is_queued_for_disk = False  # It waits for another job's `loading` to end.
        # The tokens whose logits are no longer needed. Only they can come from another sequence.
        self.reusable = 0 if reply.request.scores_prompt else len(self.tokens) - 1

    @cached_property
    def key(self) -> Key:
        """The key of the tokens that the job had when it began to wait."""
        return Key.of(self.tokens, self._engine.switches_passed(len(self.tokens)))

    @cached_property
    def question(self) -> int:
        """See `question_end`. Only a model that needs marks asks for it."""
        return question_end(self.reply.request.prompt, self.ends)

    @property
    def unread(self) -> int:
        return len(self.tokens) - self.held.length

    @property
    def asked(self) -> int:
        """See `Entry.asked`."""
        length = len(self.reply.request.prompt)
        return self.ends[-1] if self.ends and length - self.ends[-1] <= LONGEST_OPENING else length

    def start_from(self, held: Held) -> None:
        self.held, self.leader = held, None
        if not self.reply.read:
            self.reply.reused = self.reply.read = held.length

    def drop_memory(self) -> None:
        self.held, self.marks, self.has_loaded = self._engine.empty(), [], False
        vars(self).pop("key", None)

    def piece(self, count: int) -> Piece:
        """Returns the job's share of a step, with up to `count` of its unread tokens."""
        past = self.held.length
        if self.unread == 1 and self.reply.tokens:
            tokens = [self.tokens[-1], *(self.guesses or ())]
            return Piece(self.held, tokens, range(len(tokens)))
        tokens = self.tokens[past : min(past + count, self.reusable + _MOST_SCORED)]
        wanted = range(self.reusable - past, len(tokens))
        return Piece(self.held, tokens, wanted, marks=self.marks, is_final=True)

    def observe(self, hidden: np.ndarray) -> None:
        if isinstance(self.drafter, MultiTokenHead):
            self.drafter.observe(self.held.length, hidden.copy())

    def advance(self, held: Held, logits: np.ndarray, seconds: float) -> Update | None:
        """Takes the results of a step."""
        engine, reply, request = self._engine, self.reply, self.reply.request
        self.held, guesses, self.guesses = held, self.guesses, None
        scores: list[Score] = []
        if reply.tokens:
            reply.decode_seconds += seconds
        else:
            reply.prefill_seconds += seconds
            reply.read = max(reply.read, held.length)
            following = self.tokens[self.reusable + 1 :][: len(logits)]
            top, count = request.top_logprobs or 0, len(following)
            scores = [score(row, x, top) for row, x in zip(logits[:count], following, strict=True)]
            logits, self.reusable = logits[count:], self.reusable + count
        if not len(logits):
            return Update(reply, [], scores, False) if scores else None
        parts, more = ([], []) if reply.stop_reason else reply.take(logits, guesses)
        self.tokens += reply.tokens[len(self.tokens) - len(request.prompt) :]
        self.reusable = len(self.tokens) - 1
        if guesses and held.length > self.reusable:
            self.held = engine.rewound(held, self.reusable)
        is_last = reply.stop_reason is not None
        if not is_last and engine.switches_passed(len(self.tokens)) != self.held.switches:
            self.held = engine.empty(len(self.tokens))
        return Update(reply, parts, scores + more, is_last)
