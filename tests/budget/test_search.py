"""What a search chooses, for models whose errors are known."""

import numpy as np
import pytest

import kernweave
from kernweave import KernweaveError, choose_precision
from kernweave.budget.trials import Trials
from tests.budget.models import LOUD, MIXTURE, both_layers, loud_and_quiet, rows, worst_error
from tests.helpers.control_nets import branch, loop, tensor
from tests.helpers.nets import Net

pytestmark = pytest.mark.usefixtures("costs", "cache_dir")


def test_a_mixture_beats_the_single_formats_and_its_report_is_true():
    samples = rows(8)
    choice = choose_precision(loud_and_quiet(), max_error=1e-3, samples=samples)
    assert choice.layers == MIXTURE
    assert (choice.search_samples, choice.held_out_samples, choice.moved_samples) == (6, 2, 0)
    assert (choice.seconds, choice.float32_seconds) == (4, 9)
    model = kernweave.compile(loud_and_quiet(), precision=choice)
    for error, picked in (choice.held_out_error, [3, 7]), (choice.search_error, [0, 1, 2, 4, 5, 6]):
        feeds = {name: x[picked] for name, x in samples.items()}
        assert error == pytest.approx(worst_error(model, feeds), rel=0.01)
    assert 2e-5 < worst_error(model, rows(50, seed=9)) < 1e-3


@pytest.mark.parametrize(
    ("budget", "changed", "name"),
    [(0.1, {}, "int8"), (0.1, {"int8": 3}, "int16"), (0.1, {"int8": 4, "int16": 5}, "f32")]
    + [(1e-8, {}, "f32")],
)
def test_the_fastest_single_format_that_meets_the_budget_is_a_candidate(
    costs, budget, changed, name
):
    costs |= changed
    choice = choose_precision(loud_and_quiet(), max_error=budget, samples=rows(4))
    assert choice.layers == {"loud": name, "quiet": name}


def test_a_mixture_that_turns_out_slower_loses_the_race(monkeypatch):
    times = {"f32": 9, "int16": 5, "mixed": 6}
    monkeypatch.setattr(
        "kernweave.budget.speed.call_seconds", lambda trials, _: [times[x.name] for x in trials]
    )
    choice = choose_precision(loud_and_quiet(), max_error=1e-3, samples=rows(4))
    assert set(choice.layers.values()) == {"int16"} and choice.candidates[-1].format == "mixed"


def test_formats_that_are_sure_to_fail_are_not_compiled(costs):
    costs.clear()
    costs |= dict.fromkeys(["f32", "f16", "bf16", "bfp16", "fp8", "int8", "int4"], 1.0)
    choice = choose_precision(loud_and_quiet(), max_error=1e-4, samples=rows(2))
    tried = {x.format for x in choice.candidates}
    assert {"f32", "f16", "int8"} <= tried and not tried & {"bfp16", "fp8", "int4"}


def test_a_held_out_sample_that_fails_tightens_the_choice_and_is_no_longer_held_out():
    samples = rows(8)
    samples["z"][3] *= 100  # Here the quiet layer is loud too.
    choice = choose_precision(loud_and_quiet(), max_error=1e-3, samples=samples)
    assert choice.layers == {"loud": "int16", "quiet": "int16"}
    assert (choice.search_samples, choice.held_out_samples, choice.moved_samples) == (7, 1, 1)
    assert "joined the search" in str(choice)
    assert worst_error(kernweave.compile(loud_and_quiet(), precision=choice), samples) < 1e-3


def test_a_single_sample_brings_a_warning():
    twice = [rows(1), rows(1)]
    with pytest.warns(RuntimeWarning, match="a single sample leaves none to hold out"):
        choice = choose_precision(loud_and_quiet(), max_error=0.1, samples=twice)
    assert choice.held_out_error is None and "single sample" in str(choice)


def test_a_repeat_comes_from_the_cache_which_holds_no_trial(cache_dir, monkeypatch):
    first = kernweave.compile(loud_and_quiet(), max_error=1e-3, samples=rows(4))
    assert [len(list(cache_dir.glob(x))) for x in ("*.choice", "*.kw")] == [1, 1]

    def refuse(*arguments):
        raise LookupError("searched")

    monkeypatch.setattr(Trials, "__init__", refuse)
    again = kernweave.compile(loud_and_quiet(), max_error=1e-3, samples=rows(4))
    assert worst_error(again, rows(4)) == worst_error(first, rows(4))
    assert choose_precision(loud_and_quiet(), max_error=1e-3, samples=rows(4)).layers == MIXTURE
    usual = {"max_error": 1e-3, "samples": rows(4)}
    others = {"max_error": 2e-3}, {"samples": rows(4, 1)}, {"threads": 37}, {"keep_float": "loud"}
    for other in others:
        with pytest.raises(LookupError):
            kernweave.compile(loud_and_quiet(), **usual | other)
    next(cache_dir.glob("*.choice")).write_text('{"layers": ')
    with pytest.raises(LookupError):
        kernweave.compile(loud_and_quiet(), **usual)


def test_a_kept_layer_stays_in_float():
    choice = choose_precision(loud_and_quiet(), max_error=0.1, samples=rows(4), keep_float=["q*"])
    assert choice.layers == {"loud": "int8", "quiet": "f32"}


