"""Qwen3.8-Flash-Next's n-gram embeddings against transformers, and their files under change."""

import os
import shutil

import gguf
import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file
from safetensors.torch import save_file as save_torch_file

import kernweave
from fuzz.gguf_mutator import gguf_bytes
from kernweave.frontends.decoder.locating import locate_config
from kernweave.frontends.decoder.model import DecoderModel
from tests.helpers.language_models import (
    HYBRID,
    assert_logits,
    edit_config,
    reference_logits,
    saved_model,
)

END = 5
NGRAMS = HYBRID | {"ple_layer_ids": [1], "eos_token_id": END, "heads_per_ngram": 2}
NGRAMS |= {"ngram_vocab_size_base": 20_000, "split_ngram_parts": 12}
MODULE = "model.layers.0.ple.ple_embedding"
GGUF_KEYS = {
    "block_count": 2,
    "context_length": 64,
    "embedding_length": 32,
    "attention.head_count": 2,
    "attention.layer_norm_rms_epsilon": 1e-6,
    "attention.compress_ratios": [0, 4],
    "attention.indexer.head_count": 4,
    "attention.indexer.key_length": 16,
    "attention.indexer.top_k": 8,
    "full_attention_interval": 2,
    **dict.fromkeys(["expert_count", "expert_used_count", "hyper_connection.count"], 2),
    **dict.fromkeys(["expert_feed_forward_length", "expert_shared_feed_forward_length"], 16),
    **dict.fromkeys(["ssm.conv_kernel", "ssm.group_count", "ssm.time_step_rank"], 4),
    "ssm.state_size": 8,
    "ssm.inner_size": 32,
    "hyper_connection.low_rank": 8,
    "embedding_length_per_layer_input": 32,
    "ple.layers": [0],
    "ple.ngram_size": 3,
    "ple.heads_per_ngram": 2,
    "ple.conv_kernel": 4,
    "ple.eos_token_id": END,
}


def tokens_with_ends(rng, count):
    tokens = rng.integers(0, 64, count)
    tokens[[0, 7, 8, 10, 19, 33]] = END
    return tokens.tolist()


def tables_of(folder):
    return DecoderModel(locate_config(folder)).ngram_tables()


def embeddings(tables, earlier, tokens):
    (rows,) = tables.feeds([(earlier, tokens)]).values()
    return rows


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ngrams")
    return folder, saved_model(folder, "qwen4_exp", **NGRAMS)


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original[0], tmp_path / "model")


def test_logits_match_in_chunks_and_after_trims_and_snapshots(tmp_path, rng, monkeypatch):
    monkeypatch.setenv("KERNWEAVE_CACHE_DIR", str(tmp_path / "cache"))
    options = NGRAMS | {"layer_types": ["linear_attention"] * 2, "ple_layer_ids": [2, 1]}
    options |= {"ngram_size": 4, "ple_embed_dim": 54, "ple_conv_kernel_size": 3}
    model = saved_model(tmp_path, "qwen4_exp", **options | {"eos_token_id": [END, 9]})
    decoder, tokens = kernweave.Decoder(tmp_path, chunk=9), tokens_with_ends(rng, 60)
    want, state = reference_logits(model, tokens), decoder.start()
    assert_logits(state.feed(tokens[:40], logits=40), want[:40])
    for count in (2, 25):  # to a checkpoint, and past them all
        state.trim(count)
        assert_logits(state.feed(tokens[40 - count : 40], logits=count), want[40 - count : 40])
    state.save(tmp_path / "state.kws")
    state = decoder.start(tmp_path / "state.kws")
    assert_logits(np.concatenate([state.feed([x]) for x in tokens[40:]]), want[40:])
    cached = sum(path.stat().st_size for path in (tmp_path / "cache").iterdir())
    assert cached < (tmp_path / "model.safetensors").stat().st_size / 4  # The tables are not there.


def test_rows_match_for_several_sequences_and_in_eight_bits(original, folder, rng):
    tokens, layer = tokens_with_ends(rng, 40), original[1].model.layers[0].ple.ple_embedding
    want = layer(torch.tensor([tokens]), None)[0].detach()
    pieces = [(tokens[:a], tokens[a:b]) for a, b in [(0, 1), (1, 9), (9, 11), (11, 40)]]
    (got,) = tables_of(folder).feeds(pieces).values()
    np.testing.assert_array_equal(got, want)

    stored = {k: torch.tensor(x) for k, x in load_file(folder / "model.safetensors").items()}
    stored = {name: x for name, x in stored.items() if ".shard_" not in name}
    narrow = (layer.ngram_embedding.weight.detach() * 3).to(torch.float8_e4m3fn)
    stored[f"{MODULE}.ngram_embedding.weight"] = narrow
    stored[f"{MODULE}.ngram_embedding.weight_scale"] = torch.tensor([0.5])
    save_torch_file(stored, folder / "model.safetensors")
    got = embeddings(tables_of(folder), [], tokens)
    np.testing.assert_array_equal(got, (want * 3).to(torch.float8_e4m3fn).float() / 2)


