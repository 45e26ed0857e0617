"""Reads that are checked against a file's hash, and the safetensors reader over them."""

import hashlib
import json
import os

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from kernweave.frontends.safetensors_file import stored_tensors
from kernweave.support.errors import ModelError
from kernweave.support.pinned_file import PinnedFile, digest_of

MB = 1 << 20
CONTENT = np.random.default_rng(0).bytes(17 * MB + 5)
NEAR_EDGES = st.builds(
    lambda edge, distance: max(edge + distance, 0),
    st.sampled_from([0, MB // 4, 3 * MB, 8 * MB, 16 * MB, len(CONTENT)]),
    st.integers(-2, 2),
)


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    (path := tmp_path_factory.mktemp("pinned") / "weights").write_bytes(CONTENT)
    return path


@settings(max_examples=20)
@given(st.lists(st.tuples(NEAR_EDGES, NEAR_EDGES), max_size=4), st.booleans())
def test_any_reads_give_the_files_bytes_and_leave_its_digest_the_same(large, spans, stays_open):
    file = PinnedFile(large, stays_open=stays_open)
    for start, end in map(sorted, spans):
        assert file.read(start, end - start).tobytes() == CONTENT[start:end]
    # This is the form of the digests in stored snapshots.
    pieces = [hashlib.sha256(CONTENT[n * MB : (n + 8) * MB]).digest() for n in (0, 8, 16)]
    assert file.digest() == hashlib.sha256(b"".join(pieces)).digest()


@pytest.mark.parametrize("size", [1, 8 * MB, 8 * MB + 1])
def test_a_file_has_the_digest_of_its_bytes(tmp_path, size):
    (tmp_path / "w").write_bytes(CONTENT[:size])
    assert PinnedFile(tmp_path / "w").digest() == digest_of(CONTENT[:size])


@pytest.mark.parametrize("place", [0, MB // 4 - 1, 8 * MB, len(CONTENT) - 1])
def test_one_byte_that_changes_after_hashing_fails_the_read(tmp_path, place):
    (path := tmp_path / "w").write_bytes(CONTENT)
    file, before = PinnedFile(path), path.stat()
    file.digest()
    with path.open("r+b") as writer:
        os.pwrite(writer.fileno(), bytes([CONTENT[place] ^ 1]), place)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(ModelError, match="w: it changed while it was being read"):
        file.read(place, 1)


def test_safetensors_are_read_as_their_library_reads_them(tmp_path, rng):
    kinds = [np.float64, np.float32, np.float16, ml_dtypes.bfloat16]
    shapes = [(5, 3), (7,), (0, 2), ()]
    arrays = {
        f"{np.dtype(kind)}{shape}": np.asarray(rng.standard_normal(shape), kind)
        for kind in kinds
        for shape in shapes
    }
    save_file(arrays | {"codes": np.ones(3, np.int8)}, tmp_path / "w", {"format": "pt"})
    tensors = stored_tensors(PinnedFile(tmp_path / "w"))
    with safe_open(tmp_path / "w", "np") as file:
        assert list(tensors) == file.keys()
    for name, array in arrays.items():
        np.testing.assert_array_equal(tensors[name].read(), array, strict=True)
        if array.ndim:
            np.testing.assert_array_equal(tensors[name].read(slice(2, 4)), array[2:4], strict=True)


@pytest.mark.parametrize(
    ("change", "size", "message"),
    [
        ({}, 15, "truncated"),
        ({}, 17, "truncated or damaged"),
        ({"data_offsets": [4, 12]}, 12, "'b' does not start where"),
        ({"data_offsets": [16, 8]}, 16, "a start and an end"),
        ({"shape": [3]}, 16, r"8 bytes do not hold F32\[3\]"),
        ({"shape": [-2]}, 16, r"b\.shape"),
        ({"dtype": 4}, 16, r"b\.dtype"),
    ],
)
def test_a_file_that_the_library_refuses_is_refused(tmp_path, change, size, message):
    entry = {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]}
    header = json.dumps({"a": entry, "b": entry | {"data_offsets": [8, 16]} | change}).encode()
    (tmp_path / "w").write_bytes(len(header).to_bytes(8, "little") + header + bytes(size))
    with pytest.raises(SafetensorError):
        safe_open(tmp_path / "w", "np")
    with pytest.raises(ModelError, match=f"w: cannot read it as a safetensors file: .*{message}"):
        stored_tensors(PinnedFile(tmp_path / "w"))
