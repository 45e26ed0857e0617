"""Draft models: they save steps, and change no reply."""

import copy
import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import kernweave
from kernweave import KernweaveError
from kernweave.generation.state import DecoderState
from tests.helpers.language_models import (
    DENSE,
    HYBRID,
    edit_config,
    save_byte_tokenizer,
    saved_from_config,
    saved_model,
)
from tests.helpers.speculation import PROMPT, SAMPLINGS, count_steps, replied


def changed_copy(folder, path, change):
    shutil.copytree(folder, path)
    weights = load_file(path / "model.safetensors")
    save_file({name: change(name, x) for name, x in weights.items()}, path / "model.safetensors")
    return path


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("model")
    saved_model(path, "qwen4_exp", **HYBRID, max_position_embeddings=400)
    return path


@pytest.fixture(scope="module")
def decoder(folder, tmp_path_factory):
    """A recurrent model, whose draft is a noisy copy with a shorter context."""
    rng, path = np.random.default_rng(0), tmp_path_factory.mktemp("draft") / "draft"
    changed_copy(folder, path, lambda _, x: x + rng.normal(0, 0.003, x.shape).astype(x.dtype))
    edit_config(path, max_position_embeddings=200)
    return kernweave.Decoder(folder, draft=path, draft_precision="f32", threads=1)


@pytest.mark.parametrize("sampling", SAMPLINGS, ids=str)
def test_a_draft_saves_steps_and_changes_no_token(decoder, sampling, monkeypatch):
    want = replied(decoder, speculate=False, **sampling)
    steps = count_steps(decoder, monkeypatch)
    reply = replied(decoder, **sampling)
    assert reply.tokens == want.tokens and reply.state.tokens == want.state.tokens
    assert len(steps.own) == 100 - reply.report["accepted_guesses"] < 70
    assert reply.report["accepted_guesses"] < reply.report["guessed_tokens"]
    # Wrong guesses never make the recurrent draft read the text again.
    assert sum(steps.other) <= len(PROMPT) + 100 + len(steps.other)


def test_the_draft_follows_turns_trims_and_snapshots(decoder, monkeypatch, tmp_path):
    steps, state = count_steps(decoder, monkeypatch), decoder.start()

    def check(prompt, state):
        want = replied(decoder, prompt, max_tokens=30, speculate=False)
        reply = replied(decoder, prompt, max_tokens=30, state=state)
        assert reply.tokens == want.tokens and reply.report["accepted_guesses"] > 10
        return prompt + reply.tokens

    text = check(PROMPT, state)
    check(text, copy.copy(state))
    steps.other.clear()
    text = check([*text, 1, 2, 3], state)
    assert max(steps.other) < 15  # The draft has kept the first turn.
    state.trim(40)
    state.feed([9, 9])
    state.save(tmp_path / "snapshot")
    check([*text[:20], 5, 6], state)
    restored = decoder.start(tmp_path / "snapshot")
    check(restored.tokens, restored)


def test_a_reply_goes_on_past_the_drafts_context(decoder, monkeypatch):
    count_steps(decoder, monkeypatch)
    reply = replied(decoder, PROMPT * 5, max_tokens=40)
    assert reply.tokens == replied(decoder, PROMPT * 5, max_tokens=40, speculate=False).tokens
    assert len(reply.state) > 200


def test_a_draft_that_gives_nan_does_no_harm(decoder, monkeypatch):
    want, feed = replied(decoder, speculate=False), DecoderState.feed

    def spoiled(state, *arguments, **options):
        logits = feed(state, *arguments, **options)
        return logits if state._engine is decoder._engine else logits * np.nan

    steps = count_steps(decoder, monkeypatch)
    monkeypatch.setattr(DecoderState, "feed", spoiled)
    assert replied(decoder).tokens == want.tokens
    assert 0 < len(steps.other) < 30


def test_another_vocabulary_is_refused(folder, tmp_path):
    model, draft = (shutil.copytree(folder, tmp_path / name) for name in ("model", "draft"))
    edit_config(draft, vocab_size=80)
    with pytest.raises(KernweaveError, match=r"draft.*vocabulary differs.*80 tokens.*has 64"):
        kernweave.Decoder(model, draft=draft)
    for path in (model, draft):
        save_byte_tokenizer(path)
    tokenizer = json.loads((draft / "tokenizer.json").read_text())
    tokenizer["model"]["vocab"] |= {"!": 2, "#": 0}
    (draft / "tokenizer.json").write_text(json.dumps(tokenizer))
    with pytest.raises(KernweaveError, match="its token 0 is '#', and the model's is '!'"):
        kernweave.Decoder(model, draft=draft)
    with pytest.raises(KernweaveError, match="draft_precision needs a draft"):
        kernweave.Decoder(model, draft_precision="int8")


@pytest.mark.parametrize("sizes", [(264, 272), (272, 264)], ids=str)
def test_vocabularies_may_be_padded_differently(sizes, tmp_path, monkeypatch):
    for size in sizes:
        saved_model(tmp_path / str(size), "llama", vocab_size=size, num_hidden_layers=1)
        save_byte_tokenizer(tmp_path / str(size))
    decoder = kernweave.Decoder(tmp_path / str(sizes[0]), draft=tmp_path / str(sizes[1]))
    assert decoder._draft.identity.precision == "int4"
    prompt, options = [1, 2, sizes[0] - 1], {"temperature": 5, "seed": 0}
    want, steps = (
        replied(decoder, prompt, speculate=False, **options),
        count_steps(decoder, monkeypatch),
    )
    assert replied(decoder, prompt, **options).tokens == want.tokens and steps.other


def test_no_guess_makes_a_step_cross_longropes_switch_early(tmp_path, monkeypatch):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [5.0] * 4}
    config = DENSE | {"model_type": "phi3", "pad_token_id": None, "rope_parameters": rope}
    config |= {"original_max_position_embeddings": 48, "max_position_embeddings": 128}
    saved_from_config(tmp_path, config | {"num_hidden_layers": 1})
    decoder = kernweave.Decoder(tmp_path, draft=tmp_path, draft_precision="f32", threads=1)
    count_steps(decoder, monkeypatch)
    for length in range(30, 38):
        want = replied(decoder, PROMPT[:length], max_tokens=30, speculate=False)
        reply = replied(decoder, PROMPT[:length], max_tokens=30)
        assert reply.tokens == want.tokens and reply.report["accepted_guesses"] > 15


def test_the_command_takes_a_draft(tmp_path, cli):
    saved_model(tmp_path / "model", "llama", vocab_size=264, num_hidden_layers=1)
    save_byte_tokenizer(tmp_path / "model")
    line = "generate model --prompt abc --max-tokens 20"
    assert cli(f"{line} --draft model --json")["tokens"] == cli(f"{line} --json")["tokens"]
    assert "int5" in cli(f"{line} --draft model --draft-precision int5", 1)
    assert "excludes --no-speculate" in cli(f"{line} --draft model --no-speculate", 2)
