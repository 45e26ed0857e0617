"""Checks the kernels that choose and run experts against NumPy and the interpreter."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kernweave.contract.symbolic import Symbol, minimum
from kernweave.driver.compiling import compile_graph
from kernweave.driver.options import CompileOptions
from kernweave.ir.builder import Builder
from kernweave.ir.graph import FLOAT32
from kernweave.ir.interpreter import interpret
from kernweave.passes.precision.request import Precision
from tests.helpers.checks import assert_close

T, N = Symbol("t").expr, Symbol("n").expr


def normal(rng, *shape, dtype=FLOAT32):
    return rng.standard_normal(shape).astype(dtype)


def both(graph, target, precision=None):
    """Returns a function that runs the compiled graph and the interpreter, which have to agree."""
    model = compile_graph(
        graph, CompileOptions(threads=2, target=target, precision=Precision.of(precision))
    )

    def run(tolerance=1e-5, **feeds):
        got = model.run(feeds)
        assert_close(got, interpret(graph, feeds), tolerance)
        return got["y"]

    return run


def test_top_k_takes_the_highest_and_of_equals_the_lowest(width):
    b = Builder()
    picks = b.emit("top_k", b.input("x", FLOAT32, (T, N)), count=minimum(N, 5))
    run = both(b.graph({"y": picks}), width)
    values = st.sampled_from([0.0, -0.0, 1.0, -1.0, 1e-45, np.inf, -np.inf, np.nan, -np.nan])

    @settings(max_examples=150)
    @given(st.lists(values | st.floats(width=32), max_size=150))
    def check(row):
        def rank(place):
            return (0, 0, place) if np.isnan(row[place]) else (1, -row[place], place)

        want = sorted(sorted(range(len(row)), key=rank)[:5])
        assert run(x=np.array([row, row], np.float32)).tolist() == [want, want]

    check()
    assert run(x=np.zeros((1, 1000), np.float32)).tolist() == [[0, 1, 2, 3, 4]]


@pytest.mark.parametrize(("precision", "tolerance"), [(None, 1e-5), ("int8", 2e-2), ("fp8", 1e-1)])
@pytest.mark.parametrize(("depth", "columns"), [(40, 150), (2100, 20)])
def test_routed_products(depth, columns, precision, tolerance, rng):
    b, weights = Builder(), normal(rng, 7, depth, columns)
    picks = b.emit("top_k", b.input("odds", FLOAT32, (T, 7)), count=2)
    product = b.emit(
        "routed_matmul", b.input("x", FLOAT32, (T, 2, depth)), b.constant(weights), picks
    )
    run = both(b.graph({"y": b.apply("neg", product)}), "cpu", precision)
    for tokens, bias in [(1, 0), (3, 9), (4, 0), (90, 0), (90, 9)]:  # a bias leaves experts idle
        odds = normal(rng, tokens, 7) + bias * np.arange(7, dtype=FLOAT32)
        x, chosen = normal(rng, tokens, 2, depth), np.sort(np.argsort(-odds)[:, :2])
        want = -np.einsum("tkd,tkdc->tkc", x, weights[chosen])
        got = run(tolerance, odds=odds, x=x)
        np.testing.assert_allclose(got, want, atol=tolerance * np.abs(want).max())
