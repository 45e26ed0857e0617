"""What each endpoint gives the server: replies to generate, and a way to write them."""

from __future__ import annotations

import secrets
import string
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from pydantic_core import to_json

from kernweave.generation.parts import Part
from kernweave.generation.reply import Reply
from kernweave.generation.sampling import Score
from kernweave.serving.errors import Refusal


def new_id(prefix: str, length: int = 24) -> str:
    return prefix + "".join(secrets.SystemRandom().choices(string.ascii_letters, k=length))


def event(data: object, name: bytes = b"") -> bytes:
    """Returns a server-sent event. It is ASCII, since some clients also split lines at U+2028."""
    text = to_json(data, ensure_ascii=True)
    return b"event: %s\ndata: %s\n\n" % (name, text) if name else b"data: %s\n\n" % text


def merged(parts: Sequence[Part]) -> Sequence[Part]:
    """Joins neighbours of one kind, except that each call stays apart."""
    if len(parts) < 2:
        return parts
    runs: list[list[Part]] = []
    for part in parts:
        if not runs or part.kind != runs[-1][0].kind or part.kind == "call":
            runs.append([])
        runs[-1].append(part)
    return [Part(run[0].kind, "".join(x.text for x in run)) for run in runs]


class Answer(ABC):
    """Writes the response to one request, either whole or as a stream of events.

    `replies` holds `variants` replies for each prompt in turn.
    """

    keep_alive = b": keep-alive\n\n"

    def __init__(self, replies: Sequence[Reply], is_streamed: bool, variants: int = 1) -> None:
        self.replies, self.is_streamed, self._variants = replies, is_streamed, variants

    def token_counts(self) -> tuple[int, int, int]:
        """Returns the tokens of the prompts, those of them that were cached, and the generated."""
        firsts = self.replies[:: self._variants]
        return (
            sum(len(reply.request.prompt) for reply in firsts),
            sum(reply.reused for reply in firsts),
            sum(len(reply.tokens) for reply in self.replies),
        )

    @abstractmethod
    def whole(self, outputs: Sequence[tuple[Sequence[Part], Sequence[Score]]]) -> dict[str, Any]:
        """Returns the response that is not streamed, given all the output of each reply."""

    @abstractmethod
    def events(
        self, index: int, parts: Sequence[Part], scores: Sequence[Score], is_last: bool
    ) -> bytes:
        """Returns the events for what one reply has added."""

    @abstractmethod
    def closing(self) -> bytes:
        """Returns the events that follow the last reply's end."""

    @abstractmethod
    def failure(self, refusal: Refusal) -> bytes:
        """Returns the event that ends a stream with an error."""
