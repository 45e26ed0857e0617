"""A compiled language model."""

from __future__ import annotations

import logging
import os
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence, Set, Sized
from dataclasses import fields, replace
from typing import Any

import numpy as np

from kernweave.backend.emit import Progress
from kernweave.driver.compiling import compile_file
from kernweave.driver.options import CompileOptions
from kernweave.driver.pipeline import check_language_target
from kernweave.frontends.decoder.file import DecoderFile, HeadFile
from kernweave.frontends.decoder.locating import locate_config
from kernweave.generation.batching.budget import Budget
from kernweave.generation.batching.disk_cache import DiskCache
from kernweave.generation.batching.prefix_cache import MOST_SEQUENCES
from kernweave.generation.batching.roster import Roster
from kernweave.generation.batching.scheduler import Scheduler
from kernweave.generation.engine import Engine
from kernweave.generation.generation import Completion, Generation
from kernweave.generation.messages import check_no_variables
from kernweave.generation.model_text import text_of
from kernweave.generation.reply import Request
from kernweave.generation.sampling import Sampling
from kernweave.generation.snapshot_file import Identity
from kernweave.generation.speculation.draft import DraftModel, check_vocabulary
from kernweave.generation.speculation.head import MultiTokenHead
from kernweave.generation.speculation.policy import Policy
from kernweave.generation.speculation.source import Drafter
from kernweave.generation.state import DecoderState
from kernweave.generation.text_samples import with_texts
from kernweave.passes.precision.request import Precision
from kernweave.runtime.single_call import SingleCallModel
from kernweave.runtime.store import kept_together
from kernweave.runtime.targets import runnable_target
from kernweave.support.errors import (
    InputError,
    KernweaveError,
    ModelError,
    UnsupportedError,
    memory_to,
    memory_to_compile,
    whole_number,
)
from kernweave.support.printable import printable


def _is_text(prompt: Any) -> bool:
    """Tells text and chat messages from token numbers."""
    is_list = isinstance(prompt, Sequence)
    return isinstance(prompt, str) or (is_list and any(isinstance(x, Mapping) for x in prompt))


