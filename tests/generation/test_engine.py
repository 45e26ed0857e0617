"""Steps of several sequences, shared and freed blocks, and the 8-bit cache."""

import copy
import pickle
import weakref

import numpy as np
import pytest
from safetensors.numpy import load_file

import kernweave
from kernweave.generation.blocks import Pool
from kernweave.generation.held import Piece
from kernweave.generation.snapshot_file import write_snapshot
from kernweave.ir.ops.caches import BLOCK
from tests.generation.test_generation import steps  # noqa: F401
from tests.helpers.language_models import (
    DENSE,
    HYBRID,
    assert_logits,
    reference_logits,
    saved_from_config,
    saved_model,
)

TOKENS = np.random.default_rng(0).integers(0, 64, 500).tolist()
WINDOWED = DENSE | {"model_type": "qwen3", "head_dim": 16, "use_sliding_window": True}
WINDOWED |= {"sliding_window": 20, "layer_types": ["sliding_attention", "full_attention"]}


@pytest.fixture(scope="module")
def windowed(tmp_path_factory):
    """The folder, our model, and the reference model's logits for `TOKENS`."""
    folder = tmp_path_factory.mktemp("windowed")
    want = reference_logits(saved_from_config(folder, WINDOWED), TOKENS)
    return folder, kernweave.Decoder(folder, chunk=100), want


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hybrid")
    want = reference_logits(saved_model(folder, "qwen4_exp", **HYBRID), TOKENS)
    return folder, kernweave.Decoder(folder, threads=2), want


def blocks_of(state):
    """Returns the blocks that a state holds in each pool."""
    return [[x for x in table.blocks if x] for table in state._held.tables]


@pytest.mark.parametrize("name", ["windowed", "hybrid"])
def test_a_batch_gives_what_each_sequence_gives_alone(name, request, rng, steps):  # noqa: F811
    _, decoder, want = request.getfixturevalue(name)
    engine, texts = decoder._engine, [TOKENS, *rng.integers(0, 64, (4, 500)).tolist()]
    alone = [decoder.start().feed(text, 500) for text in texts]
    assert_logits(alone[0], want)
    held = [engine.empty() for _ in texts]
    steps.clear()
    for _ in range(9):
        members, pieces, rows = rng.permutation(5)[: rng.integers(2, 6)], [], []
        for n in members:
            past, count = held[n].length, rng.choice([1, 1, 2, 7, 55])
            wanted = np.flatnonzero(rng.random(count) < 0.5).tolist()
            pieces.append(Piece(held[n], texts[n][past : past + count], wanted))
            rows.append(alone[n][past:][wanted])
        results, outputs = engine.step(pieces)
        np.testing.assert_allclose(outputs["logits"], np.concatenate(rows), atol=2e-5)
        for n, result in zip(members, results, strict=True):
            held[n] = result
    assert len(steps) == 9 and max(x.length for x in held) > 2 * BLOCK


@pytest.mark.parametrize("name", ["windowed", "hybrid"])
def test_forks_share_whole_blocks_and_never_see_each_others_tokens(name, request):
    _, decoder, want = request.getfixturevalue(name)
    first = decoder.start()
    first.feed(TOKENS[:150], 5)
    second, third = copy.copy(first), copy.deepcopy(first)
    assert_logits(second.feed(TOKENS[150:160], 10), want[150:160])
    first.feed([0] * 20)
    third.trim(3)
    third.feed([1] * 20)
    shared = [blocks_of(state)[0] for state in (first, second, third)]
    assert [len(set(blocks)) for blocks in zip(*shared, strict=True)] == [1, 1, 3]
    del first, third, shared
    assert_logits(second.feed(TOKENS[160:170], 10), want[160:170])


def test_a_pickled_decoder_and_state_have_memory_of_their_own(hybrid):
    _, decoder, want = hybrid
    state = decoder.generate(TOKENS[:70]).state
    decoder, other = pickle.loads(pickle.dumps((decoder, state)))
    state.trim(70)
    state.feed([0] * 100)
    assert decoder.generate(TOKENS[:75], state=other).report["reused_tokens"] == 70
    assert_logits(other.feed(TOKENS[75:80], 5), want[75:80])


@pytest.mark.parametrize("name", ["windowed", "hybrid"])
def test_any_mix_of_operations_gives_a_fresh_states_bits(name, request, rng, monkeypatch, tmp_path):
    decoder, take = request.getfixturevalue(name)[1], Pool.take

    def full_of_nans(pool):
        block = take(pool)
        block.bytes[...] = 255
        return block

    monkeypatch.setattr(Pool, "take", full_of_nans)
    states, texts = [decoder.start(), decoder.start()], [[], []]
    for action in rng.choice(["feed", "feed", "trim", "copy", "snapshot", "prompt"], 80):
        n, count = rng.integers(2), rng.choice([1, 2, 17, 63, 64, 130])
        new, kept = rng.integers(0, 64, count).tolist(), texts[n][:-count]
        if action == "feed":
            texts[n] = texts[n] + new
            want = decoder.start().feed(texts[n], count)
            np.testing.assert_array_equal(states[n].feed(new, count), want)
            assert np.isfinite(want).all()
        elif action == "trim":
            states[n].trim(count)
            texts[n] = kept
        elif action == "copy":
            states[n], texts[n] = copy.copy(states[1 - n]), texts[1 - n]
        elif action == "snapshot":
            states[n].save(tmp_path / "snapshot")
            states[n] = decoder.start(tmp_path / "snapshot")
        else:
            texts[n] = kept + new[:2]
            decoder.generate(texts[n], state=states[n])
        assert states[n].tokens == texts[n]


