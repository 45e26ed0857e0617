"""`verify` finds a fault that is put into a plan, and says where it is."""

from copy import copy
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.networks import siglip_layers
from kernweave.cli import options
from kernweave.mesh import preparing
from kernweave.mesh.planner import plan_mesh
from kernweave.reports.mesh import check_simulated
from tests.helpers.mesh_machines import small_mesh
from tests.helpers.nets import Net, graph_of

PRECISIONS = ["f32", "f16", "fp8"]
SPOILERS = {
    "zeros": np.zeros_like,
    "a fifth more": lambda x: x * 1.2,
    "shifted": lambda x: np.roll(x, 1) if x.size > 1 else -x,
    "one NaN": lambda x: np.where(np.arange(x.size).reshape(x.shape), x, np.nan),
}


def spoil(phase, position, change):
    """One of the phase's busy cores changes its first result before it writes it."""
    boxes = list(phase.grid.boxes(phase.extents))
    (core, box), program = boxes[position % len(boxes)], phase.program

    def faulty(points, blocks):
        first, *others = program(points, blocks)
        is_hit = [int(x.flat[0]) for x in points] == [side.start for side in box]
        return [change(first) if is_hit else first, *others]

    phase.program = faulty
    return core


@cache
def _planned(precision, cores):
    graph = graph_of(siglip_layers(1, 17, 24, 3, 40))
    pins = {(17, 24, 40): (2, 2, 3)}  # so that there are partial sums
    return graph, plan_mesh(graph, small_mesh(cores, barrier_cycles=30), precision, pins)


def layer(precision, cores=12):
    """A plan whose phases may be changed, and a function that checks it."""
    graph, plan = _planned(precision, cores)
    plan = replace(plan, phases=list(map(copy, plan.phases)))
    feeds = {"x": np.random.default_rng(0).normal(size=(17, 24)).astype(np.float32)}
    return plan, lambda: check_simulated(plan, graph, feeds, tolerance=10)


def where(simulation):
    assert not simulation.agrees
    return simulation.first_fault.phase, simulation.first_fault.core


@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_wrong_block_is_found_in_whichever_phase_it_is(precision):
    plan, check = layer(precision, 24)
    assert check().agrees
    assert any(x.access.tensor.node is None for phase in plan.phases for x in phase.results)
    spoilers = list(SPOILERS.values())
    for number in reversed(range(len(plan.phases))):  # each new fault is then the first
        core = spoil(plan.phases[number], 5 * number, spoilers[number % len(spoilers)])
        assert where(check()) == (number, core)


@pytest.mark.parametrize(("precision", "error"), [("f32", 1e-4), ("f16", 1e-2), ("fp8", 1e-2)])
def test_one_element_that_is_a_little_off_is_found(precision, error):
    plan, check = layer(precision)
    core = spoil(plan.phases[-1], 3, lambda x: np.where(abs(x) == abs(x).max(), x * (1 + error), x))
    assert where(check()) == (len(plan.phases) - 1, core)


@settings(max_examples=12)
@given(st.sampled_from(PRECISIONS), st.sampled_from(["received", "sent"]), st.data())
def test_a_claim_that_is_one_byte_off_is_found(precision, count, data):
    plan, check = layer(precision)
    exact = [
        number
        for number, phase in enumerate(plan.phases)
        if all(x.is_resident or not x.access.tensor.is_constant for x in phase.fetched)
    ]
    number, core = data.draw(st.sampled_from(exact)), data.draw(st.integers(0, 11))
    claims = getattr(plan.phases[number], count).copy()
    claims[core] += data.draw(st.sampled_from([-1, 1]))
    setattr(plan.phases[number], count, claims)
    assert where(check()) == (number, core)


def test_an_exchange_that_claims_too_few_cycles_is_found():
    plan, check = layer("fp8")
    plan.phases[0].exchange_cycles -= 1
    assert where(check()) == (0, None)


@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_result_that_overwrites_a_live_tensor_is_found(precision, monkeypatch):
    plan, check = layer(precision)
    home = next(buffer for tensor, buffer in plan.homes.items() if tensor.name == "x")
    monkeypatch.setattr(plan.phases[0].results[0], "offsets", home.offsets)
    assert "should be" in check().first_fault.problem


def test_an_output_that_is_overwritten_later_is_found():
    net = Net()
    first = net.MatMul(net.input([8, 8]), net.weight(8, 8))
    graph = graph_of(net.model(first, net.MatMul(net.input([8, 8]), net.weight(8, 8))))
    plan = plan_mesh(graph, small_mesh(1), "f16")
    plan.phases[-1].results[0].offsets = plan.phases[0].results[0].offsets
    assert "overwritten" in check_simulated(plan, graph, net.feeds(), 10).first_fault.problem


@pytest.fixture
def verify(cli, monkeypatch):
    """Runs the command on ipu21, with a plan that a function has changed."""
    onnx.save(siglip_layers(1, 24, 48, 3, 32), Path("m.onnx"))

    def run(change, arguments):
        def changed(*given, planned=options.mesh_plan):
            change(plan := planned(*given))
            return plan

        with monkeypatch.context() as patch:
            patch.setattr(options, "mesh_plan", changed)
            return cli(f"verify m.onnx --target ipu21 {arguments}", 3)

    return run


def test_the_command_names_a_core_that_writes_zeros(verify):
    def change(plan):
        for phase in plan.phases:
            cores.append(spoil(phase, 0, np.zeros_like))

    cores = []
    text = verify(change, "--precision fp8 --tolerance 1")
    assert f"first fault in phase 0, tile {cores[0]}, tensor " in text and "differs from" in text


def test_the_command_refuses_exchanges_that_claim_no_bytes(verify):
    def change(plan):
        for phase in plan.phases:
            phase.received[:] = phase.sent[:] = 0

    fault = verify(change, "--precision fp8 --json")["first_fault"]
    assert list(fault) == ["phase", "tile", "tensor", "problem"]
    assert (fault["phase"], fault["tensor"]) == (0, "x") and fault["problem"].endswith("claims 0")


def test_a_wrong_pass_before_the_planner_is_found_in_a_narrow_precision(verify, monkeypatch):
    def halved(b, node, new):
        return b.apply("mul", new[node.inputs[0]], 0.5) if node.op == "sqrt" else None

    monkeypatch.setattr(preparing, "_without_windows", halved)
    report = verify(lambda plan: None, "--precision fp8 --json")
    assert report["misprepared"] and report["first_fault"] is None
