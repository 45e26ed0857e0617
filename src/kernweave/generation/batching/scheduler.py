"""Decides what each step of the model does for the replies that run."""

from __future__ import annotations

import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import wait
from dataclasses import dataclass, replace
from itertools import islice

from kernweave.frontends.decoder.multi_token_head import HIDDEN
from kernweave.generation.batching.job import Job, Update
from kernweave.generation.batching.roster import Roster
from kernweave.generation.engine import Engine
from kernweave.generation.held import Piece
from kernweave.generation.prefixes import turn_ends
from kernweave.generation.reply import Reply, Request
from kernweave.generation.speculation.policy import Policy
from kernweave.generation.speculation.source import Drafter
from kernweave.generation.text import Text
from kernweave.support.errors import memory_to

# The seconds that a step should spend on prompts, and the tokens that it reads in any case.
_BESIDE_REPLIES, _WITHOUT_REPLIES = (0.1, 32), (1.0, 128)
_GRAIN = 32  # of the number of tokens that a step reads, so that few sizes of steps occur
_PATIENCE = 0.02  # the seconds that an empty step waits for the disk


@dataclass
class Counts:
    """What a scheduler has done so far, and what it holds now."""

    steps: int = 0
    computed_tokens: int = 0  # of prompts
    reused_tokens: int = 0
    generated_tokens: int = 0
    pauses: int = 0  # how often a reply gave up its memory to older ones
    running: int = 0
    waiting: int = 0
    cached_sequences: int = 0
    memory_bytes: int = 0  # of running and cached sequences, when they last grew or ended
    most_memory_bytes: int = 0
    disk_bytes: int = 0


