"""A real model: one compile serves every batch and length."""

import numpy as np
import pytest

import kernweave
from kernweave.frontends.sources import locate
from kernweave.support.errors import InputError, ModelError
from tests.helpers.checks import onnxruntime_of

ADDRESS = "hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx"
SIZES = [(1, 1), (1, 2), (1, 16), (1, 128), (1, 512), (2, 301), (3, 7), (8, 53), (32, 1), (32, 17)]


@pytest.fixture(scope="module")
def engines():
    try:
        path = locate(ADDRESS).content
    except ModelError as error:
        pytest.skip(f"the hub is out of reach: {error}")
    return kernweave.compile(ADDRESS), onnxruntime_of(str(path))


def padded_batch(rng, batch, length):
    real = np.append(rng.integers(1, length + 1, batch - 1), length)
    mask = (np.arange(length) < real[:, None]).astype(np.int64)
    return {
        "input_ids": rng.integers(0, 30522, mask.shape) * mask,
        "attention_mask": mask,
        "token_type_ids": rng.integers(0, 2, mask.shape),
    }


@pytest.mark.slow
@pytest.mark.parametrize(("batch", "length"), SIZES)
def test_against_onnxruntime(engines, rng, batch, length):
    model, peer = engines
    feeds = padded_batch(rng, batch, length)
    got, want = (run(feeds)["last_hidden_state"] for run in (model.run, peer))
    assert got.shape == want.shape == (batch, length, 384)
    errors = np.linalg.norm(got - want, axis=-1) / np.linalg.norm(want, axis=-1)
    assert errors.max() < 1e-4


@pytest.mark.slow
def test_more_tokens_than_positions(engines, rng):
    with pytest.raises(InputError, match="513"):
        engines[0].run(padded_batch(rng, 1, 513))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "part"),
    [
        ("token_type_ids", np.s_[:1, :1]),
        ("attention_mask", np.s_[:1]),
        ("attention_mask", np.s_[:, :1]),
        ("input_ids", np.s_[:1]),
    ],
)
def test_a_saved_model_broadcasts(engines, rng, tmp_path, name, part):
    (model, peer), feeds = engines, padded_batch(rng, 3, 21)
    model.save(tmp_path / "model.kw")
    feeds[name] = feeds[name][part].copy()
    runs = kernweave.load(tmp_path / "model.kw").run, peer
    got, want = (run(feeds)["last_hidden_state"] for run in runs)
    np.testing.assert_allclose(got, want, atol=1e-4, strict=True)
