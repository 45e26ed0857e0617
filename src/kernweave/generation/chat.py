"""Encodes chat messages as tokens, so that only the template can write control tokens.

A template returns one string, in which its own text looks the same as the text of the messages. So
the template is also run on masked messages (see masking.py). A control token in that output is
*forged* if it holds a masked character, since a message then supplied part of it. Forged tokens are
encoded as ordinary text. The others are *genuine*.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from typing import Any, NoReturn

from kernweave.generation.control_tokens import ControlTokens
from kernweave.generation.masking import Mask
from kernweave.generation.messages import (
    OPEN_END,
    Message,
    leave_open,
    plain_messages,
    plain_variables,
    with_joined_parts,
)
from kernweave.generation.template import render
from kernweave.generation.tokenizer import ModelTokenizer
from kernweave.support.errors import InputError, KernweaveError, ModelError

# A control token is found again in another rendering by this many characters before it.
_PRECEDING = 8


def _cut_at_open_end(rendered: str) -> str:
    if (place := rendered.rfind(OPEN_END[0])) < 0:
        raise InputError("the chat template leaves out the text that is to be continued")
    kept = rendered[:place].replace(OPEN_END, "")
    return kept if rendered.startswith(OPEN_END, place) else kept.rstrip()


class Chat:
    """A model's chat template, together with its tokenizer.

    `label` names the template's file in errors. `listed` names added tokens that are control
    tokens, though they are not special. `opening` goes before a prompt that does not start with it.
    """

    def __init__(
        self,
        label: str,
        template: str,
        tokenizer: ModelTokenizer,
        listed: Sequence[str],
        opening: Sequence[int] = (),
    ) -> None:
        self._label, self.template, self._named = label, template, tokenizer.named
        self._opening = list(opening)
        self._controls = ControlTokens(tokenizer, template, listed)

    def render(
        self,
        messages: Sequence[Message],
        given: Mapping[str, Any],
        markers: Mapping[str, str] | None = None,
        is_open: bool = False,
    ) -> str:
        """Returns the template's text, in which messages could still have forged tokens."""
        defaults = {**self._named, "add_generation_prompt": not is_open}
        try:
            rendered = render(self.template, {**defaults, **given, "messages": messages})
            rendered = _cut_at_open_end(rendered) if is_open else rendered
            for character, spelling in (markers or {}).items():
                rendered = rendered.replace(character, spelling)
            rendered.encode()
        except InputError:
            raise
        except Exception as error:  # a template is a program, and can fail in any way
            raise ModelError(f"{self._label}: the chat template failed: {error}") from None
        if not rendered.strip():
            raise ModelError(f"{self._label}: the chat template made no text of these messages")
        return rendered

    def _controls_written_for(self, *roles: str) -> Counter[int]:
        """Counts the control tokens that the template writes for a conversation of these roles."""
        messages = [{"role": role, "content": "?"} for role in roles]
        _, found = self._controls.scan(self.render(messages, {"add_generation_prompt": False}))
        return Counter(token.number for token in found)

    @cached_property
    def _reply_tokens(self) -> list[str]:
        """The control tokens that a model writes within its turn, such as `<think>`.

        They are not special, so a reply's text has them, and templates look for them there. Tokens
        that the template adds for another role's message are left out, since they could forge that
        role's turn.
        """
        tokens = {n: x.content for n, x in self._controls.tokens.items() if not x.special}
        if not tokens:
            return []
        turn = ("user", "assistant")
        try:
            of_one_turn = self._controls_written_for(*turn)
            of_other_roles = self._controls_written_for(*turn, "user") - of_one_turn
        except KernweaveError:
            return []
        later = [(*turn, role) for role in ("tool", "tool_response", "system")]
        for roles in (*later, ("system", *turn)):
            with suppress(KernweaveError):  # many templates refuse some of these
                of_other_roles += self._controls_written_for(*roles) - of_one_turn
        named = self._named.values()
        return [text for n, text in tokens.items() if n not in of_other_roles and text not in named]

    def _refuse(self) -> NoReturn:
        raise InputError(
            f"{self._label}: the chat template acts on the brackets in these messages, so its own "
            "control tokens cannot be told from theirs"
        ) from None

    def encode(self, given: Sequence[Any], variables: Mapping[str, Any]) -> list[int]:
        """Returns the tokens of the prompt that asks for a reply to these messages.

        As in transformers, `continue_final_message` is true or names the field that goes on.
        """
        messages, variables = plain_messages(given), dict(variables)
        if field := variables.pop("continue_final_message", None):
            if variables.get("add_generation_prompt"):
                raise InputError(
                    "continue_final_message and add_generation_prompt cannot both be on"
                )
            leave_open(
                messages[-1] if messages else {}, field if isinstance(field, str) else "content"
            )
        variables = plain_variables(variables, self.template)
        try:
            return self.encode_plain(messages, variables, {}, bool(field))
        except ModelError:  # Most templates of text models take no list of parts.
            if (joined := [*map(with_joined_parts, messages)]) == messages:
                raise
            return self.encode_plain(joined, variables, {}, bool(field))

    def encode_plain(
        self,
        messages: list[Message],
        variables: Mapping[str, Any],
        markers: Mapping[str, str],
        is_open: bool,
        check: Callable[[str], None] | None = None,
    ) -> list[int]:
        """Encodes messages and variables that have been checked, and perhaps rewritten since.

        `markers` maps the lone surrogates that stand for genuine tokens in them to their text.
        With `is_open`, a message holds `OPEN_END`. `check` may refuse the rendered text.
        """
        written = partial(self.render, markers=markers, is_open=is_open)
        tokens = self._encode(messages, variables, written, check)
        return tokens if tokens[: len(self._opening)] == self._opening else self._opening + tokens

    def _encode(
        self,
        messages: list[Message],
        variables: Mapping[str, Any],
        written: Callable[..., str],
        check: Callable[[str], None] | None,
    ) -> list[int]:
        controls, unmasked = self._controls, written(messages, variables)
        if check:
            check(unmasked)
        has_reply = any(message["role"] == "assistant" for message in messages)
        reply_tokens = self._reply_tokens if has_reply else []
        mask = Mask(controls, self.template, messages, variables, reply_tokens)
        if (mask.messages, mask.variables) == (messages, variables):
            return controls.scan(unmasked)[0]
        try:
            text, is_masked = mask.remove(written(mask.messages, mask.variables))
        except KernweaveError:
            self._refuse()
        numbers, found = controls.scan(text)
        forged = [x for x in found if any(is_masked[x.start : x.end])]
        genuine = [x for x in found if not any(is_masked[x.start : x.end])]
        if text != unmasked:
            # The template tested or rewrote a masked character. Its output for the real messages
            # can still be used if that has exactly the genuine control tokens, and no forged one.
            numbers, found = controls.scan(unmasked)
            is_same = [x.number for x in found] == [x.number for x in genuine]
            places = (text[max(x.start - _PRECEDING, 0) : x.end] for x in forged)
            if is_same and not any(place in unmasked for place in places):
                return numbers
            if not forged:
                self._refuse()
        return controls.encode_with_only(genuine, text, mask.spare) if forged else numbers
