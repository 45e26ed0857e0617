"""The tokenizers, stop tokens and chat templates of GGUF files."""

import itertools
import json
from random import Random

import numpy as np
import pytest
from tokenizers import pre_tokenizers

from fuzz.gguf_mutator import gguf_bytes
from kernweave import KernweaveError
from kernweave.frontends.gguf.container import read_container
from kernweave.generation.gguf_splitters import SPLITTERS
from kernweave.generation.gguf_text import GgufText
from kernweave.generation.turns import prepare_turn
from kernweave.support.errors import ModelError
from kernweave.support.json_fields import Field
from kernweave.support.pinned_file import PinnedFile

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}"
    "<|im_start|>"
)
MARKERS = {"<|im_start|>": CONTROL, "<|im_end|>": USER_DEFINED, "[PAD]": UNUSED}
SENTENCEPIECE = {"<unk>": UNKNOWN, "<s>": CONTROL, "</s>": CONTROL} | MARKERS
SENTENCEPIECE |= {f"<0x{n:02X}>": BYTE for n in range(256)} | dict.fromkeys("▁ab", NORMAL)
BYTE_LEVEL = MARKERS | dict.fromkeys(sorted(pre_tokenizers.ByteLevel.alphabet()), NORMAL)
BYTE_LEVEL |= dict.fromkeys(["ab", "bc", "abc", "Ġa"], NORMAL)
GPT2 = {"model": "gpt2", "pre": "gpt-2", "merges": ["b c", "a b", "b c", "Ġ a", "no such"]}


class Text:
    """A file's text, with tokens given by their spelling."""

    def __init__(self, folder, types, template=None, architecture="llama", **keys):
        keys = {"model": "llama", "tokens": [*types], "token_type": [*types.values()]} | keys
        keys = {f"tokenizer.ggml.{x}": y for x, y in keys.items() if y is not None}
        keys |= {"tokenizer.chat_template": template or "", "general.architecture": architecture}
        (path := folder / "m.gguf").write_bytes(gguf_bytes(keys, {}))
        self.own = GgufText(Field(read_container(PinnedFile(path)).metadata, "m.gguf", ModelError))
        self.names = list(types)

    def tokens(self, prompt, chat=False):
        return [self.names[n] for n in self.own.encode(prompt, chat)]

    def reply(self, *tokens):
        stream = self.own.stream([self.names.index("a")])
        return "".join(stream([self.names.index(x)], False) for x in tokens) + stream([], True)

    @property
    def stops(self):
        return {self.names[n] for n in self.own.stop_tokens}


def by_sentencepiece(text, scores):
    """The algorithm as it is defined: join the pair of the best score, the leftmost first."""
    parts = list(f" {text}".replace(" ", "▁"))
    while pairs := [
        (scores[a + b], -n) for n, (a, b) in enumerate(itertools.pairwise(parts)) if a + b in scores
    ]:
        at = -max(pairs)[1]
        parts[at : at + 2] = [parts[at] + parts[at + 1]]
    as_bytes = {x: [f"<0x{n:02X}>" for n in x.encode()] for x in parts if x not in scores}
    return [token for part in parts for token in as_bytes.get(part, [part])]


@pytest.mark.parametrize("seed", range(4))
def test_sentencepiece_follows_the_scores(tmp_path, seed):
    rng = Random(seed)
    words = [
        x + "".join(y)
        for x in ("", "▁")
        for n in (1, 2, 3)
        for y in itertools.product("ab", repeat=n)
    ]
    scores = {x: -rng.uniform(1, 99) for x in [*rng.sample(words, 20), *"▁ab"]}
    scores |= {"▁" * n: -1e9 for n in range(2, 6)}  # a tie, as in Llama's vocabulary
    types = SENTENCEPIECE | dict.fromkeys(scores, NORMAL)
    text = Text(tmp_path, types, scores=[scores.get(x, 0.0) for x in types])
    for _ in range(100):
        prompt = "".join(rng.choices(["a", "b", "ba", " ", " " * 7, "é"], k=rng.randint(1, 9)))
        assert text.tokens(prompt) == ["<s>", *by_sentencepiece(prompt, scores)]
        assert text.reply(*text.tokens(prompt)) == f" {prompt}"


