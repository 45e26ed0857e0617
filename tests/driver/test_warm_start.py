"""A hit in the cache: what it does without, and that it never serves a file's older version."""

import errno
import fcntl
import inspect
import mmap
import os
import pickle
import shutil
import tempfile
import time
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
import pytest

import kernweave
from kernweave.contract import container
from kernweave.driver import pipeline
from kernweave.frontends.onnx.reader import OnnxFile
from kernweave.runtime import copies, store
from kernweave.support import file_versions
from kernweave.support.pinned_file import PinnedFile
from tests.helpers.checks import only
from tests.helpers.nets import Net
from tests.helpers.processes import run_script
from tests.helpers.skips import unsuitable

WIDTH = 300_000  # The weights fill more than a megabyte, so their file is known by its version.
ONES = {"x0": np.ones((1, WIDTH), np.float32)}
TWO = np.float32(2).tobytes()


def scaling(factor):
    net = Net()
    return net.model(net.Mul(net.input(["n", WIDTH]), np.full(WIDTH, factor, np.float32)))


def settle():
    time.sleep(0.06)


def version(path):
    with open(path, "rb") as file:
        return file_versions.version_of(file.fileno())


def saved(folder, factor, external=False):
    folder.mkdir(exist_ok=True)
    onnx.save(scaling(factor), folder / "m.onnx", save_as_external_data=external, location="w.bin")
    settle()
    return folder / "m.onnx"


@pytest.fixture
def trusted(tmp_path, cache_dir):
    """Skips a test if no file here ever has a version, since it would then show nothing."""
    (probe := tmp_path / "probe").write_bytes(b"0")
    settle()
    if not version(probe):
        pytest.skip(unsuitable("the temporary folder's file system keeps no trustworthy times"))


def by_compile(model):
    return only(kernweave.compile(model).run(ONES)).max()


def by_session(model):
    return kernweave.InferenceSession(model).run(None, ONES)[0].max()


def forbidding(owner, name):
    return mock.patch.object(owner, name, side_effect=AssertionError(f"{name} was called"))


@pytest.mark.parametrize("external", [False, True])
@pytest.mark.parametrize("result", [by_compile, by_session])
def test_a_hit_reads_neither_the_model_nor_the_entrys_weights(trusted, tmp_path, result, external):
    assert result(path := saved(tmp_path, 2, external)) == 2
    hash_piece = PinnedFile._hash_piece

    def only_small(file, *piece):
        assert file.size < WIDTH
        return hash_piece(file, *piece)

    with mock.patch.object(PinnedFile, "_hash_piece", only_small), forbidding(container, "_check"):
        with forbidding(OnnxFile, "__init__"):
            assert result(path) == 2


def overwrite(path):
    """Keeps the inode, the size and the modification time."""
    before = path.stat()
    with path.open("r+b") as file:
        file.seek(path.read_bytes().index(TWO * 4))
        file.write(np.float32(3).tobytes())
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def rename_over(path):
    overwrite(new := Path(shutil.copy2(path, path.with_name("new"))))
    new.replace(path)


def recreate(path):
    """The new file may well get the old one's inode."""
    before, content = path.stat(), path.read_bytes()
    path.unlink()
    path.write_bytes(content)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    overwrite(path)


def link_elsewhere(path):
    overwrite(new := Path(shutil.copy2(path, path.with_name("new"))))
    path.unlink()
    path.symlink_to(new)


def through_another_link(path):
    os.link(path, other := path.with_name("other"))
    overwrite(other)


def through_a_new_mapping(path):
    with path.open("r+b") as file, mmap.mmap(file.fileno(), 0) as pages:
        start = pages.find(TWO * 4)  # This reads the page first, which hides a write on tmpfs.
        pages[start : start + 4] = np.float32(3).tobytes()


CHANGES = [overwrite, rename_over, recreate, link_elsewhere, through_another_link]


@pytest.mark.parametrize("external", [False, True])
@pytest.mark.parametrize("change", [*CHANGES, through_a_new_mapping])
def test_a_changed_file_is_never_served(trusted, tmp_path, change, external):
    path = saved(tmp_path, 2, external)
    assert by_compile(path) == by_session(path) == 2
    change(path.with_name("w.bin") if external else path)
    settle()
    assert by_compile(path) == by_session(path) == 3


def without_leases(monkeypatch):
    """As for a file of another user's, but with no long wait for it to settle."""
    real = fcntl.fcntl

    def refusing(descriptor, command, *rest):
        if command == fcntl.F_SETLEASE:
            raise OSError(errno.EACCES, "not the owner")
        return real(descriptor, command, *rest)

    monkeypatch.setattr(fcntl, "fcntl", refusing)
    monkeypatch.setattr(file_versions, "_SURELY_SETTLED_NS", file_versions._SETTLED_NS)


