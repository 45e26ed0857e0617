"""Carries out what is typed in `kernweave chat`: messages to the model, and slash commands."""

from __future__ import annotations

import os
import re
import shlex
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from difflib import get_close_matches
from pathlib import Path

from kernweave.cli.language_options import text_of_file
from kernweave.cli.reply_output import print_note, print_reply, summary
from kernweave.generation.batching.job import Update
from kernweave.generation.batching.scheduler import Scheduler
from kernweave.generation.conversation import Exchange, Prompter
from kernweave.generation.parts import Part
from kernweave.generation.reply import Reply, Request
from kernweave.reports.display import counted, progress_bar, say, table
from kernweave.support.errors import InputError

_HELP = [
    ("/read FILE", "Put a text file before your next message"),
    ("/retry", "Ask for the last reply again"),
    ("/undo", "Forget the last message and its reply"),
    ("/clear", "Start a new conversation"),
    ("/exit", "Leave, as Ctrl-D does"),
    ("Ctrl-C", "End the reply, or clear the line"),
    ("Alt-Enter", "Start a new line within a message"),
]
_COMMANDS = ("/help", "/read", "/retry", "/undo", "/clear", "/exit")
_SYNONYMS = {"/?": "/help", "/regen": "/retry", "/quit": "/exit", "/bye": "/exit"}
_QUIET_SECONDS = 0.3  # A prompt that is read sooner shows no progress.
_REPLY_ROOM = 4  # One part in so many of the context is kept free for a reply.


def _command_in(line: str) -> tuple[str | None, str]:
    """Returns the command and its argument. Other text is a message, even if it starts with /."""
    match = re.fullmatch(r"(/[a-z?]+)(?:[ \t]+(.+))?", line.rstrip())
    if not match:
        return None, ""
    name, argument = _SYNONYMS.get(match[1], match[1]), match[2] or ""
    if name == "/read" or (name in _COMMANDS and not argument):
        return name, argument
    if not argument and (near := get_close_matches(name, _COMMANDS, 1, 0.8)):
        raise InputError(f"{name} is no command; did you mean {near[0]}?")
    return None, ""


def _typed_path(text: str) -> Path:
    """A file that is dragged onto a terminal arrives quoted, as for a shell."""
    with suppress(ValueError):
        if not os.path.lexists(text) and len(words := shlex.split(text)) == 1:
            text = words[0]
    return Path(os.path.expanduser(text))


class ChatSession:
    """One conversation. `settings` is the request for every reply, but for its prompt."""

    def __init__(
        self, scheduler: Scheduler, prompter: Prompter, settings: Request, is_interactive: bool
    ) -> None:
        self._scheduler, self._prompter, self._settings = scheduler, prompter, settings
        self._is_interactive, self._is_interrupted = is_interactive, False
        self._history: list[Exchange] = []
        self._files: list[str] = []  # the texts that go before the next message
        self._unanswered: str | None = None  # the last message, if no answer to it was begun
        self._replies = 0

    @contextmanager
    def _noting_interrupts(self) -> Iterator[None]:
        """Lets a step finish after Ctrl-C, so that the scheduler keeps what it has computed."""
        self._is_interrupted = False
        if not self._is_interactive:  # Ctrl-C then ends the whole pipeline.
            yield
            return
        previous = signal.signal(signal.SIGINT, lambda *_: setattr(self, "_is_interrupted", True))
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, previous)

    def _parts(self, reply: Reply, kept: list[Part]) -> Iterator[Part]:
        """Runs the model until the reply ends or is interrupted. Parts are also added to `kept`."""
        scheduler, length = self._scheduler, len(reply.request.prompt)
        updates: list[Update] = []
        with progress_bar(_QUIET_SECONDS) as progress:
            while not (updates or reply.read == length or self._is_interrupted):
                progress("Reading the prompt", reply.read, length)
                updates = scheduler.step()
        while True:
            for update in updates:
                if update.error:
                    raise update.error
                kept += update.parts
                yield from update.parts
            if scheduler.is_idle or self._is_interrupted:
                return
            updates = scheduler.step()

    def _next_reply(self, history: list[Exchange], message: str) -> tuple[int, Reply]:
        settings, context = self._settings, self._scheduler.context
        room = max(min(context // _REPLY_ROOM, settings.max_tokens or context), 1)
        first, turn = self._prompter.fitting_turn(history, message, context, room)
        if history and first > history[-1].first:
            print_note(
                f"The context of {context:,} tokens is full, so the model no longer sees the "
                f"first {counted(first, 'exchange')} of {len(history)}."
            )
        sampling = settings.sampling
        if sampling.seed is not None:  # or /retry would give the same reply
            sampling = replace(sampling, seed=sampling.seed + self._replies)
        self._replies += 1
        return first, self._scheduler.prepare(
            replace(settings, sampling=sampling, **turn._asdict())
        )

    def _answer(self, history: list[Exchange], message: str) -> bool:
        """Prints a reply, and makes it the last exchange after `history` if an answer began."""
        parts: list[Part] = []
        with self._noting_interrupts():
            first, reply = self._next_reply(history, message)
            self._scheduler.add(reply)
            try:
                print_reply(self._parts(reply, parts))
            finally:
                self._scheduler.cancel(reply)
        exchange = Exchange.of(message, parts, first)
        if is_kept := bool(exchange.answer or reply.stop_reason):
            self._history, self._unanswered = [*history, exchange], None
        if not reply.stop_reason:
            print_note(
                "Interrupted." if is_kept else "Interrupted before the answer; /retry asks again."
            )
        elif self._is_interactive or reply.stop_reason in ("context", "max_tokens"):
            print_note(summary(reply.report))
        return is_kept

    def _send(self, line: str) -> None:
        self._unanswered, self._files = "\n\n".join([*self._files, line]), []
        self._answer(self._history, self._unanswered)

    def _retry(self) -> None:
        if self._unanswered is not None:
            self._answer(self._history, self._unanswered)
        elif self._history:
            if not self._settings.sampling.temperature:
                print_note("Sampling is greedy, so replies do not vary; see --temperature.")
            self._answer(self._history[:-1], self._history[-1].message)
        else:
            raise InputError("there is no reply to ask for again")

    def _undo(self) -> None:
        if self._files:
            self._files.pop()
            print_note("The last file is forgotten.")
            return
        if self._unanswered is None:
            if not self._history:
                raise InputError("there is no message to forget")
            self._history.pop()
        self._unanswered = None
        print_note("The last message is forgotten.")

    def _read(self, argument: str) -> None:
        if not argument:
            raise InputError("/read needs the name of a file")
        text = text_of_file(path := _typed_path(argument)).replace("\r\n", "\n")
        self._files.append(f"{path.name}:\n{text.rstrip()}")
        print_note(f"{path} ({counted(len(text), 'character')}) goes before your next message.")

    def take(self, line: str) -> bool:
        """Carries out a command or answers a message. Returns whether the chat goes on."""
        match _command_in(line):
            case "/exit", _:
                return False
            case "/help", _:
                say(table(_HELP, "<<"), file=sys.stderr)
            case "/read", argument:
                self._read(argument)
            case "/retry", _:
                self._retry()
            case "/undo", _:
                self._undo()
            case "/clear", _:
                self._history, self._files, self._unanswered = [], [], None
                print_note("A new conversation begins.")
            case _ if line.strip():
                self._send(line)
        return True
