"""Chooses where a model's tokenizer, chat template and stop tokens come from."""

from __future__ import annotations

from kernweave.frontends.decoder.model import DecoderModel
from kernweave.generation.text import Text


def text_of(model: DecoderModel) -> Text:
    if model.gguf:
        from kernweave.generation.gguf_text import GgufText  # It imports the gguf package.

        return GgufText(model.gguf.keys)
    return Text(model.folder, model.json)
