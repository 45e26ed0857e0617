"""The disk cache: when it hits, when it must not, and when it is broken."""

import os
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import onnx
import pytest

import kernweave
from kernweave.driver import cache, pipeline
from kernweave.machine import target
from kernweave.runtime.notes import read_note, write_note
from kernweave.runtime.store import kept_together
from tests.conftest import RUNNABLE
from tests.helpers.checks import only
from tests.helpers.nets import Net
from tests.helpers.processes import run_script
from tests.helpers.skips import unsuitable

ONES = {"x0": np.ones((2, 300), np.float32)}


def scaling(factor=2):
    net = Net()
    return net.model(net.Mul(net.input(["n", 300]), np.full(300, factor, np.float32)))


def result(source, **options):
    return only(kernweave.compile(source, **options).run(ONES)).max()


@pytest.fixture
def builds(cache_dir):
    """Counts real compilations, starting from an empty cache."""
    with mock.patch.object(pipeline, "plan_program", wraps=pipeline.plan_program) as spy:
        yield spy


def test_the_same_content_hits_wherever_it_comes_from(builds, tmp_path):
    onnx.save(scaling(), tmp_path / "m.onnx")
    assert result(scaling()) == result(scaling(), threads=3) == result(tmp_path / "m.onnx") == 2
    assert builds.call_count == 1


def test_other_weights_shapes_or_compiler_miss(builds, monkeypatch):
    assert (result(scaling()), result(scaling(3))) == (2, 3)
    assert kernweave.compile(scaling(), shapes={"n": 2}).inputs[0].shape == (2, 300)
    assert kernweave.compile(scaling(), shapes={"n": 5}).inputs[0].shape == (5, 300)
    for name in ("known_source", "source_digest"):
        monkeypatch.setattr(cache, name, lambda: "another release")
    assert result(scaling()) == 2
    assert builds.call_count == 5


def test_changed_external_weights_miss(builds, tmp_path):
    onnx.save(scaling(), tmp_path / "m.onnx", save_as_external_data=True, location="w.bin")
    assert result(tmp_path / "m.onnx") == 2
    np.full(300, 5, np.float32).tofile(tmp_path / "w.bin")
    assert result(tmp_path / "m.onnx") == 5


@pytest.mark.skipif(len(RUNNABLE) < 2, reason=unsuitable("this machine runs only one target"))
def test_a_cache_copied_to_a_lesser_processor_misses(builds, monkeypatch):
    assert kernweave.compile(scaling()).target != RUNNABLE[-1]
    monkeypatch.setattr(target, "host_features", lambda: target.TARGETS[RUNNABLE[-1]].features)
    assert kernweave.compile(scaling()).target == RUNNABLE[-1]
    assert builds.call_count == 2


@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: data[:-9], lambda data: data[:-9] + bytes(9)],
    ids=["emptied", "truncated", "overwritten"],
)
def test_a_damaged_entry_is_built_again(builds, cache_dir, damage):
    result(scaling())
    (entry,) = cache_dir.glob("*.kw")
    content = entry.read_bytes()
    entry.unlink()
    entry.write_bytes(damage(content))
    assert result(scaling()) == result(scaling()) == 2
    assert builds.call_count == 2


def test_a_folder_that_cannot_be_written_costs_only_a_warning(cache_dir):
    cache_dir.write_text("a file, which stops even the superuser")
    with pytest.warns(RuntimeWarning, match="without the cache"):
        assert result(scaling()) == 2


BUILDER = """
import sys, time, kernweave
from kernweave.driver import pipeline
from tests.driver.test_cache import result, scaling
plan, built = pipeline.plan_program, []
def slow(*arguments):
    built.append(time.sleep(1))
    return plan(*arguments)
pipeline.plan_program = slow
print([float(result(scaling())), len(built)])
"""


@pytest.mark.slow
def test_processes_that_want_one_model_compile_it_once(cache_dir):
    with ThreadPoolExecutor(3) as pool:
        assert sorted(pool.map(run_script, [BUILDER] * 3)) == [[2, 0], [2, 0], [2, 1]]
    assert len(list(cache_dir.glob("*.kw"))) == 1


def test_what_killed_writers_left_goes_and_nothing_else(cache_dir):
    cache_dir.mkdir()
    old, fresh = (cache_dir / f".{digit * 32}.partial" for digit in "01")
    foreign = cache_dir / "mine.kw"
    for path in (old, fresh, foreign):
        path.touch()
    for path in (old, foreign):
        os.utime(path, (0, 0))
    assert result(scaling()) == 2
    assert [path.exists() for path in (old, fresh, foreign)] == [False, True, True]


@pytest.mark.parametrize("limit", ["-1", "nan", "2 GB"])
def test_a_limit_that_is_no_size(monkeypatch, limit):
    monkeypatch.setenv("KERNWEAVE_CACHE_GB", limit)
    with pytest.raises(kernweave.KernweaveError, match="KERNWEAVE_CACHE_GB"):
        result(scaling())


def test_one_models_entries_and_the_notes_outlast_a_full_cache(builds, cache_dir, monkeypatch):
    monkeypatch.setenv("KERNWEAVE_CACHE_GB", str(1000 / 2**30))
    write_note("a subject", b"a fact")
    for _ in range(2):
        with kept_together():
            assert (result(scaling(2)), result(scaling(3))) == (2, 3)
    assert (builds.call_count, read_note("a subject")) == (2, b"a fact")


def test_old_entries_make_room(builds, cache_dir, monkeypatch):
    monkeypatch.setenv("KERNWEAVE_CACHE_GB", "0")
    first = kernweave.compile(scaling())
    assert result(scaling(3)) == result(scaling(3)) == 3
    assert (builds.call_count, len(list(cache_dir.glob("*.kw")))) == (2, 1)
    assert only(first.run(ONES)).max() == 2
