"""Small tokenizers in the forms that published checkpoints have, with the files around them."""

import functools
import json

from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)

from kernweave.frontends.sources import locate
from kernweave.generation.text import Text

CORPUS = [
    "hi yo, it's 2024 . The end  12 isn't <b>here</b> ! a<b|c> im_end user\n\n",
    "cafe\u0301 café कि   x's ' do n't <|end |> </ s>",
]


def _trained(tokenizer, **options):
    tokenizer.train_from_iterator(CORPUS, trainers.BpeTrainer(show_progress=False, **options))
    return json.loads(tokenizer.to_str())["model"]


def _byte_level():
    """Its merges cross every boundary, so each way of splitting words gives other tokens."""
    whole = Tokenizer(models.BPE())
    whole.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    model = _trained(whole, initial_alphabet=alphabet, max_token_length=7)
    vocabulary = model["vocab"] | {"unmerged": len(model["vocab"])}
    tokenizer = Tokenizer(
        models.BPE(vocabulary, [*map(tuple, model["merges"])], ignore_merges=True)
    )
    digits = pre_tokenizers.Split(Regex(r"\d{1,3}"), "isolated")
    words = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([digits, words])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _sentencepiece():
    """As Llama 2's: the normaliser puts a space before each stretch between added tokens."""
    words = Tokenizer(models.BPE())
    words.pre_tokenizer = pre_tokenizers.Metaspace()
    first = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(0xF0))]
    model = _trained(words, special_tokens=first)
    options = {"unk_token": "<unk>", "byte_fallback": True, "fuse_unk": True}
    tokenizer = Tokenizer(models.BPE(model["vocab"], [*map(tuple, model["merges"])], **options))
    spacing = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    tokenizer.normalizer = normalizers.Sequence(spacing)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    return tokenizer


def _unigram():
    """Its model reaches the special tokens from plain text, and its normaliser folds characters."""
    letters = sorted({*"".join(CORPUS).lower(), *map(chr, range(33, 127)), "▁"} - {" "})
    pieces = [(x, 0.0) for x in ("<unk>", "<s>", "</s>")] + [(x, -2.0) for x in letters]
    tokenizer = Tokenizer(models.Unigram([*pieces, ("▁hi", -1.0)], 0))
    tokenizer.normalizer = normalizers.Sequence([normalizers.NFKC(), normalizers.Lowercase()])
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    tokenizer.decoder = decoders.Metaspace(prepend_scheme="first")
    return tokenizer


FORMS = {"byte_level": _byte_level, "sentencepiece": _sentencepiece, "unigram": _unigram}


@functools.cache
def _stored(form):
    return FORMS[form]().to_str()


def bare_tokenizer(form):
    return Tokenizer.from_str(_stored(form))


def special(text, **flags):
    return AddedToken(text, **{"special": True, "normalized": False} | flags)


def save_tokenizer(folder, form, added, opens=False, model_type="llama", **files):
    """`opens` puts <s> before a plain prompt. Each of `files` is written as JSON."""
    tokenizer = bare_tokenizer(form)
    tokenizer.add_tokens(added)
    if opens:
        start = [("<s>", tokenizer.token_to_id("<s>"))]
        tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=start)
    folder.mkdir(exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    for name, value in ({"config": {"model_type": model_type}} | files).items():
        (folder / f"{name}.json").write_text(json.dumps(value))
    return tokenizer


def text_of(folder):
    return Text(folder, locate(folder / "config.json").json)
