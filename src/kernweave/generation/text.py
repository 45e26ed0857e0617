"""A model's tokenizer, chat template and stop tokens, from the files beside its weights."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kernweave.generation.chat import Chat
from kernweave.generation.formats.dialect import Dialect
from kernweave.generation.messages import check_no_variables, checked_text
from kernweave.generation.model_sampling import sampling_in_config
from kernweave.generation.sampling import Sampling
from kernweave.generation.text_files import TOOL_TEMPLATE, TextFiles
from kernweave.generation.text_stream import TextStream, decoded, text_stream
from kernweave.generation.token_bytes import all_token_bytes
from kernweave.generation.tokenizer import ModelTokenizer
from kernweave.support.errors import InputError
from kernweave.support.json_fields import Field

if TYPE_CHECKING:
    from kernweave.generation.formats.constraint import Grammars


class Text:
    """Converts between a model's text and its tokens.

    The files are read when this is made, and parsed when they are first needed.
    """

    def __init__(self, folder: Path, config: Field) -> None:
        self._files, self._config, self._label = TextFiles(folder), config, str(folder)
        self._has_tokenizer = "tokenizer.json" in self._files

    def __getstate__(self) -> dict[str, Any]:
        """llguidance's objects cannot be pickled, and are built again when they are needed."""
        return {name: value for name, value in vars(self).items() if name != "grammars"}

    @cached_property
    def _tokenizer(self) -> ModelTokenizer:
        return ModelTokenizer(self._files, self._config)

    def token_names(self) -> dict[int, str]:
        """Returns the tokenizer's name for each token, or nothing if there is no tokenizer."""
        names = self._tokenizer.backend.get_vocab() if self._has_tokenizer else {}
        return {number: name for name, number in names.items()}

    @cached_property
    def _token_bytes(self) -> list[bytes]:
        return all_token_bytes(self._tokenizer) if self._has_tokenizer else []

    def token_bytes(self, token: int) -> bytes:
        """Returns the bytes that a token spells, or none if the tokenizer has no such token."""
        return self._token_bytes[token] if 0 <= token < len(self._token_bytes) else b""

    @property
    def special_tokens(self) -> dict[int, str]:
        return self._tokenizer.special_tokens if self._has_tokenizer else {}

    @cached_property
    def sampling(self) -> Sampling:
        """The model's own defaults for sampling."""
        return sampling_in_config(self._files.json("generation_config.json"))

    def _listed_stops(self) -> list[int]:
        files = [self._files.json("generation_config.json"), self._config]
        for file in [*files, self._config.get("text_config", {})]:
            if (given := file.get("eos_token_id")).value is not None:
                listed = given.elements() if isinstance(given.value, list) else [given]
                return [token.integer() for token in listed]
        return []

    @cached_property
    def stop_tokens(self) -> frozenset[int]:
        """The tokens that end a reply: those that the configs list, and the tokenizer's own.

        A model that was tuned to chat often names the end of its turn only in its tokenizer.
        """
        name = self._tokenizer.named.get("eos_token") if self._has_tokenizer else None
        end = None if name is None else self._tokenizer.backend.token_to_id(name)
        return frozenset(self._listed_stops() + ([] if end is None else [end]))

    def _template(self, has_tools: bool) -> tuple[str, str] | None:
        """Returns the name of the chat template's file and the template, if there is one."""
        for name in [TOOL_TEMPLATE] * has_tools + ["chat_template.jinja"]:
            if name in self._files:
                return self._files.label(name), self._files.text(name)
        for file in map(self._files.json, ("tokenizer_config.json", "chat_template.json")):
            template = file.get("chat_template")
            if isinstance(template.value, list | dict):
                named = (
                    {x["name"].text(): x["template"] for x in template.elements()}
                    if isinstance(template.value, list)
                    else template.members()
                )
                chosen = named.get("tool_use") if has_tools else None
                template = (
                    chosen or named.get("default") or template.fail("none is named 'default'")
                )
            if template.value is not None:
                return file.label, template.text()
        return None

    def _make_chat(self, has_tools: bool) -> Chat | None:
        if (template := self._template(has_tools)) is None:
            return None
        listed = self._files.json("tokenizer_config.json").get("chat_control_tokens", [])
        return Chat(*template, self._tokenizer, [token.text() for token in listed.elements()])

    @cached_property
    def _chat(self) -> Chat | None:
        return self._make_chat(False)

    @cached_property
    def _tool_chat(self) -> Chat | None:
        """A model may have a second template, named `tool_use`, for conversations with tools."""
        return self._make_chat(True)

    @property
    def has_template(self) -> bool:
        return self._has_tokenizer and self._chat is not None

    def _needed(self, chat: Chat | None) -> Chat:
        if chat is None:
            raise InputError(f"{self._label} has no chat template, so the prompt has to be text")
        return chat

    @cached_property
    def _dialects(self) -> dict[str, Dialect]:
        return {}

    def dialect(self, has_tools: bool) -> Dialect:
        """Returns the formats of the chat template, and what it can write."""
        chat = self._needed(self._tool_chat if has_tools else self._chat)
        if chat.template not in self._dialects:
            self._dialects[chat.template] = Dialect(chat, self._tokenizer, self.stop_tokens)
        return self._dialects[chat.template]

    @cached_property
    def grammars(self) -> Grammars:
        from kernweave.generation.formats.constraint import Grammars  # It imports llguidance.

        return Grammars(self._tokenizer, self._token_bytes, self.stop_tokens)

    def encode(
        self, prompt: str | Sequence[Any], chat: bool, variables: Mapping[str, Any] | None = None
    ) -> list[int]:
        """Encodes text or messages. With `chat` and a template, text is a user's message.

        `variables` go to the template, beside the messages.
        """
        variables = variables or {}
        template = None
        if chat or not isinstance(prompt, str):
            template = self._chat if variables.get("tools") is None else self._tool_chat
        if not isinstance(prompt, str):
            tokens = self._needed(template).encode(prompt, variables)
        elif template:
            content = checked_text(prompt, "the prompt")
            tokens = template.encode([{"role": "user", "content": content}], variables)
        else:
            check_no_variables(variables)
            tokens = self._tokenizer.encode(checked_text(prompt, "the prompt"))
        if not tokens:
            raise InputError("the prompt is empty")
        return tokens

    def decode(self, tokens: Sequence[int], shows_special: bool) -> str:
        return decoded(self._tokenizer, tokens, shows_special)

    def stream(self, prompt: Sequence[int], is_exact: bool = False) -> TextStream:
        """Returns the stream of the reply's text, which stays empty if there is no tokenizer."""
        if not self._has_tokenizer:
            return lambda tokens, is_last: ""
        return text_stream(self._tokenizer, prompt, is_exact)
