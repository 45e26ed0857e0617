"""A compiled language model."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from kernweave.backend.emit import Progress
from kernweave.driver.compiling import compile_file
from kernweave.driver.options import CompileOptions
from kernweave.driver.pipeline import check_language_target
from kernweave.frontends.decoder.file import DecoderFile, HeadFile
from kernweave.frontends.decoder.locating import locate_config
from kernweave.generation.engine import Engine
from kernweave.generation.generation import Generation
from kernweave.generation.messages import check_no_variables
from kernweave.generation.model_text import text_of
from kernweave.generation.sampling import Sampler
from kernweave.generation.snapshot_file import Identity
from kernweave.generation.speculation.draft import DraftModel, check_vocabulary
from kernweave.generation.speculation.head import MultiTokenHead
from kernweave.generation.speculation.policy import Policy
from kernweave.generation.state import DecoderState
from kernweave.generation.text_samples import with_texts
from kernweave.passes.precision.request import Precision
from kernweave.runtime.single_call import SingleCallModel
from kernweave.runtime.store import kept_together
from kernweave.runtime.targets import runnable_target
from kernweave.support.errors import (
    InputError,
    ModelError,
    UnsupportedError,
    memory_to,
    memory_to_compile,
    whole_number,
)
from kernweave.support.printable import printable


def _opened(model: Any, precision: str | None, cache_dtype: Any) -> DecoderFile:
    return DecoderFile(
        locate_config(model).completed(None, {"cache_dtype": cache_dtype}, precision)
    )


def _engine_of(
    file: DecoderFile, options: CompileOptions, chunk: int, progress: Progress | None
) -> Engine:
    checkpoint = file.model
    # The digest is taken now, since the files may change later.
    identity = Identity(options.precision.name, checkpoint.cache_dtype.name, file.digest)
    tables = file.model.ngram_tables()
    compiled = compile_file(file, options, progress)
    assert isinstance(compiled, SingleCallModel)
    return Engine(compiled, checkpoint.config, chunk, identity, tables)


def _head_of(
    file: DecoderFile, engine: Engine, options: CompileOptions, progress: Progress | None
) -> Engine | None:
    """Compiles the checkpoint's multi-token head. The model works without it, so it may fail."""
    try:
        compiled = compile_file(HeadFile(file), options, progress)
    except (ModelError, UnsupportedError) as error:
        message = "the multi-token head is not used: %s"
        logging.getLogger("kernweave").warning(message, printable(str(error)))
        return None
    assert isinstance(compiled, SingleCallModel)
    return replace(engine, model=compiled, ngram_tables=None)