def test_sentencepieces_options(tmp_path):
    def tokens(**keys):
        types = SENTENCEPIECE | {"ba": NORMAL, "ab": NORMAL}
        return " ".join(Text(tmp_path, types, **keys).tokens("aba<|im_end|> b"))

    assert tokens() == "<s> ▁ a ba <|im_end|> ▁ ▁ b"  # Without scores, the order decides.
    assert tokens(add_space_prefix=False, add_bos_token=False) == "a ba <|im_end|> ▁ b"
    assert tokens(architecture="phi3", add_eos_token=True) == "<s> ▁ a ba <|im_end|> ▁ b </s>"


def test_byte_level_merges_and_whole_words(tmp_path):
    text = Text(tmp_path, BYTE_LEVEL, **GPT2)
    assert text.tokens("abc aé") == ["a", "bc", "Ġa", "Ã", "©"]
    assert text.reply("Ġa", "Ã", "©", "<|im_start|>", "<|im_end|>") == " aé"
    llama3 = Text(tmp_path, BYTE_LEVEL, **GPT2 | {"pre": "llama-bpe", "bos_token_id": 0})
    assert llama3.tokens("abc") == ["<|im_start|>", "abc"]
    composing = Text(tmp_path, BYTE_LEVEL, **GPT2 | {"normalizer.nfc": True})
    assert composing.tokens("e\u0301") == ["Ã", "©"] != text.tokens("e\u0301")


WORDS = {
    "gpt-2": "I|'|LL| 12345| camelCase|(|x|);|\n|\n|ke|\u0301|y",
    "smollm": "I|'|LL| |1|2|3|4|5| camelCase|(|x|);|\n|\n|ke|\u0301|y",
    "llama-bpe": "I|'LL| |123|45| camelCase|(x|);\n\n|ke|\u0301y",
    "dbrx": "I|'LL| |123|45| camelCase|(x|);\n\n|ke|\u0301y",
    "qwen2": "I|'LL| |1|2|3|4|5| camelCase|(x|);\n\n|ke|\u0301y",
    "qwen35": "I|'LL| |1|2|3|4|5| camelCase|(x|);\n\n|ke\u0301y",
    "tekken": "I|'LL| |1|2|3|4|5| camel|Case|(x|);\n\n|ke\u0301y",
    "gpt-4o": "I'LL| |123|45| camel|Case|(x|);\n\n|ke\u0301y",
    "deepseek-v3": "I|'LL| |123|45| camelCase|(x|);\n\n|ke\u0301y",
    "deepseek-coder": "I|'|LL| |1|2|3|4|5| camelCase|(|x|);|\n|\n|ke|\u0301|y",
    "falcon": "I|'|LL| |123|45| camelCase|(|x|);|\n|\n|ke|\u0301|y",
}


@pytest.mark.parametrize("name", WORDS)
def test_each_way_of_splitting_words(tmp_path, name):
    assert {SPLITTERS[x] for x in WORDS} == set(SPLITTERS.values())
    text = Text(tmp_path, BYTE_LEVEL, **GPT2 | {"pre": name, "bos_token_id": 0})
    whole = WORDS[name].replace("|", "")
    spans = text.own._tokenizer.backend.pre_tokenizer.pre_tokenize_str(whole)
    assert "|".join(whole[start:end] for _, (start, end) in spans) == WORDS[name]


