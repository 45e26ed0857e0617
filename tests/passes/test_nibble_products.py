"""MatMulNBits multiplies integers when its accuracy level allows 8-bit activations."""

import numpy as np
import pytest

import kernweave
from kernweave.ir.interpreter import interpret
from kernweave.machine.target import resolve_target
from kernweave.passes.pipeline import optimise
from tests.helpers.checks import (
    THREAD_COUNTS,
    assert_close,
    assert_identical,
    compile_afresh,
    only,
    onnxruntime_of,
    optimised,
    stored_bytes,
)
from tests.helpers.nets import Net, graph_of


def layer(net, x, depth, columns, block, has_zeros, level=4):
    blocks = -(-depth // block)
    codes = net.rng.integers(0, 256, (columns, blocks, block // 2), np.uint8)
    zeros = net.rng.integers(0, 256, columns * -(-blocks // 2), np.uint8) if has_zeros else None
    sizes = {"K": depth, "N": columns, "block_size": block, "accuracy_level": level}
    operands = (x, codes, net.weight(columns * blocks), zeros, None, net.weight(columns))
    return net.MatMulNBits(*operands, domain="com.microsoft", name=f"level {level}", **sizes)


def model_of(*arguments):
    net = Net()
    return net, net.model(layer(net, net.input(["n", "t", arguments[0]]), *arguments))


def integer_layers(graph):
    return sum(x.op == "block_product" for x in graph.nodes)


def check(net, model, graph, compiled):
    for rows in ({"n": 1, "t": 1}, {"n": 2, "t": 53}, {"n": 1, "t": 0}):
        feed = net.feeds(**rows)
        assert_close(compiled.run(feed), interpret(graph, feed))
        assert_close(compiled.run(feed), interpret(graph_of(model), feed), 0.01)


def test_on_each_target(target):
    net, model = model_of(200, 75, 32, True)
    check(net, model, optimised(model, target), kernweave.compile(model, target=target))


def test_with_each_instruction(integer_form):
    net, model = model_of(512, 33, 128, False)
    graph = optimised(model)
    assert integer_layers(graph) == bool(integer_form)
    check(net, model, graph, compile_afresh(model))


@pytest.mark.parametrize(("block", "has_zeros"), [(16, True), (64, False)])
def test_against_onnxruntime_and_with_threads_and_nan(block, has_zeros):
    net, model = model_of(320, 64, block, has_zeros)
    feed = net.feeds(n=1, t=7)
    got = kernweave.compile(model).run(feed)
    assert_close(got, onnxruntime_of(model)(feed), 0.01)
    for threads in THREAD_COUNTS:
        assert_identical(kernweave.compile(model, threads=threads).run(feed), got)
    assert stored_bytes(model) < 320 * 64
    feed["x0"][0, 1, 5], feed["x0"][0, 2] = np.nan, 0
    assert np.isnan(only(kernweave.compile(model).run(feed))).sum(-1).tolist() == [
        [0, 64, *[0] * 5]
    ]


def test_every_build_of_a_model_has_the_same_blocks():
    net = Net()
    x = net.input(["t", 256])
    graph = graph_of(net.model(*(net.Relu(layer(net, x, 256, 128, 32, True)) for _ in range(2))))
    builds = (optimise(graph, resolve_target("x86-64-v3")).nodes for _ in range(2))
    first, second = (
        [x.inputs[1].attrs["data"] for x in nodes if x.op == "block_product"] for nodes in builds
    )
    assert first == second and first[0] != first[1]


def test_only_layers_that_allow_it_round_their_activations():
    target = "x86-64-v3"
    for levels in ((4, 4), (0, 0), (4, 1)):
        net = Net()
        x = net.input(["t", 256])  # the two layers share it, so a pass may join them
        model = net.model(*(layer(net, x, 256, 64, 32, False, level) for level in levels))
        feed = net.feeds(t=3)
        got, exact = (interpret(g, feed) for g in (optimised(model, target), graph_of(model)))
        for name, level in zip(exact, levels, strict=True):
            error = np.abs(got[name] - exact[name]).max() / np.abs(exact[name]).max()
            assert error < (0.01 if level == 4 else 1e-5)
            assert error > 1e-4 or levels != (4, 4)
    assert not integer_layers(
        optimised(model_of(256, 64, 32, False)[1], target, "int8", ["level 4"])
    )