def _check_kind(prompt: Any) -> None:
    """Names what is often given by mistake in place of token numbers."""
    is_list = isinstance(prompt, list | tuple)
    if is_list and prompt and isinstance(prompt[0], str | list):
        raise InputError("the prompt is a list of prompts, which only generate_many takes")
    if not (is_list or isinstance(prompt, range) or hasattr(prompt, "tolist")):
        raise InputError(
            "a prompt is text, a list of chat messages or one or more token numbers, "
            f"not {type(prompt).__name__}"
        )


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

    def _new_drafter(self) -> Drafter | None:
        if self._draft:
            return DraftModel(self._draft, self._engine.config.vocabulary)
        return MultiTokenHead(self._head) if self._head else None

    def _follow(self, state: DecoderState) -> None:
        """Gives a new state, or a copy of one, its drafter."""
        state._drafter = drafter = self._new_drafter()
        if isinstance(drafter, MultiTokenHead):
            state._observe = drafter.observe

    def _scheduler(
        self,
        *,
        most_running: int = 16,
        most_cached: int = MOST_SEQUENCES,
        context: int | None = None,
        memory: int | None = None,
        disk: str | os.PathLike[str] | None = None,
        disk_bytes: int = 16 << 30,
        speculate: bool = True,
    ) -> Scheduler:
        """Returns a new scheduler, with a budget of `memory` bytes and a cache folder `disk`."""
        engine, budget = self._engine, Budget(self._engine, memory)
        context = budget.longest(context)
        on_disk = None if disk is None else DiskCache(engine, disk, disk_bytes)
        return Scheduler(
            engine,
            self._text,
            Roster(engine, budget, on_disk, most_running, most_cached),
            context=context,
            policy=self._policy if speculate else None,
            new_drafter=self._new_drafter,
        )

    def encode(
        self, prompt: str | Sequence[Mapping[str, Any]], *, chat: bool = False, **variables: Any
    ) -> list[int]:
        """Return the token numbers of a text, or of the prompt for some chat messages.

        Args:
            prompt: Text, or a list of chat messages. As in transformers, text gets any special
                tokens that the tokenizer puts around it, and control tokens in it count as such.
            chat: Whether text is a user's message for the model's chat template.
            **variables: What the chat template takes beside the messages.

        Raises:
            KernweaveError: The model has no tokenizer or template, or the prompt is invalid.
        """
        if not _is_text(prompt):
            raise InputError("only text or a list of chat messages can be encoded")
        return self._text.encode(prompt, chat, variables) if prompt or chat or variables else []

    def decode(self, tokens: Sequence[int] | int, *, special_tokens: bool = False) -> str:
        """Return the text of some token numbers.

        Args:
            tokens: The token numbers, or a single one.
            special_tokens: Whether special tokens are written out, or left out as in a reply.

        Raises:
            KernweaveError: The model has no tokenizer, or a token is not in the vocabulary.
        """
        given = tokens.tolist() if hasattr(tokens, "tolist") else tokens
        if isinstance(given, Sized) and not len(given):
            return ""
        numbers = self._engine.checked([given] if isinstance(given, int) else given, 0, sys.maxsize)
        return self._text.decode(numbers, special_tokens)

    def _tokens(self, prompt: Any, chat: bool, variables: Mapping[str, Any]) -> Any:
        """Returns a prompt's token numbers, which the engine has yet to check."""
        if _is_text(prompt):
            return self._text.encode(prompt, chat, variables)
        _check_kind(prompt)
        check_no_variables(variables)
        return prompt

    @memory_to("read the prompt")
    def generate(
        self,
        prompt: str | Sequence[Mapping[str, Any]] | Sequence[int],
        *,
        max_tokens: int | None = 256,
        stop: str | Sequence[str] | None = None,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float = 1.0,
        min_p: float = 0.0,
        repetition_penalty: float = 1.0,
        presence_penalty: float = 0.0,
        frequency_penalty: float = 0.0,
        logit_bias: Mapping[int, float] | None = None,
        seed: int | None = None,
        chat: bool = True,
        speculate: bool = True,
        state: DecoderState | None = None,
        **template_variables: Any,
    ) -> Generation:
        """Read a prompt, and return the reply as a stream that generates text as you read it.

        Args:
            prompt: Text, a list of chat messages with `role` and `content`, or token numbers.
            max_tokens: The most tokens to generate, or `None` or -1 for no limit. A reply also
                ends at a stop token, or when the model's context is full.
            stop: A string or several. The reply ends before the first that occurs in it.
            temperature: The sampling temperature. At 0 the likeliest token is always taken.
            top_k: Sample only among this many of the likeliest tokens. 0 or -1 means all.
            top_p: Sample only among the likeliest tokens whose probabilities add up to this.
            min_p: Sample only among tokens with at least this share of the best one's probability.
            repetition_penalty: Divides the positive logits, and multiplies the negative ones, of
                the tokens that are in the prompt or the reply so far.
            presence_penalty: Is subtracted from the logit of each token that the reply has had.
            frequency_penalty: Is subtracted once for each time that the reply has had the token.
            logit_bias: Maps token numbers to what is added to their logits. Minus infinity
                forbids a token.
            seed: The seed for sampling. Without it, or with -1, each sampled reply differs.
            chat: Whether text is a user's message for the model's chat template. If this is
                false, or the model has no template, the text is continued as it is.
            speculate: Whether to guess several tokens and check them in one step, for as long as
                that saves time.
            state: A sequence from this decoder's `start`. The tokens that it shares with the
                start of the prompt are not read again. The reply then extends it.
            **template_variables: What the chat template takes beside the messages, such as
                `tools` or `enable_thinking`. With `continue_final_message=True`, the reply
                continues the last message.

        Raises:
            KernweaveError: An argument is invalid, the prompt is longer than the model's
                context, or memory ran out.
        """
        penalties = repetition_penalty, presence_penalty, frequency_penalty
        sampling = Sampling(temperature, top_k, top_p, min_p, *penalties, logit_bias, seed)
        state = self.start() if state is None else state
        if not isinstance(state, DecoderState) or state._engine is not self._engine:
            raise InputError("the state must come from this decoder's start()")
        tokens = self._engine.checked(self._tokens(prompt, chat, template_variables), 0)
        request = Request(tokens, sampling, max_tokens, stop)
        if state._drafter is None:
            self._follow(state)
        return Generation(state, request, self._text, self._policy if speculate else None)

    @memory_to("generate the replies")
    def generate_many(
        self,
        prompts: Iterable[str | Sequence[Mapping[str, Any]] | Sequence[int]],
        *,
        batch_size: int = 16,
        max_tokens: int | None = 256,
        stop: str | Sequence[str] | None = None,
        chat: bool = True,
        speculate: bool = True,
        **options: Any,
    ) -> list[Completion]:
        """Generate a reply to each of many prompts, several in each step of the model.

        Each reply is the one that `generate` gives with the same options. What the prompts have in
        common at their start is computed once.

        Args:
            prompts: The prompts, each as for `generate`.
            batch_size: The most replies that are under way at a time.
            max_tokens: As for `generate`.
            stop: As for `generate`.
            chat: As for `generate`.
            speculate: As for `generate`. It applies while only one reply is under way.
            **options: The sampling options and template variables of `generate`. `seed` may also
                be a list, with a seed for each prompt. With one seed, equal prompts get equal
                replies.

        Returns:
            The replies, in the order of the prompts.

        Raises:
            KernweaveError: An argument or a prompt is invalid, or memory ran out. All prompts are
                checked before the first is read, and the error gives the prompt's index.
        """
        if isinstance(prompts, str | Mapping | Set) or not isinstance(prompts, Iterable):
            raise InputError("prompts must be a list of prompts; `generate` takes a single one")
        prompts, seeds = list(prompts), options.pop("seed", None)
        seeds = (
            seeds
            if isinstance(seeds, list | tuple | range | np.ndarray)
            else [seeds] * len(prompts)
        )
        if len(seeds) != len(prompts):
            raise InputError(f"there are {len(seeds)} seeds for {len(prompts)} prompts")
        names = [field.name for field in fields(Sampling) if field.name in options]
        sampling = Sampling(**{name: options.pop(name) for name in names})
        common = Request([], sampling, max_tokens, stop)
        batch_size = whole_number("batch_size", batch_size, 1)
        scheduler = self._scheduler(
            most_running=batch_size, most_cached=batch_size, speculate=speculate
        )
        replies = {}
        for number, (prompt, seed) in enumerate(zip(prompts, seeds, strict=True)):
            try:
                tokens, own = self._tokens(prompt, chat, options), replace(sampling, seed=seed)
                replies[scheduler.prepare(replace(common, prompt=tokens, sampling=own))] = number
            except KernweaveError as error:
                raise error.within(f"prompt {number}") from None
        # Prompts with a common start then follow each other, so a small cache serves them all.
        in_order = sorted(replies, key=lambda reply: reply.request.prompt)
        for reply, _, _, _, failure in scheduler.updates_of(in_order):
            if isinstance(failure, KernweaveError):
                raise failure.within(f"prompt {replies[reply]}")
            if failure:
                raise failure
        return [Completion(reply.text, reply.tokens, reply.report) for reply in replies]
