"""A language model's files, in a folder or on the hub."""

from __future__ import annotations

import json
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from kernweave.contract.signature import cache_dtype_named
from kernweave.frontends.checkpoint import Checkpoint
from kernweave.frontends.decoder.families import read_config
from kernweave.frontends.decoder.ngram_tables import NGramTables, checkpoint_table, gguf_table
from kernweave.frontends.decoder.tensors import Tensors
from kernweave.frontends.decoder.weights import StoredWeights, Weights
from kernweave.frontends.gguf.parts import is_gguf
from kernweave.frontends.sources import Content, Source
from kernweave.ir.builder import Builder
from kernweave.support.errors import ModelError, UnsupportedError

if TYPE_CHECKING:
    from kernweave.frontends.gguf.model import GgufModel

_WEIGHTS = ("model.safetensors", "model.safetensors.index.json")
_WANTED = ["model*.safetensors", *_WEIGHTS, "generation_config.json", "added_tokens.json"]
_WANTED += ["tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "chat_template.*"]
_WANTED += ["additional_chat_templates/tool_use.jinja"]
_BOOKKEEPING = ("transformers_version", "_name_or_path")


class DecoderModel:
    """A language model's config, and its weights, which are opened only when needed."""

    def __init__(self, source: Source) -> None:
        self.label, self._source = source.label, source
        self.gguf: GgufModel | None = None
        if is_gguf(source):
            from kernweave.frontends.gguf import model  # Others need not import the gguf package.

            self.gguf = model.GgufModel(source)
        self.json = self.gguf.config if self.gguf else source.json
        self.config = read_config(self.json)
        options = dict(source.options.parameters)
        self.cache_dtype = cache_dtype_named(options.pop("cache_dtype", "float32"))
        if options or source.options.weights is not None:
            raise UnsupportedError(
                f"{self.label} takes its weights from its files, and no parameter but cache_dtype"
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
                "and a GGUF file has to be named itself"
            )
        checkpoint = Checkpoint(found[0])
        self._source.check_not_replaced()
        return checkpoint

    def weights(self, b: Builder) -> Weights:
        """Returns the weights, which become constants of the builder's graph as they are used."""
        if self.gguf:
            from kernweave.frontends.gguf.weights import GgufWeights

            return GgufWeights(b, self.gguf)
        return StoredWeights(b, self.checkpoint, self.config.quantisation)

    def ngram_tables(self) -> NGramTables | None:
        """Opens the tables whose rows the step takes as inputs, if the model has any."""
        if (ngrams := self.config.ngrams) is None:
            return None
        if self.gguf:
            return NGramTables(ngrams, dict.fromkeys(ngrams.layers, gguf_table(self.gguf)))
        tensors = Tensors(self.checkpoint)
        return NGramTables(ngrams, {x: checkpoint_table(tensors, ngrams, x) for x in ngrams.layers})

    def contents(self) -> list[Content]:
        """Returns everything that decides what the model computes.

        Snapshots identify their model by a digest of this list, so its form must not change.
        """
        if self.gguf:
            return [self.cache_dtype.name.encode(), *self.gguf.files]
        options = self._source.json.value.items()
        config = {name: value for name, value in options if name not in _BOOKKEEPING}
        text = json.dumps([config, self.cache_dtype.name], sort_keys=True)
        return [text.encode(), *self.checkpoint.contents()]
