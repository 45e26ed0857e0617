"""Sequences, speculation, sampling and snapshots, on tiny random models."""

import shutil
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import kernweave
from kernweave import KernweaveError
from kernweave.generation.sampling import Sampler, Sampling
from kernweave.generation.speculation import policy
from kernweave.generation.speculation.lookup import PromptLookup
from kernweave.generation.speculation.source import Guess
from kernweave.runtime.cpu import CpuModel
from tests import STORED
from tests.helpers.language_models import (
    HYBRID,
    assert_logits,
    edit_config,
    reference_logits,
    saved_model,
)

PROMPT = np.random.default_rng(0).integers(0, 64, 37).tolist()


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    """The folder, the reference model and ours."""
    folder = tmp_path_factory.mktemp("hybrid")
    model = saved_model(folder, "qwen4_exp", **HYBRID, max_position_embeddings=400)
    return folder, model, kernweave.Decoder(folder, threads=2)


def tokens_of(decoder, prompt=PROMPT, **options):
    reply = decoder.generate(prompt, **{"max_tokens": 40} | options)
    reply.read()
    return reply.tokens


@pytest.fixture
def steps(monkeypatch):
    """The number of tokens in each native call."""
    counts, execute = [], CpuModel._execute

    def counted(self, addresses, sizing, trace):
        counts.append(sizing.symbols["tokens"])
        return execute(self, addresses, sizing, trace)

    monkeypatch.setattr(CpuModel, "_execute", counted)
    return counts


def test_greedy_tokens_are_the_reference_models(hybrid):
    _, model, decoder = hybrid
    tokens = tokens_of(decoder, speculate=False)
    assert reference_logits(model, PROMPT + tokens)[36:-1].argmax(1).tolist() == tokens
    assert tokens_of(decoder) == tokens and len(set(tokens)) > 5


