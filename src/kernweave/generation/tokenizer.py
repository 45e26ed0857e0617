"""Builds from a checkpoint's files the tokenizer that transformers' AutoTokenizer would."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property

from tokenizers import AddedToken, Encoding, Tokenizer, models

from kernweave.generation.text_files import TextFiles
from kernweave.generation.tokenizer_classes import TokenizerClass, choose_class
from kernweave.support.errors import InputError, ModelError, UnsupportedError
from kernweave.support.json_fields import Field

_USUAL_NAMES = [f"{x}_token" for x in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_EXTRA, _ADDITIONAL = "extra_special_tokens", "additional_special_tokens"
_CLEANS_BPE = "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output"
_UNSUPPORTED = ("fast_tokenizer_files", "init_inputs")
_LONG_TEXT = 1 << 12  # characters, which take a few milliseconds to encode


@contextmanager
def blaming(label: str, failure: str) -> Iterator[None]:
    """Turns a failure of the tokenizers library into a `ModelError` that names the file.

    The library raises plain `Exception`s, and its panics derive only from `BaseException`.
    """
    try:
        yield
    except BaseException as error:
        if type(error) is not Exception and type(error).__name__ != "PanicException":
            raise
        raise ModelError(f"{label}: {failure}: {error}") from None


def encoding_of(backend: Tokenizer, text: str, adds_special: bool = False) -> Encoding:
    """Encodes a text. Only a batch lets other threads run, but it starts a pool of its own."""
    if len(text) < _LONG_TEXT:
        return backend.encode(text, add_special_tokens=adds_special)
    return backend.encode_batch([text], add_special_tokens=adds_special)[0]


def _token(given: Field, **fixed: bool) -> AddedToken:
    """Reads a token from its text, which makes it special, or from an object with its flags."""
    if not isinstance(given.value, dict):
        return AddedToken(given.text(), special=True)
    flags = {name: given[name].flag() for name in _FLAGS if given.get(name).value is not None}
    return AddedToken(given["content"].text(), **flags | fixed)


def _is_token(given: Field) -> bool:
    """Tells a token from an option whose name also ends in `_token`, such as `add_bos_token`."""
    return isinstance(given.value, str) or (
        isinstance(given.value, dict) and "content" in given.value
    )


def _named_tokens(
    settings: Field, older: Field, defaults: dict[str, str | None]
) -> dict[str, AddedToken]:
    """Returns the tokens with names such as `eos_token`, in the order in which they are numbered.

    `settings` is tokenizer_config.json, and `older` is special_tokens_map.json.
    """
    found: dict[str, AddedToken | None] = dict.fromkeys(_USUAL_NAMES)
    found |= {name: AddedToken(text, special=True) for name, text in defaults.items() if text}
    custom: dict[str, AddedToken] = {}  # names that only this model has; they override the rest
    for file, fixed in ((settings, {}), (older, {"special": True})):
        for name, given in file.members().items():
            if name in found and given.value is None:
                found[name] = None
            elif name in _USUAL_NAMES:
                found[name] = _token(given, **fixed)
            elif name.endswith("_token") and _is_token(given):
                is_custom = file is settings and isinstance(given.value, str)
                (custom if is_custom else found)[name] = _token(given, **fixed)
        if isinstance(file.get(_EXTRA).value, dict):
            custom |= {name: _token(given) for name, given in file[_EXTRA].members().items()}
    return {name: token for name, token in (found | custom).items() if token and token.content}


def _extra_tokens(settings: Field, older: Field) -> tuple[list[AddedToken], list[AddedToken]]:
    """Returns the special tokens without a name: the listed ones, and those of a fallback list.

    Either file may have the list, under its new name or its old one. If there is no list, or an
    object of named tokens stands in its place, `additional_special_tokens` is the fallback.
    """
    is_renamed = _ADDITIONAL in settings.value and not settings.get(_EXTRA).value
    places = [(settings, _ADDITIONAL if is_renamed else _EXTRA), (older, _EXTRA)]
    given = [file.get(name, []) for file, name in places if name in file.value]
    if given and not isinstance(given[-1].value, dict):
        lists = [x for x in given if not isinstance(x.value, dict)]
        return [_token(x) for each in lists for x in each.elements()], []
    file = older if _ADDITIONAL in older.value or is_renamed else settings
    return [], [_token(x) for x in file.get(_ADDITIONAL, []).elements()]


def _numbered_tokens(files: TextFiles, settings: Field, special: set[str]) -> list[AddedToken]:
    """Returns the added tokens, in the order of their numbers."""
    numbered = {}
    if "added_tokens_decoder" in settings.value:
        for number, given in settings.get("added_tokens_decoder", {}).members().items():
            if not number.strip().isdecimal() or len(number) > 20:
                given.fail("its key is not a token's number")
            numbered[int(number)] = _token(given)
    else:
        for text, given in files.json("added_tokens.json").members().items():
            flags = {"special": text in special, "normalized": text not in special}
            numbered[given.integer(0)] = AddedToken(text, **flags)
        # The tokenizers library renumbers added tokens, so their numbers are read from the file.
        # `files.json` would be slow on a file this large. The library has already parsed it, but
        # accepts broken JSON around keys that it does not know, so this can still fail.
        label = files.label("tokenizer.json")
        try:
            whole = Field(json.loads(files.text("tokenizer.json")), label, ModelError)
        except (ValueError, RecursionError) as error:
            raise ModelError(f"{label}: not valid JSON: {error}") from None
        for given in whole.get("added_tokens", []).elements():
            numbered[given["id"].integer(0)] = _token(given)
    return [numbered[number] for number in sorted(numbered)]


def _rebuilt(stored: Tokenizer, kind: TokenizerClass, settings: Field, label: str) -> Tokenizer:
    """Returns the stored vocabulary with the class's own normaliser, pre-tokenizer and decoder."""
    if kind.equip is None:
        return stored
    model = stored.model
    if not isinstance(model, models.BPE) or model.continuing_subword_prefix:
        raise UnsupportedError(f"{label}: the tokenizer_class {kind.name} needs a plain BPE model")
    model.dropout = model.unk_token = model.end_of_word_suffix = None
    model.fuse_unk = model.byte_fallback = model.ignore_merges = False
    tokenizer = Tokenizer(model)
    kind.equip(tokenizer, settings)
    if stored.post_processor is not None:
        tokenizer.post_processor = stored.post_processor
    return tokenizer


