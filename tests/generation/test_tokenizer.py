"""Encoding and decoding against AutoTokenizer, over the options of the tokenizer's files."""

import itertools
import random
import re

import pytest
from tokenizers import AddedToken
from transformers import AutoTokenizer

from kernweave import KernweaveError
from kernweave.frontends.decoder.families import FAMILIES
from tests.helpers.tokenizer_files import CORPUS, bare_tokenizer, save_tokenizer, special, text_of

CLEANS_BPE = "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output"
CLASSES = {
    "sentencepiece": ["LlamaTokenizer", "LlamaTokenizerFast", "CodeLlamaTokenizer"],
    "byte_level": ["GPT2Tokenizer", "Qwen2Tokenizer", "Qwen2TokenizerFast", "Qwen3_5Tokenizer"],
    "unigram": [],
}
CLASSES["byte_level"] += ["GPTNeoXTokenizerFast", "LlamaTokenizerFast"]
CLASSES["sentencepiece"] += ["GemmaTokenizer"]
GENERIC = [None, "PreTrainedTokenizerFast", "TokenizersBackend"]
MODEL_TYPES = [*FAMILIES, "gemma3", "qwen3_5", "qwen3_5_moe", "qwen4", "qwen4_exp"]
SWITCHES = ["legacy", "add_prefix_space", "add_bos_token", "add_eos_token", "split_special_tokens"]
SWITCHES += ["clean_up_tokenization_spaces", CLEANS_BPE]
FLAGS = ["lstrip", "rstrip", "normalized", "single_word"]
STORED = [special("<unk>"), special("<s>"), special("</s>"), AddedToken("<think>")]
TOKENS = ["<s>", "</s>", "<think>", "<|tool|>", "<|x|>", "<pad>", "<|endoftext|>", "yo"]
PROMPTS = [*CORPUS, " hi", "unmerged", "🙂 hi ▁<PRE> <|padding|>"]
PROMPTS += [f"{x}hi{x}yo {x} hi  {x}{x}\n{x.upper()}" for x in TOKENS]


def assert_as_transformers(folder):
    theirs, ours = AutoTokenizer.from_pretrained(folder), text_of(folder)
    for prompt in PROMPTS:
        want = theirs.encode(prompt)
        assert ours.encode(prompt, chat=False) == want, prompt
        if "🙂" not in prompt:  # which one form has no bytes for
            more = ours.stream([])
            pieces = [more([token], False) for token in want] + [more([], True)]
            assert "".join(pieces) == theirs.decode(want, skip_special_tokens=True), prompt
    assert ours.stop_tokens == {theirs.eos_token_id} - {None}


@pytest.mark.parametrize(
    ("form", "name"), [(form, name) for form, own in CLASSES.items() for name in own + GENERIC]
)
def test_each_class_spaces_text_as_in_transformers(tmp_path, form, name):
    for legacy, spaced in itertools.product([None, False, True], repeat=2):
        given = {"tokenizer_class": name, "legacy": legacy, "add_prefix_space": spaced}
        settings = {key: value for key, value in given.items() if value is not None}
        save_tokenizer(tmp_path, form, STORED, opens=not legacy, tokenizer_config=settings)
        assert_as_transformers(tmp_path)


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_the_model_type_has_its_say_in_the_class(tmp_path, model_type):
    form = "sentencepiece" if "gemma" in model_type else "byte_level"  # Gemma's class needs <unk>
    for name in [None, "GPT2Tokenizer", "LlamaTokenizer", "PreTrainedTokenizerFast"]:
        named = {"tokenizer_class": name} if name else {}
        for config, settings in [({}, named), (named, {})]:
            config = config | {"model_type": model_type}
            save_tokenizer(tmp_path, form, STORED, config=config, tokenizer_config=settings)
            assert_as_transformers(tmp_path)


