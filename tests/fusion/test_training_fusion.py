"""Training kernels make as few passes over memory as they can."""

import json

from kernweave.contract.symbolic import evaluate
from kernweave.frontends.formats import open_model_file
from kernweave.frontends.sources import locate
from kernweave.machine.target import resolve_target
from kernweave.passes.pipeline import optimise
from kernweave.plan.program import Region, plan_program
from tests.helpers.descriptions import Builder


def steps_of(description):
    graph = open_model_file(locate(json.dumps(description).encode())).convert(None).graph
    target = resolve_target("x86-64-v3")
    return plan_program(optimise(graph, target), target).steps


def kinds(steps):
    return [step.kernel.kind for step in steps]


def test_an_optimizer_step_is_one_pass_with_no_temporary():
    b = Builder()
    weight, mean, variance, gradient = (b.input(name, [300, 500]) for name in "wmvg")
    new_mean = b.op("Add", b.op("Mul", mean, 0.9), b.op("Mul", gradient, 0.1))
    square = b.op("Mul", b.op("Mul", gradient, gradient), 0.001)
    new_variance = b.op("Add", b.op("Mul", variance, 0.999), square)
    step = b.op("RealDiv", new_mean, b.op("Add", b.op("Sqrt", new_variance), 1e-6))
    new_weight = b.op("Sub", weight, b.op("Mul", step, b.input("rate", [1])))
    stores = [
        b.store(*x) for x in ((mean, new_mean), (variance, new_variance), (weight, new_weight))
    ]
    (only,) = steps_of(b.finish(*stores))
    assert {place.region for place in only.places} == {Region.PORT}


def test_reductions_of_one_tensor_share_a_pass():
    b = Builder()
    x, y = b.input("x", [64, 512]), b.input("y", [64, 512])
    results = b.sum(x, [1]), b.op("ReduceMax", x, axis=[1]), b.sum(b.op("Mul", x, y), [1])
    (only,) = steps_of(b.finish(*results))
    assert only.group.passes == 1


def test_few_long_rows_are_shared_among_threads():
    for shape, axes in (([1000, 1000], []), ([100_000, 8], [0]), ([3, 500_000], [1])):
        b = Builder()
        b.sum(b.input("x", shape), axes)
        first, _ = steps = steps_of(b.finish())
        assert kinds(steps) == ["reduce", "combine"]
        assert evaluate(first.kernel.tasks, lambda threads: 8) >= 8


def test_a_second_pass_over_a_split_row_is_a_kernel_of_its_own():
    b = Builder()
    x = b.input("x", [1_000_000])
    scaled = b.op("RealDiv", x, b.op("Sqrt", b.sum(b.op("Mul", x, x), [0], keep_dims=True)))
    assert kinds(steps_of(b.finish(scaled))) == ["reduce", "combine", "map"]


def test_groups_are_not_merged_around_a_kernel_that_lies_between_them():
    b = Builder()
    doubled = b.op("Mul", b.input("x", [32, 32]), 2.0)
    product = b.op("MatMul", doubled, b.input("w", [32, 32]))
    result = b.op(
        "Add", doubled, b.op("Transpose", b.op("Add", product, b.sum(product, [0])), perm=[1, 0])
    )
    steps = kinds(steps_of(b.finish(result)))
    assert steps[:2] == ["map", "matmul"] and len(steps) <= 4
