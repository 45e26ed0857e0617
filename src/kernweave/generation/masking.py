"""Marks the characters of chat messages that could be part of a control token.

A message can have a part in a control token in three ways: it supplies the first character, or the
last, or all that it supplies lies between them. Each such character is replaced by a stand-in that
occurs nowhere else, and so is found again wherever the template puts it. Nothing else changes, so
the template can still trim, split, measure and quote the text.
"""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Iterator, Sequence
from functools import partial

from kernweave.generation.control_tokens import ControlTokens
from kernweave.generation.messages import Message, map_text
from kernweave.support.errors import InputError

# Rare ideographs have no case and no other normal form, and `repr` does not escape them.
_STAND_INS = range(0x20000, 0x2A6D7)
_ESCAPED = re.compile(r"\\ud8[0-9a-f]{2}\\ud[0-9a-f]{3}")  # a stand-in, after `ensure_ascii`
_TAG = re.compile(r"<[^<>\s]+>|\[[^\[\]\s]+\]")
_NAME = re.compile(r"""(?<=["'.])\w+""")  # a field or a value that a template names


def _escaped(character: str) -> str:
    return json.dumps(character)[1:-1]


def _split(text: str, separators: Collection[str]) -> list[str]:
    """The parts at odd places are the separators."""
    choices = "|".join(map(re.escape, sorted(separators, key=len, reverse=True)))
    return re.split(f"({choices})", text) if separators else [text]


def _unused(text: str) -> Iterator[str]:
    taken = {*text, *_ESCAPED.findall(text)}
    yield from (x for x in map(chr, _STAND_INS) if x not in taken and _escaped(x) not in taken)
    raise InputError("the messages hold too many different characters")


class Mask:
    """Holds the masked copy of some messages, as `messages`, and unmasks the template's output.

    The control tokens in `own` are not masked in an assistant's content.
    """

    def __init__(
        self, controls: ControlTokens, template: str, messages: list[Message], own: Sequence[str]
    ) -> None:
        self._controls, self._names = controls, set(_NAME.findall(template))
        strings: list[str] = []
        for message in messages:
            map_text(message, strings.append)
        self._unused = _unused(template + "".join([*controls.named, *strings]))
        self.spare = next(self._unused)
        self._stand_ins: dict[str, str] = {}
        folded = set(controls.folded.values())
        self._all, self._longest = "\n".join(folded), max(map(len, folded), default=0)
        edges = {edge for text in folded for edge in text[:1] + text[-1:]}
        self._edges = {
            ord(x): self._stand_in(x)
            for x in sorted(set().union(*strings))
            if edges.intersection(controls.fold(x))
        }
        # The template may look for tags of its own that are no tokens, so those stay as they are.
        tags = [
            tag
            for tag in set(_TAG.findall(template))
            if (form := controls.fold(tag)) not in self._all and not any(x in form for x in folded)
        ]
        self.messages = [self._masked_message(message, tags, own) for message in messages]

    def _stand_in(self, character: str) -> str:
        if character not in self._stand_ins:
            self._stand_ins[character] = next(self._unused)
        return self._stand_ins[character]

    def _masked(self, text: str, kept: Sequence[str]) -> str:
        if text in self._names or text in kept:
            return text
        core = text.strip()
        form = self._controls.fold(core) if len(core) <= self._longest else ""
        if form and form in self._all:
            text = text.replace(core[0], self._stand_in(core[0]), 1)
        parts = _split(text, kept)
        parts[::2] = [part.translate(self._edges) for part in parts[::2]]
        return "".join(parts)

    def _masked_message(self, message: Message, tags: list[str], own: Sequence[str]) -> Message:
        masked: Message = map_text(message, partial(self._masked, kept=tags))
        role = message["role"]
        if role == "assistant" and "content" in masked:
            masked["content"] = map_text(
                message["content"], partial(self._masked, kept=[*tags, *own])
            )
        # Some templates build a control token from the role, as in `'<|' + role + '|>'`. So a role
        # stays unmasked, unless it would spell a named token such as `eos_token`.
        reserved = re.findall(r"\w+", " ".join(self._controls.named))
        is_word = isinstance(role, str) and role.isidentifier()
        if is_word and role not in reserved and "role" in masked:
            masked["role"] = role
        return masked

    def remove(self, rendered: str) -> tuple[str, bytes]:
        """The text with its own characters back, and for each character whether it was masked."""
        back = {new: old for old, new in self._stand_ins.items()}
        back |= {_escaped(new): _escaped(old) for new, old in back.items()}
        parts = _split(rendered, back)
        parts[1::2] = [back[part] for part in parts[1::2]]
        return "".join(parts), b"".join(bytes([n % 2]) * len(x) for n, x in enumerate(parts))