@pytest.mark.parametrize("sampling", [{}, {"temperature": 0.9, "seed": 7, "top_k": 20}], ids=str)
@pytest.mark.parametrize("right", [0, 2, 5])
def test_guesses_change_no_token_however_many_are_right(
    hybrid, right, sampling, monkeypatch, steps
):
    decoder = hybrid[2]
    want = PROMPT + tokens_of(decoder, speculate=False, **sampling)

    class Oracle(PromptLookup):
        def guesses(self):
            ahead = want[len(self._tokens) :][:5]
            return [Guess((token + (n >= right)) % 64, 1) for n, token in enumerate(ahead)]

    monkeypatch.setattr(policy, "PromptLookup", Oracle)
    monkeypatch.setattr(policy.Speculation, "_choose", lambda self, most, _: self._found[:most])
    steps.clear()
    reply = decoder.generate(PROMPT, max_tokens=40, **sampling)
    reply.read()
    assert PROMPT + reply.tokens == want and reply.state.tokens == want[:-1]
    # A rollback takes no step of its own, even in the recurrent layer.
    assert len(steps) == 1 + -(-39 // (right + 1)) == 40 - reply.report["accepted_guesses"]


def test_guesses_fit_in_one_chunk_so_that_a_rollback_takes_no_step(hybrid, monkeypatch, steps):
    decoder = hybrid[2]
    monkeypatch.setattr(decoder, "_engine", replace(decoder._engine, chunk=3))
    monkeypatch.setattr(policy.Speculation, "guesses", lambda self, most, _: [0] * min(most, 7))
    assert len(tokens_of(decoder, [1, 2], max_tokens=10)) == 10 and len(steps) <= 10


def test_lookup_continues_what_came_before():
    def guesses(*tokens):
        lookup = PromptLookup()
        lookup.extend(tokens)
        return [guess.token for guess in lookup.guesses()]

    assert guesses() == guesses(1, 2, 3) == guesses(1, 2, 3, 1) == []
    assert guesses(1, 2, 3, 4, 5, 6, 9, 1, 2, 3) == [4, 5, 6, 9, 1, 2, 3]
    assert guesses(1, 2, 3, 7, 0, 2, 3, 8, 1, 2, 3)[:2] == [
        7,
        0,
    ]  # the longest, not the latest
    assert guesses(*[1, 2] * 9) == [1, 2, 1, 2, 1, 2, 1]


def test_concurrent_sequences_keep_their_own_rows(hybrid):
    decoder, prompts = hybrid[2], [PROMPT[n:] for n in range(8)]
    alone = [tokens_of(decoder, prompt) for prompt in prompts]
    with ThreadPoolExecutor(4) as executor:
        assert list(executor.map(lambda prompt: tokens_of(decoder, prompt), prompts)) == alone


def test_an_interrupted_step_leaves_the_state_usable(hybrid, monkeypatch):
    _, model, decoder = hybrid
    state, execute = decoder.start(), CpuModel._execute
    state.feed(PROMPT)

    def interrupted(*arguments):
        execute(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(CpuModel, "_execute", interrupted)
        state.feed(list(range(60)) * 5)
    assert_logits(state.feed([4, 5], 2), reference_logits(model, [*PROMPT, 4, 5])[-2:])


def test_a_feed_that_runs_out_of_memory_is_taken_back(hybrid, monkeypatch):
    _, model, decoder = hybrid
    state, execute = decoder.start(), CpuModel._execute
    state._engine = replace(state._engine, chunk=16)
    state.feed(PROMPT)

    def failing_late(*arguments):
        if len(state) > 2 * len(PROMPT):
            raise MemoryError
        return execute(*arguments)

    with monkeypatch.context() as patch, pytest.raises(KernweaveError, match="not enough memory"):
        patch.setattr(CpuModel, "_execute", failing_late)
        state.feed(PROMPT * 3)
    assert_logits(state.feed([4, 5], 2), reference_logits(model, [*PROMPT, 4, 5])[-2:])


def test_an_interrupted_reply_is_not_passed_off_as_whole(hybrid, monkeypatch):
    reply = hybrid[2].generate(PROMPT)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(CpuModel, "_execute", mock.Mock(side_effect=KeyboardInterrupt))
        reply.read()
    with pytest.raises(KernweaveError, match="a step was cut off"):
        reply.read()


def test_an_unread_reply_gives_up_its_caches_at_once(hybrid):
    state = weakref.ref(hybrid[2].generate(PROMPT).state)
    assert state() is None


def test_a_reply_ends_at_a_stop_token_at_the_limit_or_with_the_context(hybrid, tmp_path):
    folder, _, decoder = hybrid
    tokens = tokens_of(decoder)
    shutil.copytree(folder, tmp_path / "m")
    (tmp_path / "m/generation_config.json").write_text(f'{{"eos_token_id": [99, {tokens[9]}]}}')
    replies = [
        kernweave.Decoder(tmp_path / "m").generate(PROMPT),
        decoder.generate(PROMPT, max_tokens=0),
        decoder.generate([1] * 390),
    ]
    assert [reply.read() for reply in replies] == [""] * 3  # the model has no tokenizer
    assert [reply.report["stop_reason"] for reply in replies] == ["end", "max_tokens", "context"]
    assert [len(reply.tokens) for reply in replies] == [tokens.index(tokens[9]) + 1, 0, 10]


@pytest.mark.parametrize(
    ("options", "odds"),
    [
        ({}, [0.1, 0.4, 0.2, 0.3, 0]),
        ({"temperature": 0.5}, [1, 16, 4, 9, 0]),
        ({"temperature": 1e-320}, [0, 1, 0, 0, 0]),
        ({"top_k": 3}, [0, 4, 2, 3, 0]),
        ({"top_k": 99}, [1, 4, 2, 3, 0]),
        ({"top_p": 0.65}, [0, 4, 0, 3, 0]),
        ({"top_p": 0.72}, [0, 4, 2, 3, 0]),
        ({"top_k": 3, "top_p": 0.72}, [0, 4, 0, 3, 0]),
        ({"top_p": 1e-9}, [0, 1, 0, 0, 0]),
    ],
    ids=str,
)
def test_sampling_follows_the_odds(options, odds):
    sample = Sampler(Sampling(**{"temperature": 1, "seed": 0} | options), [], 5)
    logits = np.array([*np.log([1, 4, 2, 3]), -np.inf], np.float32)
    counts = np.bincount([sample(logits) for _ in range(4000)], minlength=5)
    assert np.array_equal(counts > 0, np.array(odds) > 0)
    np.testing.assert_allclose(counts / 4000, odds / np.sum(odds), atol=0.03)


def test_a_seed_repeats_a_reply(hybrid):
    first, again, other = (tokens_of(hybrid[2], temperature=1, seed=seed) for seed in (1, 1, 2))
    assert first == again != other


def test_a_nan_is_reported_and_not_sampled():
    with pytest.raises(KernweaveError, match="the logit nan"):
        Sampler(Sampling(), [], 3)(np.array([1, np.nan, 2], np.float32))


@pytest.mark.parametrize("cache_dtype", ["float32", "bfloat16"])
def test_a_snapshot_spares_the_prompt(hybrid, cache_dtype, tmp_path, steps):
    path, decoder = tmp_path / "prompt.kws", kernweave.Decoder(hybrid[0], cache_dtype=cache_dtype)
    decoder.generate(PROMPT).state.save(path)
    shutil.copytree(hybrid[0], tmp_path / "copy")
    other = kernweave.Decoder(tmp_path / "copy", cache_dtype=cache_dtype, threads=1)
    for prompt, computed in [(PROMPT, []), ([*PROMPT, 1, 2], [2]), ([*PROMPT[:30], 1], [31])]:
        want = tokens_of(decoder, prompt)
        steps.clear()
        reply = other.generate(prompt, max_tokens=40, state=other.start(path))
        assert steps == computed and reply.report["reused_tokens"] == len(prompt) - sum(computed)
        assert reply.read() == "" and reply.tokens == want


def test_without_recurrent_layers_any_shared_start_is_reused(tmp_path, steps):
    saved_model(tmp_path, "qwen4")
    decoder, path, prompt = kernweave.Decoder(tmp_path), tmp_path / "s", [*PROMPT[:30], 63, 63]
    for held, computed in [(PROMPT, 2), (PROMPT[:2], 30), ([], 32), ([*prompt, 5], 1)]:
        (decoder.generate(held).state if held else decoder.start()).save(path)
        steps.clear()
        assert tokens_of(decoder, prompt, state=decoder.start(path)) == tokens_of(decoder, prompt)
        assert steps[0] == computed


def test_a_snapshot_is_refused_for_another_model(hybrid, tmp_path):
    (folder, _, decoder), path = hybrid, tmp_path / "prompt.kws"
    decoder.generate(PROMPT).state.save(path)
    saved_model(tmp_path / "weights", "qwen4_exp", 1, **HYBRID, max_position_embeddings=400)
    edit_config(shutil.copytree(folder, tmp_path / "config"), rms_norm_eps=0.1)
    for other, message in [
        (kernweave.Decoder(tmp_path / "weights"), "made by another model"),
        (kernweave.Decoder(tmp_path / "config"), "made by another model"),
        (kernweave.Decoder(folder, precision="f16"), "the precision f32, not f16"),
        (kernweave.Decoder(folder, cache_dtype="bfloat16"), "cache_dtype float32, not bfloat16"),
    ]:
        with pytest.raises(KernweaveError, match=f"prompt.kws: .*{message}"):
            other.start(path)


def test_a_snapshot_names_the_weights_that_were_loaded_and_not_later_ones(tmp_path):
    saved_model(tmp_path, "llama")
    earlier, path = kernweave.Decoder(tmp_path), tmp_path / "prompt.kws"
    saved_model(tmp_path, "llama", seed=1)
    earlier.generate(PROMPT).state.save(path)
    with pytest.raises(KernweaveError, match="made by another model"):
        kernweave.Decoder(tmp_path).start(path)


def test_saving_replaces_a_snapshot_but_no_note_about_one(hybrid, tmp_path):
    path, decoder = tmp_path / "file", hybrid[2]
    decoder.start().save(path)
    decoder.generate(PROMPT).state.save(path)
    assert decoder.start(path).tokens == PROMPT
    path.write_text('The format is called "kernweave-snapshot".')
    with pytest.raises(KernweaveError, match="will not be replaced"):
        decoder.start().save(path)


def test_a_bad_snapshot_is_named(hybrid, tmp_path):
    (folder, _, decoder), path = hybrid, tmp_path / "prompt.kws"
    decoder.generate(PROMPT).state.save(path)
    whole, arrays = path.read_bytes(), load_file(path)
    assert {"layers.1.keys", "layers.1.values", "layers.1.raw", "layers.1.pooled"} < set(arrays)
    with safe_open(path, "np") as file:
        facts = file.metadata()
    without_raw = {name: x for name, x in arrays.items() if name != "layers.1.raw"}
    for spoil, message in [
        (lambda: path.write_bytes(whole[:-9]), "damaged"),
        (lambda: path.write_bytes(b""), "empty"),
        (lambda: path.write_bytes(whole[:-9] + bytes([whole[-9] ^ 1]) + whole[-8:]), "checksum"),
        (lambda: save_file(without_raw, path, facts), "checksum"),
        (lambda: save_file(arrays, path, facts | {"version": "2"}), "version 2 is unknown"),
        (lambda: shutil.copy(folder / "model.safetensors", path), "not a Kernweave snapshot"),
        (path.unlink, "No such file"),
    ]:
        spoil()
        with pytest.raises(KernweaveError, match=f"prompt.kws: .*{message}"):
            decoder.start(path)


def test_a_snapshot_of_version_1_still_opens():
    decoder = kernweave.Decoder(STORED / "hybrid")
    restored, fresh = decoder.start(STORED / "snapshot-1.kws"), decoder.start()
    assert restored.tokens == [1, 2, 3, 4, 5, 6, 7, 0, 1]
    fresh.feed(restored.tokens)
    assert_logits(restored.feed([3, 2, 1], 3), fresh.feed([3, 2, 1], 3))


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda d: d.generate([]), "one or more token numbers"),
        (lambda d: d.generate(None), "one or more token numbers"),
        (lambda d: d.generate({"role": "user"}), "a list of chat messages .* not dict"),
        (lambda d: d.generate(["a", "b"]), "only generate_many takes"),
        (lambda d: d.generate([1, 64]), "index 64 is out of range"),
        (lambda d: d.generate([1, -1]), "a token must be a whole number"),
        (lambda d: d.generate(np.ones((1, 3), int)), "a token must be a whole number"),
        (lambda d: d.generate([1] * 401), "401 tokens are more than the model's 400"),
        (lambda d: d.generate("text"), "tokenizer.json is missing"),
        (lambda d: d.generate([1], max_tokens=-2), "max_tokens must be"),
        (lambda d: d.generate([1], temperature=np.nan), "temperature must be"),
        (lambda d: d.generate([1], top_p=0), "top_p must be"),
        (lambda d: d.generate([1], top_k=-2), "top_k must be"),
        (lambda d: d.generate([1], seed="a"), "seed must be"),
        (lambda d: d.generate([1], state="prompt.kws"), "must come from this decoder"),
        (lambda d: d.start().feed([1, 2], logits=3), "2 tokens cannot give 3 rows"),
        (lambda d: d.start().save("a\0"), "cannot hold a NUL"),
        (lambda d: d.start(5), "a snapshot is a path"),
    ],
)
def test_a_mistake_is_named(hybrid, action, message):
    with pytest.raises(KernweaveError, match=message):
        action(hybrid[2])


def test_a_state_that_changes_under_a_reply_is_noticed(hybrid):
    reply = hybrid[2].generate(PROMPT)
    reply.state.trim(1)
    with pytest.raises(KernweaveError, match="state was changed"):
        reply.read()
