"""Configs, chat templates, streaming and the command; then a real model."""

import io
import itertools
import json
import random
import re
import shutil
from unittest import mock

import numpy as np
import pytest
import torch
import transformers
from safetensors.numpy import load_file, save_file
from tokenizers import Tokenizer, decoders, models

import kernweave
from kernweave import KernweaveError
from kernweave.frontends.decoder.caches import blank_feeds, caches_of
from kernweave.runtime.native import Code
from tests.helpers.language_models import edit_config, save_byte_tokenizer, saved_model
from tests.helpers.tokenizer_files import text_of

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEMPLATE = """{% for message in messages %}
  {% if message.role == 'tool' %}{{ raise_exception('no tools') }}{% endif %}
  {% generation %}{{ message | tojson }}{% endgeneration %}{{ eos_token }}
  {% if loop.index == 9 %}{% break %}{% endif %}
{% endfor %}
{% if tools is not none or documents is not none %}extras{% endif %}
{% if add_generation_prompt %}reply:{% endif %}"""
MESSAGES = [{"role": "system", "content": "<é & 'ü'>"}, {"role": "user", "content": "hi"}]


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    saved_model(folder, "llama", vocab_size=257)
    save_byte_tokenizer(folder, chat_template=TEMPLATE)
    return folder


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "m")


@pytest.fixture
def links():
    """Watches LLVM's linker. All native code passes through it, whether it is cached or new."""
    link = Code.__init__
    with mock.patch.object(Code, "__init__", autospec=True, side_effect=link) as spy:
        yield spy


@pytest.mark.parametrize("home", ["settings", "list", "file"])
def test_a_chat_template_gives_transformers_tokens(folder, home):
    if home == "list":
        named = [{"name": "rag", "template": "x"}, {"name": "default", "template": TEMPLATE}]
        save_byte_tokenizer(folder, chat_template=named)
    if home == "file":
        save_byte_tokenizer(folder)
        (folder / "chat_template.jinja").write_text(TEMPLATE)
    theirs, ours = transformers.PreTrainedTokenizerFast.from_pretrained(folder), text_of(folder)
    for prompt, messages in [(MESSAGES, MESSAGES), ("hi", MESSAGES[1:])]:
        want = theirs.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        assert ours.encode(prompt, chat=True) == want and 256 in want
    assert ours.encode("hi", chat=False) == theirs("hi")["input_ids"]


def test_streamed_pieces_hold_whole_characters(folder):
    text, sentence = text_of(folder), "naïve 語 🙂!"
    tokens, more = text.encode(sentence, chat=False), text.stream([256])
    assert list(filter(None, (more([token], False) for token in tokens))) == list(sentence)
    assert more(tokens[2:3], False) == "" and more([], True) == "\ufffd"
    assert text.stream(tokens[:3])(tokens[3:5], False) == "ïv"  # the prompt ends within a character


def test_any_bytes_stream_to_what_they_decode_to(folder):
    text, rng = text_of(folder), random.Random(0)
    theirs = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    choices = [*text.encode("a é語\ufffd", chat=False), 256]
    for _ in range(500):
        prompt = text.encode(rng.choice(["a", "語", "a\ufffd"]), chat=False)
        steps = [rng.choices(choices, k=rng.randint(1, 3)) for _ in range(4)]
        more = text.stream(prompt)
        streamed = "".join(more(step, step is steps[-1]) for step in steps)
        want = theirs.decode(sum(steps, prompt), skip_special_tokens=True)
        assert theirs.decode(prompt) + streamed == want


