"""Decides which jobs run and which wait, and from which cached sequence each one starts."""

from __future__ import annotations

from kernweave.generation.batching.budget import Budget
from kernweave.generation.batching.disk_cache import DiskCache
from kernweave.generation.batching.job import Job
from kernweave.generation.batching.prefix_cache import PrefixCache, bytes_of
from kernweave.generation.blocks import Block
from kernweave.generation.engine import Engine
from kernweave.generation.held import Held
from kernweave.generation.prefixes import CLOSEST, chosen_marks
from kernweave.ir.ops.caches import BLOCK


class Roster:
    """A scheduler's running and waiting jobs, and its cache, which all share one budget.

    A waiting job whose start is about to be read by a running one waits for that *leader*, so that
    their common tokens are read once.
    """

    def __init__(
        self,
        engine: Engine,
        budget: Budget,
        disk: DiskCache | None,
        most_running: int,
        most_cached: int,
    ) -> None:
        self._engine, self.budget, self.disk, self.most_running = engine, budget, disk, most_running
        self.cache = PrefixCache(engine, disk, most_cached)
        self.running: list[Job] = []  # in the order in which they started
        self.waiting: list[Job] = []  # in the order of arrival
        self.is_full = False  # No waiting job fits in memory until a running one needs less.
        self.reused_tokens = self.memory_bytes = 0  # see `Counts`

    def running_blocks(self) -> set[Block]:
        return set().union(*[job.held.blocks() for job in self.running])

    def shrink(self, extra: int = 0) -> bool:
        """Evicts cached sequences to make room for `extra` bytes. Returns whether there is room."""
        most = self.budget.size - extra
        used = self.cache.shrink(self.running_blocks(), most)
        self.memory_bytes = used + extra if used <= most else used
        return used <= most

    def end(self, job: Job, is_kept: bool = True) -> None:
        """Removes a job. If it `is_kept`, what it has read goes to the cache."""
        self.is_full = False
        if job in self.waiting:
            return self.waiting.remove(job)
        self.running.remove(job)
        if is_kept:
            self.cache.keep(job.held, job.asked)
        job.drop_memory()
        self.shrink()

    def pause_newest(self) -> None:
        """Frees the memory of the job that started last, which is the first to start again."""
        self.end(job := self.running[-1], is_kept=False)
        self.waiting.insert(0, job)
        self.is_full = True

    def close(self) -> None:
        for job in self.waiting + self.running:
            self.end(job)
        self.cache.clear()
        if self.disk:
            self.disk.close()

    def tokens_to_a_reply(self, job: Job) -> int:
        """Returns how many tokens are left of a job's prompt, or of a shorter one that it leads."""
        led = [x for x in self.waiting if x.leader and x.leader[0] is job and self._must_wait(x)]
        return min(len(x.tokens) for x in (job, *led)) - job.held.length

    def _best_start(self, job: Job) -> tuple[Held, int]:
        """As `PrefixCache.find`, but also among running jobs, one of which may become a leader."""
        start, parting = self.cache.find(job.key, job.reusable)
        ahead: list[tuple[Job, int]] = []
        for other in self.running:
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

    def _plan_marks(self, job: Job, held: Held, parting: int) -> None:
        """Chooses a job's marks. One is where another prompt parts from it, as more may well do."""
        if most := self.budget.most_marks:
            shared = [parting] * (parting > held.length and most > 1)
            given = [*held.marks, *(x for x in job.marks if x > held.length)]
            length, most = len(job.tokens), most - len(shared)
            job.marks = chosen_marks(length, job.ends, held.length, given, most, job.question)
            job.marks += shared

    def _fits(self, job: Job, start: Held) -> bool:
        """Whether the budget holds this job and the running ones, with a block more for each."""
        budget, needed = self.budget, bytes_of(self.running_blocks() | start.blocks())
        for other, held in [(job, start), *((x, x.held) for x in self.running)]:
            needed += budget.of_sequence(len(other.tokens) + BLOCK)
            needed -= budget.of_sequence(held.length)
            if held.length < other.reusable:
                needed += sum(budget.of_mark(x) for x in other.marks if x not in held.marks)
        return needed <= budget.size

    def _must_wait(self, job: Job) -> bool:
        """Whether a job's start is still being computed by another, or read from disk."""
        if job.loading:
            return not job.loading.done()
        if job.is_queued_for_disk:
            return any(other.loading for other in self.waiting)
        leader, shared = job.leader or (None, 0)
        return leader is not None and leader in self.running and leader.held.length < shared

    def _waits_for_disk(self, job: Job, start: Held) -> bool:
        """Whether the disk has a better start. If it has, and no other job reads one, this does.

        What is being read is beyond the budget, and another job may be about to read the same file.
        """
        if not self.disk or job.has_loaded:
            return False
        if not (path := self.disk.find(job.key, job.reusable, start.length)):
            return False
        if any(other.loading for other in self.waiting):
            job.is_queued_for_disk = True
        else:
            job.loading, job.has_loaded = self.disk.load(path), True
        return True

    def _try_to_start(self, job: Job) -> None:
        job.is_queued_for_disk = False
        start, parting = self._best_start(job)
        if job.leader:
            leader, shared = job.leader
            return self._plan_marks(leader, leader.held, shared)
        if self._waits_for_disk(job, start):
            return
        self._plan_marks(job, start, parting if parting >= start.length + CLOSEST else 0)
        if self.running and not self._fits(job, start):
            self.is_full, job.has_loaded, job.marks = True, False, []
            return
        self.reused_tokens += 0 if job.reply.read else start.length
        job.start_from(start.fork())
        self.waiting.remove(job)
        self.running.append(job)

    def admit(self) -> None:
        """Starts waiting jobs, for as long as there are places and memory for them."""
        for job in list(self.waiting):
            if self.is_full or len(self.running) == self.most_running:
                return
            if self._must_wait(job):
                continue
            loaded, job.loading = job.loading and job.loading.result(), None
            if loaded:
                self.cache.keep(*loaded)
            self._try_to_start(job)
            if loaded:
                self.shrink()
