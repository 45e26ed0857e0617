"""The history of a chat, and the part of it that fits in the model's context."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

from kernweave.generation.parts import Part
from kernweave.generation.text import Text
from kernweave.generation.turns import Turn, prepare_turn
from kernweave.support.errors import InputError


class Exchange(NamedTuple):
    """A user's message and its reply. `first` numbers the oldest exchange that the model saw."""

    message: str
    answer: str
    reasoning: str
    first: int

    @classmethod
    def of(cls, message: str, parts: Sequence[Part], first: int) -> Exchange:
        answer = "".join(text for kind, text in parts if kind != "reasoning")
        reasoning = "".join(text for kind, text in parts if kind == "reasoning")
        return cls(message, answer, reasoning, first)

    def messages(self) -> list[dict[str, str]]:
        reasoning = {"reasoning_content": self.reasoning} if self.reasoning else {}
        reply = {"role": "assistant", "content": self.answer, **reasoning}
        return [{"role": "user", "content": self.message}, reply]


class Prompter(NamedTuple):
    """Turns a history and a new message into the model's next turn."""

    text: Text
    system: str | None
    variables: Mapping[str, Any]

    def turn(self, history: Sequence[Exchange], message: str) -> Turn:
        messages = [] if self.system is None else [{"role": "system", "content": self.system}]
        messages += [x for exchange in history for x in exchange.messages()]
        messages.append({"role": "user", "content": message})
        return prepare_turn(self.text, messages, variables=self.variables)

    def fitting_turn(
        self, history: Sequence[Exchange], message: str, context: int, room: int
    ) -> tuple[int, Turn]:
        """Returns the first exchange that the model can still be shown, and the turn from there.

        `room` is the number of tokens that should be left for the reply.
        """
        turn_from = cache(lambda first: self.turn(history[first:], message))
        first, most = history[-1].first if history else 0, context - room
        if len(turn_from(first).prompt) > most:
            if (alone := len(turn_from(len(history)).prompt)) >= context:
                raise InputError(
                    f"the message makes a prompt of {alone:,} tokens, which leaves no room for a "
                    f"reply in the context of {context:,}"
                )
            # A prompt with a new start is read afresh, so enough is left out to make that rare.
            wanted = (alone + most) // 2
            first = bisect_left(
                range(len(history)), True, first, key=lambda n: len(turn_from(n).prompt) <= wanted
            )
        return first, turn_from(first)
