"""Resizing, and the operators that read an image at computed places."""

import itertools

import numpy as np
import pytest
import torch

import kernweave
from kernweave.fusion.fuser import fuse
from kernweave.ir.interpreter import interpret
from kernweave.support.errors import InputError
from tests.helpers.checks import assert_close, only, onnxruntime_of, optimised
from tests.helpers.nets import Net, graph_of

PLACES = ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "asymmetric"]
METHODS = [
    {"mode": "linear"},
    {"mode": "cubic"},
    {"mode": "cubic", "cubic_coeff_a": -0.5, "exclude_outside": 1},
    *({"nearest_mode": x} for x in ("floor", "ceil", "round_prefer_floor", "round_prefer_ceil")),
]


@pytest.mark.parametrize("place", PLACES)
def test_resize_by_scales(place):
    net = Net()
    x = net.input([1, 2, 10, 7])
    outputs = [
        net.Resize(x, None, [1.0, 1.0, *scales], coordinate_transformation_mode=place, **how)
        for how in METHODS
        for scales in ([0.7, 1.7], [3.0, 2.0], [0.25, 4.0])
    ]
    model, feeds = net.model(*outputs), net.feeds()
    assert_close(interpret(graph_of(model), feeds), onnxruntime_of(model)(feeds))


@pytest.mark.parametrize("mode", ["linear", "cubic"])
def test_antialiasing_to_a_size_given_with_the_call(mode):
    net = Net()
    x, size = net.input([1, 3, "h", "w"]), net.input([2], "int64", "size")
    how = {"mode": mode, "antialias": 1, "exclude_outside": 1, "cubic_coeff_a": -0.5}
    compiled = kernweave.compile(net.model(net.Resize(x, None, None, size, axes=[2, 3], **how)))
    for wanted in ([5, 31], [2, 3], [23, 19]):
        feeds = net.feeds(h=23, w=19) | {"size": np.array(wanted)}
        image = torch.tensor(feeds[x])
        want = torch.nn.functional.interpolate(image, wanted, mode=f"bi{mode}", antialias=True)
        np.testing.assert_allclose(only(compiled.run(feeds)), want, atol=1e-5)


def test_scales_that_are_rounded_or_computed_with_open_sizes():
    net = Net()
    x = net.input([1, 2, "h", "w"])
    computed = net.Div([6.0, 9.0], net.cast(net.Shape(x, start=2), "float32"))
    scales = [1.0, 1.0, 0.7, 1.3], net.Concat([1.0, 1.0], computed, axis=0)
    model = net.model(*(net.Resize(x, None, scale, mode="linear") for scale in scales))
    compiled, oracle = kernweave.compile(model), onnxruntime_of(model)
    for feeds in (net.feeds(h=10, w=7), net.feeds(h=4, w=20)):
        assert_close(compiled.run(feeds), oracle(feeds))


@pytest.mark.parametrize("mode", ["nearest", "linear"])
@pytest.mark.parametrize("op, opset", [("Upsample", 9), ("Resize", 10)])
def test_older_resizing(op, opset, mode):
    net = Net(opset)
    scales = [1.0, 1.0, 2.5, 0.6 if op == "Resize" else 2.0]
    model, feeds = net.model(net.node(op, net.input([1, 2, 4, 9]), scales, mode=mode)), net.feeds()
    assert_close(interpret(graph_of(model), feeds), onnxruntime_of(model)(feeds))


@pytest.mark.parametrize(
    "mode, scale, passes", [("nearest", 2, 0), ("nearest", 1.5, 2), ("linear", 2, 2)]
)
def test_resizing_between_convolutions_keeps_channels_last(mode, scale, passes):
    net = Net()
    x = net.Relu(net.Conv(net.input([1, 16, "h", "w"]), net.weight(32, 16, 1, 1)))
    x = net.Resize(x, None, [1.0, 1.0, scale, scale], mode=mode)
    model = net.model(net.Conv(x, net.weight(16, 32, 2, 2)))
    maps = [x for group in fuse(optimised(model))[1:-1] if not group.anchor for x in group.stored]
    assert [x.shape[-1] for x in maps if x.rank == 4 and x.shape[-1] != 1] == [32] * passes
    feeds = net.feeds(h=5, w=6)
    assert_close(kernweave.compile(model).run(feeds), onnxruntime_of(model)(feeds))