@pytest.mark.parametrize("is_owner", [True, False])
def test_a_write_to_a_mapped_page_that_is_already_dirty(trusted, tmp_path, monkeypatch, is_owner):
    """Left alone, the second write would move none of the file's times."""
    if not is_owner:
        without_leases(monkeypatch)
    path = saved(tmp_path, 2, external=True)
    weights = np.memmap(path.with_name("w.bin"), np.float32, "r+")
    weights[0] = 3
    settle()
    assert by_compile(path) == 3
    weights[0] = 4
    del weights
    settle()
    assert by_compile(path) == 4


@pytest.mark.skipif(not os.access("/dev/shm", os.W_OK), reason=unsuitable("needs a tmpfs"))
def test_a_file_in_memory_is_hashed_but_not_parsed(cache_dir):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        assert by_compile(path := saved(Path(folder), 2)) == 2
        assert version(path) is None
        with forbidding(OnnxFile, "__init__"):
            assert by_compile(path) == 2
        through_a_new_mapping(path)
        assert by_compile(path) == 3


def test_a_file_has_no_version_while_its_times_prove_nothing(trusted, tmp_path, monkeypatch):
    path = tmp_path / "probe"
    status = path.stat()
    with path.open("ab"):
        assert version(path) is None
    for now in (status.st_ctime_ns + 10**7, status.st_ctime_ns - 10**10):
        with mock.patch.object(time, "time_ns", return_value=now):
            assert version(path) is None
    coarse = mock.Mock(st_ctime_ns=status.st_ctime_ns // 10**9 * 10**9 - 10**11)
    with mock.patch.object(os, "fstat", return_value=coarse):
        assert version(path) is None
    before = version(path)
    monkeypatch.setattr(file_versions, "boot_id", lambda: "after a restart")
    assert version(path) not in (None, before)


def test_damaged_or_missing_notes_cost_only_time(trusted, tmp_path, cache_dir):
    assert by_session(path := saved(tmp_path, 2, external=True)) == 2
    assert len(notes := sorted(cache_dir.glob("*.note"))) >= 5
    with forbidding(pipeline, "plan_program"):
        for note in notes:
            note.write_bytes(note.read_bytes()[:-1] + b"?")
            assert by_session(path) == 2
            note.unlink()
            assert by_session(path) == 2


def test_a_sealed_entry_that_is_damaged_in_place_is_built_again(trusted, tmp_path, cache_dir):
    assert by_compile(path := saved(tmp_path, 2)) == 2
    (entry,) = cache_dir.glob("*.kw")
    assert store.is_sealed(entry)
    with mock.patch.object(store, "boot_id", lambda: "after a power cut"):
        assert not store.is_sealed(entry)
    settle()
    overwrite(entry)
    assert by_compile(path) == 2


def test_an_unchanged_artifact_is_not_compared_with_its_copy(trusted, tmp_path, monkeypatch):
    monkeypatch.setattr(copies, "_SLOWLY_COMPARED", 0)
    kernweave.compile(scaling(2)).save(path := tmp_path / "m.kw")
    settle()
    kernweave.load(path)
    with forbidding(os, "pread"):
        assert only(kernweave.load(path).run(ONES)).max() == 2
    overwrite(path)
    settle()
    with pytest.raises(kernweave.KernweaveError, match="damaged"):
        kernweave.load(path)


def test_a_session_from_the_cache_compiles_again_from_its_copy(trusted, tmp_path):
    net = Net()
    bias = net.input([], name=net.constant(np.float32(0)))
    scaled = net.Mul(net.input(["n", WIDTH]), np.full(WIDTH, 2, np.float32))
    onnx.save(net.model(net.Add(scaled, bias)), path := tmp_path / "m.onnx")
    settle()
    (name,) = set((first := kernweave.InferenceSession(path))._description.input_names)
    with forbidding(PinnedFile, "_hash_piece"), forbidding(PinnedFile, "chunks"):
        session = kernweave.InferenceSession(path)
    overwrite(path)
    feeds = {name: ONES["x0"], "c0": np.array(10, np.float32)}
    for each in (session, first, pickle.loads(pickle.dumps(session))):
        assert (each.run(None, feeds)[0] == 12).all()


EVERY_WAY_IN = """
import contextlib, io, json, sys, numpy as np, kernweave
path, feeds = sys.argv[1], {"x0": np.ones((1, 4), "f")}
results = [kernweave.compile(x).run(feeds)["t0"] for x in (path, open(path, "rb").read())]
results.append(kernweave.compile(path, shapes={"n": 1}, precision="f16").run(feeds)["t0"])
kernweave.replace_onnxruntime()
import onnxruntime as ort
fixed = ort.SessionOptions()
fixed.add_free_dimension_override_by_name("n", 1)
for options in (None, fixed):
    session = ort.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    ports = [[x.name, x.type, x.shape] for x in session.get_inputs() + session.get_outputs()]
    results += session.run(["t0"], {"x0": [[1, 1, 1, 1]]}) + session.run(None, feeds)
    binding = session.io_binding()
    binding.bind_input("x0", "cpu", 0, 1, (1, 4), feeds["x0"].ctypes.data)
    binding.bind_output("t1")
    session.run_with_iobinding(binding)
    results += binding.copy_outputs_to_cpu()
from kernweave.cli import main
with contextlib.redirect_stdout(io.StringIO()), contextlib.suppress(SystemExit):
    main(["run", path, "--shape", "n=1"])
about = [ports, session.get_modelmeta().graph_name]
print(json.dumps([[float(x.max()) for x in results], about, list(sys.modules)]))
"""
LIBRARIES = ["onnx", "google.protobuf", "ml_dtypes", "rich", "filelock", "huggingface_hub"]
LIBRARIES += ["llvmlite.binding"]
STAGES = "backend frontends.onnx fusion ir kernels loopir lowerings passes.pipeline plan tuning"


@pytest.mark.slow
def test_a_hit_imports_neither_onnx_nor_the_compiler(cache_dir, tmp_path):
    net = Net()
    x = net.input(["n", 4])
    onnx.save(net.model(net.Neg(x), net.Add(x, x)), path := tmp_path / "m.onnx")
    heavy = {*LIBRARIES, *(f"kernweave.{stage}" for stage in STAGES.split())}
    (*cold, cold_modules), (*warm, modules) = (run_script(EVERY_WAY_IN, path) for _ in range(2))
    assert {"onnx", "kernweave.backend"} <= heavy.intersection(cold_modules)
    assert warm == cold and warm[0] == [-1] * 3 + [-1, -1, 2, 2] * 2
    assert not heavy.intersection(modules)


def test_exec_imports_neither_numpy_nor_the_parser():
    script = """
import json, os, sys
from kernweave.cli import main
os.execvpe = lambda *arguments: sys.exit(print(json.dumps(list(sys.modules))))
main(["exec", "--", "true"])
"""
    assert {"numpy", "typer", "llvmlite"}.isdisjoint(run_script(script))


SOURCE_DIGEST = """
import json, sys
sys.path.insert(0, sys.argv[1])
from kernweave.runtime.notes import known_source
from kernweave.support import own_source
own_source._SETTLED_NS = 0
known = known_source()
print(json.dumps([known, own_source.source_digest.cache_info().misses, own_source.source_digest()]))
"""


@pytest.mark.slow
def test_kernweaves_source_is_read_again_only_once_it_has_changed(trusted, tmp_path):
    own = shutil.copytree(Path(kernweave.__file__).parent, tmp_path / "site" / "kernweave")
    first, second = (run_script(SOURCE_DIGEST, own.parent) for _ in range(2))
    assert first == [first[2], 1, first[2]] and second == [first[2], 0, first[2]]
    before = (edited := own / "session.py").stat()
    edited.write_bytes(edited.read_bytes().replace(b"stand-in", b"stand in"))
    os.utime(edited, ns=(before.st_atime_ns, before.st_mtime_ns))
    known, _, real = run_script(SOURCE_DIGEST, own.parent)
    assert known == real != first[2]


def through_torch():
    import torch

    torch.manual_seed(0)
    layer, x = torch.nn.Conv1d(130, 130, 1), torch.ones(1, 130, 2)
    with torch.no_grad():
        compiled = torch.compile(layer, backend="kernweave", options={"fallback": False})
        return max(float((compiled(x) - layer(x)).abs().max()) for _ in range(2))


@pytest.mark.slow
def test_a_hit_of_torch_compile_imports_neither_ml_dtypes_nor_the_compiler(cache_dir):
    ending = "import json, sys; print(json.dumps([through_torch(), list(sys.modules)]))"
    # This process cannot fill the cache, since what PyTorch has seen here affects its tracing.
    _, (error, modules) = (run_script(inspect.getsource(through_torch) + ending) for _ in "12")
    assert error < 1e-5 and "kernweave.runtime.cpu" in modules
    assert {"ml_dtypes", "kernweave.ir.builder", "kernweave.backend"}.isdisjoint(modules)
