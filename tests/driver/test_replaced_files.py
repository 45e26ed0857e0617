"""A model's files are replaced or deleted: during a compile, and while the model lives."""

import copy
import gc
import json
import os
import pickle
import resource
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
import pytest
import torch
from safetensors.numpy import save_file

import kernweave
from kernweave import KernweaveError
from kernweave.driver import compiling, pipeline
from kernweave.frontends import sources
from kernweave.frontends.sources import locate
from kernweave.generation import decoder
from tests import STORED
from tests.frontends.dynamic_dispatch.test_weights import layer
from tests.helpers.checks import assert_close, only
from tests.helpers.dispatch_files import evaluate
from tests.helpers.language_models import assert_logits, reference_logits, saved_model
from tests.helpers.nets import Net
from tests.helpers.processes import call_isolated, run_script

WIDTH = 9000  # Smaller weights are read while the graph is built, and these only at the end.
ONES = {"x0": np.ones((2, WIDTH), np.float32)}


def by_rename(new, old):
    os.replace(shutil.copy(new, f"{old}.new"), old)


def in_place(new, old):
    """As `cp` does, but with the time kept, so that only the content shows the change."""
    before = os.stat(old)
    shutil.copyfile(new, old)
    os.utime(old, ns=(before.st_atime_ns, before.st_mtime_ns))


def by_deletion(new, old):
    os.remove(old)


def deploy(how, new, old):
    for path in new.iterdir():
        how(path, old / path.name)


def saved(model, folder, external=False):
    folder.mkdir()
    onnx.save(model, folder / "m.onnx", save_as_external_data=external, location="w.bin")
    return folder / "m.onnx"


def scaling(factor):
    net = Net()
    return net.model(net.Mul(net.input(["n", WIDTH]), np.full(WIDTH, factor, np.float32)))


def meanwhile(action, stage="plan_program", module=pipeline):
    """Runs `action` once, when a compile reaches that stage. By default it then has its key."""
    original, actions = getattr(module, stage), [action]

    def hooked(*arguments, **options):
        while actions:
            actions.pop()()
        return original(*arguments, **options)

    return mock.patch.object(module, stage, hooked)


class Onnx:
    """Each of these writes version 1 or 2 of a model, and checks which one a folder compiles to."""

    def write(self, folder, version):
        saved(scaling(version), folder, external=True)

    def check(self, folder, version):
        assert (only(kernweave.compile(folder / "m.onnx").run(ONES)) == version).all()


class Checkpoint:
    def graph(self, version):
        g = layer()
        g.state = {name: x * np.float32(version) for name, x in g.state.items()}
        return g

    def write(self, folder, version):
        folder.mkdir()
        save_file(self.graph(version).state, folder / "w.safetensors")

    def check(self, folder, version):
        g = self.graph(version)
        model, feeds = kernweave.compile(g.bytes(), weights=folder, precision="f32"), g.feeds()
        assert_close(model.run(feeds), evaluate(g, feeds))


class LanguageModel:
    def __init__(self):
        self.logits = {}

    def write(self, folder, version):
        reference = saved_model(folder, "llama", seed=version, num_hidden_layers=1, vocab_size=400)
        self.logits[version] = reference_logits(reference, [1, 2, 3])

    def check(self, folder, version):
        found = kernweave.Decoder(folder).start().feed([1, 2, 3], logits=3)
        assert_logits(found, self.logits[version])


@pytest.mark.parametrize(
    ("kind", "how"),
    [
        *[(kind, how) for kind in (Onnx, Checkpoint) for how in (by_rename, in_place, by_deletion)],
        (LanguageModel, by_rename),
    ],
)
def test_files_that_are_replaced_during_a_compile(cache_dir, tmp_path, kind, how):
    kind, (old, new, live) = kind(), (tmp_path / name for name in ("old", "new", "live"))
    kind.write(old, 1)
    kind.write(new, 2)
    shutil.copytree(old, live)
    with meanwhile(lambda: deploy(how, new, live)):
        if how is in_place:
            with pytest.raises(KernweaveError, match=r"live/w\..*changed while it was being read"):
                kind.check(live, 1)
        else:
            kind.check(live, 1)
    kind.check(old, 1)  # as after a rollback


