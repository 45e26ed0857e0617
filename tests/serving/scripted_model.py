"""A real, tiny model whose next token depends only on the last one, so its replies are known.

In a chat it says GREETING. A bias on `<think>` or `<tool_call>` makes it reason or call a tool.
After a small letter it recites the alphabet for ever.
"""

import json
import string

import numpy as np
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

from tests.helpers.scripted_model import save_lookup_model

CONTEXT, WIDTH = 60_000, 272
END = "<|im_end|>"
GREETING, THOUGHT, ARGUMENTS = "Grüß you all!", "Let me see", {"city": "Oslo"}
TEMPLATE = r"""
{%- if tools %}{{ '<|im_start|>system\n<tools>' }}{{ tools | tojson }}
  {{- '</tools> Call one as <tool_call>\n{"name": N, "arguments": A}\n</tool_call><|im_end|>\n' }}
{%- endif %}
{%- for m in messages %}{{ '<|im_start|>' + m.role + '\n' }}
  {%- if m.content == 'fail' %}{{ raise_exception('no failures, please') }}{% endif %}
  {%- if m.reasoning_content %}{{ '<think>' + m.reasoning_content + '</think>' }}{% endif %}
  {{- m.content }}
  {%- for call in m.tool_calls %}
    {{- '<tool_call>\n{"name": "' + call.function.name + '", "arguments": ' }}
    {{- call.function.arguments | tojson }}{{ '}\n</tool_call>' }}
  {%- endfor %}{{ '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}
  {%- if enable_thinking is false %}{{ '<think></think>\n' }}{% endif %}
{%- endif %}"""

_ALPHABET = sorted(pre_tokenizers.ByteLevel.alphabet())
_TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
_CALL = ['\n{"name": "weather", "arguments": {"ci', 'ty": "Oslo"}}\n']


def _spelt(text):
    splitter = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    return splitter.pre_tokenize_str(text)[0][0]


_U_UMLAUT = _spelt("ü")  # Its two bytes go to different tokens.
_GREETING = ["Gr" + _U_UMLAUT[0], _U_UMLAUT[1] + _spelt("ß"), _spelt(" you"), _spelt(" all!"), END]
_WORDS = [*_GREETING[:-1], _spelt(THOUGHT), *map(_spelt, _CALL)]
NUMBERS = {x: n for n, x in enumerate([*_ALPHABET, *_WORDS, *_TAGS, "<|im_start|>", END])}
THINKING, CALLING = ({"logit_bias": {NUMBERS[x]: 15}} for x in ("<think>", "<tool_call>"))


def logits_table():
    """Row t holds the logits that follow the token t."""
    table = np.random.default_rng(0).uniform(0, 1, (WIDTH, WIDTH))
    chains = [
        _GREETING,
        ["<think>", _spelt(THOUGHT), "</think>", _GREETING[0]],
        ["<tool_call>", *map(_spelt, _CALL), "</tool_call>", END],
        string.ascii_lowercase + "a",
    ]
    for chain in chains:
        for token, following in zip(chain, chain[1:], strict=False):
            table[NUMBERS[token], NUMBERS[following]] = 30
    table[NUMBERS[_spelt("\n")], NUMBERS[_GREETING[0]]] = 10
    return table.astype(np.float32)


def save_served_model(folder):
    vocabulary = {x: NUMBERS[x] for x in _ALPHABET + _WORDS}
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_tokens([AddedToken(x, normalized=False) for x in _TAGS])
    tokenizer.add_special_tokens(["<|im_start|>", END])
    tokenizer.save(str(folder / "tokenizer.json"))
    head = np.ascontiguousarray(logits_table().T) / WIDTH**0.5
    save_lookup_model(folder, 100 * np.eye(WIDTH), head, CONTEXT)
    settings = {"eos_token": END, "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
