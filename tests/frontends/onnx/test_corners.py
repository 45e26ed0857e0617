"""Corners that the standard leaves unclear, in which Kernweave does as ONNX Runtime does."""

import numpy as np
import pytest

import kernweave
from kernweave.ir.interpreter import interpret
from tests.helpers.checks import assert_close, only, onnxruntime_of
from tests.helpers.nets import Net, graph_of


def check(net, outputs, *feeds, compiled=False):
    model = net.model(*outputs)
    graph, reference = graph_of(model), onnxruntime_of(model)
    run = kernweave.compile(model).run if compiled else lambda feed: interpret(graph, feed)
    for feed in feeds:
        assert_close(run(feed), reference(feed), 2e-5)


@pytest.mark.parametrize("shape", [[1, 3, 7, 6], ["n", 3, "h", "w"]], ids=["fixed", "open"])
def test_a_pool_whose_window_is_far_larger_than_the_image(shape):
    net = Net()
    x, outputs = net.input(shape), []
    for size in (1280, 20):
        window = {"kernel_shape": [size] * 2, "strides": [size] * 2, "ceil_mode": 1}
        outputs += [net.AveragePool(x, **window), net.MaxPool(x, **window)]
    padded = {"kernel_shape": [300, 301], "strides": [3, 2], "pads": [298, 150, 3, 151]}
    outputs += [net.AveragePool(x, count_include_pad=n, **padded) for n in (0, 1)]
    outputs += [net.MaxPool(x, kernel_shape=[300, 300], dilations=[1, 2], pads=[298, 299] * 2)]
    check(net, outputs, net.feeds(n=2, h=7, w=9), compiled=shape[0] == "n")


def test_ceil_mode_with_valid_padding():
    net = Net()
    x, window = net.input([1, 2, "h", 8]), {"kernel_shape": [3, 3], "strides": [2, 2]}
    outputs = [
        net.node(op, x, ceil_mode=1, auto_pad="VALID", **window)
        for op in ("MaxPool", "AveragePool")
    ]
    check(net, outputs, net.feeds(h=6), net.feeds(h=7))


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_scales_that_give_no_whole_size(mode):
    net = Net()
    x, crop, outputs = net.input([1, 2, "h", 9]), np.float32([0, 0, 0.13, 0.21, 1, 1, 0.77, 1]), []
    for scales in ([1, 1, 0.5, 0.5], [1, 1, 1.7, 0.6]):
        for name, roi in (("align_corners", None), ("tf_crop_and_resize", crop)):
            how = {"mode": mode, "coordinate_transformation_mode": name}
            outputs.append(net.Resize(x, roi, np.float32(scales), **how))
    check(net, outputs, net.feeds(h=7), net.feeds(h=12))


@pytest.mark.parametrize("dtype", ["uint8", "int8", "int32"])
def test_interpolation_of_integers(dtype):
    net = Net()
    x = net.input([1, 3, 6, 6], dtype)
    outputs = [
        net.Resize(x, None, None, [1, 3, *sizes], mode="linear", antialias=antialias)
        for sizes, antialias in (((9, 11), 0), ((4, 5), 0), ((4, 3), 1))
        if dtype != "int8" or not antialias  # there ONNX Runtime turns negative results into 0
    ]
    model, limits = net.model(*outputs), np.iinfo("int16" if dtype == "int32" else dtype)
    image = net.rng.integers(limits.min, limits.max, (1, 3, 6, 6)).astype(dtype)
    image[0, 0] = limits.max
    got, want = kernweave.compile(model).run({x: image}), onnxruntime_of(model)({x: image})
    for name in outputs:
        assert got[name].dtype == dtype and (got[name][0, 0] == limits.max).all()
        gaps = np.abs(got[name].astype(np.int64) - want[name])[0, 1:]
        assert gaps.max() <= 1 and gaps.mean() < 0.2, name


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_norms_and_logarithms_of_integers(dtype):
    net = Net()
    x = net.input([3, "n"], dtype)
    outputs = [net.node(f"Reduce{op}", x, [1]) for op in ("L2", "LogSum", "LogSumExp")]
    check(net, outputs, {x: np.array([[3, 4], [1, 20], [7, 7]], dtype)}, compiled=True)


def test_stft_of_a_batch_without_an_axis_of_parts():
    net = Net()
    y = net.STFT(net.input(["n", "t"]), np.int64(5), np.hanning(20).astype("f4"))
    check(net, [y], net.feeds(n=2, t=64))


@pytest.mark.parametrize("keepdims", [0, 1])
def test_a_log_sum_exp_that_is_spelt_out_keeps_its_small_terms(keepdims):
    net = Net()
    x = net.input([4, "n"])
    powers = net.Exp(net.Sub(x, net.ReduceMax(x, [1])))
    model = net.model(net.Log(net.ReduceSum(powers, [1], keepdims=keepdims)))
    rows = np.float32([[5, -25, -np.inf], [2, 2, 2], [0, np.nan, 1], [-np.inf] * 3])
    got = only(kernweave.compile(model).run({x: rows}))
    np.testing.assert_allclose(got.ravel(), [np.exp(-30), np.log(3), np.nan, np.nan], 1e-5)


def test_dropout_in_training_mode_drops_its_share():
    net = Net()
    outputs = net.Dropout(net.input(["n"]), np.float32(0.25), np.bool_(True), outputs=2)
    model, feed = kernweave.compile(net.model(*outputs)), net.feeds(n=20_000)
    (y, kept), (_, again) = (model.run(feed).values() for _ in range(2))
    np.testing.assert_allclose(y, feed["x0"] * kept / 0.75, 1e-6)
    assert abs(kept.mean() - 0.75) < 0.03 and (kept != again).any()
