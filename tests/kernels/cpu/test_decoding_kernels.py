"""Checks the kernels that work on caches against plain float64 loops and the interpreter."""

from dataclasses import replace

import ml_dtypes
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
CACHE_TYPES = [np.dtype(x) for x in ("float32", "float16", ml_dtypes.bfloat16)]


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


@pytest.mark.parametrize(("heads", "features", "dtype"), [(4, 128, 2), (1, 17, 1), (16, 24, 0)])
def test_block_scores(heads, features, dtype, width, rng):
    b, dtype = Builder(), CACHE_TYPES[dtype]
    operands = b.input("q", FLOAT32, (T, heads, features)), b.input("k", dtype, (N, features))
    run = both(b.graph({"y": b.emit("block_scores", *operands)}), width)
    for tokens, blocks in [(1, 0), (1, 1), (1, 1031), (3, 65), (5, 300), (101, 70)]:
        q, k = normal(rng, tokens, heads, features), normal(rng, blocks, features, dtype=dtype)
        want = sum(np.maximum(q[:, head] @ k.astype(float).T, 0) for head in range(heads))
        np.testing.assert_allclose(run(q=q, k=k), want, atol=2e-4)


def attended(q, k, v, seen):
    """Returns the attention of one token's heads over the positions `seen`."""
    rows = []
    for head, query in enumerate(q):
        keys, values = (x[head * len(k) // len(q), seen].astype(float) for x in (k, v))
        weights = np.exp(keys @ query / np.sqrt(len(query)))
        rows.append(weights @ values / weights.sum())
    return rows


@pytest.mark.parametrize("sparse", [False, True], ids=["dense", "sparse"])
@pytest.mark.parametrize(
    ("heads", "shared", "features", "dtype"), [(9, 3, 64, 0), (24, 2, 256, 2), (17, 1, 10, 1)]
)
def test_causal_attention(heads, shared, features, dtype, sparse, width, rng):
    b, dtype, ratio, most = Builder(), CACHE_TYPES[dtype], 3, 50
    operands = [b.input("q", FLOAT32, (T, heads, features))]
    operands += [b.input(name, dtype, (shared, N, features)) for name in "kv"]
    scores = b.input("s", FLOAT32, (T, Symbol("blocks").expr))
    operands += [b.emit("top_k", scores, count=minimum(scores.shape[1], most))] * sparse
    run = both(b.graph({"y": b.emit("causal_attention", *operands, ratio=ratio)}), width)
    for tokens, length in [(1, 1), (1, 3), (1, 1200), (2, 130), (7, 200), (70, 70), (40, 333)]:
        q = normal(rng, tokens, heads, features)
        k, v = (normal(rng, shared, length, features, dtype=dtype) for _ in "kv")
        ends = np.arange(length - tokens, length) + 1
        s = normal(rng, tokens, length // ratio)
        s[np.arange(length // ratio) >= ends[:, None] // ratio] = -np.inf
        want = []
        for token, end in enumerate(ends):
            best = np.argsort(-s[token, : end // ratio])[: most if sparse else None]
            seen = [block * ratio + n for block in best for n in range(ratio)]
            want.append(attended(q[token], k, v, [*seen, *range(end - end % ratio, end)]))
        np.testing.assert_allclose(run(q=q, k=k, v=v, s=s), want, atol=2e-5)


def test_attention_keeps_large_scores_finite_and_a_nan_visible(rng):
    b = Builder()
    operands = [b.input("q", FLOAT32, (1, 2, 16)), *(b.input(x, FLOAT32, (2, N, 16)) for x in "kv")]
    run = both(b.graph({"y": b.emit("causal_attention", *operands)}), "cpu")
    q, k, v = 300 * normal(rng, 1, 2, 16), normal(rng, 2, 500, 16), normal(rng, 2, 500, 16)
    k[1, 321, 5] = np.nan
    result = run(1e-3, q=q, k=k, v=v)
    assert np.isfinite(result[0, 0]).all() and np.isnan(result[0, 1]).all()


def test_an_overlay_touches_only_its_rows(rng):
    b = Builder()
    rows, buffer = b.input("rows", FLOAT32, (2, T, 5)), b.input("buffer", FLOAT32, (2, N, 5))
    written = b.emit("overlay", b.apply("neg", rows), buffer, starts=(0, 3, 0))
    graph = replace(b.graph({"y": b.narrow(written, 1, 0, T + 3)}), updates={"buffer": written})
    for run in (compile_graph(graph).run, lambda feeds: interpret(graph, feeds)):
        feeds = {"rows": normal(rng, 2, 4, 5), "buffer": normal(rng, 2, 9, 5)}
        want = feeds["buffer"].copy()
        want[:, 3:7] = -feeds["rows"]
        np.testing.assert_array_equal(run(feeds)["y"], want[:, :7])
        np.testing.assert_array_equal(feeds["buffer"], want)


@pytest.mark.parametrize(("depth", "features"), [(128, 128), (3, 70)])
def test_delta_scan(depth, features, width, rng):
    b = Builder()
    shapes = {"q": (T, 2, depth), "k": (T, 2, depth), "v": (T, 4, features)}
    shapes |= {"decay": (T, 4), "rate": (T, 4), "state": (4, depth, features)}
    operands = [b.input(name, FLOAT32, shape) for name, shape in shapes.items()]
    run = both(b.graph({"y": b.emit("delta_scan", *operands, kept=minimum(T, 2))}), width)
    for tokens in (1, 9):
        feeds = {
            name: rng.uniform(0, 0.1, [tokens if n == T else n for n in shape]).astype(FLOAT32)
            for name, shape in shapes.items()
        }
        result = run(**feeds)
        # The last token's result is its query times the final state.
        last = np.einsum("hd,hdf->hf", feeds["q"][-1].repeat(2, 0), result[:, -depth:])
        np.testing.assert_allclose(result[:, tokens - 1], last, rtol=1e-4)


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
