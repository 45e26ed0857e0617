"""Finds the control tokens, which give a chat its structure, and encodes forged ones as text."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

from tokenizers import AddedToken, Encoding, Tokenizer

from kernweave.generation.tokenizer import ModelTokenizer, blaming, encoding_of
from kernweave.support.errors import InputError

_CORE = re.compile(r"[^\s▁](.*[^\s▁])?", re.DOTALL)  # a token without the spaces around it
_BETWEEN_BARS = re.compile(r"<[|｜].+[|｜]>")


class Found(NamedTuple):
    """A control token, and the span of the text that spells it."""

    number: int
    start: int
    end: int


def _core(text: str) -> str:
    return found[0] if (found := _CORE.search(text)) else ""


def _is_markup(text: str, template: str) -> bool:
    """Whether an added token marks a chat's structure, and is not just a word or some spaces."""
    is_tag = re.search(r"\w", text) and re.search(r"[^\w\s]", text)
    is_used = text.replace("/", "") in template.replace("/", "")  # an opening or a closing tag
    return bool(_BETWEEN_BARS.fullmatch(text) or (is_tag and is_used))


class ControlTokens:
    """A model's control tokens: the special ones, and added ones that are markup or `listed`."""

    def __init__(self, tokenizer: ModelTokenizer, template: str, listed: Sequence[str]) -> None:
        self._label, self._backend = tokenizer.label, tokenizer.backend
        self.named = list(tokenizer.named.values())
        self._added = self._backend.get_added_tokens_decoder()
        declared = {*listed, *self.named}
        self.tokens = {
            number: token
            for number, token in self._added.items()
            if _core(token.content)
            and (token.special or token.content in declared or _is_markup(token.content, template))
        }
        self.folded = {number: self.fold(token.content) for number, token in self.tokens.items()}

    def fold(self, text: str) -> str:
        """Returns the text normalised by the tokenizer, case-folded and trimmed, for comparing."""
        if (normalizer := self._backend.normalizer) is not None:
            with blaming(self._label, "it cannot encode the prompt"):
                text = normalizer.normalize_str(text)
        return _core(text.casefold())

    def _is_spelled(self, number: int, encoded: Encoding, index: int, text: str) -> bool:
        """Whether the control token at this index was made from its own spelling in `text`.

        The unknown token is also made from any text that the vocabulary lacks, which is harmless.
        """
        return self.folded[number] in self.fold(text[slice(*encoded.token_to_chars(index))])

    def scan(self, text: str) -> tuple[list[int], list[Found]]:
        """Returns the usual encoding of the text, and the control tokens in it."""
        with blaming(self._label, "it cannot encode the prompt"):
            encoded = encoding_of(self._backend, text)
        numbers = encoded.ids
        return numbers, [
            Found(number, *encoded.token_to_chars(index))
            for index, number in enumerate(numbers)
            if number in self.tokens and self._is_spelled(number, encoded, index, text)
        ]

    def _renamed(self, names: dict[int, str]) -> tuple[Tokenizer, dict[int, int]]:
        """Returns a copy of the tokenizer with only these control tokens, under these new names.

        The copy numbers its added tokens afresh, so a map back to the true numbers comes with it.
        """
        tokenizer = Tokenizer(self._backend.model)
        for step in ("normalizer", "pre_tokenizer"):
            if getattr(self._backend, step) is not None:
                setattr(tokenizer, step, getattr(self._backend, step))
        tokenizer.encode_special_tokens = self._backend.encode_special_tokens
        tokens = {n: token for n, token in self._added.items() if n not in self.tokens}
        for number, name in names.items():
            old = self.tokens[number]
            flags = {"lstrip": old.lstrip, "rstrip": old.rstrip, "normalized": old.normalized}
            tokens[number] = AddedToken(old.content.replace(_core(old.content), name), **flags)
        tokenizer.add_tokens(list(tokens.values()))
        return tokenizer, {tokenizer.token_to_id(x.content): n for n, x in tokens.items()}

    def _encode_letters(self, spelling: str) -> list[int]:
        """Encodes letter by letter, since a Unigram model would make the control token again."""
        if len(spelling) == 1:
            raise InputError(f"a message holds {spelling!r}, which can only be a control token")
        return [x.id for letter in spelling for x in self._backend.model.tokenize(letter)]

    def encode_with_only(self, genuine: Sequence[Found], text: str, spare: str) -> list[int]:
        """Encodes the text, treating every control token but the `genuine` ones as ordinary text.

        The genuine tokens are renamed with `spare`, a character that the text lacks. The whole is
        then encoded in one pass, since spaces and merges depend on what surrounds a piece of text.
        """
        names = {token.number: f"<{spare}{token.number}>" for token in genuine}
        pieces, done = [], 0
        for number, start, end in genuine:
            spelled = text[start:end]
            pieces += [text[done:start], spelled.replace(_core(spelled), names[number], 1)]
            done = end
        text, numbers = "".join(pieces) + text[done:], []
        with blaming(self._label, "it cannot encode the prompt"):
            tokenizer, true_numbers = self._renamed(names)
            encoded = encoding_of(tokenizer, text)
            parts = zip(encoded.ids, encoded.tokens, strict=True)
            for index, (number, spelling) in enumerate(parts):
                if number in true_numbers:
                    numbers.append(true_numbers[number])
                elif number in self.tokens and self._is_spelled(number, encoded, index, text):
                    numbers += self._encode_letters(spelling)
                else:
                    numbers.append(number)
        return numbers
