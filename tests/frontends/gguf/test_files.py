"""Finding and opening GGUF files: whole and split ones, damaged ones, and the commands."""

import struct
from pathlib import Path

import gguf
import numpy as np
import pytest

import kernweave
from fuzz.gguf_mutator import gguf_bytes
from fuzz.readers import written
from fuzz.seeds.gguf_models import SENTENCEPIECE, llama, split
from kernweave import KernweaveError
from kernweave.frontends.decoder import file as decoder_file
from kernweave.frontends.decoder.file import DecoderFile
from kernweave.frontends.decoder.locating import locate_config
from kernweave.frontends.gguf.container import read_container
from kernweave.support import pinned_file
from kernweave.support.pinned_file import PinnedFile
from tests.driver.test_warm_start import settle

KEYS, TENSORS = llama()
KEYS |= SENTENCEPIECE
WHOLE = gguf_bytes(KEYS, TENSORS)
TYPES = gguf.GGMLQuantizationType
UP = "blk.0.ffn_up.weight"


def opened(path):
    return DecoderFile(locate_config(path))


def refusal(tmp_path, files):
    with pytest.raises(KernweaveError) as error:
        opened(written(files, tmp_path)).convert(None)
    assert str(tmp_path) in str(error.value)
    return str(error.value)


def patched(after, skipped, layout, value):
    """The file with another number at so many bytes after a name."""
    at, new = WHOLE.index(after.encode()) + len(after) + skipped, struct.pack(layout, value)
    return WHOLE[:at] + new + WHOLE[at + len(new) :]


def with_keys(**keys):
    return gguf_bytes(KEYS | {x.replace("__", "."): y for x, y in keys.items()}, TENSORS)


def with_tensor(name, *shape):
    return gguf_bytes(KEYS, TENSORS | {name: (np.ones(shape, np.float32), None)})


def without(name):
    return gguf_bytes(*({x: y for x, y in part.items() if x != name} for part in (KEYS, TENSORS)))


@pytest.mark.parametrize("alignment", [8, 32, 4096])
def test_a_file_reads_as_the_packages_reader_has_it(tmp_path, monkeypatch, alignment):
    monkeypatch.setattr("kernweave.frontends.gguf.container.PIECE", 16)  # to read it in many steps
    writer = gguf.GGUFWriter(path := tmp_path / "m.gguf", "llama")
    writer.add_custom_alignment(alignment)
    writer.add_token_list(["", "é", "x" * 999])
    for kind in gguf.GGUFReader.gguf_scalar_to_np:
        writer.add_key_value(f"one.{kind.name}", 1, kind)
        writer.add_key_value(f"list.{kind.name}", [1, 0, 1], gguf.GGUFValueType.ARRAY, kind)
    writer.add_tensor("odd", np.arange(15, dtype=np.float16).reshape(1, 3, 5))
    writer.add_tensor(UP, TENSORS[UP][0], raw_dtype=TYPES.Q4_0)
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file()
    writer.close()
    (_, keys, tensors), reader = read_container(PinnedFile(path)), gguf.GGUFReader(path)
    keys["tokenizer.ggml.tokens"] = [x.decode() for x in keys["tokenizer.ggml.tokens"].items()]
    assert keys == {x: y.contents() for x, y in reader.fields.items() if not x.startswith("GGUF.")}
    for want in reader.tensors:
        got = tensors[want.name]
        assert got.shape == tuple(want.shape[::-1]) and got.type_name == want.tensor_type.name
        assert got.read().tobytes() == want.data.tobytes()
        assert got.read(slice(1, 3)).tobytes() == want.data.reshape(got.rows, -1)[1:3].tobytes()


BAD = {
    "it does not start with 'GGUF'": b"GGML" + WHOLE[4:],
    "GGUF version 1 is not supported": patched("GGUF", 0, "<I", 1),
    "big-endian": patched("GGUF", 0, ">I", 3),
    "it claims 4,294,967,296 tensors": patched("GGUF", 4, "<Q", 1 << 32),
    "it claims 4,294,967,296 keys": patched("GGUF", 12, "<Q", 1 << 32),
    "bytes end within the name of key 0": patched("GGUF", 20, "<Q", 1 << 63),
    "'llama.block_count' has values of the unknown type 99": patched("block_count", 0, "<I", 99),
    "'tokenizer.ggml.tokens' has 1,073,741,824 items": patched("ggml.tokens", 8, "<Q", 1 << 30),
    "end within the key 'tokenizer.ggml.tokens'": patched("ggml.tokens", 16, "<Q", 1 << 60),
    "'blk.0.ffn_up.weight' has 5 axes": patched(UP, 0, "<I", 5),
    "[32, 33], which Q4_0 cannot hold": patched(UP, 4, "<Q", 33),
    "[0, 32], which Q4_0 cannot hold": patched(UP, 12, "<Q", 0),
    "does not start where the tensor before it ends": patched(UP, 12, "<Q", 1 << 62),
    "'blk.0.ffn_up.weight' does not start where": patched(UP, 24, "<Q", 0),
    "'blk.0.ffn_up.weight' has the type IQ2_XXS, which is not": patched(UP, 20, "<I", 16),
    "'blk.0.ffn_up.weight' has the type number 77, which is not": patched(UP, 20, "<I", 77),
    "the tensor 'blk.0.attn_k.weight' appears twice": WHOLE.replace(b"attn_v", b"attn_k"),
    f"truncated or damaged: it has {len(WHOLE) - 1} of {len(WHOLE)} bytes": WHOLE[:-1],
    f"it has {len(WHOLE) + 1} bytes, but its tensors end at {len(WHOLE)}": WHOLE + b"\0",
    "general.alignment is not a power of two": with_keys(general__alignment=24),
    "'mamba' is not supported; Kernweave takes llama": with_keys(general__architecture="mamba"),
    "not a language model, but of the type 'adapter'": with_keys(general__type="adapter"),
    'llama.attention.clamp_kqv"]: this key is not': with_keys(llama__attention__clamp_kqv=8.0),
    'llama.attention.causal"]: this key is not': with_keys(llama__attention__causal=False),
    'prism.hadamard.version"]: this key is not': with_keys(prism__hadamard__version=1),
    "layers of different sizes": with_keys(llama__attention__head_count=[2, 4]),
    "values of another width": with_keys(llama__attention__value_length=8),
    "scaling on top of a tensor of factors": with_keys(llama__rope__scaling__factor=2.0),
    "99999 is too large": with_keys(llama__block_count=99999),
    "its metadata lacks 'llama.embedding_length'": without("llama.embedding_length"),
    "it lacks the tensor 'token_embd.weight'": without("token_embd.weight"),
    "calls for 'blk.0.ffn_up.weight', which it lacks": without(UP),
    "has the shape [32, 64], but its metadata calls for [32, 32]": with_tensor(UP, 32, 64),
    "it needs a tensor 'rope_freqs.weight' of 8 floats": with_tensor("rope_freqs.weight", 4),
    "no use for 'output.bias'": with_tensor("output.bias", 8),
    "no use for 'blk.1.attn_norm.weight'": with_tensor("blk.1.attn_norm.weight", 32),
    "no use for 'layers.0.ffn_up.scale'": with_tensor("blk.0.ffn_up.scale", 1),
}


