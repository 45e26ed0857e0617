"""A model's tokenizer, chat template and stop tokens, from the metadata of its GGUF file."""

from __future__ import annotations

from functools import cached_property

from gguf import Keys

from kernweave.generation.chat import Chat
from kernweave.generation.gguf_tokenizer import GgufTokenizer
from kernweave.generation.model_sampling import sampling_in_gguf
from kernweave.generation.sampling import Sampling
from kernweave.generation.text import Text
from kernweave.support.errors import ModelError
from kernweave.support.json_fields import Field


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

    def _make_chat(self, has_tools: bool) -> Chat | None:
        """As in llama.cpp, a file that asks for a BOS token gets it whatever its template says."""
        key = Keys.Tokenizer.CHAT_TEMPLATE
        for_tools = self._keys.get(f"{key}.tool_use", "").text() if has_tools else ""
        if not (template := for_tools or self._keys.get(key, "").text()):
            return None
        return Chat(self._label, template, self._tokenizer, [], self._tokenizer.opening)