def _add_tokens(
    tokenizer: Tokenizer,
    numbered: list[AddedToken],
    named: list[AddedToken],
    extra: list[AddedToken],
) -> None:
    """Adds the tokens. A numbered token keeps its flags, but becomes special if it is named."""
    known = {x.content for x in [*tokenizer.get_added_tokens_decoder().values(), *numbered]}
    new = {repr(token): token for token in named + extra if token.content not in known}
    tokens = [*numbered, *new.values()]  # without repeats, which would undo later flags
    with_name = {token.content for token in named}
    for token in tokens:
        if token.content in with_name:
            token.special = True
    tokenizer.add_tokens(tokens)


class ModelTokenizer:
    """A checkpoint's tokenizer.

    `backend` is the tokenizers library's object. `named` maps names such as `eos_token` to text.
    As in transformers, tokenizer.json overrules `add_bos_token` and `add_eos_token`.
    """

    def __init__(self, files: TextFiles, config: Field) -> None:
        self.label = files.label("tokenizer.json")
        if "tokenizer.json" not in files:
            raise ModelError(f"{self.label} is missing, so the prompt has to be token numbers")
        text, settings = files.text("tokenizer.json"), files.json("tokenizer_config.json")
        for option in map(settings.get, _UNSUPPORTED):
            if option.value:
                option.fail("this option is not supported", UnsupportedError)
        kind = choose_class(settings, config, '"ByteLevel"' in text)
        with blaming(self.label, "cannot read it as a tokenizer"):
            stored = Tokenizer.from_str(text)
            defaults = {"pad_token": (stored.padding or {}).get("pad_token"), **kind.defaults}
            self.backend = _rebuilt(stored, kind, settings, self.label)
            self.named = self._add_all_tokens(files, settings, kind, defaults)
        self.backend.no_truncation()
        self.backend.no_padding()
        self.backend.encode_special_tokens = settings.get("split_special_tokens", False).flag()
        if kind.keeps_unknown:
            self.backend.model.unk_token = self.named.get("unk_token")
        self._opens_with = kind.opens_with
        self._fill = self.named.get("fill_token") if "fill_token" in kind.defaults else None
        self.cleans_spaces = settings.get("clean_up_tokenization_spaces", False).flag() and (
            not isinstance(self.backend.model, models.BPE)
            or settings.get(_CLEANS_BPE, False).flag()
        )

    def _add_all_tokens(
        self,
        files: TextFiles,
        settings: Field,
        kind: TokenizerClass,
        defaults: dict[str, str | None],
    ) -> dict[str, str]:
        """Adds the tokens that the files declare, and returns the text of each named token."""
        older = Field({}, settings.label, ModelError)
        if "added_tokens_decoder" not in settings.value:  # which replaces the two older files
            older = files.json("special_tokens_map.json")
        named = _named_tokens(settings, older, defaults)
        listed, fallback = _extra_tokens(settings, older)
        extra = listed + fallback
        # Of added_tokens.json, only these count as special from the start.
        usual = [
            x for x in _USUAL_NAMES if x in older.value or isinstance(settings.get(x).value, str)
        ]
        special = {x.content for x in listed} | {named[x].content for x in usual if x in named}
        numbered = _numbered_tokens(files, settings, special)
        _add_tokens(self.backend, numbered, [*named.values()], extra)
        if kind.resets_flags:
            self.backend.add_tokens(
                [AddedToken(x.content, special=True) for x in [*named.values(), *extra]]
            )
        return {name: token.content for name, token in named.items()}

    @cached_property
    def special_tokens(self) -> dict[int, str]:
        """The spelling of each token that a reply's text leaves out."""
        added = self.backend.get_added_tokens_decoder()
        return {number: token.content for number, token in added.items() if token.special}

    def encode(self, text: str) -> list[int]:
        """Encodes a plain prompt, with the special tokens that the tokenizer puts around one."""
        if self._fill and self._fill in text:
            raise InputError(
                f"the prompt holds the fill_token {self._fill}: infilling is not supported"
            )
        opening = [self.named[name] for name in self._opens_with or () if name in self.named]
        with blaming(self.label, "it cannot encode the prompt"):
            encoded = encoding_of(self.backend, text, self._opens_with is None)
        return [*map(self.backend.token_to_id, opening), *encoded.ids]

    def decode(self, tokens: Sequence[int], shows_special: bool = False) -> str:
        with blaming(self.label, "it cannot decode its tokens"):
            return str(self.backend.decode(tokens, skip_special_tokens=not shows_special))
