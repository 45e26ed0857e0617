"""Turns the texts that guide a language model's rounding into samples of its tokens."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from kernweave.generation.text import Text
from kernweave.passes.precision.request import Precision, Samples
from kernweave.support.errors import InputError, whole_number
from kernweave.support.pinned_file import content_digest

_LONGEST_SAMPLE = 256  # tokens. A longer text is cut into several.


def _tokens(sample: Any, text: Text, vocabulary: int) -> list[int]:
    sample = sample.tolist() if isinstance(sample, np.ndarray) else sample
    if not isinstance(sample, str | list | tuple) or not sample:
        raise InputError("it has to be some text, chat messages or token numbers")
    if isinstance(sample, str) or any(isinstance(x, Mapping) for x in sample):
        sample = text.encode(sample, False)
    numbers = [whole_number("a token", x) for x in sample]
    if max(numbers) >= vocabulary:
        raise InputError.out_of_range("tokens", max(numbers), vocabulary)
    return numbers


def with_texts(precision: Precision, given: Any, text: Text, vocabulary: int) -> Precision:
    """Takes a user's `samples`: nothing, one text, or a list of prompts."""
    if given is None:
        return precision
    precision.check_takes_samples()
    prompts = [given] if isinstance(given, str) else given
    if not isinstance(prompts, list | tuple) or not prompts:
        raise InputError("samples is a text, or a list of texts or of lists of token numbers")
    pieces = []
    for number, prompt in enumerate(prompts, 1):
        try:
            tokens = np.array(_tokens(prompt, text, vocabulary), np.int64)
        except InputError as error:
            raise error.within(f"sample {number}") from None
        pieces += np.array_split(tokens, -(-len(tokens) // _LONGEST_SAMPLE))
    digest = content_digest(x.tobytes() for x in pieces)
    return replace(precision, samples=Samples(digest, lambda _: [{"tokens": x} for x in pieces]))
