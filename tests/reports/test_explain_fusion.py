"""The reasons that the fuser gives for each tensor that it leaves in memory."""

import pytest

from kernweave.fusion.fuser import fuse, why_apart
from kernweave.fusion.groups import MAX_NODES, Stop
from kernweave.ir.indexing import base_of
from tests.helpers.checks import optimised
from tests.helpers.nets import Net
from tests.helpers.random_graphs import RandomGraph


def refusals(model):
    """Each boundary's, as (the tensor's op, the reader's op, the refusals)."""
    groups = fuse(optimised(model))
    producers = {node: group for group in groups for node in group.stored}
    return [
        (tensor.op, reader.op, why_apart(producers[tensor], tensor, group, reader))
        for group in groups
        for reader, operand in group.reads()
        if (tensor := base_of(operand)) in producers
    ]


def operand_of_a_product(net, x):
    return [net.MatMul(net.Exp(x), net.weight(8, 8))]


def sum_of_a_product(net, x):
    return [net.ReduceSum(net.MatMul(x, net.weight(8, 8)), [1])]


def two_products(net, x):
    return [net.Add(net.MatMul(x, net.weight(8, 8)), net.MatMul(net.input([8, 8]), x))]


def rows_and_columns(net, x):
    y = net.Exp(x)
    return [net.ReduceSum(y, [1]), net.ReduceMax(y, [0])]


def with_its_transpose(net, x):
    y = net.Exp(x)
    return [net.Add(y, net.Transpose(y))]


def joined_on(net, x):
    y = net.Exp(x)
    return [y, net.Concat(y, x, axis=0)]


def spread_out(net, x):
    return [net.Add(net.Exp(net.input([8])), x)]


def sum_of_sums(net, x):
    return [net.ReduceMax(net.ReduceSum(x, [1]), [0])]


def one_long_row(net, x):
    row = net.input([1, 1 << 17])
    return [net.Sub(row, net.ReduceMax(row, [1]))]


def long_chain(net, x):
    for _ in range(MAX_NODES):
        x = net.Exp(x)
    return [net.Tanh(x)]


def around_a_product(net, x):
    y = net.Exp(x)
    return [net.Add(y, net.ReduceSum(net.MatMul(y, net.weight(8, 8)), [1]))]


def far_apart(net, x):
    y = net.Exp(x)
    for _ in range(60):
        x = net.MatMul(x, net.weight(8, 8))
    return [y, net.Add(y, net.ReduceSum(x, [1]))]


CASES = [
    (operand_of_a_product, "exp", "matmul", "STRUCTURED_OP ANCHORED READ_REPEATEDLY"),
    (sum_of_a_product, "matmul", "reduce", "REDUCTION_IN_EPILOGUE ANCHORED NOT_ELEMENTWISE"),
    (two_products, "matmul", "add", "LATER_PRODUCER ANCHORED NOT_ELEMENTWISE"),
    (rows_and_columns, "exp", "reduce", "OTHER_AXES OTHER_AXES NOT_ELEMENTWISE"),
    (with_its_transpose, "exp", "add", "OTHER_ELEMENTS OTHER_ELEMENTS SEVERAL_READERS"),
    (joined_on, "exp", "concat", "MOVING_OP OTHER_SIZE NEEDED_IN_MEMORY"),
    (spread_out, "exp", "add", "SLICE_OR_BROADCAST OTHER_SIZE READ_REPEATEDLY"),
    (sum_of_sums, "reduce", "reduce", "OTHER_SHAPE OTHER_SIZE NOT_ELEMENTWISE"),
    (one_long_row, "reduce", "sub", "LONG_ROWS LONG_ROWS NOT_ELEMENTWISE"),
    (long_chain, "exp", "tanh", "TOO_MANY_NODES TOO_MANY_NODES TOO_MANY_NODES"),
    (around_a_product, "exp", "add", "LATER_PRODUCER KERNEL_BETWEEN SEVERAL_READERS"),
    (far_apart, "exp", "add", "LATER_PRODUCER OUT_OF_REACH NEEDED_IN_MEMORY"),
]


@pytest.mark.parametrize("build, tensor, reader, names", CASES, ids=[x[0].__name__ for x in CASES])
def test_each_rule_gives_its_own_reason(build, tensor, reader, names):
    net = Net()
    found = refusals(net.model(*build(net, net.input([8, 8]))))
    assert {why for *ops, why in found if ops == [tensor, reader]} == {
        tuple(Stop[name] for name in names.split())
    }


def test_an_address_that_would_nest_too_deeply():
    net = Net()
    x = net.input([2 * 3 * 5 * 7])
    for rows in [2, 3, 5, 7, 6, 10, 14, 15]:
        x = net.Exp(net.Transpose(net.Reshape(x, [rows, -1])))
    assert Stop.TOO_DEEP in {stop for *_, why in refusals(net.model(x)) for stop in why}


def test_no_boundary_of_a_random_graph_lacks_a_reason():
    samples = (RandomGraph(seed, steps=20, products=seed % 2 == 0) for seed in range(30))
    found = [why for sample in samples for *_, why in refusals(sample.model)]
    assert len(found) > 100 and all(found)
