"""Checks the kernels that work on caches in blocks against float64 loops and the interpreter."""

from dataclasses import replace
from functools import partial
from itertools import product

import ml_dtypes
import numpy as np
import pytest

from kernweave import KernweaveError
from kernweave.contract.symbolic import Symbol, minimum
from kernweave.driver.compiling import compile_graph
from kernweave.driver.options import CompileOptions
from kernweave.ir.builder import Builder
from kernweave.ir.graph import FLOAT32, INT64
from kernweave.ir.interpreter import interpret
from kernweave.ir.ops.caches import BLOCK, decoded, encoded, row_width
from tests.helpers.checks import assert_close
from tests.kernels.cpu.test_decoding_kernels import both, normal

T, N, S, B = (Symbol(name).expr for name in "tnsb")
F16, BF16, INT8 = map(np.dtype, ("float16", ml_dtypes.bfloat16, "int8"))
# For each step, the lengths that its sequences have before it and after it.
STEPS = [[(0, 1)], [(1199, 1200)], [(128, 130)], [(0, 70)], [(293, 333)], [(0, 200)]]
STEPS += [[(300, 301), (2, 3), (60, 101), (127, 128), (0, 5), (250, 257)]]
STEPS += [[(5, 6), (255, 256), (256, 257), (100, 101)], [(9, 10), (10, 80), (80, 81), (0, 1)]]


def declare_places(b):
    shapes = {"table": (S, B), "sequences": (T,), "positions": (T,)}
    return [b.input(name, INT64, shape) for name, shape in shapes.items()]


