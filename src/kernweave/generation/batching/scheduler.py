"""Decides which replies run, and what each step of the model does for them."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import wait
from dataclasses import dataclass, replace
from itertools import islice

from kernweave.frontends.decoder.multi_token_head import HIDDEN
from kernweave.generation.batching.budget import Budget
from kernweave.generation.batching.disk_cache import DiskCache
from kernweave.generation.batching.job import Job, Update
from kernweave.generation.batching.prefix_cache import PrefixCache, bytes_of
from kernweave.generation.blocks import Block
from kernweave.generation.engine import Engine, Held, Piece
from kernweave.generation.prefixes import chosen_marks, turn_ends
from kernweave.generation.reply import Reply, Request
from kernweave.generation.speculation.policy import Policy
from kernweave.generation.speculation.source import Drafter
from kernweave.generation.text import Text
from kernweave.ir.ops.caches import BLOCK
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
        *,
        most_running: int,
        budget: Budget,
        context: int,
        disk: DiskCache | None,
        policy: Policy | None,
        new_drafter: Callable[[], Drafter | None],
    ) -> None:
        self._engine, self._text, self._most_running = engine, text, most_running
        self._budget, self.context, self._disk = budget, context, disk
        self._policy, self._new_drafter = policy, new_drafter
        self._cache = PrefixCache(engine, disk)
        self._running: list[Job] = []  # These two are in the order of arrival.
        self._waiting: list[Job] = []
        self._is_full = False  # No waiting job fits in memory until a running one leaves.
        self._seconds_per_token = float("inf")  # of the last step that read many
        self._counts = Counts(most_memory_bytes=budget.size)

    @property
    def counts(self) -> Counts:
        now = {"running": len(self._running), "waiting": len(self._waiting)}
        now |= {"disk_bytes": self._disk.size if self._disk else 0}
        return replace(self._counts, cached_sequences=len(self._cache), **now)

    @property
    def is_idle(self) -> bool:
        return not (self._running or self._waiting)

    def prepare(self, request: Request) -> Reply:
        """Checks a request, and returns its reply for `add`."""
        prompt = self._engine.checked(request.prompt, 0, self.context)
        vocabulary = self._engine.config.vocabulary
        return Reply(replace(request, prompt=prompt), self._text, vocabulary, self.context)

    def add(self, reply: Reply) -> None:
        ends = turn_ends(reply.request.prompt, self._text.stop_tokens)
        self._waiting.append(Job(self._engine, reply, ends))

    def cancel(self, reply: Reply) -> None:
        """Drops a reply, unless it has ended. What was read of it stays in the cache."""
        self._waiting = [job for job in self._waiting if job.reply is not reply]
        self._is_full = False
        for job in [job for job in self._running if job.reply is reply]:
            self._end(job)

    def close(self) -> None:
        """Drops all replies, and writes the cache to disk if it has a folder."""
        for job in self._waiting + self._running:
            self.cancel(job.reply)
        self._cache.clear()
        if self._disk:
            self._disk.close()

    def _running_blocks(self) -> set[Block]:
        return set().union(*[job.held.blocks() for job in self._running])

    def _shrink(self, extra: int = 0) -> bool:
        """Evicts cached sequences to make room for `extra` bytes. Returns whether there is room."""
        most = self._budget.size - extra
        used = self._cache.shrink(self._running_blocks(), most)
        self._counts.memory_bytes = used + extra
        return used <= most

    def _end(self, job: Job, is_kept: bool = True) -> None:
        self._running.remove(job)
        self._is_full = False
        if is_kept:
            self._cache.keep(job.held, job.asked)
        job.drop_memory()
        self._shrink()

    def _best_start(self, job: Job) -> tuple[Held, int]:
        """As `PrefixCache.find`, but also among running jobs, one of which may become a leader."""
        start, parting = self._cache.find(job.key, job.reusable)
        ahead: list[tuple[Job, int]] = []
        for other in self._running:
            if other.held.switches != job.key.switches:
                continue
            shared = min(job.key.shared(other.key), job.reusable)
            parting = max(parting, shared)
            if other.held.length < shared:
                ahead.append((other, shared))
            if (found := self._engine.rewound(other.held, shared)).length > start.length:
                start = found
        worth_waiting = [x for x in ahead if x[1] >= start.length + BLOCK]
        job.leader = max(worth_waiting, key=lambda x: x[1], default=None)
        return start, parting

    def _must_wait(self, job: Job) -> bool:
        """Whether a job's start is still being computed by another, or read from disk."""
        if job.loading:
            return not job.loading.done()
        leader, shared = job.leader or (None, 0)
        return leader is not None and leader in self._running and leader.held.length < shared

    def _fits(self, job: Job, start: Held) -> bool:
        """Whether the budget holds this job and the running ones, with a block more for each."""
        budget, needed = self._budget, bytes_of(self._running_blocks() | start.blocks())
        for other, held in [(job, start), *((x, x.held) for x in self._running)]:
            needed += budget.of_sequence(len(other.tokens) + BLOCK)
            needed -= budget.of_sequence(held.length)
            needed += budget.per_mark * (budget.most_marks if held.length < other.reusable else 0)
        return needed <= budget.size

    def _try_to_start(self, job: Job) -> None:
        start, parting = self._best_start(job)
        if job.leader:
            leader, shared = job.leader
            self._plan_marks(leader, leader.held, shared)
            return
        if self._disk and not job.has_loaded:
            job.loading = self._disk.load(job.key, job.reusable, start.length)
            job.has_loaded = True
            if job.loading:
                return
        if self._running and not self._fits(job, start):
            self._is_full, job.has_loaded = True, False
            return
        self._plan_marks(job, start, parting)
        self._counts.reused_tokens += 0 if job.reply.read else start.length
        job.start_from(start.fork())
        if self._policy and job.drafter is None:
            job.drafter = self._new_drafter()
        self._waiting.remove(job)
        self._running.append(job)

    def _plan_marks(self, job: Job, held: Held, parting: int) -> None:
        """Chooses a job's marks. One is where another prompt parts from it, as more may well do."""
        if most := self._budget.most_marks:
            shared = [parting] * (parting > held.length and most > 1)
            given = [*held.marks, *(x for x in job.marks if x > held.length)]
            chosen = chosen_marks(len(job.tokens), job.ends, held.length, given, most - len(shared))
            job.marks = chosen + shared

    def _admit(self) -> None:
        for job in list(self._waiting):
            if self._is_full or len(self._running) == self._most_running:
                return
            if self._must_wait(job):
                continue
            loaded, job.loading = job.loading and job.loading.result(), None
            if loaded:
                self._cache.keep(*loaded)
            self._try_to_start(job)
            if loaded:
                self._shrink()

    def _shares(self) -> dict[Job, int]:
        """Returns how many tokens each job may read in the next step.

        Half of the chunk is for the oldest prompt, and the rest for those closest to their end. So
        a short prompt does not wait for a long one, and a long one is not put off for ever.
        """
        shares = {job: 1 for job in self._running if job.unread == 1}
        if readers := [job for job in self._running if job.unread > 1]:
            seconds, fewest = _BESIDE_REPLIES if shares else _WITHOUT_REPLIES
            affordable = int(seconds / self._seconds_per_token) // _GRAIN * _GRAIN
            room = min(max(affordable, fewest), self._engine.chunk)
            shares[readers[0]] = min(readers[0].unread, -(-room // 2))
            room -= shares[readers[0]]
            for job in sorted(readers, key=lambda job: job.unread):
                if more := min(job.unread - shares.get(job, 0), room):
                    shares[job], room = shares.get(job, 0) + more, room - more
        return shares

    def _pieces(self) -> dict[Job, Piece]:
        """Plans a step that fits in memory. If need be, the newest jobs go back to wait."""
        if self._policy and len(self._running) == 1:
            (job,) = self._running
            if job.unread == 1 and job.reply.tokens:
                room = self._engine.room(job.held.length)
                job.guesses = job.reply.guesses(self._policy, job.drafter, room)
        while True:
            pieces = {job: job.piece(count) for job, count in self._shares().items()}
            extra = sum(map(self._engine.growth, pieces.values()))
            if not extra or self._shrink(extra) or len(self._running) == 1:
                return pieces
            newest = self._running[-1]
            self._end(newest, is_kept=False)
            self._waiting.insert(0, newest)
            self._is_full = True
            self._counts.pauses += 1

    def _fail(self, job: Job, error: Exception) -> Update:
        self._end(job, is_kept=False)
        return Update(job.reply, [], [], True, error)

    def _run(self, pieces: dict[Job, Piece]) -> list[Update]:
        """Runs a step. If it fails, each job tries alone, so that one cannot harm the others."""
        start = time.perf_counter()
        try:
            results, outputs = self._engine.step(list(pieces.values()))
        except Exception as error:
            if isinstance(error, MemoryError) and len(self._cache):
                self._cache.clear()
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
                self._end(job)
        counts.steps += 1
        if row >= _GRAIN:
            self._seconds_per_token = seconds / row
        return updates

    def step(self) -> list[Update]:
        """Runs the model once, and returns what that added to the replies."""
        if self._waiting:
            self._admit()
        if not self._running:
            wait([job.loading for job in self._waiting if job.loading][:1], _PATIENCE)
            return []
        try:
            pieces = self._pieces()
        except Exception as error:  # A drafter runs a model too.
            return [self._fail(self._running[-1], _reported(error))]
        return self._run(pieces)

    def updates_of(self, replies: Iterable[Reply]) -> Iterator[Update]:
        """Runs any number of replies to their ends, keeping the queue short."""
        remaining = iter(replies)
        while True:
            for reply in islice(remaining, max(self._most_running - len(self._waiting), 0)):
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
