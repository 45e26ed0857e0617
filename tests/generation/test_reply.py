"""Sampling options and stop strings, on logits that need no model."""

from collections import Counter

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from kernweave import KernweaveError
from kernweave.generation.parts import Part
from kernweave.generation.prefixes import chosen_marks, shared_length
from kernweave.generation.reply import Reply, Request
from kernweave.generation.sampling import Sampler, Sampling
from kernweave.generation.stop_strings import StopStrings
from tests.helpers.language_models import save_byte_tokenizer
from tests.helpers.tokenizer_files import text_of


@pytest.mark.parametrize("seed", range(24))
def test_sampling_follows_the_odds_that_transformers_gives(seed):
    rng = np.random.default_rng(seed)
    logits, prompt = rng.normal(0, 3, 700).astype(np.float32), rng.integers(0, 700, 300)
    heat, k = rng.choice([0.7, 1.5]), rng.choice([0, 0, 9, 600])
    p, least = rng.choice([1, 0.8]), rng.choice([0, 0.1])
    options = Sampling(heat, k, p, least, 1.4, logit_bias={3: 9, logits.argmax(): -np.inf})
    steps = [
        transformers.SequenceBiasLogitsProcessor({(3,): 9.0, (int(logits.argmax()),): -np.inf}),
        transformers.RepetitionPenaltyLogitsProcessor(1.4),
        transformers.TemperatureLogitsWarper(float(heat)),
        transformers.TopKLogitsWarper(int(k or 700)),
        transformers.TopPLogitsWarper(p),
        transformers.MinPLogitsWarper(least),
    ]
    want = transformers.LogitsProcessorList(steps)(
        torch.tensor(prompt[None]), torch.tensor(logits[None])
    )
    counts = np.zeros(700)
    for fraction in (np.arange(300) + 0.5) / 300:
        sample = Sampler(options, prompt, 700)
        sample._drawn = [fraction]
        counts[sample(logits)] += 1
    odds = want.softmax(1)[0].numpy()
    assert not counts[odds == 0].any()
    np.testing.assert_allclose(counts / 300, odds, atol=1.01 / 300)


def test_presence_and_frequency_count_the_reply_and_repetition_the_prompt_too(rng):
    options = Sampling(repetition_penalty=1.2, presence_penalty=0.7, frequency_penalty=0.3)
    sample, counts = Sampler(options, [1, 1, 4], 8), Counter()
    for logits in rng.normal(0, 2, (200, 8)).astype(np.float32):
        want = []
        for token, x in enumerate(logits):
            if counts[token] or token in (1, 4):
                x = x / 1.2 if x > 0 else x * 1.2
            want.append(x - 0.7 * (counts[token] > 0) - 0.3 * counts[token])
        assert sample(logits) == np.argmax(want)
        counts[np.argmax(want)] += 1


def test_top_k_holds_at_a_temperature_that_makes_all_weights_equal(rng):
    logits = rng.normal(0, 3, 5000).astype(np.float32)
    sample = Sampler(Sampling(1e9, 40, seed=0), [], 5000)
    assert {sample(logits) for _ in range(400)} == set(np.argsort(-logits)[:40].tolist())


@pytest.mark.filterwarnings("error")
def test_options_may_be_numpys_narrow_numbers():
    half = np.float16(0.5)
    assert Sampling(np.float32(0.5), presence_penalty=half) == Sampling(0.5, presence_penalty=0.5)


def test_the_spellings_of_llama_cpp_mean_no_limit():
    assert Sampling(top_k=0, seed=-1) == Sampling(top_k=-1) == Sampling()
    assert Sampling(seed=0).seed == 0 and Sampling(logit_bias={"7": 2}).logit_bias == {7: 2}
    assert [Request([1], max_tokens=n).max_tokens for n in (-1, None, 0)] == [None, None, 0]


@pytest.mark.parametrize(
    "options",
    [
        {"min_p": 1.5},
        {"repetition_penalty": 0},
        {"presence_penalty": np.nan},
        {"frequency_penalty": "1"},
        {"temperature": 10**400},
        {"logit_bias": [1]},
        {"logit_bias": {1: np.inf}},
        {"logit_bias": {-1: 1}},
        {"logit_bias": {8: 1}},
    ],
    ids=lambda options: next(iter(options)),
)
def test_a_bad_option_is_named(options):
    with pytest.raises(KernweaveError, match=next(iter(options))):
        Sampler(Sampling(**options), [], 8)


