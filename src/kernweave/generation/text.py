"""A model's tokenizer, chat template and stop tokens, from the files beside its weights."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from kernweave.errors import InputError, ModelError
from kernweave.frontends.sources import locate
from kernweave.generation.template import render
from kernweave.json_fields import Field

_CONTEXT = 32  # the most prompt tokens that are decoded along with the reply's first
_BROKEN = "\ufffd"  # what bytes decode to until their character is whole


def _optional_json(path: Path) -> Field:
    return locate(path).json if path.exists() else Field({}, str(path), ModelError)


def _text_of(path: Path) -> str:
    try:
        return locate(path).read().decode("utf-8-sig")
    except UnicodeDecodeError:
        raise ModelError(f"{path}: not UTF-8 text") from None


@contextmanager
def _blaming(path: Path, failure: str) -> Iterator[None]:
    """The tokenizers library raises plain exceptions, and its panics are not even those."""
    try:
        yield
    except BaseException as error:
        if type(error) is not Exception and type(error).__name__ != "PanicException":
            raise
        raise ModelError(f"{path}: {failure}: {error}") from None


class Text:
    def __init__(self, folder: Path, config: Field) -> None:
        self._folder, self._config, self._path = folder, config, folder / "tokenizer.json"
        self._settings = _optional_json(folder / "tokenizer_config.json")
        self._has_tokenizer = self._path.exists()

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        if not self._has_tokenizer:
            raise ModelError(f"{self._path} is missing, so the prompt has to be token numbers")
        text = _text_of(self._path)
        with _blaming(self._path, "cannot read it as a tokenizer"):
            tokenizer = Tokenizer.from_str(text)
        tokenizer.no_truncation()
        tokenizer.no_padding()
        return tokenizer

    @cached_property
    def _special(self) -> dict[str, str]:
        """Such as `eos_token`, each given as text or as an object that holds it."""
        found = {}
        for file in (_optional_json(self._folder / "special_tokens_map.json"), self._settings):
            for name, token in file.members().items():
                if name.endswith("_token") and isinstance(token.value, str | dict):
                    found[name] = (
                        token["content"] if isinstance(token.value, dict) else token
                    ).text()
        return found

    def _listed_stops(self) -> list[int]:
        files = [_optional_json(self._folder / "generation_config.json"), self._config]
        for file in [*files, self._config.get("text_config", {})]:
            if (given := file.get("eos_token_id")).value is not None:
                listed = given.elements() if isinstance(given.value, list) else [given]
                return [token.integer() for token in listed]
        return []

    @cached_property
    def stop_tokens(self) -> frozenset[int]:
        """A model that was tuned to chat often names the end of its turn only in its tokenizer."""
        name = self._special.get("eos_token") if self._has_tokenizer else None
        own = None if name is None else self._tokenizer.token_to_id(name)
        return frozenset(self._listed_stops() + ([] if own is None else [own]))

    @cached_property
    def _template(self) -> tuple[str, str] | None:
        """Its file and its text."""
        if (path := self._folder / "chat_template.jinja").exists():
            return str(path), _text_of(path)
        for file in (self._settings, _optional_json(self._folder / "chat_template.json")):
            template = file.get("chat_template")
            if isinstance(template.value, list):
                named = {x["name"].text(): x["template"] for x in template.elements()}
                template = named.get("default") or template.fail("none is named 'default'")
            if template.value is not None:
                return file.label, template.text()
        return None

    def _rendered(self, messages: Sequence[Any]) -> str:
        if self._template is None:
            raise InputError(f"{self._folder} has no chat template, so the prompt has to be text")
        if not all(isinstance(x, Mapping) and "role" in x and "content" in x for x in messages):
            raise InputError("each message must be a mapping with a 'role' and a 'content'")
        (label, text), special = self._template, self._special
        try:
            rendered = render(text, special | {"messages": messages, "add_generation_prompt": True})
        except InputError:
            raise
        except Exception as error:  # a template is a program, and can fail in any way
            raise ModelError(f"{label}: the chat template failed: {error}") from None
        if not rendered.strip():
            raise ModelError(f"{label}: the chat template made no text of these messages")
        return rendered

    def encode(self, prompt: str | Sequence[Any], chat: bool) -> list[int]:
        """Text, or messages. With `chat`, text is a user's message if there is a template."""
        if isinstance(prompt, str) and chat and self._template:
            prompt = [{"role": "user", "content": prompt}]
        text = prompt if isinstance(prompt, str) else self._rendered(prompt)
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(f"the prompt is not valid text at character {error.start}") from None
        # A template writes its own special tokens.
        with _blaming(self._path, "it cannot encode the prompt"):
            encoded = self._tokenizer.encode(text, add_special_tokens=isinstance(prompt, str))
        if not encoded.ids:
            raise InputError("the prompt is empty")
        return list(encoded.ids)

    def _decode(self, tokens: Sequence[int]) -> str:
        with _blaming(self._path, "it cannot decode its tokens"):
            return str(self._tokenizer.decode(tokens))

    def _lead_in(self, prompt: Sequence[int]) -> list[int]:
        """The prompt's last tokens, since the reply's spacing depends on them. They start with a
        whole character: SentencePiece gives up on a run of bytes if any of them is stray."""
        for count in range(1, _CONTEXT + 1):
            if self._decode(window := list(prompt[-count:]))[:1] not in ("", _BROKEN):
                break
        return window

    def stream(self, prompt: Sequence[int]) -> Callable[[Sequence[int], bool], str]:
        """A function from more tokens, and whether they are the last, to the text they complete."""
        if not self._has_tokenizer:
            return lambda tokens, last: ""
        decode, window = self._decode, self._lead_in(prompt)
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

        return more
