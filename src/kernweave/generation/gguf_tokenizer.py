"""Builds the tokenizer that a GGUF file's metadata describes."""

from __future__ import annotations

from typing import Any

from gguf import Keys, TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from kernweave.frontends.decoder.options import one_of
from kernweave.frontends.gguf.container import Strings
from kernweave.generation.gguf_splitters import SPLITTERS, Splitter
from kernweave.generation.tokenizer import ModelTokenizer, blaming, encoding_of
from kernweave.generation.tokenizer_classes import sentencepiece_decoders
from kernweave.support.collector import rare_collections
from kernweave.support.errors import UnsupportedError
from kernweave.support.json_fields import Field

_KEYS = Keys.Tokenizer
_BYTE_LEVEL, _SENTENCEPIECE = "gpt2", "llama"
_SPACE = "▁"
_LONGEST_PIECE = 256  # characters of a token that SentencePiece's merges can make
_ROLES = {
    "bos_token": _KEYS.BOS_ID,
    "eos_token": _KEYS.EOS_ID,
    "eot_token": _KEYS.EOT_ID,
    "eom_token": _KEYS.EOM_ID,
    "unk_token": _KEYS.UNK_ID,
    "pad_token": _KEYS.PAD_ID,
}
_SENTENCEPIECE_ROLES = {"unk_token": 0, "bos_token": 1, "eos_token": 2}
_ADDED = (TokenType.CONTROL, TokenType.UNKNOWN, TokenType.USER_DEFINED)
# A file holds only one of a model's stop tokens, so the others are known by their text.
_STOPS = {"<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|eot|>"}
_STOPS |= {"<|end|>", "<|return|>", "<|call|>", "<end_of_turn>", "<eos>", "<｜end▁of▁sentence｜>"}
_STOPS |= {"<|fim_pad|>", "<|repo_name|>", "<|file_sep|>", "<fim_pad>", "<reponame>", "<EOT>"}


def _texts(given: Field) -> list[str]:
    if not isinstance(given.value, Strings):
        given.expect("a list of strings")
    try:
        return [item.decode() for item in given.value.items()]
    except UnicodeDecodeError as error:
        given.fail(f"{error.object[:60]!r} is not UTF-8 text")


def _for_each_token(given: Field, count: int, default: float) -> list[Any]:
    if given.value is not None and (not isinstance(given.value, list) or len(given.value) < count):
        given.expect(f"a number for each of the {count} tokens")
    return [default] * count if given.value is None else list(given.value[:count])


def _vocabulary(given: Field, tokens: list[str]) -> dict[str, int]:
    """No number may be left out, or the tokenizers library would give a new token a used one."""
    vocabulary: dict[str, int] = {}
    for number, token in enumerate(tokens):
        if vocabulary.setdefault(token, number) != number:
            given.fail(f"the tokens {vocabulary[token]} and {number} are both {token[:60]!r}")
    return vocabulary


def _splitter(keys: Field) -> Splitter:
    if (named := keys.get(_KEYS.PRE)).value is None:
        named.fail("the file does not say how text is split; convert it again", UnsupportedError)
    return SPLITTERS[one_of(named, SPLITTERS)]


def _byte_level(keys: Field, vocabulary: dict[str, int], splitter: Splitter) -> Tokenizer:
    pairs = (x.partition(" ") for x in dict.fromkeys(_texts(keys.get(_KEYS.MERGES))))
    merges = [
        (a, b) for a, _, b in pairs if a in vocabulary and b in vocabulary and a + b in vocabulary
    ]
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=splitter.takes_whole_words))
    steps = [pre_tokenizers.Split(Regex(x), "isolated") for x in splitter.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*steps, to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    if keys.get("tokenizer.ggml.normalizer.nfc", False).flag():
        tokenizer.normalizer = normalizers.NFC()
    return tokenizer


def _ranked_merges(pieces: dict[str, float]) -> list[tuple[str, str]]:
    """Returns the merges that join first the neighbours which make the piece of the best score.

    SentencePiece settles a tie from the left. A run of spaces then grows from its start, as it
    does if the longest left part goes first.
    """
    found = [
        (-score, -cut, -len(piece), piece[:cut], piece[cut:])
        for piece, score in pieces.items()
        if len(piece) <= _LONGEST_PIECE
        for cut in range(1, len(piece))
        if piece[:cut] in pieces and piece[cut:] in pieces
    ]
    return [(left, right) for *_, left, right in sorted(found)]


def _sentencepiece(
    keys: Field, vocabulary: dict[str, int], types: list[int], unknown: str | None
) -> Tokenizer:
    scores = _for_each_token(keys.get(_KEYS.SCORES), len(types), 0)
    pieces = {x: scores[n] for x, n in vocabulary.items() if types[n] == TokenType.NORMAL}
    if len(set(pieces.values())) == 1:  # The converter had no scores, but the order gives them.
        pieces = {piece: -vocabulary[piece] for piece in pieces}
    merges = _ranked_merges(pieces)
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, unk_token=unknown, byte_fallback=True))
    adds_space = keys.get(_KEYS.ADD_PREFIX, True).flag()
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend(_SPACE)] * adds_space + [normalizers.Replace(" ", _SPACE)]
    )
    steps = sentencepiece_decoders()
    tokenizer.decoder = decoders.Sequence(steps + [decoders.Strip(" ", 1)] * adds_space)
    return tokenizer