class Decoder:
    """A language model that is compiled for text generation.

    One compile serves prompts and contexts of any length, and is cached. Threads may share a
    decoder, each with its own state.

    Args:
        model: A GGUF file, a folder with `config.json`, safetensors files and for text
            `tokenizer.json`, or a name on the Hugging Face Hub: `owner/model`,
            `owner/model@revision`, `owner/model:Q4_K_M` or `hf://owner/model/file.gguf`.
        precision: The format to store the weights in, as for `kernweave.compile`.
        samples: Texts like those that the model will read, which guide the rounding of `"int8"` or
            `"int4"`. Each may also be a list of chat messages or of token numbers.
        cache_dtype: The type of the KV cache: `"float32"`, `"float16"`, `"bfloat16"` or `"int8"`.
        threads: How many threads share a step. The default is the number of physical cores that
            this process may use.
        target: The CPU to compile for, as for `kernweave.compile`.
        chunk: The most prompt tokens that one step of prefill reads.
        draft: A smaller model with the same vocabulary, given as `model` is. It guesses tokens
            for speculation, so it changes the speed but no reply. Without a draft, a checkpoint's
            own multi-token head does that, if it has one.
        draft_precision: The format to store the draft's weights in. The default is `"int4"`,
            but a GGUF file or a quantised checkpoint is read as it is stored.
        progress: A function that is called during the compile with the name of the stage, the
            number of its parts that are done, and their total.

    Raises:
        KernweaveError: The model cannot be read or is not supported, the draft's vocabulary
            differs, an option is invalid, or memory ran out.
    """

    @memory_to_compile
    @kept_together()
    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        precision: str | None = None,
        samples: Any = None,
        cache_dtype: Any = "float32",
        threads: int | None = None,
        target: str = "cpu",
        chunk: int = 512,
        draft: str | os.PathLike[str] | None = None,
        draft_precision: str | None = None,
        progress: Callable[[str, int, int], None] | None = None,
    ) -> None:
        weight_format, chunk = Precision.of(precision), whole_number("chunk", chunk, 1)
        options = CompileOptions(threads=threads, target=target, precision=weight_format)
        check_language_target(target)  # before any download
        runnable_target(target)
        if draft is None and draft_precision is not None:
            raise InputError("draft_precision needs a draft")
        draft_options = replace(options, precision=Precision.of(draft_precision))
        file, self._draft = _opened(model, precision, cache_dtype), None
        self._text = text_of(file.model)
        guided = with_texts(weight_format, samples, self._text, file.model.config.vocabulary)
        options = replace(options, precision=guided)
        if draft is not None:
            draft_file = _opened(draft, draft_precision, cache_dtype)
            small = draft_file.model
            check_vocabulary(small, file.model, self._text)
            if not (draft_precision or small.gguf or small.config.quantisation):
                draft_options = replace(options, precision=Precision.of("int4"))
            self._draft = _engine_of(draft_file, draft_options, chunk, progress)
        self._engine = _engine_of(file, options, chunk, progress)
        uses_head = draft is None and file.has_head
        self._head = _head_of(file, self._engine, options, progress) if uses_head else None
        self._policy = Policy()

    @memory_to("start a sequence")
    def start(self, snapshot: str | os.PathLike[str] | None = None) -> DecoderState:
        """Start a sequence, to feed tokens to or to pass to `generate`.

        Args:
            snapshot: A file that `DecoderState.save` wrote. Without it, the sequence is empty.

        Raises:
            KernweaveError: The snapshot is unreadable or damaged, or was made with other weights,
                another config, another precision or another cache type.
        """
        state = DecoderState(self._engine)
        self._follow(state)
        if snapshot is not None:
            state._restore(snapshot)
        return state

    def _follow(self, state: DecoderState) -> None:
        """Gives a new state, or a copy of one, its drafter."""
        if self._draft:
            state._drafter = DraftModel(self._draft, self._engine.config.vocabulary)
        elif self._head:
            state._drafter = head = MultiTokenHead(self._head)
            state._observe = head.observe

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
        **template_variables: Any,
    ) -> Generation:
        """Read a prompt, and return the reply as a stream that generates text as you read it.

        Args:
            prompt: Text, a list of chat messages with `role` and `content`, or token numbers.
            max_tokens: The most tokens to generate. A reply also ends at a stop token, or when
                the model's context is full.
            temperature: The sampling temperature. At 0 the likeliest token is always taken.
            top_k: Sample only among this many of the likeliest tokens.
            top_p: Sample only among the likeliest tokens whose probabilities add up to this.
            seed: The seed for sampling. Without it, each sampled reply differs.
            chat: Whether text is a user's message for the model's chat template. If this is
                false, or the model has no template, the text is continued as it is.
            speculate: Whether to guess several tokens and check them in one step, for as long as
                that saves time.
            state: A sequence from this decoder's `start`. The tokens that it shares with the
                start of the prompt are not read again. The reply then extends it.
            **template_variables: What the chat template takes beside the messages, such as
                `tools` or `enable_thinking`.

        Raises:
            KernweaveError: An argument is invalid, the prompt is longer than the model's
                context, or memory ran out.
        """
        sample = Sampler(temperature, top_k, top_p, seed)
        limit = whole_number("max_tokens", max_tokens)
        state = self.start() if state is None else state
        if not isinstance(state, DecoderState) or state._engine is not self._engine:
            raise InputError("the state must come from this decoder's start()")
        is_messages = isinstance(prompt, Sequence) and any(isinstance(x, Mapping) for x in prompt)
        tokens: Sequence[Any] = prompt
        if is_messages or isinstance(prompt, str):
            tokens = self._text.encode(prompt, chat, template_variables)
        else:
            check_no_variables(template_variables)
        if state._drafter is None:
            self._follow(state)
        policy = self._policy if speculate else None
        return Generation(state, tokens, self._text, sample, limit, policy)
