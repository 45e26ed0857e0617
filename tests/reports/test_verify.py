"""`kernweave verify`: it passes sound code, and pins a fault on the node that holds it."""

import json
import math
from dataclasses import replace

import numpy as np
import onnx
import pytest

from kernweave.cli import main
from kernweave.driver.compiling import compile_graph
from kernweave.frontends.onnx.importer import import_onnx
from kernweave.frontends.onnx.reader import OnnxFile
from kernweave.frontends.sources import locate
from kernweave.reports import verify as verify_module
from kernweave.reports.verify import verify
from kernweave.support.difference import relative_error

# Two branches in turn, so that most cuts end on the branch that does not hold the fault.
BRANCHES = """
    <ir_version: 8, opset_import: ["": 17]>
    branches (float[n, 8] x) => (float[n, 8] y, float[n, 8] side) {
        a1 = Tanh(x)
        b1 = MatMul(x, w)
        a2 = Mul(a1, x)
        b2 = Tanh(b1)
        side = Tanh(a2)
        same = Identity(b2)
        b3 = MatMul(same, w)
        a3 = Neg(a2)
        joined = Add(a3, b3)
        spread = Softmax(joined)
        y = Tanh(spread)
    }
"""
FEEDS = {"x": np.random.default_rng(0).standard_normal((5, 8), np.float32)}
WRONG_OP = {"tanh": "erf", "mul": "add", "add": "sub"}


@pytest.fixture
def proto():
    model = onnx.parser.parse_model(BRANCHES)
    weight = np.random.default_rng(1).standard_normal((8, 8), np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weight, "w"))
    return model


@pytest.fixture
def miscompile(monkeypatch):
    """Make the compiler emit the wrong operation for some source nodes. Returns what it is fed."""

    def inject(*labels, when=lambda graph, node: True):
        graphs = []

        def faulty(graph, options):
            graphs.append(graph)
            copies = {}
            for node in graph.nodes:
                wrong = {x.label for x in node.origins} & set(labels) and when(graph, node)
                op = WRONG_OP.get(node.op, node.op) if wrong else node.op
                inputs = tuple(copies[operand] for operand in node.inputs)
                copies[node] = replace(node, op=op, inputs=inputs) if inputs else node
            outputs = {name: copies[node] for name, node in graph.outputs.items()}
            return compile_graph(replace(graph, outputs=outputs), options)

        monkeypatch.setattr(verify_module, "compile_graph", faulty)
        return graphs

    return inject


def verdict_on(proto, **options):
    return verify(import_onnx(OnnxFile(locate(proto))), FEEDS, **options)


def test_sound_code_agrees_after_one_compile(proto, miscompile):
    graphs = miscompile()
    verdict = verdict_on(proto)
    assert verdict.agrees and verdict.first_difference is None
    assert [output.tensor for output in verdict.outputs] == ["y", "side"]
    assert len(graphs) == 1


@pytest.mark.parametrize(
    "kind, name",
    [
        ("Tanh", "a1"),
        ("Mul", "a2"),
        ("Tanh", "b2"),
        ("Tanh", "side"),
        ("Add", "joined"),
        ("Tanh", "y"),
    ],
)
def test_a_fault_is_pinned_on_its_node(proto, miscompile, kind, name):
    graphs = miscompile(f"{kind} node '{name}'")
    verdict = verdict_on(proto)
    assert not verdict.agrees
    assert verdict.first_difference.node == f"{kind} node '{name}'"
    assert verdict.first_difference.tensor == name
    assert len(graphs) <= 1 + math.ceil(math.log2(len(proto.graph.node)))


def test_the_earlier_of_two_faults_is_named(proto, miscompile):
    miscompile("Tanh node 'y'", "Mul node 'a2'")
    assert verdict_on(proto).first_difference.node == "Mul node 'a2'"


def test_a_fault_that_needs_fusion_is_found_at_the_node_that_fuses(proto, miscompile):
    miscompile("Tanh node 'a1'", when=lambda graph, node: None not in graph.users[node])
    assert verdict_on(proto).first_difference.node == "Mul node 'a2'"


def test_the_tolerance_decides(proto, miscompile):
    miscompile("Tanh node 'y'")
    assert verdict_on(proto, tolerance=0.5).agrees


def test_the_command_names_the_node_and_fails(proto, miscompile, tmp_path, capsys):
    onnx.save(proto, tmp_path / "m.onnx")
    arguments = ["verify", str(tmp_path / "m.onnx"), "--shape", "x=3x8"]

    def command(*more):
        with pytest.raises(SystemExit) as stop:
            main([*arguments, *more])
        return stop.value.code, capsys.readouterr().out

    status, text = command()
    assert status == 0 and "agrees with the interpreter" in text
    miscompile("Tanh node 'b2'")
    status, text = command()
    assert status == 3 and "first at Tanh node 'b2'" in text
    status, text = command("--json")
    report = json.loads(text)
    assert status == 3 and report["first_difference"]["node"] == "Tanh node 'b2'"
    assert [output["agrees"] for output in report["outputs"]] == [False, True]


def test_integers_must_match_exactly(miscompile):
    proto = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["": 17]> g (int64[1] a, int64[1] b) => (int64[1] y) '
        "{ y = Add(a, b) }"
    )
    miscompile("Add node 'y'")
    feeds = {"a": np.array([1 << 60]), "b": np.array([1])}
    assert not verify(import_onnx(OnnxFile(locate(proto))), feeds).agrees


@pytest.mark.parametrize(
    "found, expected, error",
    [
        ([3, 4.5], [3, 4], 0.1),
        ([3e200, 4.5e200], [3e200, 4e200], 0.1),
        ([np.nan, -np.inf, 3, 4.5], [np.nan, -np.inf, 3, 4], 0.1),
        ([1e-9], [0], 1),
        ([], [], 0),
        ([np.nan], [1], np.inf),
        ([1], [np.nan], np.inf),
        ([np.inf], [-np.inf], np.inf),
        ([1, 1], [1], np.inf),
    ],
)
def test_relative_error(found, expected, error):
    assert relative_error(np.array(found), np.array(expected)) == pytest.approx(error)
