"""The tuner's decisions, on a simulated clock; and the command, whose timings are not judged."""

import json
import math
import random
import signal
import subprocess
import sys
import time
from types import SimpleNamespace

import numpy as np
import onnx
import pytest

import kernweave
from kernweave.cli import main
from kernweave.kernels.knobs import Knob
from kernweave.machine.target import host_processor, resolve_target
from kernweave.passes.pipeline import optimise
from kernweave.runtime.base import RuntimeModel
from kernweave.tuning.tables.check import check_table
from kernweave.tuning.tables.layers import Choices
from kernweave.tuning.tables.listing import list_entries
from kernweave.tuning.tables.measurement import Trial
from kernweave.tuning.tables.table import Table
from kernweave.tuning.tuner import session
from kernweave.tuning.tuner.cost_model import CostModel
from kernweave.tuning.tuner.layer_session import LayerSession
from kernweave.tuning.tuner.search import beyond_noise
from kernweave.tuning.tuner.session import Session
from kernweave.tuning.tuner.workbench import WHOLE, Workbench
from tests.helpers.checks import assert_close
from tests.helpers.descriptions import Builder, check
from tests.helpers.nets import Net, graph_of


def two_kernels():
    net = Net()
    wide = net.Exp(net.input([64, 4096]))
    return net, net.model(wide, net.ReduceSum(net.input([64, 512]), [1]))


class Simulated(Workbench):
    """Real plans, with times that `cost(kind, knobs)` makes up. Nothing runs."""

    def __init__(self, cost, noise=0.01, wrong=lambda knobs: False, others=lambda knobs: 0):
        self.cost, self.noise, self.wrong, self.others = cost, noise, wrong, others
        self.now, self.rng, self.stop_at, self.default = 0.0, random.Random(0), math.inf, None
        net, model = two_kernels()
        super().__init__(graph_of(model), net.feeds(), resolve_target("x86-64"), 2)

    def build(self, schedules):
        if self.default is None:
            return super().build(schedules)
        return type(self.default)(None, self.plan(schedules), [])

    @staticmethod
    def values(step):
        return {name: knob.value for name, knob in step.generated.knobs.items()}

    def is_right(self, variant):
        return not any(self.wrong(self.values(step)) for step in variant.steps.values())

    def sample(self, variant):
        self.now += 0.1
        if self.now > self.stop_at:
            raise KeyboardInterrupt
        times = {
            digest: self.cost(step.kernel.kind, self.values(step))
            * self.rng.lognormvariate(0, self.noise)
            for digest, step in variant.steps.items()
        }
        harm = sum(self.others(self.values(step)) for step in variant.steps.values())
        return times | {WHOLE: sum(times.values()) + harm}


@pytest.fixture
def tuned(tmp_path, monkeypatch):
    def run(bench, seconds=30, seed=0):
        monkeypatch.setattr(session, "time", SimpleNamespace(monotonic=lambda: bench.now))
        deadline = bench.now + seconds
        outcome = Session(bench, None, tmp_path / "t.json", deadline, lambda *_: None, seed).run()
        assert bench.now <= deadline + 1
        return outcome, {x["kind"]: x for x in measurements(tmp_path / "t.json")}

    return run


def measurements(path):
    entries = list_entries(Table.read(path))
    return [found for x in entries for leaf in x["leaves"] for found in leaf["measurements"]]


def likes_one_vector(kind, knobs):
    return (9 if kind == "map" else 1) * (0.7 if knobs["vectors"] == 1 else 1)


def test_a_real_gain_is_found_and_the_budget_goes_where_the_time_is(tuned):
    outcome, stored = tuned(Simulated(likes_one_vector))
    assert stored["map"]["schedule"]["vectors"] == 1
    assert stored["map"]["speedup"] == pytest.approx(1 / 0.7, rel=0.03)
    assert stored["map"]["cpu"] == host_processor() and min(outcome.ratios) > 1.25
    assert len(stored["map"]["trials"]) > 3 * len(stored["reduce"]["trials"]) > 0