def save_sentencepiece(folder):
    """Token 0 is special, 1 to 3 are "▁", "▁a" and "b", and the bytes follow."""
    words = ["<s>", "▁", "▁a", "b", *(f"<0x{byte:02X}>" for byte in range(256))]
    tokenizer = Tokenizer(models.BPE({word: n for n, word in enumerate(words)}, []))
    spaces, first_space = decoders.Replace("▁", " "), decoders.Strip(" ", 1, 0)
    steps = [spaces, decoders.ByteFallback(), decoders.Fuse(), first_space]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.add_special_tokens(["<s>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    return tokenizer


@pytest.mark.parametrize(
    ("reply", "want"),
    [
        (["語".encode() + "🙂".encode()[:2]], "語\ufffd\ufffd"),
        ([b"\n\x80", 2, "語".encode(), 2], "\n\ufffd a語 a"),
    ],
    ids=["unfinished", "stray"],
)
def test_a_bad_byte_in_a_sentencepiece_stream_spoils_no_other_character(folder, reply, want):
    save_sentencepiece(folder)
    runs = [[x] if isinstance(x, int) else [4 + byte for byte in x] for x in reply]
    more = text_of(folder).stream([3])
    assert "".join(more([token], False) for token in sum(runs, [])) + more([], True) == want


def test_sentencepiece_streams_keep_their_spaces_and_bytes(folder):
    tokenizer = save_sentencepiece(folder)
    parts = [[0] * 4, [1], [2], [3], *([4 + byte for byte in x.encode()] for x in "\n語🙂")]
    text = text_of(folder)
    for chosen in itertools.product(parts, repeat=4):
        prompt, reply = chosen[0] + chosen[1], chosen[2] + chosen[3]
        more = text.stream(prompt)
        streamed = "".join(more([token], False) for token in reply)
        assert tokenizer.decode(prompt) + streamed == tokenizer.decode(prompt + reply)


def test_the_tokenizers_end_token_stops_a_reply_too(folder):
    assert text_of(folder).stop_tokens == {256}
    (folder / "generation_config.json").write_text('{"eos_token_id": 7}')
    assert text_of(folder).stop_tokens == {7, 256}
    save_byte_tokenizer(folder, eos_token=None)
    assert text_of(folder).stop_tokens == {7}


@pytest.mark.parametrize("home", ["chat_template.jinja", "chat_template.json"])
def test_a_decoder_does_not_go_back_to_its_files(folder, home):
    save_byte_tokenizer(folder)
    template = "{{ bos_token }}{{ messages[0].content }}"
    saved = template if home.endswith("jinja") else json.dumps({"chat_template": template})
    (folder / home).write_text(saved)
    (folder / "special_tokens_map.json").write_text('{"bos_token": "a"}')
    want = kernweave.Decoder(folder).generate("hi", max_tokens=9)
    assert want.read() and want.report["prompt_tokens"] == 3
    (folder / "generation_config.json").write_text(f'{{"eos_token_id": {want.tokens[-1]}}}')
    replaced, deleted = kernweave.Decoder(folder), kernweave.Decoder(folder)
    for path in [*folder.glob("*.json"), folder / home]:
        path.write_text("[")
    replies = [replaced.generate("hi")]
    shutil.rmtree(folder)
    for reply in [*replies, deleted.generate("hi")]:
        assert want.text.startswith(reply.read().rstrip("\ufffd"))
        assert reply.tokens == want.tokens[: want.tokens.index(want.tokens[-1]) + 1]


@pytest.mark.parametrize("name", ["tokenizer.json", "tokenizer_config.json"])
def test_a_bad_tokenizer_file_is_named_once_text_is_needed(folder, name):
    (folder / name).write_text("version https://git-lfs.github.com/spec/v1")
    decoder = kernweave.Decoder(folder)
    assert decoder.start().feed([1, 2]).shape == (1, 257)
    with pytest.raises(KernweaveError, match=f"{name}: this is a Git LFS pointer"):
        decoder.generate("hi")


def test_the_commands_prompt_and_system_message_stay_text(folder, cli):
    save_byte_tokenizer(folder, chat_template="{{ messages | map(attribute='content') | join }}")
    for options, count in [("", 5), ("--system <end>", 10), ("--no-chat", 1)]:
        report = cli(f"generate m --prompt <end> {options} --max-tokens 0 --json")
        assert report["prompt_tokens"] == count


def test_no_prompt_or_reply_compiles_anything(folder, links):
    decoder = kernweave.Decoder(folder, chunk=64)
    assert links.called
    links.reset_mock()
    for length, speculate in itertools.product([1, 2, 65, 300], [False, True]):
        decoder.generate([1, 2, 3] * length, max_tokens=20, speculate=speculate).read()
    assert not links.called


@pytest.mark.parametrize(
    ("template", "prompt", "message"),
    [
        (TEMPLATE, [{"role": "tool", "content": ""}], "refuses these messages: no tools"),
        (TEMPLATE, [{"role": "user"}], "a 'role' and a 'content'"),
        (TEMPLATE, "\udc80", "not valid text"),
        ("{% if %}", "hi", "tokenizer_config.json: the chat template failed"),
        ("{{ messages.append(1) }}", "hi", "the chat template failed: .*unsafe"),
        ("\n", "hi", "tokenizer_config.json: the chat template made no text"),
        (None, MESSAGES, "has no chat template"),
        (None, "", "the prompt is empty"),
    ],
)
def test_a_bad_prompt_or_template_is_named(folder, template, prompt, message):
    save_byte_tokenizer(folder, chat_template=template)
    with pytest.raises(KernweaveError, match=message):
        text_of(folder).encode(prompt, chat=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model_type": "gemma"}, "model_type: 'gemma' is not supported; Kernweave takes llama"),
        ({"hidden_act": "mish"}, "hidden_act: 'mish' is not supported"),
        ({"use_sliding_window": True}, "use_sliding_window: this option is not supported"),
        ({"layer_types": ["full_attention", "sliding_attention"]}, "[1]: 'sliding_attention' is"),
        ({"rope_scaling": {"type": "ntk"}}, "rope_scaling.type: 'ntk' is not supported"),
        ({"rope_parameters": {"rope_type": "dynamic"}}, "rope_type: 'dynamic' is not supported"),
        ({"rope_parameters": {"full_attention": {}}}, "full_attention: this option is not"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor: this option is not supported"),
        ({"quantization_config": {"bits": 4}}, "quantization_config: it names no quant_method"),
        ({"model_type": "qwen4_text", "ple_layer_ids": [1]}, "ple_layer_ids: this option is"),
        ({"num_key_value_heads": 3}, "num_attention_heads: expected a multiple of 3"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers: 1000000000 is too large"),
        ({"hidden_size": "32"}, "hidden_size: expected a whole number"),
        ({"rms_norm_eps": -1}, "rms_norm_eps: expected a positive number"),
        ({"num_hidden_layers": 3}, "calls for 'layers.2.input_layernorm.weight', which it lacks"),
        ({"intermediate_size": 40}, "has the shape [48, 32], but the config calls for [40, 32]"),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, dict) else "",
)
def test_an_option_that_cannot_be_honoured_is_refused_by_name(folder, options, message):
    edit_config(folder, **options)
    with pytest.raises(KernweaveError, match=re.escape(message)):
        kernweave.Decoder(folder)


def test_a_tensor_that_the_config_does_not_explain_is_refused(folder):
    path, bias = folder / "model.safetensors", {"model.layers.1.mlp.up_proj.bias": np.ones(48)}
    save_file(load_file(path) | bias, path)
    with pytest.raises(KernweaveError, match="no use for 'layers.1.mlp.up_proj.bias'"):
        kernweave.Decoder(folder)


def test_the_usual_weights_are_taken_from_among_others(folder):
    want = kernweave.Decoder(folder).start().feed([1, 2])
    save_file({"other": np.ones(1)}, folder / "consolidated.safetensors")
    np.testing.assert_array_equal(kernweave.Decoder(folder).start().feed([1, 2]), want)
    for path in folder.glob("*.safetensors"):
        path.rename(path.with_suffix(".bin"))
    with pytest.raises(KernweaveError, match="config.json: neither model.safetensors nor"):
        kernweave.Decoder(folder)


def test_other_commands_given_the_folder_point_to_generate(folder, cli):
    assert "m: Is a directory; for a language model, use `kernweave generate`" in cli("run m", 1)


def test_the_step_is_an_ordinary_compiled_model(folder):
    model = kernweave.compile(folder / "config.json")
    feeds = blank_feeds(model.signature, [1, 2, 3], 0, 2)
    got = model.run(feeds)["logits"]
    np.testing.assert_array_equal(got, kernweave.Decoder(folder).start().feed([1, 2, 3], 2))
    (pool,) = {cache.pool for cache in caches_of(model.signature)}
    for name in ("tokens", "positions", "sequences", "wanted", pool):
        with pytest.raises(KernweaveError, match="out of range"):
            model.run(feeds | {name: feeds[name] + (1 << 30)})


def test_the_command(folder, cli, monkeypatch):
    line = "generate m --prompt hello --max-tokens 12"
    first = cli(f"{line} --save-snapshot s --json")
    reply = kernweave.Decoder(folder).generate("hello", max_tokens=12)
    assert "".join(reply) == first["text"] and reply.tokens == first["tokens"]
    assert first["prefill_tokens_per_second"] > 0 and first["decode_tokens_per_second"] > 0
    again = cli(f"{line} --snapshot s --no-speculate --json")
    assert again["tokens"] == first["tokens"] and again["reused_tokens"] == first["prompt_tokens"]
    shown = cli(f"{line} --chunk 7")
    assert shown.startswith(first["text"] + "\nprompt: ") and "tokens/s; stopped at --max" in shown
    assert cli(f"{line} --system brief --json")["prompt_tokens"] > first["prompt_tokens"]
    sampled = [cli(f"{line} --temperature 1 --top-k 50 --seed {n} --json") for n in (1, 1, 2)]
    assert sampled[0]["tokens"] == sampled[1]["tokens"] != sampled[2]["tokens"]
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO("\ufeffé\n".encode())))
    assert cli("generate m --prompt - --no-chat --json")["prompt_tokens"] == 3
    assert "s: it was made with the precision f32" in cli(
        f"{line} --snapshot s --precision int8", 1
    )


def test_the_command_writes_what_it_can_in_a_narrow_encoding(folder, cli, monkeypatch):
    text = kernweave.Decoder(folder).generate("hello", max_tokens=40).read()
    monkeypatch.setattr("sys.stdout", screen := io.TextIOWrapper(io.BytesIO(), "ascii", newline=""))
    cli("generate m --prompt hello --max-tokens 40")
    assert not text.isascii() and screen.buffer.getvalue() == f"{text}\n".encode("ascii", "replace")


@pytest.mark.parametrize(
    ("data", "message"),
    [(None, "found nothing"), (b"", "found nothing"), (b"caf\xe9", "not UTF-8 text at byte 3")],
)
def test_a_closed_empty_or_undecodable_input_is_named(folder, cli, monkeypatch, data, message):
    monkeypatch.setattr("sys.stdin", None if data is None else io.TextIOWrapper(io.BytesIO(data)))
    assert message in cli("generate m --prompt -", 1)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("absent", "absent: not a folder with a config.json, nor a hub name"),
        (".", "config.json: No such file"),
        ("m --precision int3", "precision 'int3' is not one of"),
        ("m --cache-dtype int4", "dtype is one of float32"),
        ("m --top-p 2", "top_p must be above 0 and at most 1"),
        ("m --snapshot absent", "absent: there is no such snapshot file"),
        ("m --save-snapshot absent/s", "there is no folder absent"),
        ("m --save-snapshot m/model.safetensors", "it is not a snapshot"),
    ],
)
def test_the_commands_mistakes_cost_no_compile(folder, cli, line, message, monkeypatch):
    monkeypatch.setattr("kernweave.generation.decoder.compile_file", None)
    assert message in cli(f"generate {line} --prompt hi", 1)


def test_smollm2_gives_transformers_greedy_tokens_and_never_recompiles(links):
    try:
        decoder = kernweave.Decoder(SMOL, threads=2, chunk=128)
    except KernweaveError as error:
        if "cannot download" not in str(error):
            raise
        pytest.skip(str(error))
    assert links.called
    links.reset_mock()
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    records = json.dumps([{"id": n, "name": f"item {n}", "square": n * n} for n in range(23)])
    for prompt in ("Why is the sky blue?", f"Repeat this JSON exactly:\n{records}"):
        messages = [{"role": "user", "content": prompt}]
        given = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_tensors="pt"
        )
        want = model.generate(**given, max_new_tokens=64, do_sample=False)[0]
        want = want[given["input_ids"].shape[1] :].tolist()
        for speculate in (False, True):
            reply = decoder.generate(prompt, max_tokens=64, speculate=speculate)
            assert "".join(reply) == tokenizer.decode(want, skip_special_tokens=True)
            assert reply.tokens == want
    assert reply.report["accepted_guesses"] > 20 and len(reply.state) > 512
    assert not links.called