@given(st.lists(st.text("abc", max_size=4)), st.lists(st.text("abc", min_size=1, max_size=4)))
def test_text_ends_before_the_first_stop_string_however_it_is_split(pieces, stops):
    whole, stream, shown = "".join(pieces), StopStrings(stops), ""
    want = whole
    for end in range(len(whole), 0, -1):
        if lengths := [len(stop) for stop in stops if whole[:end].endswith(stop)]:
            want = whole[: end - max(lengths)]
    for piece in pieces:
        if stream.found is None:
            shown += stream(piece)
    held = stream.release()
    assert shown + held == want and (stream.found is None) == (want == whole)
    assert not held or any(stop.startswith(held) for stop in stops)


@pytest.mark.parametrize(
    ("options", "text", "count", "reason"),
    [
        ({}, "caf\xe9 au lait", 14, "end"),
        ({"stop": "\xe9 a"}, "caf", 7, "stop"),
        ({"stop": ["lait!", "zz"]}, "caf\xe9 au lait", 14, "end"),
        ({"stop": "au l", "max_tokens": 8}, "caf\xe9 au", 8, "max_tokens"),
        ({"stop": "au", "max_tokens": 8}, "caf\xe9 ", 8, "stop"),
        ({"ignores_end": True}, "caf\xe9 au lait!", 15, "context"),
    ],
    ids=str,
)
def test_a_reply_ends_alike_with_or_without_guesses(options, text, count, reason, tmp_path):
    tokens = save_byte_tokenizer(tmp_path).encode("caf\xe9 au lait<end>!").ids
    (tmp_path / "config.json").write_text("{}")
    rows = np.eye(257, dtype=np.float32)[tokens]
    single, guessed = (Reply(Request([1], **options), text_of(tmp_path), 257, 16) for _ in "12")
    shown = [single.take(row[None])[0] for row in rows if not single.stop_reason]
    guessed.take(rows, tokens[:-1])
    assert "".join(part.text for parts in shown for part in parts) == text
    for reply in (single, guessed):
        assert (reply.text, reply.tokens, reply.stop_reason) == (text, tokens[:count], reason)


def test_stop_strings_apply_to_the_answer_alone(tmp_path):
    save_byte_tokenizer(tmp_path)
    (tmp_path / "config.json").write_text("{}")
    script = [Part("reasoning", "ab"), Part("answer", "xa"), Part("call", "b"), Part("answer", "b")]
    request = Request([1], max_tokens=1, stop="ab", reader=lambda *_: script)
    parts, _ = Reply(request, text_of(tmp_path), 257, 9).take(np.ones((1, 257), np.float32))
    assert parts == [script[0], Part("answer", "x"), Part("answer", "a"), *script[2:]]


@given(st.lists(st.integers(0, 1)), st.lists(st.integers(0, 1)))
def test_the_shared_length_is_that_of_the_common_prefix(one, other):
    want = max(n for n in range(min(len(one), len(other)) + 1) if one[:n] == other[:n])
    assert shared_length(one, other) == shared_length(bytes(one), bytes(other)) == want


def test_marks_go_to_the_likeliest_turns_and_then_to_the_widest_gaps():
    ends = [900, 950, 1000, 5000, 5040, 5994]
    assert chosen_marks(6000, ends, 0, [], 1) == [5994]
    assert chosen_marks(6000, ends, 0, [], 2) == [900, 5994]
    assert chosen_marks(6000, ends, 0, [], 3) == [900, 5040, 5994]
    assert chosen_marks(6000, ends, 0, [], 4) == [900, 3952, 5040, 5994]
    assert chosen_marks(6000, ends, 5500, [900], 2) == [900, 5994]
    assert chosen_marks(6000, [5900, 5994], 0, [], 2) == [5900, 5994]
    assert chosen_marks(6000, [900, 3000, 5960, 5994], 0, [], 4, 3000) == [900, 3000, 5960, 5994]
    assert chosen_marks(9, [], 0, [], 2) == [8]
