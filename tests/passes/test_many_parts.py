"""Long Concats and Splits take few kernels, and give NumPy's results."""

import numpy as np
import onnx
import pytest
from onnx import helper

from kernweave.driver.compiling import compile_graph
from tests.helpers.checks import check_compiled, only
from tests.helpers.nets import Net, graph_of


def kernels_of(model):
    return sum(b"kernel_" in x and b"kw_run" not in x for x in model.artifact.objects)


@pytest.mark.parametrize(("axis", "dtype"), [(0, "f4"), (1, "i1"), (2, "i8")])
def test_a_concat_of_many_open_sizes(rng, axis, dtype):
    def shape(size, others):
        return [*others[:axis], size, *others[axis:]]

    net = Net()
    parts = [net.input(shape(f"n{n}", ["rows", 3]), dtype) for n in range(70)]
    model = compile_graph(graph_of(net.model(net.Concat(*parts, axis=axis))))
    assert kernels_of(model) <= 2
    for rows, longest in [(1, 3), (0, 5), (19, 9), (2, 700)]:
        arrays = [
            rng.integers(99, size=shape(n, [rows, 3])).astype(dtype)
            for n in rng.integers(longest, size=70)
        ]
        result = only(model.run({f"x{n}": x for n, x in enumerate(arrays)}))
        np.testing.assert_array_equal(result, np.concatenate(arrays, axis))


@pytest.mark.parametrize("rows", [5, "n"])
def test_a_concat_of_views_constants_and_computed_tensors(rows):
    net = Net()
    x, turned = net.input([rows, 256]), net.input([6, rows])
    padded = net.Softmax(x)  # Its rows get a line of padding.
    parts = [
        x,
        padded,
        net.Slice(padded, [3], [9], [1]),
        net.Slice(x, [-1], [-(2**62)], [0], [-1]),
        net.Slice(x, [0], [9], [1], [2]),
        net.Transpose(turned),
        net.Relu(net.Transpose(turned)),
        net.ConstantOfShape(net.Shape(x)),
        net.Slice(x, [7], [8], [1]),
    ]
    joined = net.Concat(*parts * 8, *parts[:2], axis=1)
    check_compiled(net.model(joined, net.Neg(joined)), net.feeds(n=19))


@pytest.mark.parametrize(("axis", "sizes"), [(1, [1]), (2, [4]), (1, [1, 2, 3]), (2, [2, 5])])
def test_a_split_into_many(rng, axis, sizes):
    sizes = np.tile(sizes, 80)
    shape = [3, 2, 2]
    shape[axis] = int(sizes.sum())
    names = [f"y{n}" for n in range(len(sizes))]
    graph = helper.make_graph(
        [helper.make_node("Split", ["x", "sizes"], names, axis=axis)],
        "split",
        [helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, ["n", *shape[1:]])],
        list(map(helper.make_empty_tensor_value_info, names)),
        [onnx.numpy_helper.from_array(sizes, "sizes")],
    )
    model = compile_graph(graph_of(helper.make_model(graph)))
    assert kernels_of(model) <= 2 * len(set(sizes))
    x = rng.standard_normal(shape, np.float32)
    expected = np.split(x, np.cumsum(sizes)[:-1], axis)
    for result, part in zip(model(x=x).values(), expected, strict=True):
        np.testing.assert_array_equal(result, part)
