"""A refusal lists all that a model lacks, even behind a node that was refused."""

import numpy as np
import onnx
import pytest
from onnx import helper

from kernweave.support.errors import UnsupportedError
from tests.helpers.nets import Net, graph_of

UNKNOWN = {"domain": "com.example"}


def listed(model):
    with pytest.raises(UnsupportedError) as refused:
        graph_of(model)
    return [line.strip() for line in str(refused.value).splitlines()[1:]]


def branch(name, *nodes):
    return helper.make_graph(nodes, name, [], [onnx.ValueInfoProto(name=nodes[-1].output[0])])


@pytest.mark.parametrize("is_declared", [False, True])
def test_forms_behind_an_unknown_operator(is_declared):
    net = Net()
    unknown = net.Mystery(net.input([1, 2, "n"]), **UNKNOWN)
    y = net.Relu(
        net.Conv(net.Add(unknown, net.weight(2, 1)), net.weight(2, 2, 3)), colour=1, size=2
    )
    y = net.Einsum(net.Reshape(y, net.Shape(y)), net.weight(2), equation="abc,b->ac", shade=1)
    model = net.model(net.Riddle(y, **UNKNOWN))
    if is_declared:
        model.graph.value_info.append(helper.make_tensor_value_info(unknown, 1, [1, 2, None]))
    assert listed(model) == [
        "com.example.Mystery: 't0'",
        "com.example.Riddle: 't7'",
        "Relu with the attributes 'colour' and 'size': 't3'",
        "Einsum with the attribute 'shade': 't6'",
    ]


def test_a_form_that_depends_on_the_type_of_a_missing_tensor():
    """BitCast takes float32, but not float16."""

    def model(dtype, to):
        net = Net(opset=26)
        return net.model(net.BitCast(net.Neg(net.input(["n"], dtype), colour=1), to=to))

    assert listed(model("float32", onnx.TensorProto.INT32))[1:] == []
    assert listed(model("float16", onnx.TensorProto.INT16))[1:] == [
        "BitCast with float16 data: 't1'"
    ]


def test_what_only_a_stand_in_causes_is_not_listed():
    net = Net()
    unknown = net.Mystery(x := net.input([1, 2, 20]), **UNKNOWN)
    axes = net.Mystery(x, **UNKNOWN)
    model = net.model(net.Conv(x, unknown), net.ReduceSum(x, axes), net.Softmax(unknown))
    model.graph.value_info.append(helper.make_tensor_value_info(unknown, 1, [None] * 3))
    assert listed(model) == ["com.example.Mystery: 't0' and 1 more"]


@pytest.mark.parametrize("is_reached", [False, True])
def test_every_node_of_every_branch(is_reached):
    net, node = Net(), helper.make_node
    x = net.input(["n"]) if is_reached else net.Mystery(net.input(["n"]), **UNKNOWN)
    inner = {
        f"{side}_branch": branch(side, node("Exp", [x], [side], tint=1))
        for side in ("then", "else")
    }
    flag = net.input([], bool)
    first = branch("a", node("Neg", [x], ["a1"], colour=1), node("Abs", ["a1"], ["a2"], size=1))
    second = branch("b", node("If", [flag], ["b1"], **inner))
    text = "\n".join(listed(net.model(net.If(flag, then_branch=first, else_branch=second))))
    for reason in ("Neg with the attribute 'colour'", "Abs with the attribute 'size'", "'tint'"):
        assert text.count(reason) == 1


def test_every_node_of_a_function():
    net, node = Net(), helper.make_node
    model = net.model(net.Own(net.input([3]), **UNKNOWN))
    nodes = [node("Mystery", ["p"], ["q"], **UNKNOWN), node("Abs", ["q"], ["r"], size=1)]
    function = helper.make_function(
        UNKNOWN["domain"], "Own", ["p"], ["r"], nodes, model.opset_import
    )
    model.functions.append(function)
    reasons = [line.partition(":")[0] for line in listed(model)]
    assert reasons == ["com.example.Mystery", "Abs with the attribute 'size'"]


def test_forms_behind_a_refused_input():
    net = Net()
    model = net.model(net.Abs(net.cast(net.input([3], np.complex64), "float32"), size=1))
    assert listed(model) == [
        "an input with element type COMPLEX64: 'x0'",
        "Abs with the attribute 'size': 't1'",
    ]
