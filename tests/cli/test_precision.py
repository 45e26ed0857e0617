"""`--precision` and `--keep-float`, as a user types them."""

import numpy as np
import onnx
import pytest

import kernweave
from kernweave.support.difference import relative_error
from tests.helpers.nets import Net


@pytest.fixture
def weights(tmp_path, monkeypatch, rng):
    monkeypatch.chdir(tmp_path)
    net = Net()
    matrices = [rng.standard_normal(shape, np.float32) for shape in ((96, 128), (128, 80))]
    first = net.MatMul(net.input(["n", 96], name="x"), matrices[0])
    model = net.model(net.MatMul(net.Relu(first), matrices[1]))
    model.graph.node[0].name, model.graph.node[2].name = "/up/MatMul", "/down/MatMul"
    onnx.save(model, "m.onnx")
    np.save("x.npy", rng.standard_normal((9, 96), np.float32))
    return matrices


@pytest.fixture
def command(weights, cli):
    return cli


def test_verify_gives_the_errors_that_numpy_finds(command, weights):
    report = command("verify m.onnx -i x.npy --precision f16 --json")
    x, (up, down) = np.load("x.npy").astype(float), weights
    rounded_up, rounded_down = (w.astype(np.float16) for w in weights)
    hidden = np.maximum(x @ up, 0)
    expected = {
        "/up/MatMul": relative_error(x @ rounded_up, x @ up),
        "/down/MatMul": relative_error(hidden @ rounded_down, hidden @ down),
    }
    assert {x["name"]: x["error"] for x in report["layers"]} == pytest.approx(expected, rel=0.01)
    overall = relative_error(np.maximum(x @ rounded_up, 0) @ rounded_down, hidden @ down)
    (output,) = report["outputs"]
    assert output["error"] == pytest.approx(overall, rel=0.01) and 0.9999 < output["cosine"] < 1


@pytest.mark.slow
def test_a_kept_layer_adds_no_error_and_a_tolerance_sets_the_status(command):
    whole = command("verify m.onnx -i x.npy --precision int4 --json")
    part = command("verify m.onnx -i x.npy --precision int4 --keep-float /up/* --json")
    assert [layer["narrowed"] for layer in part["layers"]] == [False, True]
    assert part["outputs"][0]["error"] < whole["outputs"][0]["error"]
    text = command("verify m.onnx -i x.npy --precision int4 --tolerance 0.01", status=3)
    assert "2 of 2 layers in int4" in text and "beyond the tolerance" in text


@pytest.mark.slow
def test_samples_guide_compile_and_verify_alike(command, weights, rng):
    x = rng.standard_normal((400, 4), np.float32) @ rng.standard_normal((4, 96), np.float32)
    np.save("x.npy", x[:9])
    np.save("s.npy", x[None, 9:])
    command("compile m.onnx -o m.kw --precision int4 --input s.npy")
    (found,) = kernweave.load("m.kw")(x=x[:9]).values()
    blind, guided = (
        command(f"verify m.onnx -i x.npy --precision int4 --json {more}")["outputs"][0]["error"]
        for more in ("", "--samples s.npy")
    )
    error = relative_error(found, np.maximum(x[:9] @ weights[0], 0) @ weights[1])
    assert error == pytest.approx(guided, rel=0.01) and guided < 0.8 * blind
    assert "precision is f16" in command("compile m.onnx -o m.kw --precision f16 -i s.npy", 1)


def test_an_artifact_is_smaller_and_gives_what_run_gives(command):
    sizes = [command(f"compile m.onnx -o {p}.kw --precision {p} --json") for p in ("f32", "int8")]
    assert sizes[0]["bytes"] - sizes[1]["bytes"] > 2 * (96 * 128 + 128 * 80)
    direct = command("run m.onnx -i x.npy --precision int8 --json")["outputs"]
    assert command("run int8.kw -i x.npy --json")["outputs"] == direct
    assert command("run m.onnx -i x.npy --json")["outputs"] != direct


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("run m.onnx -i x.npy --precision int3", "'int3' is not one of"),
        ("run m.onnx -i x.npy --precision int8 --keep-float sideways", "named 'sideways'"),
        ("compile m.onnx -o m.kw --keep-float /up/*", "only with a narrower precision"),
    ],
)
def test_mistakes(command, line, message):
    assert message in command(line, status=1)
