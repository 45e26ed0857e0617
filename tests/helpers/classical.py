"""Random forests as ONNX attributes, and comparisons of outputs that hold strings or maps."""

import numpy as np
from onnx import helper

import kernweave
from kernweave.ir.inspect import verify_graph
from kernweave.ir.interpreter import interpret
from tests.helpers.checks import assert_close, onnxruntime_of
from tests.helpers.nets import Net, graph_of

ML = {"domain": "ai.onnx.ml"}
MODES = ["LEQ", "LT", "GTE", "GT", "EQ", "NEQ"]
# Features and thresholds come from one short list, so that they are often equal.
VALUES = [-np.inf, -2.5, -1, -0.0, 0, 1e-40, 0.1, 1, 2, 3, np.inf]


def versioned(model, version=3):
    for opset in model.opset_import:
        opset.version = version if opset.domain == ML["domain"] else opset.version
    return model


def single(op, *inputs, outputs=1, version=3, domain=ML["domain"], **attributes):
    """A model of one node. Each input is a shape and a dtype."""
    net = Net()
    operands = [net.input(*x) for x in inputs]
    results = net.node(op, *operands, outputs=outputs, domain=domain, **attributes)
    return versioned(net.model(*[results] if outputs == 1 else results), version)


def with_map_input(model, keys, values):
    kind = helper.make_map_type_proto(keys, helper.make_tensor_type_proto(values, []))
    model.graph.input[0].type.CopyFrom(kind)
    return model


def strings(values):
    return np.array(values, object)


def random_rows(rng, count, features=5, dtype="float32"):
    if np.dtype(dtype).kind == "i":
        return rng.integers(-3, 4, (count, features)).astype(dtype)
    return rng.choice([*VALUES, np.nan], (count, features)).astype(dtype)


def random_forest(rng, prefix, targets_of, trees=5, leaves=9, modes=MODES, features=5, least=-1):
    """Unbalanced trees of up to `leaves` leaves. `targets_of(tree)` lists a leaf's targets."""
    nodes, weights = [], []

    def grow(tree, size, own):
        number = len(own)
        own.append([tree, number, 0, "LEAF", 0.0, 0, 0, 0])
        if size == 1:
            weights.extend([tree, number, x, rng.uniform(least, 1)] for x in targets_of(tree))
            return number
        left = int(rng.integers(1, size))
        test = [rng.integers(features), f"BRANCH_{rng.choice(modes)}", float(rng.choice(VALUES))]
        own[number][2:] = (
            *test,
            grow(tree, left, own),
            grow(tree, size - left, own),
            rng.integers(2),
        )
        return number

    for tree in range(trees):
        grow(tree, int(rng.integers(1, leaves + 1)), own := [])
        nodes += own
    names = ["treeids", "nodeids", "featureids", "modes", "values", "truenodeids", "falsenodeids"]
    names = [f"nodes_{x}" for x in (*names, "missing_value_tracks_true")]
    names += [f"{prefix}_{x}" for x in ("treeids", "nodeids", "ids", "weights")]
    columns = [*zip(*nodes, strict=True), *zip(*weights, strict=True)]
    return dict(zip(names, map(list, columns), strict=True))


def _plain(outputs):
    """Each list of dictionaries becomes their keys and a matrix."""
    plain = {}
    for name, value in outputs.items():
        if isinstance(value, list):
            assert all(type(x) is float for row in value for x in row.values())
            plain[f"{name} keys"] = np.array([sorted(row) for row in value], object)
            value = np.array([[row[key] for key in sorted(row)] for row in value])
        plain[name] = value
    return plain


def assert_same(got, want, tolerance=1e-5):
    assert_close(_plain(got), _plain(want), tolerance)


def check(model, *feeds, compiled=True, tolerance=1e-5):
    """The interpreter, and compiled code too if asked, give ONNX Runtime's outputs."""
    graph, oracle = graph_of(model), onnxruntime_of(model)
    verify_graph(graph)
    built = compiled and kernweave.compile(model, threads=2)
    for feed in feeds:
        feed = feed if isinstance(feed, dict) else {model.graph.input[0].name: feed}
        assert_same(interpret(graph, feed), want := oracle(feed), tolerance)
        if built:
            assert_same(built.run(feed), want, tolerance)
    return built