def _named_tokens(keys: Field, tokens: list[str], usual: dict[str, int]) -> dict[str, str]:
    """A number outside the vocabulary stands for no token."""
    numbers = {role: keys.get(key, usual.get(role, -1)).integer() for role, key in _ROLES.items()}
    return {role: tokens[number] for role, number in numbers.items() if 0 <= number < len(tokens)}


def _stops(named: dict[str, str], added: dict[str, int]) -> set[str]:
    stops = {named[role] for role in ("eos_token", "eot_token", "eom_token") if role in named}
    stops |= _STOPS.intersection(added)
    if added.get("</s>") == TokenType.CONTROL:  # In other vocabularies it is a tag of HTML.
        stops.add("</s>")
    # In gpt-oss's format, which has these two, `<|end|>` ends only one message of a turn.
    return stops - {"<|end|>"} if {"<|return|>", "<|call|>"} <= stops else stops


def _added_token(text: str, kind: int, strips: bool) -> AddedToken:
    rstrip = strips and text not in ("<unk>", "<s>", "<|endoftext|>")
    return AddedToken(text, special=kind != TokenType.USER_DEFINED, normalized=False, rstrip=rstrip)


class GgufTokenizer(ModelTokenizer):
    """A GGUF file's tokenizer. `stops` end a reply, and `opening` goes before a prompt."""

    def __init__(self, keys: Field) -> None:
        self.label, self.cleans_spaces = keys.label, False
        kind = one_of(keys.get(_KEYS.MODEL), (_BYTE_LEVEL, _SENTENCEPIECE))
        splitter = _splitter(keys) if kind == _BYTE_LEVEL else None
        tokens = [x or f"[EMPTY_{n}]" for n, x in enumerate(_texts(keys.get(_KEYS.LIST)))]
        types = _for_each_token(keys.get(_KEYS.TOKEN_TYPE), len(tokens), TokenType.NORMAL)
        vocabulary = _vocabulary(keys.get(_KEYS.LIST), tokens)
        self.named = _named_tokens(keys, tokens, {} if splitter else _SENTENCEPIECE_ROLES)
        added = {x: types[n] for x, n in vocabulary.items() if types[n] in _ADDED}
        stops = _stops(self.named, added)
        self.stops = frozenset(vocabulary[token] for token in stops)
        first = [self.named["bos_token"]] if "bos_token" in self.named else []
        added |= dict.fromkeys([*first, *sorted(stops)], TokenType.CONTROL)
        # Phi-3's markers take in the spaces after them, which a file has no way to say.
        strips = not splitter and keys.get(Keys.General.ARCHITECTURE).value == "phi3"
        with rare_collections(), blaming(self.label, "cannot read its tokenizer"):
            if splitter:
                self.backend = _byte_level(keys, vocabulary, splitter)
            else:
                self.backend = _sentencepiece(keys, vocabulary, types, self.named.get("unk_token"))
            self.backend.add_tokens([_added_token(*x, strips) for x in added.items()])
        adds_bos = keys.get(_KEYS.ADD_BOS, splitter.adds_bos if splitter else True)
        self.opening = self._token_if(adds_bos, "bos_token")
        self._closing = self._token_if(keys.get(_KEYS.ADD_EOS, False), "eos_token")

    def _token_if(self, switch: Field, role: str) -> list[int]:
        if switch.flag() and role not in self.named:
            switch.fail(f"it needs {_ROLES[role]} to be a token's number")
        return [self.backend.token_to_id(self.named[role])] if switch.flag() else []

    def encode(self, text: str) -> list[int]:
        with blaming(self.label, "it cannot encode the prompt"):
            return [*self.opening, *encoding_of(self.backend, text).ids, *self._closing]