@pytest.mark.parametrize("message", BAD)
def test_a_bad_file_is_refused_with_the_cause(tmp_path, message):
    assert message in refusal(tmp_path, {"m.gguf": BAD[message]})


def test_a_file_may_be_cut_off_anywhere(tmp_path):
    for size in [*range(4, 40), *range(40, len(WHOLE), 37)]:
        assert "truncated or damaged" in refusal(tmp_path, {"m.gguf": WHOLE[:size]})


def test_any_part_or_their_folder_names_a_split_model(tmp_path):
    written(parts := split(KEYS, TENSORS, 3), tmp_path)
    (tmp_path / "mmproj-model-F16.gguf").write_bytes(WHOLE)
    (tmp_path / "config.json").write_text("{}")
    files = [opened(path) for path in (tmp_path, *(tmp_path / name for name in parts))]
    assert len({file.digest for file in files}) == 1
    for name, tensor in files[-1].model.gguf.tensors.items():
        assert tensor.read().tobytes() == TENSORS[name][0].tobytes()
    assert len(files[-1].model.gguf.tensors) == len(TENSORS) - 1
    (tmp_path / "other.gguf").write_bytes(WHOLE)
    with pytest.raises(KernweaveError, match="name one .*: model-00001-of-00003.gguf, other.gguf"):
        opened(tmp_path)


def test_parts_that_do_not_belong_together(tmp_path):
    (a, first), (b, second), (c, third) = split(KEYS, TENSORS, 3).items()
    assert f"3 parts, and the file '{tmp_path / b}' is missing" in refusal(
        tmp_path, {c: third, a: first}
    )
    assert "its name does not end like -00001-of-00003.gguf" in refusal(tmp_path, {"m.gguf": first})
    assert "expected 1, as the file's name says" in refusal(
        tmp_path, {a: first, b: third, c: second}
    )
    shifted = split(KEYS, dict(list(TENSORS.items())[1:]), 3)
    assert "an earlier part also has" in refusal(tmp_path, {a: first, b: shifted[b], c: third})
    fewer = split(KEYS, dict(list(TENSORS.items())[:-1]), 3)
    assert "the number of tensors in all" in refusal(tmp_path, fewer | {c: third, a: first})


def test_an_unchanged_file_is_hashed_again_only_to_compile_it(tmp_path, cache_dir, monkeypatch):
    monkeypatch.setattr(pinned_file, "_QUICKLY_HASHED", 0)
    (path := tmp_path / "m.gguf").write_bytes(WHOLE)
    settle()
    first = opened(path)
    if not first.model.gguf.files[0].version:
        pytest.skip("this file system's times cannot be trusted")
    digest = first.digest
    with monkeypatch.context() as patch:
        patch.setattr(PinnedFile, "digest", None)
        assert opened(path).digest == digest
    with monkeypatch.context() as patch, pytest.raises(KernweaveError, match="it changed while"):
        patch.setattr(decoder_file, "noted_digest", lambda _: b"a wrong note")
        opened(path).convert(None)
    path.write_bytes(WHOLE[:-1] + b"\x42")
    settle()
    assert opened(path).digest != digest


def test_the_commands(cli):
    Path("m").mkdir()
    Path("m/model.gguf").write_bytes(WHOLE)
    reply = kernweave.Decoder("m/model.gguf").generate("ab", max_tokens=6)
    shown = cli("generate m --prompt ab --max-tokens 6 --save-snapshot s --json")
    assert shown["text"] == reply.read() and shown["tokens"] == reply.tokens
    assert reply.state.tokens[:4] == [1, 7, 5, 2]
    assert cli("generate m/model.gguf --prompt ab --snapshot s --json")["reused_tokens"] == 4
    assert "page.html" in cli("explain m -o page.html --no-measure")
    assert "absent/m.gguf: No such file" in cli("generate absent/m.gguf --prompt a", 1)
    assert "use `kernweave generate`" in cli("run m", 1)
    assert "language model" in cli("export m/model.gguf --format c -o out", 1)
    with pytest.raises(KernweaveError, match="pass the path"):
        kernweave.compile(WHOLE)
