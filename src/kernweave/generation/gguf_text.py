"""A model's tokenizer, chat template and stop tokens, from the metadata of its GGUF file."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from kernweave.generation.text import Text
from kernweave.support.errors import ModelError
from kernweave.support.json_fields import Field


class GgufText(Text):
    def __init__(self, keys: Field) -> None:
        self._keys, self._has_tokenizer = keys, False

    def _listed_stops(self) -> list[int]:
        stop = self._keys.get("tokenizer.ggml.eos_token_id")
        return [] if stop.value is None else [stop.integer()]

    def encode(self, prompt: str | Sequence[Any], chat: bool) -> list[int]:
        raise ModelError(f"{self._keys.label}: the prompt has to be token numbers")