class Scheduler:
    """Runs many replies on one engine. Any thread may call `prepare`, but only one the rest.

    Each step gives every reply that is under way a token, and reads a chunk of the new prompts.
    """

    def __init__(
        self,
        engine: Engine,
        text: Text,
        roster: Roster,
        *,
        context: int,
        policy: Policy | None,
        new_drafter: Callable[[], Drafter | None],
    ) -> None:
        self._engine, self._text, self._roster, self.context = engine, text, roster, context
        self._policy, self._new_drafter = policy, new_drafter
        self._seconds_per_token = float("inf")  # of the last step that read many
        self._counts = Counts(most_memory_bytes=roster.budget.size)

    @property
    def counts(self) -> Counts:
        roster = self._roster
        return replace(
            self._counts,
            reused_tokens=roster.reused_tokens,
            running=len(roster.running),
            waiting=len(roster.waiting),
            cached_sequences=len(roster.cache),
            memory_bytes=roster.memory_bytes,
            disk_bytes=roster.disk.size if roster.disk else 0,
        )

    @property
    def is_idle(self) -> bool:
        return not (self._roster.running or self._roster.waiting)

    def prepare(self, request: Request) -> Reply:
        """Checks a request, and returns its reply for `add`."""
        prompt = self._engine.checked(request.prompt, 0, self.context)
        vocabulary = self._engine.config.vocabulary
        return Reply(replace(request, prompt=prompt), self._text, vocabulary, self.context)

    def add(self, reply: Reply) -> None:
        ends = turn_ends(reply.request.prompt, self._text.stop_tokens)
        job = Job(self._engine, reply, ends)
        job.drafter = self._new_drafter() if self._policy else None
        self._roster.waiting.append(job)

    def cancel(self, reply: Reply) -> None:
        """Drops a reply, unless it has ended. What was read of it stays in the cache."""
        for job in self._roster.waiting + self._roster.running:
            if job.reply is reply:
                self._roster.end(job)

    def close(self) -> None:
        """Drops all replies, and writes the cache to disk if it has a folder."""
        self._roster.close()

    def _shares(self) -> dict[Job, int]:
        """Returns how many tokens each job may read in the next step.

        Half of the chunk is for the oldest prompt, and the rest for those closest to their end. So
        a short prompt does not wait for a long one, and a long one is not put off for ever.
        """
        running = self._roster.running
        shares = {job: 1 for job in running if job.unread == 1}
        if readers := [job for job in running if job.unread > 1]:
            seconds, fewest = _BESIDE_REPLIES if shares else _WITHOUT_REPLIES
            affordable = int(seconds / self._seconds_per_token) // _GRAIN * _GRAIN
            room = min(max(affordable, fewest), self._engine.chunk)
            shares[readers[0]] = min(readers[0].unread, -(-room // 2))
            room -= shares[readers[0]]
            for job in sorted(readers, key=self._roster.tokens_to_a_reply):
                if more := min(job.unread - shares.get(job, 0), room):
                    shares[job], room = shares.get(job, 0) + more, room - more
        return shares

    def _pieces(self) -> dict[Job, Piece]:
        """Plans a step that fits in memory. If need be, the newest jobs go back to wait."""
        roster, oldest = self._roster, self._roster.running[0]
        if self._policy and len(roster.running) == 1 and oldest.unread == 1 and oldest.reply.tokens:
            room = self._engine.room(oldest.held.length)
            oldest.guesses = oldest.reply.guesses(self._policy, oldest.drafter, room)
        while True:
            pieces = {job: job.piece(count) for job, count in self._shares().items()}
            extra = sum(map(self._engine.growth, pieces.values()))
            if not extra or roster.shrink(extra):
                return pieces
            if len(roster.running) > 1:
                roster.pause_newest()
                self._counts.pauses += 1
            elif oldest.guesses:  # Each would keep a recurrent state.
                oldest.guesses = []
            else:
                return pieces

    def _fail(self, job: Job, error: Exception) -> Update:
        self._roster.end(job, is_kept=False)
        return Update(job.reply, [], [], True, error)

    def _run(self, pieces: dict[Job, Piece]) -> list[Update]:
        """Runs a step. If it fails, each job tries alone, so that one cannot harm the others."""
        start = time.perf_counter()
        try:
            results, outputs = self._engine.step(list(pieces.values()))
        except Exception as error:
            traceback.clear_frames(error.__traceback__)  # They hold the blocks that the step took.
            if isinstance(error, MemoryError) and len(self._roster.cache):
                self._roster.cache.clear()
            elif len(pieces) == 1:
                return [self._fail(next(iter(pieces)), _reported(error))]
            return [update for job in pieces for update in self._run({job: pieces[job]})]
        seconds, counts, updates = time.perf_counter() - start, self._counts, []
        logits, hidden, row, wanted = outputs["logits"], outputs.get(HIDDEN), 0, 0
        for (job, piece), held in zip(pieces.items(), results, strict=True):
            reply, rows = job.reply, logits[wanted : wanted + len(piece.wanted)]
            read, generated = reply.read, len(reply.tokens)
            if hidden is not None:
                job.observe(hidden[row : row + len(piece.tokens)])
            row, wanted = row + len(piece.tokens), wanted + len(rows)
            try:
                if update := job.advance(held, rows, seconds):
                    updates.append(update)
            except Exception as error:
                updates.append(self._fail(job, _reported(error)))
                continue
            counts.computed_tokens += reply.read - read
            counts.generated_tokens += len(reply.tokens) - generated
            if update and update.is_last:
                self._roster.end(job)
            elif piece.marks and job.unread == 1:  # The room for its marks is no longer reserved.
                self._roster.is_full = False
        counts.steps += 1
        if row >= _GRAIN:
            self._seconds_per_token = seconds / row
        return updates

    def step(self) -> list[Update]:
        """Runs the model once, and returns what that added to the replies."""
        roster = self._roster
        if roster.waiting:
            roster.admit()
        if not roster.running:
            wait([job.loading for job in roster.waiting if job.loading], _PATIENCE)
            return []
        try:
            pieces = self._pieces()
        except Exception as error:  # A drafter runs a model too.
            return [self._fail(roster.running[-1], _reported(error))]
        return self._run(pieces)

    def updates_of(self, replies: Iterable[Reply]) -> Iterator[Update]:
        """Runs any number of replies to their ends, keeping the queue short."""
        remaining, roster = iter(replies), self._roster
        while True:
            for reply in islice(remaining, max(roster.most_running - len(roster.waiting), 0)):
                self.add(reply)
            if self.is_idle:
                return
            yield from self.step()


def _reported(error: Exception) -> Exception:
    """Returns the error for a reply's caller, to whom a lack of memory is a `KernweaveError`."""
    try:
        with memory_to("generate a token"):
            raise error
    except Exception as reported:
        return reported
