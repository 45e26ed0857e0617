"""Connects the event loop with the one thread that owns the scheduler."""

from __future__ import annotations

import asyncio
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from queue import SimpleQueue
from typing import Literal

from kernweave.generation.batching.job import Update
from kernweave.generation.batching.scheduler import Scheduler
from kernweave.generation.parts import Part
from kernweave.generation.reply import Reply
from kernweave.generation.sampling import Score
from kernweave.serving.errors import Refusal, busy, failed_reply, server_fault
from kernweave.support import limits

_Command = tuple[Literal["add", "cancel"], Reply]

# Waking the event loop takes a core from the model, so the updates of quick steps are handed over
# together, about as often as a screen is redrawn. A reply's first and last tokens never wait.
_GATHERING_SECONDS, _FIRST_TOKENS = 0.03, 2


@dataclass(eq=False)
class Choice:
    """One reply, with the parts and scores that its client has yet to be sent.

    The model's thread changes `reply` until `is_done` is true.
    """

    index: int
    reply: Reply
    parts: list[Part] = field(default_factory=list)
    scores: list[Score] = field(default_factory=list)
    is_done: bool = False


class Job:
    """The replies to one request. Only the event loop uses it."""

    def __init__(self) -> None:
        self.choices: list[Choice] = []
        self._news: dict[Choice, None] = {}  # the choices that have changed, in order
        self.changed = asyncio.Event()
        self.is_streamed = False  # Otherwise `changed` is set only when a reply ends.
        self.logprobs = 0  # how many the choices hold
        self.failure: Refusal | None = None
        self.first_token_at: float | None = None

    @property
    def is_done(self) -> bool:
        return all(choice.is_done for choice in self.choices)

    def fail(self, refusal: Refusal) -> None:
        self.failure = self.failure or refusal
        self.changed.set()

    async def wait(self) -> None:
        """Waits for a change, and raises the job's failure if it has one."""
        await self.changed.wait()
        self.changed.clear()
        if self.failure:
            raise self.failure

    def take(self, choice: Choice, update: Update) -> None:
        choice.parts += update.parts
        choice.scores += update.scores
        choice.is_done = update.is_last
        self._news[choice] = None
        self.logprobs += sum(1 + len(score.top) for score in update.scores)
        if self.first_token_at is None and choice.reply.tokens:
            self.first_token_at = time.monotonic()
        if update.error is not None:
            self.fail(failed_reply(update.error))
        elif self.logprobs > limits.MOST_UNSENT_LOGPROBS:
            count = f"over {limits.MOST_UNSENT_LOGPROBS:,} log-probabilities"
            self.fail(Refusal(f"{count} are waiting to be sent; ask for fewer, or read a stream"))
        elif self.is_streamed or update.is_last:
            self.changed.set()

    def news(self) -> Iterator[tuple[int, list[Part], list[Score], bool]]:
        """Takes out what each reply has added, with its index and whether it is done."""
        for choice in self._news:
            yield choice.index, choice.parts, choice.scores, choice.is_done
            choice.parts, choice.scores = [], []
        self._news, self.logprobs = {}, 0


class Bridge:
    """Admits jobs, hands their replies to the model's thread, and passes each step's updates back.

    At most `capacity` replies are being prepared, waiting or running. All methods but `close` are
    for the event loop.
    """

    def __init__(self, scheduler: Scheduler, capacity: int) -> None:
        self._scheduler, self.capacity = scheduler, capacity
        self._commands: SimpleQueue[_Command | None] = SimpleQueue()
        self._places: dict[Job, int] = {}
        self._owners: dict[int, tuple[Job, Choice]] = {}  # by the reply's id
        self._thread = threading.Thread(target=self._work, name="kernweave model", daemon=True)
        self._gathered: list[Update] = []  # These two belong to the model's thread.
        self._handed_over_at = 0.0
        self.state: Literal["ok", "draining", "failed"] = "ok"

    @property
    def places_taken(self) -> int:
        return sum(self._places.values())

    def start(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._thread.start()

    def _unavailable(self) -> Refusal:
        if self.state == "failed":
            return Refusal("the model has failed; the server needs a restart", 503, "model_failed")
        return Refusal("the server is shutting down", 503, "shutting_down")

    def _check_room(self, places: int) -> None:
        if self.state != "ok":
            raise self._unavailable()
        if self.places_taken + places > self.capacity:
            raise busy("the queue is full")

    @contextmanager
    def job(self) -> Iterator[Job]:
        """Takes a place for a new job. Whatever is left of its work is cancelled at the end."""
        self._check_room(1)
        self._places[job := Job()] = 1
        try:
            yield job
        finally:
            del self._places[job]
            for choice in job.choices:
                if self._owners.pop(id(choice.reply), None):
                    self._commands.put(("cancel", choice.reply))

    def submit(self, job: Job, replies: Sequence[Reply], is_streamed: bool) -> None:
        if len(replies) > 1:
            self._check_room(len(replies) - 1)
        self._places[job], job.is_streamed = len(replies), is_streamed
        for index, reply in enumerate(replies):
            job.choices.append(choice := Choice(index, reply))
            self._owners[id(reply)] = job, choice
            self._commands.put(("add", reply))

    def drain(self, seconds: float) -> None:
        """Refuses new jobs, and fails those that have not finished after so long."""
        if self.state == "ok":
            self.state = "draining"
        self._loop.call_later(seconds, self._fail_jobs)

    def close(self) -> None:
        """Waits until the model's thread has closed the scheduler."""
        self._commands.put(None)
        self._thread.join()

    def _fail_jobs(self) -> None:
        for job in self._places:
            job.fail(self._unavailable())

    def _deliver(self, updates: list[Update]) -> None:
        for update in updates:
            if owner := self._owners.get(key := id(update.reply)):
                owner[0].take(owner[1], update)
                if update.is_last:
                    del self._owners[key]

    def _obey(self) -> bool:
        """Passes commands on until there is a step to take. Returns false when told to end."""
        while self._scheduler.is_idle or not self._commands.empty():
            if (command := self._commands.get()) is None:
                return False
            action, reply = command
            (self._scheduler.add if action == "add" else self._scheduler.cancel)(reply)
        return True

    def _step(self) -> None:
        updates = self._scheduler.step()
        self._gathered += updates
        is_urgent = any(x.is_last or len(x.reply.tokens) <= _FIRST_TOKENS for x in updates)
        is_due = (now := time.monotonic()) >= self._handed_over_at + _GATHERING_SECONDS
        if self._gathered and (is_urgent or is_due):
            self._loop.call_soon_threadsafe(self._deliver, self._gathered)
            self._gathered, self._handed_over_at = [], now

    def _work(self) -> None:
        try:
            while self._obey():
                self._step()
            self._scheduler.close()
        except BaseException as error:  # A panic in an extension is no Exception.
            self.state = "failed"
            server_fault(error)
            with suppress(RuntimeError):  # The loop has closed.
                self._loop.call_soon_threadsafe(self._fail_jobs)