def test_a_change_that_is_rolled_back_before_the_compile_ends(cache_dir, tmp_path):
    path = saved(scaling(1), tmp_path / "live", external=True)
    old = Path(shutil.copytree(path.parent, tmp_path / "old"))
    new = saved(scaling(2), tmp_path / "new", external=True).parent
    write = pipeline.write_programs

    def with_other_weights(*arguments):
        deploy(in_place, new, path.parent)
        try:
            write(*arguments)
        finally:
            deploy(in_place, old, path.parent)

    with mock.patch.object(pipeline, "write_programs", with_other_weights):
        with pytest.raises(KernweaveError, match="changed while"):
            kernweave.compile(path)
    Onnx().check(path.parent, 1)


def test_a_file_that_is_replaced_between_parsing_and_hashing(cache_dir, tmp_path):
    path, new = saved(scaling(1), tmp_path / "live"), saved(scaling(2), tmp_path / "new")
    with meanwhile(lambda: by_rename(new, path), "Compilation", compiling):
        Onnx().check(path.parent, 1)
    Onnx().check(path.parent, 2)


def test_a_pt2_file_that_is_replaced_between_parsing_and_hashing(cache_dir, tmp_path):
    x, wanted = torch.ones(2, 64), {}
    for name in ("live.pt2", "new.pt2"):
        module = torch.nn.Linear(64, 64)
        torch.export.save(torch.export.export(module, (x,)), tmp_path / name)
        wanted[name] = {"output": module(x).detach().numpy()}
    with meanwhile(
        lambda: by_rename(tmp_path / "new.pt2", tmp_path / "live.pt2"), "Compilation", compiling
    ):
        first = kernweave.compile(tmp_path / "live.pt2")
    assert_close(first(input=x.numpy()), wanted["live.pt2"])
    assert_close(kernweave.compile(tmp_path / "live.pt2")(input=x.numpy()), wanted["new.pt2"])


def test_weights_in_memory_that_change_during_a_compile(cache_dir):
    g = layer()
    feeds, weights = g.feeds(), {name: x.copy() for name, x in g.state.items()}
    with meanwhile(lambda: weights["c1"].fill(1)):
        with pytest.raises(KernweaveError, match="weights changed while it was compiled"):
            kernweave.compile(g.bytes(), weights=weights, precision="f32")
    model = kernweave.compile(g.bytes(), weights=g.state, precision="f32")
    assert_close(model.run(feeds), evaluate(g, feeds))


def summed(factor):
    """Its axes arrive as an input, so it is compiled at its calls."""
    net = Net()
    scaled = net.Mul(net.input([2, WIDTH]), np.full(WIDTH, factor, np.float32))
    return net.model(net.ReduceSum(scaled, net.input([1], "int64")))


@pytest.mark.parametrize("how", [by_rename, in_place, by_deletion])
@pytest.mark.parametrize("external", [False, True])
def test_a_model_that_is_compiled_at_its_calls(cache_dir, tmp_path, how, external):
    path, new = (saved(summed(n), tmp_path / str(n), external) for n in (1, 2))
    table = shutil.copy(STORED / "table-1.json", tmp_path)
    live, feeds = kernweave.compile(path, table=table), ONES | {"x1": np.array([1])}
    deploy(how, new.parent, path.parent)
    os.remove(table)
    shutil.rmtree(cache_dir, ignore_errors=True)
    assert only(live.run(feeds)).tolist() == [[WIDTH]] * 2
    later = kernweave.compile(new, table=STORED / "table-1.json")
    assert only(later.run(feeds)).tolist() == [[2 * WIDTH]] * 2


