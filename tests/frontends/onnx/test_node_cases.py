"""Each of ONNX's node tests is either right or refused, and few are refused."""

import os
import random
from types import SimpleNamespace

import pytest

import kernweave
from kernweave.driver.specialising import SpecialisingModel
from kernweave.frontends.formats import open_model_file
from kernweave.frontends.imported import NeedsCall
from kernweave.frontends.sources import locate
from kernweave.ir.inspect import verify_graph
from kernweave.ir.interpreter import interpret
from kernweave.support.errors import KernweaveError
from tests.helpers.nets import graph_of
from tests.helpers.onnx_cases import FORMS, node_cases

FLOORS = {"as given": 2210, "constants": 2210, "open sizes": 1900}
# Compiling them all takes several minutes, so it has to be asked for.
COMPILED_SAMPLE = 10_000 if os.environ.get("KERNWEAVE_ALL_NODE_TESTS") else 25


def interpreted(case):
    def load(file):
        graph = file.convert(None).graph
        verify_graph(graph)
        return SimpleNamespace(run=lambda feeds: interpret(graph, feeds))

    file = open_model_file(locate(case.model))
    try:
        return load(file).run(case.feeds)
    except NeedsCall as need:
        return SpecialisingModel(file, need, load, "cpu", 1).run(case.feeds)


def accepted(cases):
    """The cases that are not refused, each checked in the interpreter."""
    for case in cases:
        is_random = case.name.startswith(("test_bernoulli", "test_training_dropout"))
        if is_random and "zero_ratio" not in case.name:  # what it expects is one draw of many
            continue
        try:
            outputs = interpreted(case)
        except KernweaveError:
            continue
        case.check(outputs)
        yield case


@pytest.mark.slow
def test_sequences_optionals_and_control_flow_need_no_call():
    words = ("test_if", "test_loop", "test_scan", "test_identity", "test_optional", "sequence")
    cases = [x for x in node_cases() if any(word in x.name for word in words)]
    assert len(cases) > 40
    for case in cases:
        case.check(interpret(graph_of(case.model), case.feeds))


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMS)
def test_interpreted_and_a_sample_compiled(form):
    cases = list(accepted(map(FORMS[form], node_cases())))
    assert len(cases) >= FLOORS[form]
    for case in random.Random(form).sample(cases, min(COMPILED_SAMPLE, len(cases))):
        case.check(kernweave.compile(case.model).run(case.feeds))
