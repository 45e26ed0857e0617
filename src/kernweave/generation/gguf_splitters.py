"""How byte-level vocabularies split text into words, by the names that GGUF files give them."""

from __future__ import annotations

from typing import NamedTuple


class Splitter(NamedTuple):
    patterns: tuple[str, ...]  # Each cuts up the pieces that the one before it has made.
    takes_whole_words: bool = False  # A word that is a token needs no merges.
    adds_bos: bool = False  # unless the file says otherwise


_ENDING = r"(?:'[sStTmMdD]|'[rRvV][eE]|'[lL][lL])"
_LEAD, _SPACES = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_DIGIT, _THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def _words(digits: str, letters: str = r"\p{L}") -> str:
    """Returns the pattern of GPT-4's kind."""
    return rf"{_ENDING}|{_LEAD}[{letters}]+|{digits}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_SPACES}"


def _cased_words(digits: str, ending: str = "") -> str:
    """Returns the pattern of GPT-4o's kind, in which a capital starts a word."""
    upper, lower = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
    words = f"{_LEAD}{upper}*{lower}+{ending}|{_LEAD}{upper}+{lower}*{ending}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


_DEEPSEEK_V3 = (
    _THREE_DIGITS,
    "[\u4e00-\u9fa5\u3040-\u30ff]+",
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|"
    + _SPACES,
)
_DEEPSEEK_CODER = (
    r"[\r\n]",
    r"\s?\p{L}+",
    r"\s?\p{P}+",
    "[\u0800-\u9fa5\uac00-\ud7ff]+",
    _DIGIT,
)
SPLITTERS = {
    name: splitter
    for names, splitter in {
        "gpt-2 phi-2 mpt olmo granite-docling": Splitter((_GPT2,)),
        "smollm starcoder refact command-r exaone": Splitter((_DIGIT, _GPT2)),
        "llama-bpe llama3 llama-v3 falcon3": Splitter((_words(_THREE_DIGITS),), True, True),
        "dbrx smaug-bpe": Splitter((_words(_THREE_DIGITS),)),
        "qwen2 deepseek-r1-qwen stablelm2 megrez": Splitter((_words(_DIGIT),)),
        "qwen35": Splitter((_words(_DIGIT, r"\p{L}\p{M}"),)),
        "tekken pixtral": Splitter((_cased_words(_DIGIT),), True, True),
        "gpt-4o llama4": Splitter((_cased_words(_THREE_DIGITS, f"{_ENDING}?"),)),
        "deepseek-v3": Splitter(_DEEPSEEK_V3),
        "deepseek-coder": Splitter(_DEEPSEEK_CODER),
        "falcon": Splitter((r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}")),
    }.items()
    for name in names.split()
}