def biased(factor):
    net = Net()
    x = net.Add(net.input(["n", WIDTH]), net.input(["m", WIDTH]))
    bias = net.input([], name=net.constant(np.float32(0)))
    return net.model(net.Add(net.Mul(x, np.full(WIDTH, factor, np.float32)), bias))


@pytest.mark.parametrize("how", [by_rename, in_place, by_deletion])
@pytest.mark.parametrize("external", [False, True])
def test_a_session_that_compiles_again(cache_dir, tmp_path, monkeypatch, how, external):
    path, new = (saved(biased(n), tmp_path / str(n), external) for n in (1, 3))
    monkeypatch.chdir(path.parent)
    live = kernweave.InferenceSession("m.onnx")
    monkeypatch.chdir(tmp_path)
    deploy(how, new.parent, path.parent)
    broadcast = ONES | {"x1": ONES["x0"][:1]}
    overridden = ONES | {"x1": ONES["x0"], "c0": np.array(10, np.float32)}
    for session, factor in ((live, 1), (kernweave.InferenceSession(new), 3)):
        assert (session.run(None, broadcast)[0] == 2 * factor).all()
        assert (session.run(None, overridden)[0] == 2 * factor + 10).all()


def test_a_full_cache_keeps_both_a_sessions_code_and_its_source(cache_dir, tmp_path, monkeypatch):
    monkeypatch.setenv("KERNWEAVE_CACHE_GB", "0")
    kernweave.InferenceSession(path := saved(scaling(1), tmp_path / "m"))
    with meanwhile(lambda: pytest.fail("it was compiled again")):
        assert (kernweave.InferenceSession(path).run(None, ONES)[0] == 1).all()


def sum_with_few_descriptors(path):
    resource.setrlimit(resource.RLIMIT_NOFILE, (100, 100))
    session = kernweave.InferenceSession(path)
    shutil.rmtree(Path(path).parent)
    return session.run(None, {"x0": np.zeros((2, 1), "f"), "x1": np.ones((1, 1), "f")})[0].tolist()


def test_more_data_files_than_a_process_may_open(tmp_path):
    net = Net()
    x = net.Add(net.input(["n", 1]), net.input(["m", 1]))
    model = net.model(net.Add(x, net.Sum(*(np.full(1, n, np.float32) for n in range(150)))))
    (path := tmp_path / "model" / "m.onnx").parent.mkdir()
    apart = {"all_tensors_to_one_file": False, "size_threshold": 0}
    onnx.save(model, path, save_as_external_data=True, **apart)
    assert call_isolated(sum_with_few_descriptors, str(path)) == [[1 + sum(range(150))]] * 2


UPGRADED = """
import sys; sys.path.insert(0, sys.argv[1])
import kernweave, numpy, pathlib
with pathlib.Path(kernweave.__file__).with_name("session.py").open("a") as source:
    source.write("# another release")
print(kernweave.compile(sys.argv[2])(x0=numpy.ones((1, 9000), "f"))["t0"].max())
"""


def test_a_process_whose_kernweave_was_upgraded_stores_nothing(cache_dir, tmp_path):
    shutil.copytree(Path(kernweave.__file__).parent, tmp_path / "site" / "kernweave")
    assert run_script(UPGRADED, tmp_path / "site", saved(scaling(2), tmp_path / "m")) == 2
    assert not list(cache_dir.glob("*.kw"))


SERVER = """
import json, sys, kernweave, numpy
model = kernweave.load(sys.argv[1])
address = model.artifact.own_weights.ctypes.data
for line in open("/proc/self/maps"):
    start, end = (int(x, 16) for x in line.split()[0].split("-"))
    if start <= address < end:
        mapped = line.split()[3:5]  # the device and the inode
while True:
    result = model(x0=numpy.ones((1, 9000), "f"))["t0"]
    print(json.dumps([numpy.unique(result).tolist(), mapped]), flush=True)
    if not sys.stdin.readline():
        break
"""