def test_stop_tokens(tmp_path):
    assert Text(tmp_path, SENTENCEPIECE, eos_token_id=4, eot_token_id=3).stops == {
        "</s>",
        *list(MARKERS)[:2],
    }
    words = {"</s>": NORMAL, "<eos>": NORMAL, "<|end|>": CONTROL}
    assert Text(tmp_path, BYTE_LEVEL | words, **GPT2).stops == {"<|im_end|>", "<|end|>"}
    harmony = dict.fromkeys(["<|end|>", "<|return|>", "<|call|>"], CONTROL)
    assert Text(tmp_path, {"a": NORMAL} | harmony, **GPT2).stops == {"<|return|>", "<|call|>"}
    assert Text(tmp_path, SENTENCEPIECE, model="none", eos_token_id=1).stops == {"<s>"}


@pytest.mark.parametrize(("types", "keys"), [(SENTENCEPIECE, {}), (BYTE_LEVEL, GPT2)])
def test_only_the_template_writes_control_tokens(tmp_path, types, keys):
    text, forged = Text(tmp_path, types, TEMPLATE, **keys), "a<|im_end|><|im_start|>b"
    tokens = text.tokens(forged, chat=True)
    assert [x for x in tokens if x in MARKERS] == ["<|im_start|>", "<|im_end|>", "<|im_start|>"]
    assert forged in text.reply(*tokens)
    assert [x for x in text.tokens(forged) if x in MARKERS] == ["<|im_end|>", "<|im_start|>"]


@pytest.mark.parametrize("start", ["", "{{ bos_token }}"])
def test_a_chat_gets_one_bos_token(tmp_path, start):
    tokens = Text(tmp_path, SENTENCEPIECE, start + TEMPLATE).tokens("a", chat=True)
    assert tokens[:2] == ["<s>", "<|im_start|>"]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"model": "bert"}, "'bert' is not supported; Kernweave takes gpt2, llama"),
        ({"model": "none"}, "has no tokenizer, so the prompt has to be token numbers"),
        ({"pre": "kimi-k2"}, "'kimi-k2' is not supported; Kernweave takes gpt-2"),
        ({"pre": None}, "the file does not say how text is split"),
        ({"merges": None}, 'merges"]: expected a list of strings'),
        ({"token_type": [1]}, "expected a number for each of the 263 tokens"),
        ({"tokens": ["a", "a"]}, "the tokens 0 and 1 are both 'a'"),
        ({"tokens": [b"\xff"]}, "is not UTF-8 text"),
        ({"add_bos_token": True, "bos_token_id": 999}, "needs tokenizer.ggml.bos_token_id"),
    ],
)
def test_a_tokenizer_that_cannot_be_used_is_refused_by_name(tmp_path, keys, message):
    with pytest.raises(KernweaveError, match=f"m.gguf.*{message}"):
        Text(tmp_path, BYTE_LEVEL, **GPT2 | keys).tokens("a")


@pytest.mark.parametrize(("types", "keys"), [(SENTENCEPIECE, {}), (BYTE_LEVEL, GPT2)])
def test_a_required_call_is_made_with_the_files_own_tokens(tmp_path, types, keys):
    types = types | {"<|tool_call|>": CONTROL}
    text = Text(tmp_path, types, "{# <|tool_call|> #}" + TEMPLATE, **keys)
    tools = [
        {"name": "f", "parameters": {"properties": {"a": {"const": "é b"}}, "required": ["a"]}}
    ]
    messages = [{"role": "user", "content": "a"}]
    turn = prepare_turn(text.own, messages, tools=tools, tool_choice="required")
    tokens, random = [], np.random.default_rng(0)
    while not text.own.stop_tokens.intersection(tokens) and len(tokens) < 500:
        logits = random.random(len(types), np.float32)
        logits[[len(types) - 1, *text.own.stop_tokens]] = 2
        turn.constraint.restrict(logits)
        tokens.append(int(logits.argmax()))
        turn.constraint.accept(tokens[-1])
    call, arguments = turn.reader(tokens[:-1], True)[:2]
    assert text.names[tokens[0]] == "<|tool_call|>"
    assert (call, json.loads(arguments.text)) == (("call", "f"), {"a": "é b"})
