"""A language model's files, in a folder or on the hub."""

from __future__ import annotations

import json
import os
from functools import cached_property
from pathlib import Path
from typing import Any

from kernweave.contract.signature import cache_dtype_named
from kernweave.frontends.checkpoint import Checkpoint
from kernweave.frontends.decoder.families import read_config
from kernweave.frontends.hub import HUB, parse_address
from kernweave.frontends.sources import Content, Source, locate
from kernweave.support.errors import ModelError, UnsupportedError

CONFIG = "config.json"
_WEIGHTS = ("model.safetensors", "model.safetensors.index.json")
_WANTED = ["model*.safetensors", *_WEIGHTS, "generation_config.json", "added_tokens.json"]
_WANTED += ["tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "chat_template.*"]
_BOOKKEEPING = ("transformers_version", "_name_or_path")


def locate_config(model: Any) -> Source:
    """Finds the config.json of a local folder or, failing that, of a hub repository."""
    if not isinstance(model, str | os.PathLike):
        raise ModelError(f"a language model is a folder or a hub name, not {type(model).__name__}")
    name = os.fsdecode(model)
    if os.path.isdir(name):
        return locate(Path(name, CONFIG))
    if os.path.isfile(name) and Path(name).name == CONFIG:
        return locate(name)
    unknown = ModelError(f"{name}: not a folder with a {CONFIG}, nor a hub name like owner/model")
    if not isinstance(model, str) or os.path.exists(name):
        raise unknown
    try:
        uri = parse_address(HUB + name.removeprefix(HUB))
    except ModelError:
        raise unknown from None
    if uri.path not in ("", CONFIG):
        raise unknown
    repository = name.removeprefix(HUB).removesuffix(f"/{CONFIG}").rstrip("/")
    try:
        return locate(f"{HUB}{repository}/{CONFIG}")
    except ModelError as error:
        raise ModelError(f"{name} is no folder here, and on the hub: {error}") from None


class DecoderModel:
    """A language model's config, and its weights, which are opened only when needed."""

    def __init__(self, source: Source) -> None:
        self.label, self.config, self._source = source.label, read_config(source.json), source
        options = dict(source.options.parameters)
        self.cache_dtype = cache_dtype_named(options.pop("cache_dtype", "float32"))
        if options or source.options.weights is not None:
            raise UnsupportedError(
                f"{self.label} takes its weights from its folder, and no parameter but cache_dtype"
            )

    @cached_property
    def folder(self) -> Path:
        """The model's folder. It is downloaded only now, so a refusal costs only the config."""
        source = self._source
        if not isinstance(source.content, Path):
            raise ModelError("a language model's weights lie beside its config; pass the path")
        return source.hub.folder_with(_WANTED) if source.hub else source.content.parent

    @cached_property
    def checkpoint(self) -> Checkpoint:
        """The weights. The usual names win, as adapters and other copies may lie beside them."""
        found = [path for name in _WEIGHTS if (path := self.folder / name).exists()]
        if not found and len(found := [*self.folder.glob("*.safetensors")]) != 1:
            raise ModelError(
                f"{self.label}: neither {' nor '.join(_WEIGHTS)} lies beside it, "
                "and weights are read in no other format"
            )
        checkpoint = Checkpoint(found[0])
        self._source.check_not_replaced()
        return checkpoint

    def contents(self) -> list[Content]:
        """Returns everything that decides what the model computes.

        Snapshots identify their model by a digest of this list, so its form must not change.
        """
        options = self._source.json.value.items()
        config = {name: value for name, value in options if name not in _BOOKKEEPING}
        text = json.dumps([config, self.cache_dtype.name], sort_keys=True)
        return [text.encode(), *self.checkpoint.contents()]