@pytest.mark.parametrize("has_cache", [True, False])
def test_processes_share_an_artifact_that_is_overwritten(cache_dir, tmp_path, has_cache):
    for version in (1, 2):
        kernweave.compile(scaling(version)).save(tmp_path / f"{version}.kw")
    settings = {"TMPDIR": str(tmp_path)}
    if not has_cache:
        settings["KERNWEAVE_CACHE_DIR"] = str(tmp_path / "2.kw" / "in no folder")
    command = [sys.executable, "-W", "error", "-c", SERVER, tmp_path / "1.kw"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    servers = [subprocess.Popen(command, env=os.environ | settings, **pipes) for _ in range(4)]
    try:
        first = [server.stdout.readline() for server in servers]
        values, (_, inode) = json.loads(first[0])
        assert values == [1] and inode != "0" and len(set(first)) == 1
        for content in ((tmp_path / "2.kw").read_bytes(), b""):
            (tmp_path / "1.kw").write_bytes(content)
            for server in servers:
                server.stdin.write("again\n")
                assert server.stdout.readline() == first[0]
    finally:
        for server in servers:
            server.communicate()


@pytest.fixture
def artifact(cache_dir, tmp_path):
    kernweave.compile(scaling(2)).save(tmp_path / "m.kw")
    shutil.rmtree(cache_dir)
    return tmp_path / "m.kw"


def test_with_nowhere_to_write_an_artifact_is_held_in_memory(artifact, cache_dir, monkeypatch):
    cache_dir.write_text("a file, which stops even the superuser")
    monkeypatch.setattr(tempfile, "tempdir", str(cache_dir))
    with pytest.warns(RuntimeWarning, match=r"m\.kw is held in this process's own memory"):
        model = kernweave.load(artifact)
    artifact.write_bytes(bytes(artifact.stat().st_size))
    assert (only(model.run(ONES)) == 2).all()


def test_a_copy_is_private_and_is_made_again_if_it_is_damaged(artifact, cache_dir):
    kernweave.load(artifact)
    (entry,) = cache_dir.glob("*.copy")
    assert entry.stat().st_mode & 0o777 == 0o600
    entry.write_bytes(entry.read_bytes()[:-400] + bytes(400))
    assert (only(kernweave.load(artifact).run(ONES)) == 2).all()
    assert entry.read_bytes() == artifact.read_bytes()


def test_a_damaged_artifact_is_refused_although_its_copy_is_whole(artifact, cache_dir):
    kernweave.load(artifact)
    whole = artifact.read_bytes()
    artifact.write_bytes(whole[:-400] + bytes(400))
    with pytest.raises(KernweaveError, match=r"m\.kw: damaged"):
        kernweave.load(artifact)
    assert [path.read_bytes() for path in cache_dir.glob("*.copy")] == [whole]


def test_an_entry_that_a_stranger_put_in_an_open_folder_is_not_run(cache_dir, monkeypatch):
    kernweave.compile(scaling(1))
    (entry,) = cache_dir.glob("*.kw")
    kernweave.compile(scaling(2)).save(entry)
    cache_dir.chmod(0o1777)
    fstat = os.fstat

    def of_a_stranger(descriptor):
        status = fstat(descriptor)
        return os.stat_result((*status[:4], status.st_uid + 12345, *status[5:]))

    monkeypatch.setattr(os, "fstat", of_a_stranger)
    assert (only(kernweave.compile(scaling(1)).run(ONES)) == 1).all()


def swap_link(new, live):
    (link := live.with_name("next")).symlink_to(new)
    os.replace(link, live)


def swap_folder(new, live):
    live.resolve().rename(live.with_name("gone"))
    new.rename(live.resolve())


def with_offset(version):
    """The offset lies in the model's own file, and the factor in its data file."""
    net = Net()
    scaled = net.Mul(net.input(["n", WIDTH]), np.full(WIDTH, version, np.float32))
    return net.model(net.Add(scaled, np.float32(10 * version)))


@pytest.mark.parametrize("swap", [swap_link, swap_folder])
def test_a_graph_never_gets_the_weights_of_the_next_deploy(cache_dir, tmp_path, swap):
    old, new = (saved(with_offset(n), tmp_path / str(n), external=True).parent for n in (1, 2))
    (live := tmp_path / "live").symlink_to(old)
    with meanwhile(lambda: swap(new, live), "runnable_target", compiling):
        with pytest.raises(KernweaveError, match=r"m\.onnx: it changed while it was being read"):
            kernweave.compile(live / "m.onnx")
    assert (only(kernweave.compile(live / "m.onnx").run(ONES)) == 22).all()


def test_a_config_never_gets_the_weights_of_the_next_deploy(cache_dir, tmp_path, monkeypatch):
    for version in (1, 2):
        saved_model(tmp_path / str(version), "llama", seed=version, num_hidden_layers=1)
    (live := tmp_path / "live").symlink_to(tmp_path / "1")
    text = decoder.text_of
    monkeypatch.setattr(decoder, "text_of", lambda *x: swap_link(tmp_path / "2", live) or text(*x))
    with pytest.raises(KernweaveError, match=r"config\.json: it changed while it was being read"):
        kernweave.Decoder(live)


def test_a_compile_of_many_files_outlasts_the_swap_of_a_link(cache_dir, tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "_MOST_OPEN_FILES", 0)
    old, new = (saved(scaling(n), tmp_path / str(n), external=True).parent for n in (1, 2))
    (live := tmp_path / "live").symlink_to(old)
    with meanwhile(lambda: swap_link(new, live)):
        Onnx().check(live, 1)


def test_a_session_of_fixed_sizes_keeps_none_of_its_files_open(cache_dir, tmp_path):
    net = Net()
    model = net.model(net.Mul(net.input([2, WIDTH]), np.full(WIDTH, 3, np.float32)))
    session = kernweave.InferenceSession(path := saved(model, tmp_path / "m", external=True))
    gc.collect()  # The compile leaves reference cycles.
    held = [os.path.realpath(link) for link in Path("/proc/self/fd").iterdir()]
    assert not [x for x in held if Path(x).is_relative_to(path.parent)]
    assert (pickle.loads(pickle.dumps(session)).run(None, ONES)[0] == 3).all()
    with pytest.raises(KernweaveError, match="must have shape"):
        session.run(None, {"x0": ONES["x0"][:1]})


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_of_a_session_compiles_again_without_the_files(cache_dir, tmp_path, clone):
    session = kernweave.InferenceSession(path := saved(biased(3), tmp_path / "m", external=True))
    shutil.rmtree(path.parent)
    other = clone(session)
    del session
    assert len(list(cache_dir.glob("*.copy"))) == 1
    feeds = ONES | {"x1": ONES["x0"], "c0": np.array(10, np.float32)}
    assert (other.run(None, feeds)[0] == 16).all()


def test_a_session_that_an_earlier_release_pickled_compiles_again(cache_dir, tmp_path):
    source = locate(path := saved(biased(3), tmp_path / "m", external=True))
    del vars(source)["_files"]  # That release stored only where the model lay.
    outline, other = onnx.load(path), object.__new__(kernweave.InferenceSession)
    models = {frozenset(): kernweave.compile(path)}
    other.__setstate__(
        {"_source": source, "_outline": outline, "_models": models, "_options": None}
    )
    overridden = ONES | {"x1": ONES["x0"], "c0": np.array(10, np.float32)}
    assert (other.run(None, overridden)[0] == 16).all()
    assert (other.run(None, ONES | {"x1": ONES["x0"][:1]})[0] == 6).all()
