"""A model's tokenizer, chat template and stop tokens, from the metadata of its GGUF file."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from gguf import Keys

from kernweave.generation.chat import Chat
from kernweave.generation.gguf_tokenizer import GgufTokenizer
from kernweave.generation.model_sampling import sampling_in_gguf
from kernweave.generation.sampling import Sampling
from kernweave.generation.text import Text
from kernweave.support.errors import ModelError
from kernweave.support.json_fields import Field


class _Chat(Chat):
    """As in llama.cpp, a file that asks for a BOS token gets it even if its template lacks one."""

    def __init__(self, label: str, template: str, tokenizer: GgufTokenizer) -> None:
        super().__init__(label, template, tokenizer, [])
        self._opening = tokenizer.opening

    def encode(self, given: Sequence[Any], variables: Mapping[str, Any]) -> list[int]:
        tokens = super().encode(given, variables)
        return tokens if tokens[:1] == self._opening else self._opening + tokens


class GgufText(Text):
    def __init__(self, keys: Field) -> None:
        self._keys, self._label = keys, keys.label
        self._has_tokenizer = keys.get(Keys.Tokenizer.MODEL).value not in (None, "none", "no_vocab")

    @cached_property
    def _tokenizer(self) -> GgufTokenizer:
        if not self._has_tokenizer:
            raise ModelError(
                f"{self._label} has no tokenizer, so the prompt has to be token numbers"
            )
        return GgufTokenizer(self._keys)

    @cached_property
    def sampling(self) -> Sampling:
        return sampling_in_gguf(self._keys)

    @cached_property
    def stop_tokens(self) -> frozenset[int]:
        if self._has_tokenizer:
            return self._tokenizer.stops
        stop = self._keys.get(Keys.Tokenizer.EOS_ID)
        return frozenset([] if stop.value is None else [stop.integer()])

    @cached_property
    def _chat(self) -> Chat | None:
        template = self._keys.get(Keys.Tokenizer.CHAT_TEMPLATE, "").text()
        return _Chat(self._label, template, self._tokenizer) if template else None