@pytest.mark.parametrize(
    "mode, count", [*itertools.product(["nearest", "linear"], [2, 3]), ("cubic", 2)]
)
def test_grid_sample_matches_pytorch(mode, count):
    net = Net()
    x, grid = net.input(["n", 3, *"hwd"[:count]]), net.input(["n", *"abc"[:count], count])
    options = list(itertools.product(["zeros", "border", "reflection"], [False, True]))
    outputs = [
        net.GridSample(x, grid, mode=mode, padding_mode=p, align_corners=a) for p, a in options
    ]
    feeds = net.feeds(n=2, h=4, w=5, d=1, a=7, b=6, c=2)
    feeds[grid] *= 2
    arguments = (
        torch.tensor(feeds[x]),
        torch.tensor(feeds[grid]),
        "bi" * (mode != "nearest") + mode,
    )
    want = {
        y: torch.nn.functional.grid_sample(*arguments, *option).numpy()
        for y, option in zip(outputs, options, strict=True)
    }
    assert_close(interpret(graph_of(net.model(*outputs)), feeds), want)
    if (mode, count) == ("linear", 2):
        compiled = kernweave.compile(net.model(outputs[0]))
        assert_close(compiled.run(feeds), {outputs[0]: want[outputs[0]]})


def boxes_in(net, **attributes):
    operands = net.input([2, 3, "h", "w"]), net.input(["r", 4]), net.input(["r"], "int64")
    model = net.model(net.RoiAlign(*operands, output_height=2, output_width=3, **attributes))
    boxes = np.float32([[1, 2, 9, 7], [-5, -3, 4, 30], [3, 3, 3.2, 3.1], [4, 4, 4, 4]])
    return model, net.feeds(h=9, w=12, r=4) | {"x1": boxes, "x2": np.array([1, 0, 1, 0])}


@pytest.mark.parametrize("mode, samples", [("avg", 0), ("avg", 2), ("max", 0), ("max", 2)])
@pytest.mark.parametrize("place", ["half_pixel", "output_half_pixel"])
def test_roi_align(mode, samples, place):
    how = {"mode": mode, "sampling_ratio": samples, "coordinate_transformation_mode": place}
    model, feeds = boxes_in(Net(), spatial_scale=0.75, **how)
    assert_close(interpret(graph_of(model), feeds), onnxruntime_of(model)(feeds))


def test_roi_align_of_no_boxes_and_of_a_missing_image():
    net = Net()
    model, feeds = boxes_in(net)
    compiled = kernweave.compile(model)
    assert_close(compiled.run(feeds), onnxruntime_of(model)(feeds))
    assert only(compiled.run(net.feeds(h=9, w=12, r=0))).shape == (0, 3, 2, 3)
    with pytest.raises(InputError, match="RoiAlign"):
        compiled.run(feeds | {"x2": np.array([1, 0, -1, 0])})


def test_deformed_convolution():
    net = Net(22)
    x, offsets, mask = (
        net.input(["n", 4, 6, 7]),
        net.input(["n", 24, 3, 6]),
        net.input(["n", 12, 3, 6]),
    )
    window = {"strides": [2, 1], "dilations": [1, 2], "pads": [1, 0, 0, 1]}
    operands = (x, net.weight(6, 2, 3, 2), offsets, net.weight(6), mask)
    model = net.model(net.DeformConv(*operands, group=2, offset_group=2, **window))
    feeds = net.feeds(n=2)
    assert_close(kernweave.compile(model).run(feeds), onnxruntime_of(model)(feeds))
