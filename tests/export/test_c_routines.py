"""Models with branches, loops and sizes from data, in C programs."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.helpers.c_programs import Example, export, link
from tests.helpers.checks import assert_close, only, onnxruntime_of
from tests.helpers.control_nets import (
    branch,
    index_before_broadcast,
    loop,
    model_with,
    optional,
    sequence,
    tensor,
)
from tests.helpers.nets import Net
from tests.helpers.skips import unsuitable

pytestmark = pytest.mark.skipif(
    sys.platform != "linux", reason=unsuitable("exports are made on Linux")
)


def sieve():
    """The model of `c_routines.c`, with an output for each way in which one can come about."""
    net = Net()
    x, turns, flag = net.input(["n"], name="x"), net.input([], "int64"), net.input([], "bool")
    index, count = net.input([], "int64"), net.input([])
    kept = net.Compress(x, net.Greater(x, 0.0))

    def body(turn, going, state):
        return [going, more := net.Add(state, 1.0), more]

    _, stack = loop(net, turns, None, [kept], body, 2, tensor(shape=["k"]))
    chosen = branch(net, flag, lambda: [net.Neg(x)], lambda: [net.Concat(x, x, axis=0)])
    picked = net.Gather(kept, index, name="pick")
    filled = net.Expand(picked, net.Reshape(net.cast(count, "int64"), [1]))
    return net.model(kept, x, net.Identity(kept), stack, chosen, picked, filled)


@pytest.mark.slow
def test_buffers_allocated_outputs_errors_and_threads_without_leaks(tmp_path):
    export(sieve(), tmp_path / "sieve.o")
    link(tmp_path, Path(__file__).with_name("c_routines.c"), "sieve.o")
    done = subprocess.run(["./program"], cwd=tmp_path, capture_output=True, timeout=120)
    assert done.returncode == 0, done.stdout


def detector():
    """Predicts a box and three classes' scores at each cell, and suppresses overlapping boxes."""
    net = Net()
    image = net.input([1, 3, "h", "w"])
    cells = net.Relu(net.Conv(image, net.weight(8, 3, 4, 4, scale=0.2), strides=[4, 4]))
    heads = net.Reshape(net.Conv(cells, net.weight(7, 8, 1, 1, scale=0.5)), [1, 7, -1])
    places, scores = net.node("Split", net.Sigmoid(heads), [4, 3], outputs=2, axis=1)
    boxes = net.Transpose(places, perm=[0, 2, 1])
    picks = net.NonMaxSuppression(boxes, scores, [50], [0.6], net.input([1]), center_point_box=1)
    found = net.Gather(net.Squeeze(boxes, [0]), net.Gather(picks, 2, axis=1))
    return net, net.model(found, net.GatherND(scores, picks), net.Gather(picks, 1, axis=1))


@pytest.mark.slow
@pytest.mark.parametrize("target", ["cpu", "aarch64"])
def test_a_detector_with_box_suppression(target, tmp_path):
    net, model = detector()
    program, peer, counts = Example(model, tmp_path, target=target), onnxruntime_of(model), []
    for threads, (side, least) in enumerate([(96, 0.5), (4, 0.0), (32, 1.0)], 1):
        feeds = net.feeds(h=side, w=side) | {"x1": np.array([least], "f")}
        assert_close(outputs := program.run(feeds, threads), peer(feeds))
        counts.append(len(outputs[model.graph.output[0].name]))
    assert counts[0] > 10 and counts[1:] == [3, 0]


@pytest.mark.slow
def test_branches_and_loops_on_aarch64(tmp_path):
    program = Example(model := sieve(), tmp_path, target="aarch64")
    for n, turns, flag in [(50_000, 4, False), (5, 1, True)]:
        x = np.cos(np.arange(n, dtype="f"))
        values = [x, np.array(turns), np.array(flag), np.array(1), np.array(3, "f")]
        feeds = {port.name: value for port, value in zip(model.graph.input, values, strict=True)}
        assert_close(program.run(feeds), onnxruntime_of(model)(feeds))
    assert "'pick': index 9 is out of range" in program.refusal(feeds | {"x3": np.array(9)})


@pytest.mark.parametrize("from_data", [False, True])
def test_an_open_size_of_1_broadcasts(from_data, tmp_path):
    net = Net()
    x, y = net.input(["n"]), net.input(["m"])
    other = net.Compress(y, net.Greater(y, 0.0)) if from_data else y
    program = Example(net.model(net.Add(x, other, name="sum")), tmp_path)

    def feeds(n, m):
        return {x: np.arange(n, dtype="f"), y: np.arange(m, dtype="f") + 10}

    for sizes in [(4, 4), (1, 5), (5, 1), (1, 0)]:
        np.testing.assert_array_equal(only(program.run(feeds(*sizes))), sum(feeds(*sizes).values()))
    assert "'sum'" in program.refusal(feeds(2, 3))


def test_each_run_draws_other_random_numbers(tmp_path):
    net = Net()
    program = Example(net.model(net.RandomUniformLike(net.input([2000]))), tmp_path)
    first, second = (only(program.run(net.feeds())) for _ in range(2))
    assert abs(first.mean() - 0.5) < 0.05 and (first != second).mean() > 0.99


def test_sequences_and_optionals_are_the_tensors_that_the_header_describes(tmp_path):
    net = Net()
    longer = net.SequenceInsert("items", net.OptionalGetElement("last"))
    kinds = {"items": sequence(shape=["n"]), "last": optional(tensor(shape=[2]))}
    program = Example(model_with(net, [longer], **kinds), tmp_path)
    header = (tmp_path / "net.h").read_text()
    assert '"items.shapes": int64' in header and "end to end" in header
    feeds = {"items.data": np.arange(4, dtype="f"), "items.shapes": np.array([[1], [3]])}
    feeds |= {"last": np.array([7, 8], "f"), "last.present": np.array(1)}
    outputs = program.run(feeds)
    assert outputs[f"{longer}.data"].tolist() == [0, 1, 2, 3, 7, 8]
    assert outputs[f"{longer}.shapes"].tolist() == [[1], [3], [2]]
    assert "OptionalGetElement" in program.refusal(feeds | {"last.present": np.array(0)})


def test_an_index_is_not_refused_for_a_size_that_is_yet_to_grow(tmp_path):
    model, feeds = index_before_broadcast()
    assert_close(Example(model, tmp_path).run(feeds), onnxruntime_of(model)(feeds))
