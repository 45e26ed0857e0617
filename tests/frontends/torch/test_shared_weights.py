"""Graphs that have the same weights hold them once, in memory and in the cache."""

import gc
import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import kernweave
from kernweave import torch_backend
from kernweave.frontends.torch import snapshot
from kernweave.plan.program import StoredWeight
from kernweave.runtime import shared_weights
from tests.helpers.torch_compiling import compiled, fresh_compiler  # noqa: F401

pytestmark = pytest.mark.filterwarnings("error::kernweave.torch_backend.FallbackWarning")
WIDTH = 192  # which register tiles of several widths divide
MATRIX_BYTES = 4 * WIDTH * WIDTH


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """An empty cache. The model that compares weights stays out of it, whichever test needs it."""
    comparer, other = torch_backend._comparer, {"KERNWEAVE_CACHE_DIR": str(tmp_path / "other")}

    def kept_apart(threads):
        with mock.patch.dict(os.environ, other):
            return comparer(threads)

    forget_weights()
    monkeypatch.setattr(torch_backend, "_comparer", kept_apart)
    monkeypatch.setenv("KERNWEAVE_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def packed(monkeypatch):
    """The size of each large weight that is packed."""
    sizes, real = [], StoredWeight.pieces

    def pieces(weight):
        sizes.extend([weight.size] * (weight.size >= MATRIX_BYTES // 4))
        return real(weight)

    monkeypatch.setattr(StoredWeight, "pieces", pieces)
    return sizes


@pytest.fixture
def network():
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Linear(WIDTH, WIDTH))


def forget_weights():
    """Makes the next compile find its weights as a new process would."""
    shared_weights._mapped.clear()


def exported(network, rows):
    return kernweave.compile(torch.export.export(network, (torch.ones(rows, WIDTH),)))


def check(model, network):
    x = torch.randn(model.inputs[0].shape)
    np.testing.assert_allclose(model(input=x.numpy())["output"], network(x), atol=1e-5)


def mappings(folder):
    """The shared mappings. A graph also has a private one, which holds its links."""
    lines = Path("/proc/self/maps").read_text().splitlines()
    return [x for x in lines if str(folder) in x and x.split()[1].endswith("s")]


@pytest.mark.parametrize("options", [{"freeze": True}, {"precision": "bf16"}])
def test_graphs_of_any_sizes_share_one_copy_of_a_tied_table(options, folder, packed, compiles):
    network = nn.Sequential(nn.Embedding(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH))
    network[0].weight = network[1].weight
    fast = compiled(network, dynamic=False, **options)
    for rows in (1, 64):
        ids = torch.randint(WIDTH, (rows,))
        assert_close(fast(ids), network(ids), rtol=0, atol=1e-5 if "freeze" in options else 1e-2)
    assert len(compiles) == 2 and len(packed) == 1
    entries = [x for x in folder.iterdir() if x.suffix not in (".code", ".note")]
    assert sum(x.stat().st_size for x in entries) < packed[0] + MATRIX_BYTES // 2
    assert len(mappings(folder)) == 3  # two graphs and one weight


def test_graphs_share_the_copies_that_detect_writes_and_each_sees_a_write():
    gc.collect()
    layer, before = nn.Conv1d(WIDTH, WIDTH, 1, bias=False), len(snapshot._copies)
    fast, made = compiled(layer, dynamic=False), set()
    for _ in range(2):
        layer.weight.detach().numpy()[3, 4] += 1
        for length in (1, 5):
            x = torch.randn(1, WIDTH, length)
            assert_close(fast(x), layer(x))
            made.add(snapshot._copies[snapshot._place(layer.weight)])
    assert len(made) == 2 and len(snapshot._copies) <= before + 1


def test_misaligned_weights_are_read_in_place(network, packed, monkeypatch):
    for weight in network.parameters():
        memory = bytearray(b"\0" + weight.detach().numpy().tobytes())
        weight.data = torch.frombuffer(memory, dtype=torch.float32, offset=1).view_as(weight)
        assert weight.data_ptr() % 4
    fast = compiled(network, dynamic=True)
    monkeypatch.setattr(np, "require", None)  # which would copy them
    for rows in (1, 7):
        x = torch.randn(rows, WIDTH)
        assert_close(fast(x), network(x))
    assert not packed


def test_only_the_weight_that_differs_is_packed_again(network, packed):
    first, old = exported(network, 2), pickle.loads(pickle.dumps(network))
    network[2].weight[5, 5] += 1
    forget_weights()
    check(exported(network, 2), network)
    check(first, old)
    assert len(packed) == 3


def test_a_saved_or_pickled_model_needs_no_cache(network, folder, tmp_path):
    model = exported(network, 2)
    model.save(tmp_path / "model.kw")
    content = pickle.dumps(model)
    shutil.copy(next(folder.glob("*.kw")), tmp_path / "entry.kw")
    shutil.rmtree(folder)
    forget_weights()
    for again in (model, kernweave.load(tmp_path / "model.kw"), pickle.loads(content)):
        check(again, network)
    with pytest.raises(kernweave.KernweaveError, match="entry.kw.*lacks its large weights"):
        kernweave.load(tmp_path / "entry.kw")


def flip_a_byte(path):
    content = bytearray(path.read_bytes())
    content[-100] ^= 1
    path.unlink()
    path.write_bytes(content)


@pytest.mark.parametrize("harm", [Path.unlink, flip_a_byte, lambda path: os.truncate(path, 5000)])
def test_a_lost_or_damaged_weight_is_packed_again(harm, network, folder, packed):
    exported(network, 2)
    forget_weights()
    harm(next(folder.glob("*.weight")))
    for _ in range(2):
        check(exported(network, 2), network)
        forget_weights()
    assert len(packed) == 3


def test_eviction_spares_the_newest_graphs_weights_and_harms_no_model(
    network, folder, packed, monkeypatch
):
    monkeypatch.setenv("KERNWEAVE_CACHE_GB", "0")
    first = exported(network, 2)
    assert len(list(folder.glob("*.weight"))) == 2
    check(exported(network[:1], 2), network[:1])
    assert sorted(x.suffix for x in folder.iterdir()) == [".kw", ".weight"]
    check(first, network)
    check(exported(network, 3), network)  # The evicted weight is written back from memory.
    assert len(packed) == 2 and len(list(folder.glob("*.weight"))) == 2


def test_processes_that_want_one_weight_pack_it_once(folder):
    code = """if True:
        import time, numpy as np
        from kernweave.runtime import shared_weights as shared

        shelf = shared.Shelf("a compiler", lambda: True)
        print(flush=True), input()
        pack = lambda: print("packed") or time.sleep(0.2) or [np.ones(9, "u1")]
        key = shelf.add(b"a recipe", pack)
        print(shared._mapped[key].sum())
    """
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    children = [subprocess.Popen([sys.executable, "-c", code], **pipes) for _ in range(3)]
    for child in children:
        child.stdout.readline()
    for child in children:
        print(file=child.stdin, flush=True)
    assert sorted(child.communicate()[0] for child in children) == ["9\n", "9\n", "packed\n9\n"]
    assert len(list(folder.glob("*.weight"))) == 1


def test_a_model_is_whole_without_a_writable_cache(network, folder):
    folder.write_text("a file is in the way")
    with pytest.warns(RuntimeWarning, match="without the cache"):
        check(exported(network, 2), network)


def test_weights_hold_no_descriptors_and_are_unmapped_with_their_last_model(network, folder):
    model = exported(network, 2)
    opened = [os.path.realpath(x) for x in Path("/proc/self/fd").iterdir()]
    assert sum(str(folder) in x for x in opened) == 1 and len(mappings(folder)) == 3
    del model
    gc.collect()
    assert str(folder) not in Path("/proc/self/maps").read_text()
