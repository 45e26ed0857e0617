"""Marks the characters of chat messages that could be part of a control token.

A string in a message can supply part of a control token in three ways: it holds the token's first
character, it holds the last, or the whole string lies inside the token. So every character that
starts or ends some control token is masked, as is the first character of a string that could lie
inside one. A masked character is replaced by a stand-in that occurs nowhere else, and so is found
again wherever the template puts it. Nothing else changes, so the template can still trim, split,
measure and quote the text.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import cache, partial
from typing import Any

from kernweave.generation.control_tokens import ControlTokens
from kernweave.generation.messages import Message, map_text
from kernweave.support.errors import InputError

# Rare ideographs have no case and no other normal form, and `repr` does not escape them.
_STAND_INS = range(0x20000, 0x2A6D7)
_ESCAPED = re.compile(r"\\ud8[0-9a-f]{2}\\ud[0-9a-f]{3}")  # a stand-in, after `ensure_ascii`
_SURROGATE = re.compile("[\ud800-\udfff]")  # Only we put one into a message, so it stays.
_TAG = re.compile(r"<[^<>\s]+>|\[[^\[\]\s]+\]")
_NAME = re.compile(r"""(?<=["'.])\w+""")  # a field or a value that a template names


def _escaped(character: str) -> str:
    return json.dumps(character)[1:-1]


def _splitter(separators: Collection[str]) -> re.Pattern[str]:
    """Its `split` keeps the separators, which are at the odd indices of the result."""
    choices = "|".join(map(re.escape, sorted(separators, key=len, reverse=True)))
    return re.compile(f"({choices or '(?!)'})")


def _unused(text: str) -> Iterator[str]:
    """Yields the stand-ins that the text does not hold, either plainly or as JSON escapes."""
    taken = {*text, *_ESCAPED.findall(text)}
    yield from (x for x in map(chr, _STAND_INS) if x not in taken and _escaped(x) not in taken)
    raise InputError("the messages hold too many different characters")


class Mask:
    """Holds masked copies of a template's `messages` and `variables`, and unmasks its output.

    The control tokens in `reply_tokens` are not masked in an assistant's content. `spare` is one
    more character that occurs nowhere, for the caller's use.
    """

    def __init__(
        self,
        controls: ControlTokens,
        template: str,
        messages: list[Message],
        variables: Mapping[str, Any],
        reply_tokens: Sequence[str],
    ) -> None:
        self._controls, self._names = controls, set(_NAME.findall(template))
        strings: list[str] = []
        for value in (*messages, *variables.values()):
            map_text(value, strings.append)
        self._unused = _unused(template + "".join([*controls.named, *strings]))
        self.spare = next(self._unused)
        self._stand_ins: dict[str, str] = {}
        folded = set(controls.folded.values())
        self._all_tokens = "\n".join(folded)  # to test whether a string lies inside any of them
        self._longest = max(map(len, folded), default=0)
        edges = {edge for text in folded for edge in text[:1] + text[-1:]}
        self._edges = {
            ord(x): self._stand_in(x)
            for x in sorted(set().union(*strings))
            if not _SURROGATE.match(x) and edges.intersection(controls.fold(x))
        }
        # The template may look for tags of its own that are no tokens, so those stay as they are.
        tags = [
            tag
            for tag in set(_TAG.findall(template))
            if (form := controls.fold(tag)) not in self._all_tokens
            and not any(x in form for x in folded)
        ]
        # Tools and messages repeat their keys, so each string is masked only once.
        masked = cache(partial(self._masked, kept=_splitter(tags)))
        masked_reply = partial(self._masked, kept=_splitter([*tags, *reply_tokens]))
        self.messages = [self._masked_message(x, masked, masked_reply) for x in messages]
        self.variables = {name: map_text(value, masked) for name, value in variables.items()}

    def _stand_in(self, character: str) -> str:
        if character not in self._stand_ins:
            self._stand_ins[character] = next(self._unused)
        return self._stand_ins[character]

    def _masked(self, text: str, kept: re.Pattern[str]) -> str:
        """Masks one string, except for the tags and tokens that `kept` finds."""
        if text in self._names or kept.fullmatch(text):
            return text
        core = text.strip()
        could_fit = len(core) <= self._longest and not _SURROGATE.search(core)
        form = self._controls.fold(core) if could_fit else ""
        if form and form in self._all_tokens:
            text = text.replace(core[0], self._stand_in(core[0]), 1)
        parts = kept.split(text)
        parts[::2] = [part.translate(self._edges) for part in parts[::2]]
        return "".join(parts)

    def _masked_message(
        self, message: Message, mask: Callable[[str], str], mask_reply: Callable[[str], str]
    ) -> Message:
        masked: Message = map_text(message, mask)
        role = message["role"]
        if role == "assistant" and "content" in masked:
            masked["content"] = map_text(message["content"], mask_reply)
        # Some templates build a control token from the role, as in `'<|' + role + '|>'`. So a role
        # stays unmasked, unless it would spell a named token such as `eos_token`.
        reserved = re.findall(r"\w+", " ".join(self._controls.named))
        is_word = isinstance(role, str) and role.isidentifier()
        if is_word and role not in reserved and "role" in masked:
            masked["role"] = role
        return masked

    def remove(self, rendered: str) -> tuple[str, bytes]:
        """Returns the text unmasked, and a flag for each character: whether it was masked."""
        originals = {new: old for old, new in self._stand_ins.items()}
        originals |= {_escaped(new): _escaped(old) for new, old in originals.items()}
        parts = _splitter(originals).split(rendered)
        parts[1::2] = [originals[part] for part in parts[1::2]]
        is_masked = b"".join(bytes([index % 2]) * len(part) for index, part in enumerate(parts))
        return "".join(parts), is_masked
