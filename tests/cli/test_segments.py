"""The commands, on models with control flow, sizes from data, sequences or a general build."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest

import kernweave
from kernweave.frontends.formats import open_model_file
from kernweave.frontends.sources import locate
from kernweave.machine.target import resolve_target
from kernweave.passes.pipeline import optimise
from kernweave.plan.program import Planner, lender_of, plan_program
from kernweave.reports import verify as verify_module
from kernweave.tuning.tuner.workbench import WHOLE, Workbench
from tests.helpers.checks import assert_close, onnxruntime_of
from tests.helpers.control_nets import branch, loop, model_with, optional, sequence, tensor
from tests.helpers.nets import Net, graph_of

TURNS, ROWS, WIDTH = 5, 3, 32
PRODUCT = 2 * ROWS * WIDTH * WIDTH
GIVEN = "m.onnx -i given.npz"


def looping():
    """Keeps the rows that a mask picks, multiplies them in a loop, and takes a branch."""
    net = Net()
    x, picks = net.input([8, WIDTH], name="x"), net.input([8], "bool", name="picks")
    turns, flag = net.input([], "int64", name="turns"), net.input([], "bool", name="flag")
    weights, others = net.weight(WIDTH, WIDTH, scale=0.2), net.weight(WIDTH, 16)

    def body(turn, going, state):
        return [going, net.Tanh(net.MatMul(state, weights, name="cell"), name="squash")]

    state = loop(net, turns, None, [net.Compress(x, picks, axis=0)], body, 1)
    net.nodes[-1].name = "repeat"
    y = branch(
        net, flag, lambda: [net.Neg(state)], lambda: [net.MatMul(state, others, name="spare")]
    )
    net.nodes[-1].name = "choice"
    feeds = {"x": net.feeds()["x"], "picks": np.arange(8) < ROWS}
    return net.model(y), feeds | {"turns": np.array(TURNS), "flag": np.array(True)}


@pytest.fixture
def command(cli):
    model, feeds = looping()
    onnx.save(model, "m.onnx")
    np.savez("given.npz", **feeds)
    return cli


def by_place(segments):
    return {tuple(x["within"]): x for x in segments if x["within"]}


BODY, YES = ("the body of Loop node 'repeat'",), ("the then branch of If node 'choice'",)
NO = ("the else branch of If node 'choice'",)


@pytest.mark.parametrize("target", ["cpu", "aarch64", "cuda"])
def test_a_plan_sums_the_turns_at_the_sizes_of_a_call(command, target):
    report = command(f"plan {GIVEN} --target {target} --json")
    places = by_place(report["segments"])
    assert {place: x["runs"] for place, x in places.items()} == {BODY: TURNS, YES: 1, NO: 0}
    assert [ROWS, ROWS] in places[BODY]["sizes"].values() and places[NO]["flops"] == 0
    assert TURNS * PRODUCT <= report["op_types"]["matmul"]["flops"] < (TURNS + 1) * PRODUCT
    assert report["constant_bytes"] >= 4 * WIDTH * (WIDTH + 16)


def test_the_text_of_a_plan_shows_the_structure(command):
    lines = command(f"plan {GIVEN}").splitlines()
    assert any("did not run" in line and NO[0] in line for line in lines)
    assert any(f"={ROWS}" in line and BODY[0] in line for line in lines)


def test_a_plan_takes_sizes_from_the_values_of_inputs(cli):
    net = Net()
    onnx.save(net.model(net.Exp(net.Expand(net.input([1]), net.input([1], "int64")))), "m.onnx")
    assert "give them with --input or --range" in cli("plan m.onnx", 1)
    small, large = (cli(f"plan m.onnx --range x1={n}:{n} --json") for n in (100, 1100))
    moved = [sum(x["activation_bytes"] for x in y["op_types"].values()) for y in (small, large)]
    assert moved[1] - moved[0] == 4000


@pytest.mark.parametrize("how", ["--rounds 2", "--no-measure"])
def test_explain_shows_each_kernels_segment_and_runs(command, how):
    report = command(f"explain {GIVEN} {how} --json")
    kernels = {name: x for x in report["kernels"] for name in x["fusion"]["sources"]}
    cell, spare = kernels["MatMul node 'cell'"], kernels["MatMul node 'spare'"]
    assert (cell["runs"], cell["segment"]) == (TURNS, by_place(report["segments"])[BODY]["number"])
    assert TURNS * PRODUCT <= cell["flops"] < (TURNS + 1) * PRODUCT
    assert cell["fusion"]["ops"][0]["result"] == f"float32[{ROWS}, {WIDTH}]"
    assert (spare["runs"], spare["flops"]) == (0, 0) and not spare["time"]
    assert bool(cell["time"]) == (how != "--no-measure")
    assert "MatMul node 'cell'" in report["source_ops"]
    assert len(report["phases"]) == len(report["kernels"])


@pytest.mark.slow
def test_the_census_and_the_profile_have_a_row_for_each_step(command):
    phases = command(f"census {GIVEN} --threads 1 --json")["by_phase"]
    assert [x["phase"] for x in phases] == list(range(len(phases)))
    assert {x["runs"] for x in phases} == {0, 1, TURNS}
    assert all(x["records"] >= x["runs"] and (x["runs"] or not x["only_moves"]) for x in phases)
    assert f"ran {TURNS} times" in (text := command(f"census {GIVEN}")) and "did not run" in text
    profile = command(f"bench {GIVEN} --rounds 2 --profile --trace t.json --json")["profile"]
    (cell,) = (x for x in profile["kernels"] if x["name"] == "matmul")
    assert (cell["count"], cell["runs"]) == (1, TURNS)
    assert profile["steps_not_run"] == sum(not x["runs"] for x in phases)
    events = json.loads(Path("t.json").read_text())["traceEvents"]
    assert sum(x["name"] == "matmul" and x["tid"] == 0 for x in events) == TURNS


def test_the_tuner_tries_the_kernels_that_run_and_their_table_applies(command):
    report = command(f"tune {GIVEN} --table t.json --budget 1s --threads 1 --json")
    tuned = {name: x for x in report["kernels"] for name in x["sources"]}
    assert "MatMul node 'spare'" not in tuned and not any(x["wrong"] for x in tuned.values())
    assert tuned["MatMul node 'cell'"]["trials"]
    page = command(f"explain {GIVEN} --table t.json --threads 1 --no-measure --json")
    origins = {y: x["schedule"]["origin"] for x in page["kernels"] for y in x["fusion"]["sources"]}
    assert origins["MatMul node 'cell'"] == "table measurement"
    assert origins["MatMul node 'spare'"] == "default model"
    assert "it has nothing for this model" not in page["table_notes"]


@pytest.mark.slow
def test_on_a_gpu_the_commands_work_or_say_why_not(command, gpu):
    given = f"{GIVEN} --target cuda"
    assert TURNS in {x["runs"] for x in command(f"census {given} --json")["by_phase"]}
    assert command(f"verify {given} --json")["agrees"]
    report = command(f"explain {given} --json")
    assert by_place(report["segments"])[BODY]["runs"] == TURNS
    assert "kernweave bench --profile" in report["timing"]["note"]
    assert "tuned only for a CPU" in command(f"tune {given} --table t.json", 1)


def noisy():
    net = Net()
    x = net.input([4, 64])
    return net, net.model(net.Tanh(net.Add(x, net.RandomNormalLike(x))))


def test_random_numbers_are_no_difference(cli):
    net, model = noisy()
    onnx.save(model, "m.onnx")
    report = cli("verify m.onnx --json")
    assert report["agrees"] and report["by_segments"] and report["outputs"]
    bench = Workbench(graph_of(model), net.feeds(), resolve_target("cpu"), 1)
    assert bench.is_right(bench.default) and len(bench.sample(bench.default).keys() - {WHOLE})


def with_erf_for_tanh(graph):
    copies = {}
    for node in graph.nodes:
        attrs = dict(node.attrs)
        if "graphs" in attrs:
            attrs["graphs"] = tuple(map(with_erf_for_tanh, attrs["graphs"]))
        op, inputs = node.op.replace("tanh", "erf"), tuple(copies[x] for x in node.inputs)
        copies[node] = replace(node, op=op, inputs=inputs, attrs=attrs) if inputs else node
    return replace(graph, outputs={name: copies[x] for name, x in graph.outputs.items()})


def test_verify_finds_a_fault_within_a_loop(cli, monkeypatch):
    net = Net()
    x, turns = net.input(["n", 8]), net.input([], "int64")

    def body(turn, going, state):  # The first turn has only zeros for the faulty node.
        scaled = net.Mul(net.Mul(state, 0.3), net.cast(turn, "float32"))
        return [going, net.Sigmoid(net.Add(net.Tanh(scaled, name="faulty"), x))]

    y = loop(net, turns, None, [x], body, 1, tensor(shape=["n", 8]))
    net.nodes[-1].name = "repeat"
    onnx.save(net.model(net.Neg(y)), "m.onnx")
    line = "verify m.onnx --shape n=3 --range x1=4:4"
    assert cli(f"{line} --json")["agrees"]
    sound = verify_module.compile_graph
    monkeypatch.setattr(verify_module, "compile_graph", lambda x, y: sound(with_erf_for_tanh(x), y))
    assert f"first at Tanh node 'faulty', in {BODY[0]}, on run 2" in cli(line, 3)


def test_each_layers_error_in_a_narrow_precision(command):
    report = command(f"verify {GIVEN} --precision f16 --json")
    layers = {x["name"]: x for x in report["layers"]}
    assert 1e-5 < layers["cell"]["error"] < 1e-2 and not layers["spare"]["has_run"]
    assert 1e-5 < report["outputs"][0]["error"] < 1e-2


def structured():
    net = Net()
    longer = net.SequenceInsert("items", net.Exp(net.SequenceAt("items", 0)))
    bias = net.OptionalHasElement("bias")
    kinds = {"items": sequence(shape=["n"]), "bias": optional(tensor(shape=[2]))}
    return model_with(net, [longer, bias], **kinds), longer, bias


def test_sequences_and_optionals_come_from_files_and_go_to_files(cli):
    model, longer, bias = structured()
    onnx.save(model, "m.onnx")
    items = [np.ones(2, "f"), np.arange(3, dtype="f"), np.zeros(1, "f")]
    np.savez("given.npz", **{f"items[{n}]": x for n, x in enumerate(items[:2])})
    np.save("last.npy", items[2])
    cli("run m.onnx -i given.npz -i items[2]=last.npy -o out.npz")
    expected = {f"{longer}[{n}]": x for n, x in enumerate([*items, np.exp(items[0])])}
    assert_close(dict(np.load("out.npz")), expected | {bias: np.array(False)})
    np.save("bias.npy", items[0])
    cli("run m.onnx -i given.npz -i bias=bias.npy -o out.npz")
    assert np.load("out.npz")[bias]
    report = cli("run m.onnx --shape items=4 --json")
    assert [x["shape"] for x in report["inputs"]] == [[4], [4], [2]]
    assert "items[1]" in cli("run m.onnx -i items[0]=last.npy -i items[2]=last.npy", 1)
    assert len(cli("verify m.onnx -i given.npz --json")["outputs"]) == 4
    assert cli("plan m.onnx -i given.npz --json")["ops"]
    assert cli("plan m.onnx --shape items=4 --json")["ops"]
    assert cli("explain m.onnx --shape n=4 --no-measure --json")["kernels"]


@pytest.mark.slow
def test_a_race_with_sequences(cli):
    pytest.importorskip("onnxruntime")
    onnx.save(structured()[0], "m.onnx")
    report = cli("bench m.onnx --shape items=4 --rounds 1 --against onnxruntime --json")
    assert report["engines"]["onnxruntime"]["error"] < 1e-6


@pytest.mark.slow
def test_the_general_build_is_described_when_the_shapes_need_it(cli):
    net = Net()
    total = net.Add(net.input(["n", WIDTH]), net.input(["m", WIDTH]))
    model = net.model(net.MatMul(total, net.weight(WIDTH, WIDTH)))
    onnx.save(model, "m.onnx")
    given = f"m.onnx --shape x0=1x{WIDTH} --shape x1={ROWS}x{WIDTH}"
    assert not cli("explain m.onnx --shape n=2 --shape m=2 --no-measure --json")["is_general"]
    report = cli(f"explain {given} --rounds 1 --json")
    assert report["is_general"] and max(x["flops"] for x in report["kernels"]) == PRODUCT
    assert cli(f"run {given} --json")["outputs"][0]["shape"] == [ROWS, WIDTH]
    assert cli(f"verify {given} --json")["agrees"] and cli(f"census {given} --json")["phases"]
    assert cli(f"plan {given} --json")["op_types"]["matmul"]["flops"] == PRODUCT
    assert cli(f"bench {given} --rounds 1 --profile --json")["profile"]["kernels"]
    assert cli(f"tune {given} --table t.json --budget 0.3s --threads 1 --json")["trials"]
    page = cli(f"explain {given} --table t.json --threads 1 --no-measure --json")
    assert "table measurement" in {x["schedule"]["origin"] for x in page["kernels"]}
    assert "both 2 and 3" in cli(f"verify m.onnx --shape x0=2x{WIDTH} --shape x1=3x{WIDTH}", 1)
    feeds = net.feeds(n=1, m=ROWS)  # What `explain` left in the cache has both builds.
    assert_close(kernweave.compile("m.onnx").run(feeds), onnxruntime_of(model)(feeds))


def test_a_schedule_for_the_general_build_comes_before_a_borrowed_kernel():
    net, target = Net(), resolve_target("x86-64-v3")
    total = net.Add(net.input(["n", WIDTH]), net.input(["m", WIDTH]))
    model = net.model(net.MatMul(total, net.weight(WIDTH, 256)))
    imported = open_model_file(locate(model)).convert(None)
    lender = lender_of(plan_program(optimise(imported.graph, target), target))
    planner = Planner(optimise(imported.general(), target), target, lender=lender)
    borrowed = planner.plan().steps[-1].generated
    name, knob = next(x for x in borrowed.knobs.items() if x[1].searched and x[1].options[1:])
    other = next(value for value in knob.options if value != knob.value)
    tuned = planner.plan(lambda _, digest: {name: other} if digest == borrowed.digest else {})
    assert tuned.steps[-1].generated.knobs[name].value == other
