"""Formulas that would double with each layer if they were written out cost only their depth."""

import json
import random
import sys

import numpy as np
import pytest

import kernweave
from benchmarks.networks import shrinking
from kernweave.contract import symbolic
from kernweave.contract.container import well_formed
from kernweave.contract.formula_json import from_json, manifest_text, parse_manifest, to_json
from kernweave.contract.symbolic import Symbol, evaluate, substitute
from kernweave.fusion.description import kernel_digest
from kernweave.loopir.function import POINTER, Function
from kernweave.loopir.indices import Indices
from kernweave.machine.target import resolve_target
from kernweave.plan.program import plan_program
from kernweave.support.errors import ArtifactError
from tests.helpers.checks import assert_close, only, onnxruntime_of, optimised
from tests.helpers.nets import Net


def layers(size, depth, most=symbolic.maximum, least=symbolic.minimum):
    """Each size uses the one before it three times."""
    sizes = []
    for layer in range(depth):
        size = most(size // 2 + 7, least(3 * size - 40, 1000 - size + layer % 5))
        sizes.append(size)
    return sizes


def numbers(size, depth):
    return layers(size, depth, max, min)


def loaded(sizes):
    text = manifest_text({"sizes": list(map(to_json, sizes))})
    return list(map(from_json, parse_manifest(text.encode())["sizes"]))


def generated(size, name):
    f = Function("sizes", [POINTER])
    Indices(f, f.parameters[0], [name]).value(size)
    return f


def test_a_thousand_layers_keep_their_values_through_every_walk():
    n, m = Symbol("n"), Symbol("m")
    sizes = layers(n.expr, 1000)
    stored, moved = loaded(sizes), substitute(sizes[-1], {n: m.expr + 3})
    for value in (0, 17, 333, 5000):
        want = numbers(value, 1000)
        assert [evaluate(size, {"n": value}.get) for size in sizes] == want
        assert [evaluate(size, {"n": value}.get) for size in stored[::-1]] == want[::-1]
        assert evaluate(moved, {"m": value}.get) == numbers(value + 3, 1000)[-1]
        assert substitute(sizes[-1], {n: value}) == want[-1]
    assert len(str(stored[-1])) <= 1024 and "(n)" in str(stored[-1])
    assert len({kernel_digest((size,)) for size in sizes}) == 1000
    assert len(generated(sizes[-1], "n").body) < 30 * 1000


def calls_made(job):
    count = 0

    def counting(frame, event, argument):
        nonlocal count
        count += event == "call"

    before = sys.getprofile()
    sys.setprofile(counting)
    try:
        job()
    finally:
        sys.setprofile(before)
    return count


def costs(depth):
    """The work that each job does for all the layers, in function calls or in characters."""
    n, sizes, stored = Symbol(f"n{depth}"), [], []
    jobs = {
        "build": lambda: sizes.extend(layers(n.expr, depth)),
        "print": lambda: list(map(str, sizes)),
        "substitute": lambda: [substitute(size, {n: n.expr + 1}) for size in sizes],
        "describe": lambda: [kernel_digest((size,)) for size in sizes],
        "load": lambda: stored.extend(loaded(sizes)),
        "evaluate": lambda: [evaluate(size, lambda _: 99) for size in stored],
        "generate": lambda: generated(sizes[-1], n.name),
    }
    found = {name: calls_made(job) for name, job in jobs.items()}
    return found | {"manifest": len(manifest_text({"sizes": list(map(to_json, sizes))}))}


def test_twice_the_depth_is_twice_the_work():
    shallow, deep = costs(40), costs(80)
    assert {job: deep[job] / cost for job, cost in shallow.items() if deep[job] > 2.3 * cost} == {}


def test_formulas_that_differ_only_deep_inside_are_told_apart():
    first, second, again = (layers(Symbol("n").expr + k, 30)[-1] for k in (1, 2, 1))
    assert first == again != second
    assert str(first) == str(again) != str(second)
    assert kernel_digest((first,)) == kernel_digest((again,)) != kernel_digest((second,))


def test_short_formulas_are_stored_as_in_format_1():
    manifest = {"size": to_json(symbolic.maximum(Symbol("n").expr // 2, 3))}
    assert json.loads(manifest_text(manifest)) == {
        "size": [[1, ["max", [[1, ["//", [[1, "n"]], 2]]], 3]]]
    }


def use(position, times=1):
    return [[1, *[{"$formula": position}] * times]]


@pytest.mark.parametrize(
    "table",
    [
        [["max", use(0), 1]],
        [["max", use(1), 1], ["max", use(0), 1]],
        [["max", [[1, "n"]], 1], ["max", use(-1), 1]],
        [["max", [[1, "n"]], 1], ["max", use("0"), 1]],
        [["pow", [[1, "n"]], 1]],
        [["max", [["2", "n"]], 1]],
        [["max", 1]],
        [["max", [[1, "n"]], 1], *(["max", use(k, times=2), 1] for k in range(60))],
        [],
        7,
    ],
)
def test_a_damaged_table_is_refused(table):
    with pytest.raises(ArtifactError, match="m.kw: its manifest is malformed"), well_formed("m.kw"):
        parse_manifest(json.dumps({"formulas": table, "size": use(0)}).encode())


def test_constant_bounds_collapse_and_keep_the_value():
    rng, s = random.Random(0), Symbol("s", signed=True).expr
    for _ in range(200):
        symbolic_bound, bound = rng.choice([(symbolic.maximum, max), (symbolic.minimum, min)])
        size, values = s, range(-30, 30)
        for _ in range(6):
            shift, limit = rng.randint(-5, 5), rng.randint(-9, 9)
            size = symbolic_bound(size + shift, limit)
            values = [bound(value + shift, limit) for value in values]
        assert [evaluate(size, {"s": value}.get) for value in range(-30, 30)] == values
        assert str(size).count("(") == 1


def test_a_saved_model_with_a_deep_formula_runs(tmp_path):
    net = Net()
    size = net.Shape(net.input(["n"]))
    for layer in range(60):
        rest = net.Min(net.Sub(net.Mul(size, [3]), [40]), net.Sub([1000 + layer % 5], size))
        size = net.Max(net.Add(net.Div(size, [2]), [7]), rest)
    kernweave.compile(net.model(net.Expand(np.float32(1), size))).save(tmp_path / "m.kw")
    assert (tmp_path / "m.kw").stat().st_size < 200_000
    model = kernweave.load(tmp_path / "m.kw")
    for n in (0, 17, 333):
        assert only(model.run(net.feeds(n=n))).shape == (numbers(n, 60)[-1],)


def test_a_kernel_does_not_grow_with_the_layers_before_it():
    def instructions(block):
        return sum(1 + instructions(item.body) for item in block)

    program = plan_program(optimised(shrinking(64)), resolve_target("cpu"))
    found = [instructions(step.kernel.function.body) for step in program.steps]
    assert max(found[-12:]) <= 1.02 * max(found[-24:-12])


@pytest.mark.slow
def test_layers_with_long_formulas_against_onnxruntime():
    model = shrinking(32)
    assert plan_program(optimised(model), resolve_target("cpu")).long_sizes
    compiled, oracle = kernweave.compile(model), onnxruntime_of(model)
    for height, width in [(40, 45), (33, 62)]:
        feeds = {"x": np.random.default_rng(0).standard_normal((1, 4, height, width), np.float32)}
        assert_close(compiled.run(feeds), oracle(feeds))
