"""Files of each released format still open, and a write that fails leaves the old file whole.

What lies in `stored/` is never written again: a new version of a format adds a file beside it.
"""

import os
import pickle
import resource
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import kernweave
from kernweave.contract.container import write_artifact
from kernweave.runtime.copies import open_artifact
from kernweave.support.errors import ArtifactError, InputError
from kernweave.support.output_files import PARTIAL
from kernweave.tuning.tables.check import check_table
from kernweave.tuning.tables.table import Table, editing
from tests import STORED
from tests.conftest import RUNNABLE
from tests.helpers.checks import assert_close, onnxruntime_of
from tests.helpers.processes import call_isolated
from tests.helpers.skips import unsuitable
from tests.tuning.test_table_use import dense_layer


def check_plain(model, rows):
    feeds = {"x0": np.arange(rows) % 9}
    assert_close(model.run(feeds), onnxruntime_of(str(STORED / "plain.onnx"))(feeds))
    with pytest.raises(InputError, match=r"'rows'.* index 9 "):
        model(x0=[1, 9])


def test_an_artifact_of_version_1():
    check_plain(kernweave.load(STORED / "plain-1.kw", threads=2), 50_000)


def both_versions_side_by_side(old_comes_first):
    loads = [partial(kernweave.load, STORED / "plain-1.kw", 2)]
    loads.append(partial(kernweave.compile, STORED / "plain.onnx", threads=2))
    models = [load() for load in (loads if old_comes_first else loads[::-1])]
    with ThreadPoolExecutor(4) as executor:
        return len(list(executor.map(partial(check_plain, rows=50_000), models * 4)))


@pytest.mark.slow
@pytest.mark.parametrize("old_comes_first", [True, False])
def test_versions_1_and_2_share_a_process(old_comes_first):
    assert call_isolated(both_versions_side_by_side, old_comes_first) == 8


def test_a_session_of_version_1_still_broadcasts():
    session = pickle.loads((STORED / "session-1.pickle").read_bytes())
    for a, b in [([1, 2], [10, 20]), ([1, 2], [10]), ([1], [10, 20, 30])]:
        feeds = {"a": np.float32(a), "b": np.float32(b)}
        assert session.run(None, feeds)[0].tolist() == np.add(a, b).tolist()


def test_a_gpus_artifact_of_version_1(gpu):
    check_plain(kernweave.load(STORED / "gpu-1.kw"), 20)


def test_a_pickle_of_version_1():
    model = pickle.loads((STORED / "plain-1.pickle").read_bytes())
    assert model.threads == 3
    check_plain(model, 20)


@pytest.mark.parametrize("turns", [1, 3])
def test_segments_of_version_1(rng, turns):
    feeds = {"x0": rng.standard_normal((3, 2), "f"), "x1": np.array(turns)}
    expected = onnxruntime_of(str(STORED / "segments.onnx"))(feeds)
    assert_close(kernweave.load(STORED / "segments-1.kw").run(feeds), expected)


def test_sequences_optionals_and_random_numbers_of_version_1(rng):
    """It is `sequences.onnx`, which lists the positive elements and the negated ones."""
    model, x = kernweave.load(STORED / "sequences-1.kw"), rng.standard_normal(500, "f")
    (positive, negated), absent, noise = model(x0=x).values()
    assert np.array_equal(positive, x[x > 0]) and np.array_equal(negated, -x) and absent is None
    assert abs(noise.mean() - 0.5) < 0.1 and (noise != [*model(x0=x).values()][2]).any()


@pytest.mark.skipif("x86-64" not in RUNNABLE, reason=unsuitable("its measurement is for x86-64"))
def test_a_table_of_version_1():
    (net, source), path = dense_layer(), STORED / "table-1.json"
    assert not check_table(Table.read(path)) and Table.read(path).to_bytes() == path.read_bytes()
    plain, tuned = (
        kernweave.compile(source, threads=2, target="x86-64", table=x) for x in (None, path)
    )
    feeds = net.feeds(n=90)
    assert_close(tuned.run(feeds), onnxruntime_of(source)(feeds))
    assert tuned.profile(feeds)[0].tasks < plain.profile(feeds)[0].tasks


@pytest.mark.parametrize("change", [{"builds": 3}, {"builds": [{}]}, {"builds": [{"target": 1}]}])
def test_a_right_checksum_over_a_malformed_manifest(tmp_path, change):
    artifact = open_artifact(STORED / "plain-1.kw")
    with (tmp_path / "m.kw").open("wb") as file:
        write_artifact(file, artifact.manifest | change, artifact.objects, [])
    with pytest.raises(ArtifactError, match=r"m\.kw: its manifest is malformed"):
        kernweave.load(tmp_path / "m.kw")


def test_a_target_without_a_name_is_refused_when_it_is_loaded(tmp_path):
    artifact = open_artifact(STORED / "plain-1.kw")
    for build in artifact.manifest.get("builds", [artifact.manifest]):
        del build["target"]["name"]
    with (tmp_path / "m.kw").open("wb") as file:
        write_artifact(file, artifact.manifest, artifact.objects, [])
    with pytest.raises(ArtifactError, match=r"m\.kw: its manifest is malformed.*name"):
        kernweave.load(tmp_path / "m.kw")


def writer_of(name):
    if name.endswith(".kw"):
        return kernweave.load(STORED / "segments-1.kw").save
    if name.endswith(".kws"):
        state = kernweave.Decoder(STORED / "hybrid").start(STORED / name)
        state.feed([1, 2])
        return state.save

    def rewrite(path):
        with editing(path):
            pass

    return rewrite


def write_with_no_room(path):
    """A limit on the size of files stands in for a full disk. Its signal kills a first writer."""
    write = writer_of((path := Path(path)).name)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_FSIZE, (200, 200))
    if (child := os.fork()) == 0:
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        write(path)
        os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGXFSZ
    with pytest.raises(kernweave.KernweaveError) as error:
        write(path)
    return str(error.value)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["plain-1.kw", "table-1.json", "snapshot-1.kws"])
def test_a_kill_and_a_full_disk_leave_the_old_file(tmp_path, name):
    path = Path(shutil.copy(STORED / name, tmp_path))
    assert call_isolated(write_with_no_room, str(path)).startswith(f"{path}: cannot write it")
    assert path.read_bytes() == (STORED / name).read_bytes()
    assert [x.stat().st_size for x in tmp_path.glob(f".*{PARTIAL}")] == [200]  # the killed one's
