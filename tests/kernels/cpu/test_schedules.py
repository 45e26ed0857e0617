"""Checks that no schedule changes a result, whatever numbers a table asks for."""

import json
import random

import numpy as np
import pytest

from benchmarks.akg.kernel import NZ, Kernel
from kernweave.frontends.formats import open_model_file
from kernweave.frontends.sources import locate
from kernweave.ir.interpreter import interpret
from kernweave.kernels.knobs import Knobs, departures
from kernweave.machine.target import resolve_target
from kernweave.passes.pipeline import optimise
from kernweave.passes.precision.request import Precision
from kernweave.tuning.tuner.workbench import Workbench
from tests.helpers import layers
from tests.helpers.checks import assert_close
from tests.helpers.descriptions import Builder, check, check_model, whole_numbers
from tests.helpers.nets import Net, graph_of


def random_variants(bench, count, seed):
    """Every knob of every kernel is drawn, now and then far outside its options."""
    rng = random.Random(seed)
    for _ in range(count):
        schedules = {
            digest: {
                name: rng.choice([*knob.options, *knob.options, -1, 7, 10**30])
                for name, knob in step.generated.knobs.items()
            }
            for digest, step in bench.default.steps.items()
        }
        yield bench.build(schedules), schedules


def test_a_wanted_value_moves_to_the_nearest_legal_one():
    wanted = {"rows": 100, "run": 64, "colour": 3}
    knobs = Knobs(wanted)
    assert (knobs.choose("rows", 8, [1, 32, 128]), knobs.choose("run", 16, [64])) == (128, 64)
    assert knobs.choose("depth", 5, [1, 9]) == 5
    reasons = departures(wanted, knobs.chosen)
    assert list(reasons) == ["rows", "colour"]
    assert "adjusted to 128" in reasons["rows"] and "dropped" in reasons["colour"]


@pytest.mark.slow
def test_products_attention_and_windows(width):
    net = Net()
    x, image = net.input(["n", 150]), net.input([1, 8, 13, 19])
    q, k, v = (net.input([1, 2, "n", 24]) for _ in range(3))
    outputs = [
        net.Relu(net.MatMul(x, net.weight(150, 70))),
        net.MatMul(x, net.input([150, 45])),
        net.MatMul(net.Softmax(net.MatMul(q, net.Transpose(k, perm=[0, 1, 3, 2]))), v),
        net.Conv(image, net.weight(20, 8, 3, 3), pads=[1, 1, 1, 1]),
        net.Conv(image, net.input([20, 4, 3, 3]), group=2),
        net.Conv(image, net.weight(8, 1, 3, 3), group=8),
        layers.layer_norm(net, x, 150),
    ]
    graph, feeds = graph_of(net.model(*outputs)), [net.feeds(n=n) for n in (61, 3)]
    bench = Workbench(graph, feeds[0], resolve_target(width), 2)
    for variant, schedules in random_variants(bench, 2, width):
        for feed in feeds:
            assert_close(variant.model.run(feed), interpret(graph, feed), 2e-5, str(schedules))


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["f16", "bfp16", "int8", "int4"])
def test_products_with_narrow_weights(precision):
    net, target = Net(), resolve_target("cpu")
    x, image = net.input(["n", 1101]), net.input([1, 80, 9, 7])
    outputs = [
        net.MatMul(x, net.weight(1101, 70)),
        net.Conv(image, net.weight(20, 80, 3, 3), pads=[1, 1, 1, 1]),
    ]
    graph, feeds = graph_of(net.model(*outputs)), [net.feeds(n=n) for n in (61, 3)]
    bench = Workbench(graph, feeds[0], target, 2, Precision(precision))
    narrowed = optimise(graph, target, Precision(precision))
    for variant, schedules in random_variants(bench, 2, precision):
        for feed in feeds:
            assert_close(variant.model.run(feed), interpret(narrowed, feed), 2e-5, str(schedules))


def test_maps_and_reductions(width, rng):
    b = Builder()
    cube, tall = b.input("cube", [5, 37, 83]), b.input("tall", [2500, 35], "float16")
    b.op("Add", b.op("Transpose", cube, perm=[0, 2, 1]), b.input("row", [37]))
    b.op("TransData", b.input("sheet", [48, 96]), src_format="DefaultFormat", dst_format=NZ)
    b.op("Sub", cube, b.op("ReduceMax", cube, axis=[1], keep_dims=True))
    b.op("Mul", cube, b.sum(cube, [0, 2], keep_dims=True))
    b.sum(tall, [0]), b.op("ReduceMax", tall, axis=[0]), b.sum(b.cast(tall, "float32"), [])
    big = b.input("big", [300_001])
    b.op("Assign", big, b.op("Neg", big))
    description = b.finish()
    graph = open_model_file(locate(json.dumps(description).encode())).convert(None).graph
    feeds = whole_numbers(description, rng)
    bench = Workbench(graph, feeds, resolve_target(width), 2)
    for variant, _ in random_variants(bench, 4, width):
        check_model(variant.model, Kernel.of(description), feeds, exact=True)


@pytest.mark.parametrize("dtype", ["bool", "int8", "float16", "float32", "int64"])
def test_every_length_of_ragged_end(dtype, rng):
    b = Builder()
    for length in range(1, 18):
        x = b.input(f"x{length}", [length + 1, length], dtype)
        b.op("Maximum", x, b.input(f"row{length}", [length], dtype))
        if length % 4 == 3:
            b.op("Transpose", x, perm=[1, 0])
    description = b.finish()
    results = check(description, whole_numbers(description, rng), exact=True)
    assert all(array.dtype == np.dtype(dtype) for array in results.values())