def test_integer_layers_give_the_same_bits_however_the_tokens_are_split(windowed):
    decoder = kernweave.Decoder(windowed[0], precision="int8", threads=2)
    whole, state = decoder.start().feed(TOKENS, 500), decoder.start()
    parts = [state.feed(x, len(x)) for x in np.split(TOKENS, [1, 120, 121, 127, 131, 300, 301])]
    np.testing.assert_array_equal(np.concatenate(parts), whole)


def test_blocks_stay_where_they_are_and_go_back_with_their_state(hybrid):
    state = hybrid[1].start()
    state.feed(TOKENS[:100])
    addresses = [block.address for block in blocks_of(state)[0]]
    state.feed(TOKENS[100:])
    assert [block.address for block in blocks_of(state)[0]][:2] == addresses
    memory = [weakref.ref(block.bytes) for block in blocks_of(state)[0]]
    addresses = {block.address for block in blocks_of(state)[0]}
    state = hybrid[1].start()
    assert len(memory) == 8 and not any(reference() is not None for reference in memory)
    state.feed(TOKENS)
    assert {block.address for block in blocks_of(state)[0]} == addresses


def test_a_step_pools_only_the_blocks_that_it_completes(hybrid):
    state, (pool,) = hybrid[1].start(), hybrid[1]._engine.pools.values()
    state.feed(TOKENS[:37])
    raw = next(cache for cache in pool.caches if cache.name == "layers.1.raw")
    pool.part(blocks_of(state)[0][0], raw)[:36] = np.nan  # pooling these again would spread them
    assert_logits(state.feed(TOKENS[37:60], 23), hybrid[2][37:60])


def test_a_window_frees_old_blocks_and_computes_them_again_if_need_be(windowed, steps):  # noqa: F811
    _, decoder, want = windowed
    state = decoder.start()
    state.feed(TOKENS[:400])
    for position in range(400, 500):
        assert_logits(state.feed([TOKENS[position]]), want[[position]])
    assert list(map(len, blocks_of(state))) == [8, 2]
    for length, computed in [(435, 0), (403, 0), (402, 402), (0, 0)]:
        steps.clear()
        state.trim(len(state) - length)
        assert sum(steps) == computed
        assert_logits(copy.copy(state).feed(TOKENS[length:], 500 - length), want[length:])


def test_a_snapshot_holds_only_a_windows_last_rows(windowed, tmp_path):
    (_, decoder, want), path = windowed, tmp_path / "snapshot"
    decoder.generate(TOKENS[:450]).state.save(path)
    arrays = load_file(path)
    assert [arrays[f"layers.{n}.keys"].shape[2] for n in (0, 1)] == [194, 450]
    for length, reused in [(460, 450), (300, 299), (200, 0)]:
        logits, count = decoder.start(path)._prefill(TOKENS[:length])
        assert_logits(logits, want[length - 1])
        assert count == reused

    def save_last(rows):
        cut = {
            name: x[:, :, -rows:]
            for name, x in arrays.items()
            if name.endswith(("0.keys", "0.values"))
        }
        write_snapshot(path, decoder._engine.identity, arrays | cut)

    save_last(19)
    assert_logits(decoder.start(path).feed(TOKENS[450:], 50), want[450:])
    save_last(18)
    with pytest.raises(kernweave.KernweaveError, match="keys holds 18 of 450 tokens"):
        decoder.start(path)


def test_single_steps_of_a_recurrent_model_can_be_undone_on_request(hybrid, steps):  # noqa: F811
    state = hybrid[1].start()
    state._undo = 8
    for token in TOKENS[:20]:
        state.feed([token])
    state.trim(8)
    assert len(steps) == 20
    assert_logits(state.feed(TOKENS[12:20], 8), hybrid[2][12:20])


def test_an_8_bit_cache_is_close_and_survives_a_snapshot(windowed, tmp_path):
    decoder, want = kernweave.Decoder(windowed[0], cache_dtype="int8"), windowed[2]
    state = decoder.start()
    error = np.linalg.norm(state.feed(TOKENS[:300], 300) - want[:300]) / np.linalg.norm(want[:300])
    assert 1e-4 < error < 1e-2
    state.save(tmp_path / "snapshot")
    assert load_file(tmp_path / "snapshot")["layers.1.keys"].nbytes == 2 * 300 * (16 + 4)
    restored = decoder.start(tmp_path / "snapshot")
    np.testing.assert_array_equal(restored.feed(TOKENS[300:]), state.feed(TOKENS[300:]))


def test_a_sequence_is_computed_again_when_it_crosses_longropes_switch(tmp_path):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [5.0] * 4}
    config = DENSE | {"model_type": "phi3", "pad_token_id": None, "rope_scaling": rope}
    config |= {"original_max_position_embeddings": 30, "max_position_embeddings": 120}
    model, path = saved_from_config(tmp_path, config), tmp_path / "snapshot"
    short, long = (reference_logits(model, TOKENS[:length]) for length in (30, 40))
    assert np.abs(short - long[:30]).max() > 0.01
    decoder = kernweave.Decoder(tmp_path, chunk=16)
    state = decoder.start()
    assert_logits(state.feed(TOKENS[:28], 28), short[:28])
    assert state._room() == 2
    assert_logits(state.feed(TOKENS[28:40], 12), long[28:])
    state.trim(15)
    state.save(path)
    assert_logits(decoder.start(path).feed(TOKENS[25:30], 5), short[25:])
    assert_logits(decoder.start(path).feed(TOKENS[25:40], 15), long[25:])
    assert state._prefill(TOKENS[:27])[1] == 0
