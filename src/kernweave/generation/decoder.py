"""A compiled language model."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from kernweave.driver.pipeline import check_language_target, compile_file
from kernweave.frontends.decoder.model import locate_config
from kernweave.frontends.formats import open_decoder
from kernweave.generation.generation import Generation
from kernweave.generation.sampling import Sampler
from kernweave.generation.snapshot_file import Identity
from kernweave.generation.state import DecoderState, Engine
from kernweave.generation.text import Text
from kernweave.passes.precision.rounding import Precision
from kernweave.runtime.store import content_digest
from kernweave.runtime.targets import runnable_target
from kernweave.support.errors import InputError, UnsupportedError, memory_to, whole_number


class Decoder:
    """Compiles a language model once, for prompts of any length. Threads may share it.

    `model` is a folder with config.json and safetensors, or a hub name. `precision` narrows the
    weights, and `cache_dtype` the cache. Prompts are read `chunk` tokens at a time. `progress` is
    told each stage of the compile, with the parts done and their total.
    """

    @memory_to("compile the model", UnsupportedError)
    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        precision: str | None = None,
        cache_dtype: Any = "float32",
        threads: int | None = None,
        target: str = "cpu",
        chunk: int = 512,
        progress: Callable[[str, int, int], None] | None = None,
    ) -> None:
        narrowed, chunk = Precision.of(precision), whole_number("chunk", chunk, 1)
        check_language_target(target)  # before any download
        runnable_target(target)
        source = locate_config(model).completed(None, {"cache_dtype": cache_dtype}, precision)
        file = open_decoder(source)
        found = file.decoder
        assert found is not None
        self._text = Text(found.folder, source.json)
        # Taken now, since the files may change later. The compile's key reuses it.
        digest = content_digest(found.contents())
        identity = Identity(narrowed.name, found.cache_dtype.name, digest)
        file = replace(file, contents=lambda: [digest.encode()])
        compiled = compile_file(file, None, threads, target, progress, None, narrowed)
        self._engine = Engine(compiled, found.config, found.cache_dtype, chunk, identity)

    @memory_to("start a sequence")
    def start(self, snapshot: str | os.PathLike[str] | None = None) -> DecoderState:
        """An empty sequence, or the one in a snapshot file that this model made."""
        state = DecoderState(self._engine)
        if snapshot is not None:
            state._restore(snapshot)
        return state

    @memory_to("read the prompt")
    def generate(
        self,
        prompt: str | Sequence[Mapping[str, Any]] | Sequence[int],
        *,
        max_tokens: int = 256,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float = 1.0,
        seed: int | None = None,
        chat: bool = True,
        speculate: bool = True,
        state: DecoderState | None = None,
    ) -> Generation:
        """Read a prompt of text, chat messages or token numbers, and return the reply's stream.

        Text is a user's message, unless `chat` is false or the model has no chat template. A
        temperature of 0 is greedy. What `state` shares with the prompt's start is not read again.
        """
        sample = Sampler(temperature, top_k, top_p, seed)
        limit = whole_number("max_tokens", max_tokens)
        state = self.start() if state is None else state
        if not isinstance(state, DecoderState) or state._engine is not self._engine:
            raise InputError("the state must come from this decoder's start()")
        is_messages = isinstance(prompt, Sequence) and any(isinstance(x, Mapping) for x in prompt)
        tokens = (
            self._text.encode(prompt, chat) if is_messages or isinstance(prompt, str) else prompt
        )
        return Generation(state, tokens, self._text, sample, limit, speculate)