def save_random_files(folder, rng):
    def maybe(**choices):
        return {name: value for name, value in choices.items() if rng.random() < 0.5}

    def flagged(text, *more):
        return {"content": text} | {flag: rng.random() < 0.3 for flag in (*FLAGS, *more)}

    def named(**kind):
        names = ["bos_token", "eos_token", "pad_token", "image_token"]
        texts = [rng.choice(TOKENS) for _ in names]
        values = [rng.choice([x, x, flagged(x) | kind, None]) for x in texts]
        return maybe(**dict(zip(names, values, strict=True)))

    def lists():
        extra = rng.choice([rng.sample(TOKENS, 2), {"audio_token": rng.choice(TOKENS)}, {}, []])
        return maybe(additional_special_tokens=rng.sample(TOKENS, 2), extra_special_tokens=extra)

    form = rng.choice([*CLASSES, "byte_level", "sentencepiece"])
    size = bare_tokenizer(form).get_vocab_size() + len(STORED)
    numbers = dict(zip(rng.sample(TOKENS, 4), rng.sample(range(size, size + 7), 4), strict=True))
    settings = maybe(**{name: rng.random() < 0.5 for name in SWITCHES})
    settings |= named(__type="AddedToken") | lists()
    settings |= maybe(added_tokens_decoder={n: flagged(x, "special") for x, n in numbers.items()})
    settings["tokenizer_class"] = rng.choice(CLASSES[form] * 2 + GENERIC)
    others = maybe(special_tokens_map=named() | lists(), added_tokens=numbers)
    stored = [AddedToken(**flagged(x.content), special=x.special) for x in STORED]
    save_tokenizer(folder, form, stored, rng.random() < 0.5, tokenizer_config=settings, **others)


@pytest.mark.parametrize("seed", range(8))
def test_any_mixture_of_options_and_added_tokens_is_read_as_in_transformers(tmp_path, seed):
    for number in range(25):
        save_random_files(tmp_path / str(number), random.Random(f"{seed} {number}"))
        assert_as_transformers(tmp_path / str(number))


def test_spaces_are_cleaned_up_however_the_reply_is_cut_into_pieces(tmp_path):
    settings = {"clean_up_tokenization_spaces": True, CLEANS_BPE: True}
    tokenizer = save_tokenizer(tmp_path, "byte_level", [], tokenizer_config=settings)
    theirs, ours, rng = AutoTokenizer.from_pretrained(tmp_path), text_of(tmp_path), random.Random(0)
    letters = [tokenizer.token_to_id(x) for x in "ĠĠĠĠ'''nts.ve"]
    for _ in range(1000):
        tokens, more = rng.choices(letters, k=10), ours.stream([])
        pieces = [more([token], False) for token in tokens] + [more([], True)]
        assert "".join(pieces) == theirs.decode(tokens)


def test_the_padding_of_tokenizer_json_names_a_token_but_pads_nothing(tmp_path):
    tokenizer = save_tokenizer(tmp_path, "sentencepiece", STORED)
    tokenizer.enable_padding(pad_token="<pad>", length=99)
    tokenizer.enable_truncation(2)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    assert_as_transformers(tmp_path)


@pytest.mark.parametrize(
    ("form", "settings", "message"),
    [
        ("unigram", {"tokenizer_class": "T5Tokenizer"}, "tokenizer_class: 'T5Tokenizer' is not"),
        ("unigram", {"tokenizer_class": "LlamaTokenizer"}, "LlamaTokenizer needs a plain BPE"),
        ("unigram", {"auto_map": {"AutoTokenizer": ["a.B", None]}}, "auto_map: Kernweave runs no"),
        ("unigram", {"fast_tokenizer_files": ["tokenizer.4.0.json"]}, "fast_tokenizer_files: this"),
        ("unigram", {"added_tokens_decoder": {"x": {}}}, "decoder.x: its key is not a token's"),
        ("unigram", {"added_tokens_decoder": {"9": {}}}, "'content' is missing"),
        ("unigram", {"eos_token": 2}, "eos_token: expected text, found 2"),
        ("unigram", {"split_special_tokens": "no"}, "split_special_tokens: expected true or"),
        ("sentencepiece", {"tokenizer_class": "CodeLlamaTokenizer"}, "the fill_token <FILL_ME>"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(tmp_path, form, settings, message):
    save_tokenizer(tmp_path, form, STORED, tokenizer_config=settings)
    with pytest.raises(KernweaveError, match=re.escape(message)):
        text_of(tmp_path).encode("a <FILL_ME> b", chat=False)
