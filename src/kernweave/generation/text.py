"""A model's tokenizer, chat template and stop tokens, from the files beside its weights."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from kernweave.generation.chat import Chat
from kernweave.generation.messages import checked_text
from kernweave.generation.text_files import TextFiles
from kernweave.generation.tokenizer import ModelTokenizer
from kernweave.support.errors import InputError
from kernweave.support.json_fields import Field

_Stream = Callable[[Sequence[int], bool], str]

_CONTEXT = 32  # the most prompt tokens that are decoded along with the reply's first
_BROKEN = "\ufffd"  # what bytes decode to until their character is whole
_NEEDLESSLY_SPACED = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")
_SETTLED = re.compile(r".*[^ ]{3}|", re.DOTALL)  # text that no later token can have cleaned


def _cleaning(stream: _Stream) -> _Stream:
    """Applies `clean_up_tokenization_spaces`, holding back the text that it may still change."""
    held = ""

    def more(tokens: Sequence[int], last: bool) -> str:
        nonlocal held
        held += stream(tokens, last)
        end = len(held) if last else next(_SETTLED.finditer(held)).end()
        text, held = held[:end], held[end:]
        for spaced in _NEEDLESSLY_SPACED:
            text = text.replace(spaced, spaced.strip())
        return text

    return more


class Text:
    """The files are read when this is made, and parsed when they are first needed."""

    def __init__(self, folder: Path, config: Field) -> None:
        self._files, self._config = TextFiles(folder), config
        self._has_tokenizer = "tokenizer.json" in self._files

    @cached_property
    def _tokenizer(self) -> ModelTokenizer:
        return ModelTokenizer(self._files, self._config)

    def _listed_stops(self) -> list[int]:
        files = [self._files.json("generation_config.json"), self._config]
        for file in [*files, self._config.get("text_config", {})]:
            if (given := file.get("eos_token_id")).value is not None:
                listed = given.elements() if isinstance(given.value, list) else [given]
                return [token.integer() for token in listed]
        return []

    @cached_property
    def stop_tokens(self) -> frozenset[int]:
        """A model that was tuned to chat often names the end of its turn only in its tokenizer."""
        name = self._tokenizer.named.get("eos_token") if self._has_tokenizer else None
        own = None if name is None else self._tokenizer.backend.token_to_id(name)
        return frozenset(self._listed_stops() + ([] if own is None else [own]))

    def _template(self) -> tuple[str, str] | None:
        """Its file and its text."""
        if (name := "chat_template.jinja") in self._files:
            return self._files.label(name), self._files.text(name)
        for file in map(self._files.json, ("tokenizer_config.json", "chat_template.json")):
            template = file.get("chat_template")
            if isinstance(template.value, list | dict):
                named = (
                    {x["name"].text(): x["template"] for x in template.elements()}
                    if isinstance(template.value, list)
                    else template.members()
                )
                template = named.get("default") or template.fail("none is named 'default'")
            if template.value is not None:
                return file.label, template.text()
        return None

    @cached_property
    def _chat(self) -> Chat | None:
        if (template := self._template()) is None:
            return None
        listed = self._files.json("tokenizer_config.json").get("chat_control_tokens", [])
        return Chat(*template, self._tokenizer, [token.text() for token in listed.elements()])

    def encode(self, prompt: str | Sequence[Any], chat: bool) -> list[int]:
        """Text, or messages. With `chat`, text is a user's message if there is a template."""
        if isinstance(prompt, str):
            checked_text(prompt, "the prompt")
            if chat and self._chat:
                tokens = self._chat.encode([{"role": "user", "content": prompt}])
            else:
                tokens = self._tokenizer.encode(prompt)
        elif self._chat:
            tokens = self._chat.encode(prompt)
        else:
            raise InputError(
                f"{self._files.folder} has no chat template, so the prompt has to be text"
            )
        if not tokens:
            raise InputError("the prompt is empty")
        return tokens

    def _lead_in(self, prompt: Sequence[int]) -> list[int]:
        """The prompt's last tokens, since the reply's spacing depends on them. They start with a
        whole character: SentencePiece gives up on a run of bytes if any of them is stray."""
        for count in range(1, _CONTEXT + 1):
            if self._tokenizer.decode(window := list(prompt[-count:]))[:1] not in ("", _BROKEN):
                break
        return window

    def stream(self, prompt: Sequence[int]) -> _Stream:
        """A function from more tokens, and whether they are the last, to the text they complete."""
        if not self._has_tokenizer:
            return lambda tokens, last: ""
        decode, window = self._tokenizer.decode, self._lead_in(prompt)
        shown = len(window)

        def more(tokens: Sequence[int], last: bool) -> str:
            nonlocal window, shown
            window += tokens
            before, text = decode(window[:shown]), decode(window)
            if not text.startswith(before):  # the prompt may have ended within a character
                before = before.rstrip(_BROKEN)
            if len(text) <= len(before) or (text.endswith(_BROKEN) and not last):
                return ""  # a character's bytes are still to come
            window = window[shown:]
            shown = len(window)
            return text[len(before) :]

        return _cleaning(more) if self._tokenizer.cleans_spaces else more