@pytest.mark.parametrize("seed", range(3))
def test_noise_alone_wins_nothing(tuned, seed):
    bench = Simulated(lambda kind, knobs: 1, noise=0.05)
    bench.rng.seed(seed)
    outcome, stored = tuned(bench, 20, seed)
    assert any(trial["speedup"] > 1.02 for trial in stored["map"]["trials"])
    assert not outcome.ratios and not any(x["schedule"] for x in stored.values())


def test_a_fast_but_wrong_candidate_is_never_kept(tuned):
    _, stored = tuned(Simulated(likes_one_vector, wrong=lambda knobs: knobs["vectors"] == 1))
    wrong = [x for x in stored["map"]["trials"] if x["schedule"].get("vectors") == 1]
    assert wrong and not any(x["speedup"] for x in wrong) and not stored["map"]["schedule"]


def test_a_kernel_that_wins_at_the_models_cost_is_withdrawn(tuned):
    outcome, stored = tuned(Simulated(likes_one_vector, others=lambda k: 5 * (k["vectors"] == 1)))
    assert not outcome.ratios and not any(x["schedule"] for x in stored.values())


def test_an_interrupted_run_is_resumed_without_repeating_trials(tuned):
    bench = Simulated(likes_one_vector)
    bench.stop_at = 8
    first, before = tuned(bench)
    assert first.interrupted and len(before["map"]["trials"]) > 5
    second, after = tuned(Simulated(likes_one_vector))
    assert second.earlier_trials == sum(len(x["trials"]) for x in before.values())
    tried = [trial["schedule"] for trial in before["map"]["trials"]]
    assert not any(schedule in tried for schedule in second.searches[0].proposed)
    assert after["map"]["schedule"]["vectors"] == 1
    assert tuned(Simulated(likes_one_vector), 10)[1]["map"]["schedule"]["vectors"] == 1


def test_the_cost_model_carries_a_lesson_over_to_untried_schedules():
    knobs = {name: Knob(1, 1, (1, 2, 4, 8)) for name in "abc"}
    trials = [Trial({"a": 8}, 1.2), Trial({"b": 8}, 0.8), Trial({"a": 8, "c": 2}, 1.25)]
    gains, doubts = CostModel(knobs, trials).predict([{"a": 8, "c": 4}, {"b": 8, "c": 4}, {"a": 8}])
    assert gains[0] > 0.05 and gains[1] < -0.05 and doubts[2] < doubts[0]


def test_what_counts_as_beyond_noise():
    assert beyond_noise([1.05, 1.04, 1.06, 0.5, 1.05, 1.07, 1.03, 1.05] + [1.04] * 8)
    assert not beyond_noise([1.01] * 30) and not beyond_noise([1.5] * 3)
    assert not beyond_noise([0.8, 1.3, 0.9, 1.25, 1.05, 0.85, 1.2, 1.1])


def test_the_workbench_notices_a_wrong_result():
    net, model = two_kernels()
    bench = Workbench(graph_of(model), net.feeds(), resolve_target("cpu"), 2)
    other = Net()
    outputs = other.Abs(other.input([64, 4096])), other.ReduceSum(other.input([64, 512]), [1])
    impostor = Workbench(graph_of(other.model(*outputs)), net.feeds(), resolve_target("cpu"), 2)
    assert bench.is_right(bench.default) and not bench.is_right(impostor.default)


class Preferring(Workbench):
    """Real builds and checks, with a made-up time for each kind of kernel."""

    costs = {"attention": 50}

    def sample(self, variant):
        spent = {}
        for step in variant.program.steps:
            for digest in self._accounts(step):
                spent[digest] = spent.get(digest, 0) + self.costs.get(step.kernel.kind, 1)
        return spent


def layers_with_choices():
    net = Net()
    rng, x = np.random.default_rng(0), net.input([6, 16])
    q, k, v = (
        net.Reshape(net.MatMul(x, rng.standard_normal((16, 16), "f4") / 4), [1, 6, 16])
        for _ in range(3)
    )
    mixed = net.MatMul(net.Softmax(net.MatMul(q, net.Transpose(k, perm=[0, 2, 1]))), v)
    return net, net.model(mixed)


def kernel_kinds(model, feeds):
    return [record.name for record in RuntimeModel.of(model).profile(feeds)]