def test_rows_come_from_a_gguf_file_as_they_are_stored(tmp_path, rng):
    layer = saved_model(tmp_path, "qwen4_exp", **NGRAMS, ple_embed_dim=128).model.layers[0].ple
    source, kind = layer.ple_embedding, gguf.GGMLQuantizationType.Q8_0
    blocks = gguf.quantize(source.ngram_embedding.weight.detach().numpy(), kind)
    source.ngram_embedding.weight.data = torch.tensor(gguf.dequantize(blocks, kind))
    source.layer_multipliers %= 1 << 31  # The writer takes a list as 32-bit numbers.
    keys = GGUF_KEYS | {
        "ple.layer_multipliers": source.layer_multipliers.tolist(),
        "ple.head_offsets": source.head_offsets,
        "ple.head_vocab_sizes": source.head_vocab_sizes,
    }
    keys = {"general.architecture": "qwen4exp"} | {f"qwen4exp.{k}": x for k, x in keys.items()}
    tensors = {"token_embd.weight": (np.ones((64, 32), "f4"), None)}
    path, tokens = tmp_path / "model.gguf", tokens_with_ends(rng, 40)
    path.write_bytes(gguf_bytes(keys, tensors | {"per_layer_token_embd.weight": (blocks, kind)}))
    want = source(torch.tensor([tokens]), None)[0].detach()
    np.testing.assert_array_equal(embeddings(tables_of(path), [], tokens), want)
    path.write_bytes(gguf_bytes(keys, tensors))
    with pytest.raises(kernweave.KernweaveError, match="calls for a tensor 'per_layer_token_embd"):
        tables_of(path)


def overwrite(path):
    with path.open("r+b") as file:
        file.seek(path.stat().st_size // 2)
        file.write(bytes(1000))


def overwrite_and_hide_it(path):
    before = path.stat()
    while path.stat().st_ctime_ns == before.st_ctime_ns:  # The system's clock may be coarse.
        overwrite(path)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize("change", [overwrite_and_hide_it, lambda path: os.truncate(path, 4096)])
def test_a_changed_file_is_an_error(folder, change):
    tables = tables_of(folder)
    embeddings(tables, [], [1, 2, 3])
    change(folder / "model.safetensors")
    for _ in range(2):
        with pytest.raises(kernweave.KernweaveError, match=r"model\.safetensors: it has changed"):
            embeddings(tables, [], [1, 2, 3])


def test_a_file_that_is_renamed_replaced_or_deleted_still_serves(folder):
    tables, path = tables_of(folder), folder / "model.safetensors"
    want = embeddings(tables, [], [1, 2, 3])
    path.chmod(0o600)
    path.rename(folder / "old")
    path.write_bytes(b"another file")
    np.testing.assert_array_equal(embeddings(tables, [], [1, 2, 3]), want)
    shutil.rmtree(folder)
    np.testing.assert_array_equal(embeddings(tables, [], [1, 2, 3]), want)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("ngram_embedding.shard_3.weight", None, r"no use for .*shard_10"),
        ("ngram_embedding.shard_11.weight", None, r"has \d+ rows, but its heads call for \d+"),
        ("ngram_embedding.shard_3.weight", lambda x: x[1:], "rows, but its heads call for"),
        ("ngram_embedding.shard_3.weight", lambda x: x[:, 1:], r"calls for \[any, 8\]"),
        ("ngram_embedding.shard_3.weight", lambda x: x.astype("i1"), "is I8, and it has to be"),
        ("ngram_heads_vocab_sizes", lambda x: 0 * x, "gives a head no rows"),
        ("ngram_heads_offsets", lambda x: x + (2**63 - 70_000), "its heads call for"),
        ("layer_multipliers", lambda x: x.astype("f4"), "is F32, and it has to be I64"),
        ("layer_multipliers", None, "layer_multipliers', which it lacks"),
    ],
)
def test_damaged_tables_are_refused(folder, name, change, message):
    stored = load_file(folder / "model.safetensors")
    old = stored.pop(f"{MODULE}.{name}")
    stored |= {f"{MODULE}.{name}": np.ascontiguousarray(change(old))} if change else {}
    save_file(stored, folder / "model.safetensors")
    with pytest.raises(kernweave.KernweaveError, match=message):
        kernweave.Decoder(folder)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ple_layer_ids": [3]}, "expected a layer from 1 to 2"),
        ({"eos_token_id": None}, "eos_token_id"),
        ({"ngram_size": 1}, "ngram_size: expected a whole number of 2 or more"),
        ({"ple_embed_dim": 30}, "ple_embed_dim: expected a multiple of 4"),
        ({"ple_conv_kernel_size": 1 << 20}, "ple_conv_kernel_size: 1048576 is too large"),
    ],
)
def test_bad_settings_are_refused(folder, options, message):
    edit_config(folder, **options)
    with pytest.raises(kernweave.KernweaveError, match=message):
        kernweave.Decoder(folder)