def test_layers_of_one_name_share_a_format_and_nameless_ones_go_by_their_results():
    same = choose_precision(loud_and_quiet(["a", "a"]), max_error=1e-3, samples=rows(4))
    assert same.layers == {"a": "int16"}
    nameless = choose_precision(loud_and_quiet(["", ""]), max_error=1e-3, samples=rows(4))
    assert nameless.layers == {"t0": "int16", "t1": "int8"}


def test_merged_projections_share_a_format():
    net = Net()
    x = net.input([1, 32], name="x")
    heads = (net.MatMul(x, LOUD * scale, name=name) for name, scale in (("q", 1), ("k", 0.001)))
    model = net.model(net.Add(*(net.Reshape(head, [-1, 4, 8]) for head in heads)))
    choice = choose_precision(model, max_error=1e-3, samples={"x": rows(4)["x"]})
    assert choice.layers == {"q": "int16", "k": "int16"}


def test_layers_are_probed_inside_a_loop_and_a_branch():
    net = Net()
    x, z = (net.input([1, 32], name=name) for name in "xz")
    turns = net.input([], "int64", "turns")

    def body(turn, going, total):
        is_first = net.Equal(turn, 0)
        return going, branch(net, is_first, lambda: [both_layers(net, x, total)], lambda: [total])

    model = net.model(loop(net, turns, True, [z], body, 1, tensor(shape=[1, 32])))
    more = {"turns": np.array(2)}
    choice = choose_precision(model, max_error=1e-3, samples=rows(4) | more)
    assert choice.layers == MIXTURE
    assert worst_error(kernweave.compile(model, precision=choice), rows(9, 5), **more) < 1e-3


def test_a_layer_that_no_sample_reaches_stays_in_float(costs):
    del costs["int16"]
    net = Net()
    x, flag = net.input([1, 32], name="x"), net.input([], "bool", "flag")
    sides = (lambda n=n: [net.MatMul(x, LOUD * len(n), name=n)] for n in ("yes", "no"))
    samples = {"x": rows(4)["x"], "flag": np.array(True)}
    choice = choose_precision(net.model(branch(net, flag, *sides)), max_error=0.1, samples=samples)
    assert choice.layers == {"yes": "int8", "no": "f32"}


def test_samples_may_need_a_size_of_one_to_broadcast(costs):
    del costs["int8"]
    net = Net()
    x, z = net.input(["n", 32], name="x"), net.input(["m", 32], name="z")
    samples = [rows(3, seed) | {"z": rows(1, seed + 9)["z"]} for seed in range(4)]
    choice = choose_precision(net.model(both_layers(net, x, z)), max_error=1e-3, samples=samples)
    assert choice.layers == {"loud": "int16", "quiet": "int16"}


def test_a_model_that_is_already_quantised_stays_as_it_is(costs):
    costs |= {"int16": 4, "int8": 4}
    net = Net()
    codes = np.clip(LOUD * 40, -127, 127).astype(np.int8)
    weights = net.DequantizeLinear(codes, np.float32(0.1))
    model = net.model(net.MatMul(net.input([1, 32], name="x"), weights, name="layer"))
    choice = choose_precision(model, max_error=0.1, samples={"x": rows(4)["x"]})
    assert choice.layers == {"layer": "f32"} and choice.held_out_error == 0


def test_a_model_without_layers_needs_no_search():
    net = Net()
    model = net.model(net.Relu(net.input([1, 32], name="x")))
    choice = choose_precision(model, max_error=0.1, samples={"x": rows(4)["x"]})
    assert choice.layers == {} and len(choice.candidates) == 1


@pytest.mark.slow
def test_a_pytorch_program():
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    module, x = torch.nn.Sequential(torch.nn.Linear(32, 32)), torch.randn(4, 32)
    program = torch.export.export(module, (x[:1],))
    model = kernweave.compile(program, max_error=1e-3, samples={"input": x})
    (found,), expected = model(input=x[:1].numpy()).values(), module(x[:1]).detach().numpy()
    assert 1e-6 < np.linalg.norm(found - expected) / np.linalg.norm(expected) < 1e-3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *(({"max_error": x}, "above 0 and below 1") for x in (0, -1, np.nan, np.inf, "1e-3", True)),
        ({"max_error": None}, "samples serve an error budget"),
        ({"samples": None}, "needs samples"),
        ({"samples": []}, "is empty"),
        ({"samples": np.zeros((2, 32))}, "this ndarray is none of those"),
        ({"samples": [rows(1), {"x": rows(1)["x"]}]}, "sample 2: missing input 'z'"),
        ({"samples": {name: 0 * x for name, x in rows(1).items()}}, "give real inputs"),
        ({"precision": "int8"}, "only one of them"),
        ({"keep_float": ["absent"]}, "no layer with weights is named 'absent'"),
        ({"target": "cuda"}, "a CPU's formats"),
        ({"target": "x86-64,aarch64"}, "one target that this machine runs"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(KernweaveError, match=message):
        kernweave.compile(loud_and_quiet(), **{"max_error": 0.1, "samples": rows(2)} | options)


def test_random_outputs_are_refused():
    net = Net()
    y = net.MatMul(net.input([1, 32], name="x"), LOUD)
    model = net.model(net.Add(y, net.RandomNormalLike(y)))
    with pytest.raises(KernweaveError, match="between two calls with the same inputs"):
        kernweave.compile(model, max_error=1e-3, samples={"x": rows(4)["x"]})
