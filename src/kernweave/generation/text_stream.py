"""Turns a reply's tokens into text as they arrive.

The tokenizers library's `DecodeStream` does the incremental decoding. This module adds what it
lacks: a prompt that ends within a character, a reply that does, stray bytes, and transformers'
`clean_up_tokenization_spaces`.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence

from tokenizers.decoders import DecodeStream

from kernweave.generation.tokenizer import ModelTokenizer, blaming

# Takes more tokens, and whether they are the reply's last. Returns the text that they complete.
TextStream = Callable[[Sequence[int], bool], str]

_LONGEST_LEAD_IN = 32  # tokens
_BROKEN = "\ufffd"  # what bytes decode to until their character is whole
_NEEDLESSLY_SPACED = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")
_SETTLED = re.compile(r".*[^ ]{3}|", re.DOTALL)  # text whose clean-up no later token can change


def _lead_in(tokenizer: ModelTokenizer, tokens: Sequence[int]) -> list[int]:
    """Returns the last few tokens, on which the spacing of the next token depends.

    They start with a whole character, since SentencePiece gives up on a run of bytes if any of them
    is stray.
    """
    for count in range(1, _LONGEST_LEAD_IN + 1):
        if tokenizer.decode(last := list(tokens[-count:]))[:1] not in ("", _BROKEN):
            break
    return last


class _ReplyStream:
    def __init__(self, tokenizer: ModelTokenizer, prompt: Sequence[int]) -> None:
        self._tokenizer = tokenizer
        self._start_after(prompt)

    def _start_after(self, tokens: Sequence[int]) -> None:
        self._stream = DecodeStream(skip_special_tokens=True)
        self._shown: list[int] = []  # the tokens of the last piece of text
        self._held: list[int] = []  # the tokens since then
        # If the lead-in ends within a character, its text comes out with the first piece.
        self._unwanted = ""
        if not self._step(lead_in := _lead_in(self._tokenizer, tokens)):
            self._unwanted = self._tokenizer.decode(lead_in)

    def _step(self, tokens: Sequence[int]) -> str | None:
        """Returns the next piece, which may be empty, or None if `DecodeStream` cannot go on."""
        self._held += tokens
        try:
            piece = self._stream.step(self._tokenizer.backend, list(tokens))
        except Exception:  # A stray byte has spoilt a run of bytes whose start is shown.
            return None
        except BaseException:
            with blaming(self._tokenizer.label, "it cannot decode its tokens"):
                raise
        if piece:
            self._shown, self._held = self._held, []
        return piece or ""

    def _held_text(self) -> str:
        """Decodes the held tokens, with U+FFFD for the bytes that make no character."""
        decode = self._tokenizer.decode
        shown, text = decode(self._shown), decode(self._shown + self._held)
        return text.removeprefix(shown) if text.startswith(shown) else decode(self._held)

    def _without_lead_in(self, piece: str) -> str:
        unwanted, self._unwanted = self._unwanted, ""
        is_unchanged = piece.startswith(unwanted)  # or else the reply completed its last character
        return piece.removeprefix(unwanted if is_unchanged else unwanted.rstrip(_BROKEN))

    def __call__(self, tokens: Sequence[int], is_last: bool) -> str:
        piece = self._step(tokens)
        if piece is None or (is_last and self._held):
            piece = self._without_lead_in(self._held_text())
            self._start_after(self._held)
            return piece
        return piece and self._without_lead_in(piece)


def _cleaned(text: str) -> str:
    for spaced in _NEEDLESSLY_SPACED:
        text = text.replace(spaced, spaced.strip())
    return text


def _cleaning_spaces(stream: TextStream) -> TextStream:
    """Applies `clean_up_tokenization_spaces`, holding back the text that it may still change."""
    held = ""

    def cleaned(tokens: Sequence[int], is_last: bool) -> str:
        nonlocal held
        held += stream(tokens, is_last)
        end = len(held) if is_last else next(_SETTLED.finditer(held)).end()
        text, held = held[:end], held[end:]
        return _cleaned(text)

    return cleaned


def decoded(tokenizer: ModelTokenizer, tokens: Sequence[int], shows_special: bool) -> str:
    """Returns the text of some tokens that stand on their own."""
    text = tokenizer.decode(tokens, shows_special)
    return _cleaned(text) if tokenizer.cleans_spaces else text


def text_stream(tokenizer: ModelTokenizer, prompt: Sequence[int], is_exact: bool) -> TextStream:
    """Returns the stream of the reply that follows this prompt. An exact one keeps every space."""
    stream = _ReplyStream(tokenizer, prompt)
    return _cleaning_spaces(stream) if tokenizer.cleans_spaces and not is_exact else stream
