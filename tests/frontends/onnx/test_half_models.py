"""Float16 and bfloat16 models compute in float32, and keep their weights at 16 bits."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from kernweave.ir.interpreter import interpret
from tests.helpers import layers
from tests.helpers.checks import compile_afresh, only, optimised, products_in, stored_bytes
from tests.helpers.narrow_cases import Cases, convolved, wide
from tests.helpers.nets import Net, code_of, graph_of

pytestmark = pytest.mark.parametrize("dtype", ["float16", "bfloat16"])


def converted(model, old, new):
    model = onnx.ModelProto.FromString(model.SerializeToString())
    for tensor in model.graph.initializer:
        if tensor.data_type == code_of(old):
            array = numpy_helper.to_array(tensor).astype(new)
            tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))
    for info in model.graph.input:
        if info.type.tensor_type.elem_type == code_of(old):
            info.type.tensor_type.elem_type = code_of(new)
    return model


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["encoder", "residual"])
def test_a_network_is_rounded_only_at_its_end(kind, dtype):
    net = Net()
    y = layers.encoder(net, 1, 4, 24) if kind == "encoder" else layers.residual_network(net, 32)
    model = converted(net.model(y), "float32", dtype)
    feeds = {name: x.astype(dtype) for name, x in net.feeds(b=2, s=13, h=21, w=18).items()}
    widened = {name: x.astype(np.float32) for name, x in feeds.items()}
    want = only(interpret(graph_of(converted(model, dtype, "float32")), widened))
    got = only(compile_afresh(model).run(feeds))
    assert got.dtype == dtype
    assert (got == want.astype(dtype)).mean() > 0.9
    np.testing.assert_allclose(wide(got), want, rtol=2**-8, atol=1e-4)


@pytest.mark.slow
def test_weights_stay_narrow_and_attention_fuses(dtype):
    net = Net()
    full = net.model(layers.encoder(net, 1, 4, 48))
    model = converted(full, "float32", dtype)
    graph = optimised(model)
    assert [node.op for node in graph.nodes].count("attention") == 1
    assert [node.inputs[1].dtype for node in products_in(graph)] == [dtype] * 4
    assert stored_bytes(model) < 0.52 * stored_bytes(full)
    assert stored_bytes(model, "int8") < 0.28 * stored_bytes(full)


def test_convolutions_and_tables_stay_narrow(dtype):
    net = Net()
    x = net.Gather(net.weight(500, 64), net.input([1, 28, 28], "int64"))
    x = layers.conv(net, net.Transpose(x, perm=[0, 3, 1, 2]), 64, 64)
    x = layers.conv(net, net.Relu(layers.batch_norm(net, x, 64)), 64, 256, (1, 1))
    full = net.model(x)
    assert stored_bytes(converted(full, "float32", dtype)) < 0.55 * stored_bytes(full)


def test_winograd_tiles_keep_the_weights_accuracy_and_confine_infinities(dtype):
    c = Cases()
    x, w = c.normal(2, 32, 24, 24), c.normal(40, 32, 3, 3, dtype=dtype)
    x[1, 5, 7, 9] = np.inf
    want = convolved(x, w, [1] * 4)
    y = c.Conv(c.fed(x), c.cast(w, "float32"), pads=[1] * 4)
    c.expect(y, want, within=2e-3 * np.abs(want[0]).max())
    c.check()
    assert "from_tiles" in {node.op for node in optimised(c.whole).nodes}


def test_sums_are_taken_in_float32(dtype):
    c = Cases()
    ones = np.ones((2, 4096), dtype)  # a 16-bit sum would stop growing at 2,048 or 256
    x = c.fed(ones)
    c.expect(c.MatMul(x, ones.T), np.full((2, 2), 4096), dtype)
    c.expect(c.MatMul(x, c.Transpose(x)), np.full((2, 2), 4096), dtype)
    c.expect(c.ReduceSum(x), [[8192]], dtype)
    c.expect(c.Softmax(x), wide(ones) / 4096, dtype)
    c.expect(c.ReduceMean(c.fed(ones * np.asarray(2**15, dtype))), [[2**15]], dtype)
    c.check()


def test_casts_and_comparisons_see_the_rounded_value(dtype):
    c = Cases()
    one, tiny = c.fed(np.ones(3, dtype)), c.fed(np.full(3, 2.0**-14, dtype))
    total, less = c.Add(one, tiny), c.Sub(one, tiny)
    c.expect(c.cast(total, "float32"), [1, 1, 1])
    c.expect(c.cast(less, "int32"), [1, 1, 1], "int32")
    c.expect(c.Equal(total, one), [1, 1, 1], "bool")
    c.expect(c.Floor(less), [1, 1, 1], dtype)
    x = c.cast(c.fed(np.float32([1 + 2.0**-14])), dtype)
    c.expect(c.Sub(x, one), [0, 0, 0], dtype)
    c.check()


def test_an_integer_to_a_narrow_power(dtype):
    c = Cases()
    y = c.Pow(c.fed(np.int32([17, 5])), c.fed(np.array([0.5, 1.5], dtype)))
    c.expect(y, [4, 11], "int32")
    c.check()
