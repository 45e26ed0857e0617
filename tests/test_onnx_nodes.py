"""Each of ONNX's node tests is either right or refused, and few are refused."""

import random
from dataclasses import replace

import pytest
from checks import onnxruntime_of
from nets import graph_of
from onnx_cases import FORMS, node_cases

import kernweave
from kernweave.errors import KernweaveError
from kernweave.ir.inspect import verify_graph
from kernweave.ir.interpreter import interpret

FLOORS = {"as given": 1195, "constants": 1334, "open sizes": 1276}
COMPILED_SAMPLE = 25

# This case's divisor counts the overhang that ceil_mode adds. ONNX Runtime's and PyTorch's do not.
DISPUTED = "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"


def accepted(cases):
    """The cases that are not refused, each checked in the interpreter."""
    for case in cases:
        if case.name == DISPUTED:
            case = replace(case, expected=list(onnxruntime_of(case.model)(case.feeds).values()))
            case = replace(case, atol=1e-6)
        try:
            graph = graph_of(case.model)
            outputs = interpret(graph, case.feeds)
        except KernweaveError:
            continue
        verify_graph(graph)
        case.check(outputs)
        yield case


@pytest.mark.parametrize("form", FORMS)
def test_interpreted_and_a_sample_compiled(form):
    cases = list(accepted(map(FORMS[form], node_cases())))
    assert len(cases) >= FLOORS[form]
    for case in random.Random(form).sample(cases, COMPILED_SAMPLE):
        case.check(kernweave.compile(case.model).run(case.feeds))
