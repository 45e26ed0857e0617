"""Enforces the grammar of a reply with llguidance."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

from kernweave.generation.formats.grammar import Grammar
from kernweave.generation.formats.markers import Markers
from kernweave.generation.formats.reader import ReplyReader
from kernweave.generation.formats.records import SPACES
from kernweave.generation.formats.schemas import PARSER_LIMITS, brief
from kernweave.generation.tokenizer import ModelTokenizer
from kernweave.support.errors import InputError

_SPECIAL = b"\xff"  # llguidance's first byte for a token that is not text
_GAP = re.compile(f"[{SPACES}]+")
_MARKER = re.compile("([\ud800-\udfff])")


@dataclass(frozen=True)
class _Draft:
    """A grammar that may not compile, with the means to write it again with less effort."""

    text: str
    write: Callable[[Grammar], str] = field(compare=False)


class _Vocabulary:
    """The tokenizer as llguidance asks for it. Its end token is one more, which no model has."""

    bos_token_id = None

    def __init__(
        self, tokenizer: ModelTokenizer, spellings: Sequence[bytes], stops: Collection[int]
    ) -> None:
        self._backend = tokenizer.backend
        special = {*tokenizer.special_tokens, *stops}
        self.tokens = [
            b"%b<[%d]>" % (_SPECIAL, n) if n in special or x[:1] in (b"", _SPECIAL) else x
            for n, x in enumerate([*spellings, b""])
        ]
        self.eos_token_id = len(spellings)
        self._numbers = {spelling: number for number, spelling in enumerate(self.tokens)}
        self._longest = max(map(len, self.tokens))

    def _longest_first(self, data: bytes) -> list[int]:
        tokens, at = [], 0
        while at < len(data):
            ends = range(min(at + self._longest, len(data)), at, -1)
            end = next((x for x in ends if data[at:x] in self._numbers), at + 1)
            tokens.append(self._numbers.get(data[at:end], self.eos_token_id))
            at = end
        return tokens

    def __call__(self, data: bytes) -> list[int]:
        """Returns tokens that spell exactly these bytes, and the usual ones if those do.

        Many tokenizers put a space before a text, so a second try puts a line break there.
        """
        text = data.decode(errors="replace")
        for lead in ("", "\n"):
            tokens = self._backend.encode(lead + text, add_special_tokens=False).ids
            for skipped in range(3 if lead else 1):
                if b"".join(self.tokens[token] for token in tokens[skipped:]) == data:
                    return list(tokens[skipped:])
        return self._longest_first(data)


class Grammars:
    """Compiles grammars for one tokenizer. It keeps a few, since agents repeat their tools."""

    def __init__(
        self, tokenizer: ModelTokenizer, spellings: Sequence[bytes], stops: Collection[int]
    ) -> None:
        self._vocabulary = _Vocabulary(tokenizer, spellings, stops)
        self._tokenizer = LLTokenizer(TokenizerWrapper(self._vocabulary))
        self.count, self.stops = len(spellings), stops
        self._compiled = lru_cache(8)(self._most_exact)

    def _compile(self, grammar: str) -> LLMatcher:
        matcher = LLMatcher(self._tokenizer, grammar, log_level=0, limits=PARSER_LIMITS)
        if matcher.is_error():
            raise InputError(f"the schema cannot be enforced: {brief(matcher.get_error())}")
        return matcher

    def _most_exact(self, draft: _Draft) -> LLMatcher:
        with suppress(InputError):
            return self._compile(draft.text)
        with suppress(InputError):
            return self._compile(draft.write(Grammar("parts")))
        return self._compile(draft.write(Grammar("none")))

    def matcher(self, write: Callable[[Grammar], str]) -> LLMatcher:
        """Returns a new matcher, for the most exact grammar that llguidance accepts."""
        try:
            text = write(Grammar("whole"))
        except InputError:  # The tools' schemas may only be too large together.
            text = write(Grammar("none"))
        return self._compiled(_Draft(text, write)).deep_copy()

    def after(self, matcher: LLMatcher, text: str, markers: Markers) -> LLMatcher | None:
        """Returns a copy of the matcher that has read the text, or None if it cannot."""
        tokens = []
        for piece in filter(None, _MARKER.split(text)):
            is_marker = piece in markers.numbers
            tokens += [markers.numbers[piece]] if is_marker else self._vocabulary(piece.encode())
        copy = matcher.deep_copy()
        return copy if copy.consume_tokens(tokens) else None


class Enforced:
    """A `Constraint` that follows a grammar from the first token."""

    def __init__(self, grammars: Grammars, matcher: LLMatcher) -> None:
        self._grammars, self._matcher = grammars, matcher

    def _check(self) -> None:
        if self._matcher.is_error():
            raise InputError(f"the schema cannot be enforced: {brief(self._matcher.get_error())}")

    def restrict(self, logits: np.ndarray) -> None:
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        count = min(self._grammars.count, len(logits))  # Models pad their vocabularies.
        is_allowed = np.zeros(len(logits), np.bool_)
        is_allowed[:count] = np.unpackbits(bits, count=count, bitorder="little")
        stops = [token for token in self._grammars.stops if 0 <= token < len(logits)]
        is_allowed[stops] = self._matcher.is_accepting()
        if not is_allowed.any():
            raise InputError("the schema cannot be enforced: the model has no token that fits")
        np.copyto(logits, -np.inf, where=~is_allowed)

    def accept(self, token: int) -> None:
        if token not in self._grammars.stops:
            self._matcher.consume_token(token)
            self._check()


class EnforcedCalls:
    """A `Constraint` that follows `matcher` from where `reader` sees a call begin.

    Until then the reply follows `before`, or is free.
    """

    def __init__(
        self,
        grammars: Grammars,
        matcher: LLMatcher,
        reader: ReplyReader,
        markers: Markers,
        before: Enforced | None = None,
    ) -> None:
        self._grammars, self._matcher = grammars, matcher
        self._reader, self._markers = reader, markers
        self._enforced, self.has_begun = before, False
        self._look()

    def _look(self) -> None:
        if (text := self._reader.begun_call) is not None:
            # The reader takes any white space, but the grammar's gaps are short.
            for form in (text, _GAP.sub(lambda gap: "\n" if "\n" in gap[0] else " ", text)):
                if matcher := self._grammars.after(self._matcher, form, self._markers):
                    self._enforced, self.has_begun = Enforced(self._grammars, matcher), True
                    return

    def restrict(self, logits: np.ndarray) -> None:
        if self._enforced:
            self._enforced.restrict(logits)

    def accept(self, token: int) -> None:
        if self._enforced:
            self._enforced.accept(token)
        if not self.has_begun and token not in self._grammars.stops:
            self._reader([token], False)
            self._look()