def paged(rng, spans, *caches, ratio=1):
    """Scatters each cache's sequences of [..., rows, width] over blocks that hold NaN otherwise.

    Returns the feeds that locate the tokens, and the caches.
    """
    blocks = -(-max(end for _, end in spans) // BLOCK)
    table, pools = rng.permutation(len(spans) * blocks).reshape(-1, blocks), []
    for cache in caches:
        *outer, _, width = cache[0].shape
        pool = np.empty((table.size, *outer, -(-BLOCK // ratio), width), cache[0].dtype)
        pool.view("u1")[...] = 255
        for numbers, rows in zip(table, cache, strict=True):
            ends = np.arange(rows.shape[-2]) * ratio + ratio - 1
            pool[numbers[ends // BLOCK], ..., ends % BLOCK // ratio, :] = np.moveaxis(rows, -2, 0)
        pools.append(pool)
    tokens = [(n, position) for n, span in enumerate(spans) for position in range(*span)]
    sequences, positions = np.array(tokens).T
    places = {"table": table * pools[0][0].nbytes, "sequences": sequences, "positions": positions}
    return places, *pools


@pytest.mark.parametrize(
    ("heads", "features", "dtype", "ratio"), [(4, 128, BF16, 4), (1, 17, F16, 1), (16, 24, "f", 70)]
)
def test_block_scores(heads, features, dtype, ratio, width, rng):
    b, shape = Builder(), (N, -(-BLOCK // ratio), features)
    operands = b.input("q", FLOAT32, (T, heads, features)), b.input("k", np.dtype(dtype), shape)
    scores = b.emit("block_scores", *operands, *declare_places(b), longest=B * BLOCK, ratio=ratio)
    run = both(b.graph({"y": scores}), width)
    for spans in STEPS:
        keys = [normal(rng, end // ratio, features, dtype=dtype) for _, end in spans]
        places, k = paged(rng, spans, keys, ratio=ratio)
        q = normal(rng, len(places["positions"]), heads, features)
        for token, got in enumerate(run(q=q, k=k, **places)):
            whole = keys[places["sequences"][token]][: (places["positions"][token] + 1) // ratio]
            want = np.maximum(q[token] @ whole.astype(float).T, 0).sum(0)
            np.testing.assert_allclose(got[: len(want)], want, atol=2e-4)
            assert np.isneginf(got[len(want) :]).all()


def attention_graph(heads, shared, features, dtype, sinks=None, **attrs):
    b, shape = Builder(), (N, shared, BLOCK, row_width(features, dtype))
    operands = [b.input("q", FLOAT32, (T, heads, features))]
    operands += [*(b.input(name, dtype, shape) for name in "kv"), *declare_places(b)]
    scores = b.input("odds", FLOAT32, (T, Symbol("runs").expr))
    operands += [b.emit("top_k", scores, count=minimum(scores.shape[1], 50))] * ("ratio" in attrs)
    operands += [] if sinks is None else [b.constant(sinks)]
    y = b.emit("causal_attention", *operands, longest=B * BLOCK, **{"scale": 0.2} | attrs)
    return b.graph({"y": y})


def attended(q, k, v, sinks, cap):
    """Returns the attention of one token's heads over these keys and values."""
    rows = []
    for head, query in enumerate(q):
        scores = 0.2 * k[head * len(k) // len(q)] @ query
        weights = np.exp(cap * np.tanh(scores / cap) if cap else scores)
        total = weights.sum() + (0 if sinks is None else np.exp(sinks[head]))
        rows.append(weights @ v[head * len(k) // len(q)] / total)
    return rows


@pytest.mark.parametrize(
    ("heads", "shared", "features", "dtype", "options"),
    [
        (9, 3, 64, FLOAT32, {}),
        (8, 2, 42, INT8, {"window": 100, "cap": 1.5, "sinks": True}),
        (17, 1, 10, F16, {"window": 1}),
        (24, 2, 256, BF16, {"ratio": 3}),
        (17, 1, 10, INT8, {"ratio": 7, "sinks": True}),
    ],
    ids=str,
)
def test_causal_attention(heads, shared, features, dtype, options, width, rng):
    sinks = 3 * normal(rng, heads) if "sinks" in options else None
    run = both(attention_graph(heads, shared, features, dtype, **options | {"sinks": sinks}), width)
    ratio, most = options.get("ratio", 1), 50 if "ratio" in options else None
    for spans in STEPS:
        keys, values = (
            [encoded(normal(rng, shared, end, features), dtype) for _, end in spans] for _ in "kv"
        )
        for rows, (start, _) in zip(values, spans, strict=True):  # A window needs no older rows.
            rows.view("u1")[:, : max(start + 1 - options.get("window", 9999), 0)] = 255
        places, k, v = paged(rng, spans, keys, values)
        ends = places["positions"] + 1
        q, odds = (
            normal(rng, len(ends), heads, features),
            normal(rng, len(ends), max(ends) // ratio),
        )
        odds[np.arange(odds.shape[1]) >= ends[:, None] // ratio] = -np.inf
        got = run(q=q, k=k, v=v, odds=odds, **places)
        for token in {0, len(q) - 1, *rng.integers(0, len(q), 4)}:
            end, sequence = ends[token], places["sequences"][token]
            best = np.sort(np.argsort(-odds[token, : end // ratio])[:most])
            seen = [block * ratio + n for block in best for n in range(ratio)]
            seen = [*seen, *range(end - end % ratio, end)][-options.get("window", end) :]
            rows = (decoded(x[sequence][:, seen], features) for x in (keys, values))
            want = attended(q[token], *rows, sinks, options.get("cap"))
            np.testing.assert_allclose(got[token], want, atol=2e-5)
            # Alone in a step, the token gets the very same bits.
            alone = {"q": q, "odds": odds, **places}
            alone = {name: x if name == "table" else x[[token]] for name, x in alone.items()}
            np.testing.assert_array_equal(run(k=k, v=v, **alone)[0], got[token])


def test_attention_keeps_large_scores_finite_shows_a_nan_and_checks_its_tables(rng):
    graph = attention_graph(2, 2, 16, FLOAT32)
    keys, values = normal(rng, 2, 1, 2, 500, 16)
    keys[0, 1, 321, 5] = np.nan
    places, k, v = paged(rng, [(499, 500)], keys, values)
    feeds = {"q": 300 * normal(rng, 1, 2, 16), "k": k, "v": v, "odds": normal(rng, 1, 1), **places}
    result = both(graph, "cpu")(1e-3, **feeds)
    assert np.isfinite(result[0, 0]).all() and np.isnan(result[0, 1]).all()
    for run in (compile_graph(graph).run, lambda feeds: interpret(graph, feeds)):
        for name, excess in [("table", 4), ("sequences", 1), ("positions", 13)]:
            with pytest.raises(KernweaveError, match="out of range"):
                run(feeds | {name: feeds[name] + excess})


@pytest.mark.parametrize(("features", "dtype"), [(5, FLOAT32), (64, BF16), (70, INT8)])
def test_a_write_touches_only_its_rows(features, dtype, width, rng):
    b, shape = Builder(), (2, 3, row_width(features, dtype))
    rows, cache = b.input("rows", FLOAT32, (T, 2, 2, features)), b.input("c", dtype, (N, *shape))
    offsets = b.input("offsets", INT64, (T,))
    written = b.emit("write_cache", b.apply("neg", rows), cache, offsets)
    read = offsets if dtype == INT8 else b.emit("read_cache", written, offsets, rows=2)
    graph = replace(b.graph({"y": read}), updates={"c": written})
    model, rows = compile_graph(graph, CompileOptions(target=width)), normal(rng, 3, 2, 2, features)
    rows[0, 0, 0], rows[0, 0, 1, 0], rows[0, 1, 0, -1] = 0, np.nan, 1e4
    for run in (model.run, lambda feeds: interpret(graph, feeds)):
        old = encoded(normal(rng, 4, 2, 3, features), dtype)
        new, offsets = old.copy(), np.array([3 * old[0].nbytes, -1, old[0, 0, 0].nbytes])
        got = run({"rows": rows, "c": new, "offsets": offsets})["y"]
        held = decoded(np.stack([new[3, :, :2], new[0, :, 1:]]), features)
        assert np.isnan(held[0, 0, 1, 0]) and np.isnan(held).sum() == (32 if dtype == INT8 else 1)
        # The outlier spoils only its own group of an int8 row.
        error = np.abs(np.nan_to_num(held + rows[::2]))[..., :64]
        assert error.max() <= {FLOAT32: 0, BF16: 32, INT8: 0.02}[dtype]
        if dtype != INT8:
            np.testing.assert_array_equal(got, [held[0], np.zeros_like(held[0]), held[1]])
        old[3, :, :2], old[0, :, 1:] = new[3, :, :2], new[0, :, 1:]
        assert old.tobytes() == new.tobytes()
        with pytest.raises(KernweaveError, match="out of range"):
            run({"rows": rows, "c": new, "offsets": offsets + 2 * old[0, 0, 0].nbytes})


@pytest.mark.parametrize(("depth", "features"), [(128, 256), (3, 70)])
def test_delta_scan(depth, features, width, rng):
    b, shape = Builder(), (4, depth, features)
    shapes = {"q": (2, depth), "k": (2, depth), "v": (4, features), "decay": (4,), "rate": (4,)}
    operands = [b.input(name, FLOAT32, (T, *x)) for name, x in shapes.items()]
    operands.append(b.input("states", FLOAT32, (N, *shape)))
    counts = {"offsets": S, "sequences": T, "kept": B, "kept_offsets": B}
    scan = b.emit("delta_scan", *operands, *(b.input(x, INT64, (n,)) for x, n in counts.items()))
    saved = b.emit("delta_states", scan, *scan.inputs)
    graph = replace(b.graph({"y": scan}), updates={"states": saved})
    model = compile_graph(graph, CompileOptions(threads=2, target=width))
    rows = {name: rng.uniform(0, 0.1, (12, *x)).astype(FLOAT32) for name, x in shapes.items()}
    old = rng.uniform(0, 0.1, (8, *shape)).astype(FLOAT32)

    def run(call, states, tokens, starts, sequences, ends):
        """`starts` lists each sequence's block, and `ends` has the block of each kept token."""
        feeds = {name: x[tokens] for name, x in rows.items()} | {"states": states.copy()}
        feeds |= {"sequences": np.array(sequences), "kept": np.array(list(ends))}
        for name, blocks in [("offsets", starts), ("kept_offsets", list(ends.values()))]:
            feeds[name] = np.array(blocks) * old[0].nbytes
        return {"y": call(feeds)["y"], "states": feeds["states"]}

    # Of the single tokens, one is saved, one starts from zeros, one is left out, one is not kept.
    starts, sequences = [1, -1, 0, 2], [2, *[0] * 6, 3, 0, 1, 2, 3]
    step = old, slice(12), starts, sequences, {0: 3, 5: 4, 6: 5, 7: 6, 9: 7, 10: -1}
    got = run(model.run, *step)
    assert_close(got, run(partial(interpret, graph), *step), 1e-5)
    result, states = got.values()
    np.testing.assert_array_equal(states[:3], old[:3])
    for token, state in zip([0, 5, 6, 7, 9], states[3:], strict=True):
        reading = np.einsum("hd,hdf->hf", rows["q"][token].repeat(2, 0), state)
        np.testing.assert_allclose(result[token], reading, rtol=1e-4, atol=1e-9)
    # A token that comes alone gives the bits that it gives after others of its sequence.
    alone = run(model.run, states, [6], [4], [0], {0: 0})
    np.testing.assert_array_equal(alone["y"][0], result[6])
    np.testing.assert_array_equal(alone["states"][0], states[5])
    for call, tokens in product([model.run, partial(interpret, graph)], [[0], [0, 1]]):
        for start, sequence, end in [(8, 0, 1), (0, 1, 1), (0, 0, 8)]:
            with pytest.raises(KernweaveError, match="out of range"):
                run(call, old, tokens, [start], [sequence] * len(tokens), {0: end})
    # A state that starts from zeros is one outer product.
    change = rows["v"][9] * rows["rate"][9, :, None]
    want = rows["k"][9].repeat(2, 0)[..., None] * change[:, None]
    np.testing.assert_allclose(states[7], want, rtol=1e-5)
