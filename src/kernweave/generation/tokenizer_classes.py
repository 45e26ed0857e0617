"""The tokenizer classes of transformers 5, and which of them a checkpoint gets.

Only the generic class runs tokenizer.json as it is. The others keep its vocabulary, merges and
post-processor, and put their own normaliser, pre-tokenizer and decoder around them.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial

from tokenizers import Regex, Tokenizer, decoders, normalizers, pre_tokenizers

from kernweave.support.errors import UnsupportedError
from kernweave.support.json_fields import Field


@dataclass(frozen=True)
class TokenizerClass:
    """How one of transformers' classes departs from running tokenizer.json as it is."""

    name: str
    # Sets the normaliser, pre-tokenizer and decoder, from the options of tokenizer_config.json.
    equip: Callable[[Tokenizer, Field], None] | None = None
    defaults: Mapping[str, str | None] = field(default_factory=dict)  # of the named tokens
    # The named tokens that go before a plain prompt, where tokenizer.json does not decide that.
    opens_with: tuple[str, ...] | None = None
    keeps_unknown: bool = False  # whether text outside the vocabulary becomes `unk_token`
    resets_flags: bool = False  # whether special tokens lose flags such as `lstrip`


def sentencepiece_decoders() -> list[decoders.Decoder]:
    return [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]


def _sentencepiece(tokenizer: Tokenizer, settings: Field, for_code: bool = False) -> None:
    """Equips a tokenizer in the manner of Llama 2, or of Code Llama."""
    adds_space = settings.get("add_prefix_space", True).flag()
    legacy = not for_code and settings.get("legacy", False).flag()
    scheme = ("always" if legacy else "first") if adds_space else "never"
    tokenizer.model.byte_fallback = tokenizer.model.fuse_unk = True
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    stripping = [decoders.Strip(" ", 1)] * (adds_space or for_code)
    tokenizer.decoder = decoders.Sequence(sentencepiece_decoders() + stripping)


def _gemma(tokenizer: Tokenizer, settings: Field) -> None:
    """Equips a SentencePiece tokenizer that puts no space before a text."""
    tokenizer.model.byte_fallback = tokenizer.model.fuse_unk = True
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    tokenizer.decoder = decoders.Sequence(sentencepiece_decoders())


def _byte_level(tokenizer: Tokenizer, settings: Field, composes: bool, letters: str = "") -> None:
    """Equips a byte-level tokenizer. If it `composes`, it normalises text to Unicode's NFC.

    `letters` lists what Qwen's words consist of. Without it, words are split as by GPT-2.
    """
    adds_space = settings.get("add_prefix_space", False).flag()
    steps = [pre_tokenizers.ByteLevel(add_prefix_space=adds_space, use_regex=not letters)]
    if letters:
        words = (
            rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?[{letters}]+|\p{{N}}"
            rf"| ?[^\s{letters}\p{{N}}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
        )
        steps.insert(0, pre_tokenizers.Split(Regex(words), "isolated"))
    if composes:
        tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    tokenizer.decoder = decoders.ByteLevel()


_LLAMA_TOKENS = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
_INFILL_TOKENS = {
    "prefix_token": "▁<PRE>",
    "middle_token": "▁<MID>",
    "suffix_token": "▁<SUF>",
    "eot_token": "▁<EOT>",
    "fill_token": "<FILL_ME>",
}
_GEMMA_TOKENS = {f"{name}_token": f"<{name}>" for name in ("unk", "bos", "eos", "pad", "mask")}
_GPT_TOKENS = dict.fromkeys(["unk_token", "bos_token", "eos_token"], "<|endoftext|>")
_QWEN_TOKENS = dict.fromkeys(["unk_token", "eos_token", "pad_token"], "<|endoftext|>")

_GENERIC = TokenizerClass("TokenizersBackend")
_LLAMA = TokenizerClass("LlamaTokenizer", _sentencepiece, _LLAMA_TOKENS)
_CODE_LLAMA = TokenizerClass(
    "CodeLlamaTokenizer",
    partial(_sentencepiece, for_code=True),
    _LLAMA_TOKENS | _INFILL_TOKENS,
    opens_with=("bos_token",),
    keeps_unknown=True,
)
_GEMMA = TokenizerClass("GemmaTokenizer", _gemma, _GEMMA_TOKENS, keeps_unknown=True)
_GPT2 = TokenizerClass(
    "GPT2Tokenizer", partial(_byte_level, composes=False), {**_GPT_TOKENS, "pad_token": None}
)
_NEOX = TokenizerClass(
    "GPTNeoXTokenizer",
    partial(_byte_level, composes=True),
    _GPT_TOKENS | {"pad_token": "<|padding|>"},
    opens_with=(),
)
_QWEN2 = TokenizerClass(
    "Qwen2Tokenizer",
    partial(_byte_level, composes=True, letters=r"\p{L}"),
    _QWEN_TOKENS,
    resets_flags=True,
)
_QWEN3_5 = TokenizerClass(
    "Qwen3_5Tokenizer", partial(_byte_level, composes=True, letters=r"\p{L}\p{M}"), _QWEN_TOKENS
)
_CLASSES = (_GENERIC, _LLAMA, _CODE_LLAMA, _GEMMA, _GPT2, _NEOX, _QWEN2, _QWEN3_5)
_BY_NAME = {x.name: x for x in _CLASSES}
_BY_NAME |= dict.fromkeys(["PreTrainedTokenizer", "PythonBackend", "BloomTokenizer"], _GENERIC)
_BY_MODEL_TYPE = {
    **dict.fromkeys(["gemma2", "gemma3", "gemma3_text"], _GEMMA),
    **dict.fromkeys(["granite", "granitemoe", "granitemoehybrid", "olmo2", "phi3"], _GENERIC),
    **dict.fromkeys(["ministral", "mistral", "mixtral"], _GENERIC),
    **dict.fromkeys(["qwen2", "qwen3", "qwen3_moe", "qwen3_next"], _QWEN2),
    **dict.fromkeys(["qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text"], _QWEN3_5),
    **dict.fromkeys(["qwen4", "qwen4_text", "qwen4_exp"], _QWEN3_5),
}
# The model types that get their own class, whichever is named.
_OVERRULING = {"qwen2", "qwen3_5", "qwen3_5_moe", "qwen3_5_moe_text", "qwen4_exp"}
_OVERRULING |= {name for name, kind in _BY_MODEL_TYPE.items() if kind is _GENERIC}


def choose_class(settings: Field, config: Field, is_byte_level: bool) -> TokenizerClass:
    """Returns the class that AutoTokenizer picks for tokenizer_config.json and config.json."""
    model_type = config.get("model_type", "").text()
    named = (settings if settings.get("tokenizer_class").value else config).get("tokenizer_class")
    code = settings.get("auto_map").value
    has_code = bool(code.get("AutoTokenizer") if isinstance(code, dict) else code)
    if not named.value or (model_type in _OVERRULING and not has_code):
        if has_code and model_type not in _BY_MODEL_TYPE:
            settings["auto_map"].fail("Kernweave runs no tokenizer's own code", UnsupportedError)
        return _BY_MODEL_TYPE.get(model_type, _GENERIC)
    chosen = _BY_NAME.get(named.text().removesuffix("Fast")) or named.fail(
        f"{named.value!r} is not supported; Kernweave takes {', '.join(_BY_NAME)}. "
        f"With {_GENERIC.name}, tokenizer.json is used as it is",
        UnsupportedError,
    )
    # Many checkpoints in the style of Llama 3 name the class of Llama 2.
    return _GENERIC if chosen is _LLAMA and is_byte_level and not has_code else chosen