def test_a_better_choice_of_a_pass_is_found_stored_and_applied(tmp_path):
    (net, model), path = layers_with_choices(), tmp_path / "t.json"
    feeds = net.feeds()
    bench = Preferring(graph_of(model), feeds, resolve_target("cpu"), 2)
    layers = LayerSession(bench, path, time.monotonic() + 100, lambda *_: None)
    layers.run()
    assert [x.winner for x in layers.searches] == [{"attention": 0}, {}] and layers.ratios[0] > 5
    assert [x.schedule for x in layers.searches[1].trials] == [{"merge": 0}]
    assert not check_table(Table.read(path))
    usual, tuned = (kernweave.compile(model, threads=2, table=x) for x in (None, path))
    assert "attention" in kernel_kinds(usual, feeds)
    assert "attention" not in kernel_kinds(tuned, feeds)
    assert any("attention=0" in note for note in RuntimeModel.of(tuned).table_notes)
    assert_close(tuned.run(feeds), usual.run(feeds))


@pytest.mark.parametrize(("use", "sides"), [("Relu", (0, 2, 4)), ("Floor", (0,))])
def test_winograd_is_offered_only_where_its_rounding_cannot_show(use, sides):
    net, filters = Net(), np.random.default_rng(0).standard_normal((16, 16, 3, 3), "f4")
    graph = graph_of(net.model(getattr(net, use)(net.Conv(net.input([1, 16, 6, 6]), filters))))
    for side in (0, 2, 4):
        choices = Choices(lambda *_, side=side: {"winograd": side})
        optimised = optimise(graph, resolve_target("cpu"), choose=choices)
        knobs = (x.knobs.chosen for x in choices.layers.values())
        assert [x["winograd"].options for x in knobs if "winograd" in x] == [sides]
        strides = [x.attrs["window"].strides[0] for x in optimised.nodes if x.op == "to_tiles"]
        assert strides == ([side] if side in sides[1:] else [])


def update():
    b = Builder()
    x = b.input("x", [300, 700])
    return b.finish(b.store(x, b.op("Sqrt", x)), b.sum(x, [0]))


def command(model, table, budget):
    arguments = ["tune", model, "--table", table, "--budget", budget, "--json", "--threads", "2"]
    return subprocess.Popen(
        [sys.executable, "-m", "kernweave", *map(str, arguments)],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # CI may be ignoring it
    )


@pytest.mark.slow
def test_two_tuners_share_a_table_and_one_is_interrupted(tmp_path):
    table, kernel, network = (tmp_path / name for name in ("t.json", "kernel.info", "net.onnx"))
    table.write_text('{"1.Abs1.1": {"4-": {"float32-": {"dim": "0 0 4 4", "note": "mine"}}}}')
    kernel.write_text(json.dumps(update()))
    onnx.save(two_kernels()[1], network)
    short, endless = command(kernel, table, "3s"), command(network, table, "1h")
    report = json.loads(short.communicate(timeout=120)[0])
    assert report["trials"] >= 1 and report["speedup"]["median"] >= 1
    while "exp" not in table.read_text() and endless.poll() is None:
        time.sleep(0.1)
    endless.send_signal(signal.SIGINT)
    assert "the same command resumes" in endless.communicate(timeout=60)[1]
    assert (short.returncode, endless.returncode) == (0, 130)
    assert '"note": "mine"' in table.read_text() and "Sqrt" in table.read_text()
    assert {found["cpu"] for found in measurements(table)} == {host_processor()}
    check(update(), table=table)


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("--table t.json --budget soon", 2, "should look like 60s"),
        ("--table t.json --budget 0s", 2, "should look like 60s"),
        ("--table kernel.info", 1, "it is the model itself"),
        ("--table cut.json", 1, "cut.json: line 1"),
        ("--table nowhere/t.json", 1, "there is no folder"),
    ],
)
def test_mistakes_are_reported_at_once(arguments, status, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "kernel.info").write_text(json.dumps(update()))
    (tmp_path / "cut.json").write_text('{"1.Abs1.1": {')
    with pytest.raises(SystemExit) as stopped:
        main(["tune", "kernel.info", *arguments.split()])
    assert stopped.value.code == status and message in capsys.readouterr().err
    assert (tmp_path / "cut.json").read_text() == '{"1.Abs1.1": {'
