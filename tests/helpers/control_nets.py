"""Branches, loops, sequences and optionals for a `Net`."""

from functools import partial

import numpy as np
import onnx
from onnx import helper

import kernweave
from kernweave.ir.interpreter import interpret
from tests.helpers.checks import assert_close, onnxruntime_of
from tests.helpers.nets import Net, code_of, graph_of


def inner(net, build, **inputs):
    """A graph of the nodes that `build` adds. It may use the net's earlier tensors."""
    first = len(net.nodes)
    results = [net.Identity(x) for x in build(*inputs)]
    nodes = net.nodes[first:]
    net.nodes[first:] = [
        helper.make_node("Constant", [], [f"spare{x.output[0]}"], value_int=0) for x in nodes
    ]
    declared = [helper.make_value_info(name, kind) for name, kind in inputs.items()]
    return helper.make_graph(
        nodes, "inner", declared, [onnx.ValueInfoProto(name=x) for x in results]
    )


def tensor(dtype="float32", shape=None):
    return helper.make_tensor_type_proto(code_of(dtype), shape)


def loop(net, most, going, state, build, outputs, kind=None, suffix=""):
    inputs = {f"turn{suffix}": tensor("int64", []), f"going{suffix}": tensor("bool", [])}
    kinds = kind if isinstance(kind, list) else [kind or tensor()] * len(state)
    inputs |= {f"state{n}{suffix}": x for n, x in enumerate(kinds)}
    return net.node("Loop", most, going, *state, outputs=outputs, body=inner(net, build, **inputs))


def branch(net, condition, yes, no, outputs=1):
    return net.If(
        condition, then_branch=inner(net, yes), else_branch=inner(net, no), outputs=outputs
    )


def sequence(dtype="float32", shape=None):
    return helper.make_sequence_type_proto(tensor(dtype, shape))


def optional(kind):
    return helper.make_optional_type_proto(kind)


def model_with(net, outputs, **inputs):
    """The net's model, with more inputs of any type."""
    model = net.model(*outputs)
    model.graph.input.extend(helper.make_value_info(*x) for x in inputs.items())
    return model


def as_tensors(outputs):
    """A sequence becomes its length and its items, and an absent value becomes a length of -1."""
    found = {}
    for name, x in outputs.items():
        if isinstance(x, list):
            found |= {f"{name} has": np.array(len(x))} | {f"{name} {n}": y for n, y in enumerate(x)}
        else:
            found |= {f"{name} has": np.array(-1)} if x is None else {name: x}
    return found


def assert_same(got, want):
    """Compares outputs that may be sequences or absent."""
    assert_close(as_tensors(got), as_tensors(want), scale=1.0)


def agrees_ahead(model, calls, compiled=False):
    """Checks that one graph gives ONNX Runtime's results for all calls. Returns what ran them."""
    run = kernweave.compile(model).run if compiled else partial(interpret, graph_of(model))
    reference = onnxruntime_of(model)
    assert not compiled or not run.__self__.compiles_at_calls
    for feeds in calls:
        assert_same(run(feeds), reference(feeds))
    return run


def graphs_in(graph):
    """A graph, and all the graphs of its branches and loops."""
    yield graph
    for node in graph.nodes:
        for x in node.attrs.get("graphs", ()):
            yield from graphs_in(x)


def index_before_broadcast():
    """A model and a feed whose index is valid only once a size of 1 has grown to one from data."""
    net = Net()
    x, y = net.input("n"), net.input("m")
    late = net.Compress(y, net.Less(y, 100.0), axis=0)
    places = net.Range(0, net.Gather(net.Shape(net.Add(x, late)), 0), 1)
    model = net.model(net.NonZero(net.Gather(places, net.input([1], "int64"))))
    feeds = net.feeds(n=1, m=5) | {"x2": np.int64([3])}
    return model, feeds
