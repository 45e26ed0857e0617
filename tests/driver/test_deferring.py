"""A large model gets its general build only when it needs it, whatever has become of its files."""

import pickle
from functools import partial
from unittest import mock

import numpy as np
import onnx
import pytest

import kernweave
from kernweave.driver import deferring, pipeline
from kernweave.frontends.onnx import file as onnx_file
from kernweave.support.errors import InputError
from tests.helpers.checks import only
from tests.helpers.nets import Net

WIDTH = 20_000
ROWS = np.arange(3 * WIDTH, dtype=np.float32).reshape(3, WIDTH)
EQUAL, BROADCAST = {"x0": ROWS, "x1": ROWS}, {"x0": ROWS, "x1": ROWS[:1]}


def save(path, factor, external=False):
    net = Net()
    total = net.Add(net.input(["n", WIDTH]), net.input(["m", WIDTH]))
    model = net.model(net.Mul(total, np.full(WIDTH, factor, np.float32)))
    onnx.save(model, path, save_as_external_data=external, location="w.bin")
    return path


def check(run, feeds):
    np.testing.assert_array_equal(run(feeds), (feeds["x0"] + feeds["x1"]) * 2)


def by_compile(path):
    model = kernweave.compile(path)
    return model, lambda model, feeds: only(model.run(feeds))


def by_session(path):
    return kernweave.InferenceSession(path), lambda session, feeds: session.run(None, feeds)[0]


@pytest.fixture(autouse=True)
def plans(cache_dir, monkeypatch):
    """Every model counts as large, and the planned builds are counted."""
    monkeypatch.setattr(onnx_file, "_MOST_QUICK_NODES", 0)
    with mock.patch.object(pipeline, "plan_program", wraps=pipeline.plan_program) as spy:
        yield spy


@pytest.mark.parametrize("opened", [by_compile, by_session])
@pytest.mark.parametrize(("is_hit", "external"), [(False, False), (True, False), (True, True)])
def test_a_call_broadcasts_after_the_files_are_overwritten(
    tmp_path, plans, opened, is_hit, external
):
    path = save(tmp_path / "m.onnx", 2, external)
    for _ in range(1 + is_hit):
        model, run = opened(path)
    check(lambda feeds: run(model, feeds), EQUAL)
    assert plans.call_count == 1
    for file in tmp_path.glob("*.*"):
        file.write_bytes(bytes(file.stat().st_size))
    for _ in range(2):
        check(lambda feeds: run(model, feeds), BROADCAST)
    assert plans.call_count == 3


@pytest.mark.parametrize("opened", [by_compile, by_session])
def test_a_pickle_holds_the_general_build(tmp_path, plans, opened):
    model, run = opened(path := save(tmp_path / "m.onnx", 2))
    path.unlink()
    stored = pickle.dumps(model)
    plans.reset_mock()
    check(lambda feeds: run(pickle.loads(stored), feeds), BROADCAST)
    assert not plans.called


def test_a_saved_model_is_the_one_that_the_command_writes(tmp_path, cli):
    model = kernweave.compile(path := save(tmp_path / "m.onnx", 2))
    cli("compile m.onnx -o built.kw")
    save(path, 3)
    model.save(tmp_path / "saved.kw")
    assert (tmp_path / "saved.kw").read_bytes() == (tmp_path / "built.kw").read_bytes()
    check(lambda feeds: only(kernweave.load(tmp_path / "saved.kw").run(feeds)), BROADCAST)


def test_a_later_load_finds_the_completed_model(tmp_path, plans):
    kernweave.compile(path := save(tmp_path / "m.onnx", 2)).run(BROADCAST)
    plans.reset_mock()
    check(lambda feeds: only(kernweave.compile(path).run(feeds)), BROADCAST)
    assert not plans.called


def test_the_shapes_are_those_of_the_first_compile(tmp_path):
    shapes = {"x0": [3, None]}
    model = kernweave.compile(save(tmp_path / "m.onnx", 2), shapes)
    shapes["x0"][0] = 5
    check(lambda feeds: only(model.run(feeds)), BROADCAST)


def test_sizes_that_cannot_broadcast_get_the_general_builds_error(tmp_path):
    model = kernweave.compile(save(tmp_path / "m.onnx", 2))
    with pytest.raises(InputError, match=r"cannot broadcast .* unless it is 1"):
        model.run({"x0": ROWS, "x1": ROWS[:2]})


@pytest.mark.parametrize("opened", [by_compile, by_session])
def test_a_very_large_model_is_compiled_whole_and_not_copied(
    tmp_path, plans, cache_dir, monkeypatch, opened
):
    monkeypatch.setattr(deferring, "_MOST_COPIED", 4 * WIDTH - 1)
    for _ in range(2):
        model, run = opened(save(tmp_path / "m.onnx", 2, external=True))
        check(partial(run, model), BROADCAST)
        (tmp_path / "w.bin").unlink()
    assert plans.call_count == 2 and not list(cache_dir.glob("*.copy"))
