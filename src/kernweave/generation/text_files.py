"""Reads the files of a model's tokenizer, chat template and generation settings."""

from __future__ import annotations

import os
from pathlib import Path

from kernweave.frontends.sources import locate
from kernweave.support.errors import ModelError
from kernweave.support.json_fields import Field, parse_json

TOOL_TEMPLATE = "additional_chat_templates/tool_use.jinja"
_NAMES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    TOOL_TEMPLATE,
    "generation_config.json",
)


class TextFiles:
    """Reads every file at once, so that replacing or deleting one changes no live model.

    A file that cannot be read is reported only when it is used: feeding token numbers needs none.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._contents: dict[str, bytes] = {}
        self._failures: dict[str, str] = {}
        self._parsed: dict[str, Field] = {}
        for name in _NAMES:
            if os.path.lexists(folder / name):
                try:
                    self._contents[name] = locate(folder / name).read()
                except ModelError as error:
                    self._failures[name] = str(error)

    def __contains__(self, name: str) -> bool:
        return name in self._contents or name in self._failures

    def label(self, name: str) -> str:
        return str(self.folder / name)

    def _bytes(self, name: str) -> bytes:
        if name in self._failures:
            raise ModelError(self._failures[name])
        return self._contents[name]

    def text(self, name: str) -> str:
        try:
            return self._bytes(name).decode("utf-8-sig")
        except UnicodeDecodeError:
            raise ModelError(f"{self.label(name)}: not UTF-8 text") from None

    def json(self, name: str) -> Field:
        """Parses a file. One that is absent counts as an empty object."""
        if name not in self._parsed:
            content = self._bytes(name) if name in self else b"{}"
            self._parsed[name] = parse_json(content, self.label(name), ModelError)
        return self._parsed[name]
