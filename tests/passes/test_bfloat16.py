"""Where the processor multiplies bfloat16, `precision="bf16"` rounds both operands and uses it."""

import re

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import kernweave
from kernweave.backend.codegen import assembly
from kernweave.machine import target as targets
from kernweave.machine.target import TARGETS
from kernweave.plan.program import plan_program
from kernweave.support.difference import relative_error
from tests.conftest import RUNNABLE
from tests.helpers import layers
from tests.helpers.checks import (
    THREAD_COUNTS,
    assert_identical,
    compile_afresh,
    only,
    optimised,
    products_in,
    stored_bytes,
)
from tests.helpers.narrow_cases import Cases, convolved, wide
from tests.helpers.nets import Net
from tests.helpers.skips import unsuitable
from tests.helpers.stand_ins import pretend_micro_kernels

WITH, WITHOUT = "x86-64-v4+vnni+bf16", "x86-64-v4+vnni"
needs_the_instruction = pytest.mark.skipif(
    WITH not in RUNNABLE, reason=unsuitable("needs AVX512-BF16")
)
BY_WIDTH = {TARGETS[name].lanes: name for name in RUNNABLE}


@pytest.fixture(params=[*BY_WIDTH.values(), pytest.param(WITH, marks=needs_the_instruction)])
def pairing(request, monkeypatch):
    """A target that multiplies pairs: the stand-in at each vector width, and the instruction."""
    pretend_micro_kernels(monkeypatch, ["vdpbf16ps"])
    return request.param


@pytest.fixture
def any_pairing(monkeypatch):
    pretend_micro_kernels(monkeypatch, ["vdpbf16ps"])
    return RUNNABLE[0]


def rounded(x):
    return wide(x.astype("bfloat16"))


def left_types(model, keep_float=None, target=WITH):
    graph = optimised(model, target, "bf16", keep_float)
    multiplying = [*products_in(graph), *(x for x in graph.nodes if x.op == "attention")]
    return [node.inputs[0].dtype.name for node in multiplying]


def expect_product(c, y, apply, x, w, within=2e-6):
    c.expect(y, apply(rounded(x), rounded(w)), within=within * apply(abs(wide(x)), abs(wide(w))))


def test_matmuls_multiply_the_rounded_operands(pairing):
    c = Cases()
    for rows, depth, columns in [((1,), 301, 70), ((2, 19), 2300, 37), ((5,), 2, 801)]:
        x, w = c.normal(*rows, depth), c.normal(depth, columns)
        x *= np.exp2(c.rng.integers(-60, 60, (*rows, 1))).astype(np.float32)
        expect_product(
            c, c.MatMul(c.fed(x, ["n", depth] if depth == 2 else None), w), np.matmul, x, w
        )
    x, w = c.normal(3, 33, 7), c.normal(3, 33, 20)
    turned = c.Transpose(c.fed(x), perm=[0, 2, 1])
    expect_product(c, c.MatMul(turned, w), np.matmul, x.swapaxes(1, 2), w)
    c.check(pairing, "bf16")


@pytest.mark.parametrize(
    ("image", "filters", "attributes"),
    [
        ((2, 20, 9, 7), (50, 20, 3, 3), {"pads": [1, 1, 1, 1]}),
        ((1, 3, 11, 13), (17, 3, 5, 3), {"pads": [2, 0, 1, 2], "strides": [2, 1]}),
        ((1, 10, 8, 9), (18, 5, 2, 3), {"pads": [1, 2, 0, 2], "dilations": [1, 2], "group": 2}),
        ((3, 7, 15), (19, 7, 4), {"strides": [3]}),
        ((2, 33, 5, 4), (21, 33, 1, 1), {"strides": [2, 2]}),
    ],
)
def test_convolutions_multiply_the_rounded_operands(any_pairing, image, filters, attributes):
    c = Cases()
    x, w = c.normal(*image), c.normal(*filters)
    y = c.Conv(c.fed(x), w, **attributes)
    expect_product(c, y, lambda x, w: convolved(x, w, **attributes), x, w)
    assert left_types(c.whole) == ["bfloat16"]
    c.check(any_pairing, "bf16")


def test_a_winograd_convolution_rounds_no_more_than_its_operands(any_pairing):
    c = Cases()
    x, w = c.normal(1, 192, 28, 28), c.normal(192, 192, 3, 3)
    x[0, 5, 9, 9] = np.inf
    model = c.model(c.Conv(c.fed(x), w, pads=[1] * 4))
    assert "to_tiles" in {node.op for node in optimised(model, WITH, "bf16").nodes}
    got = only(compile_afresh(model, any_pairing, "bf16").run(c.given))
    with np.errstate(invalid="ignore"):
        want = convolved(rounded(x), rounded(w), [1] * 4)
    finite = np.isfinite(want)
    np.testing.assert_array_equal(got[~finite], want[~finite])
    assert relative_error(got[finite], want[finite]) < 5e-4  # one more rounding would add 1.7e-3


def test_infinities_and_nans_stay_in_their_rows(any_pairing):
    c = Cases()
    x, w = c.normal(6, 33), c.normal(33, 40)
    x[1, 32], x[3, 0], x[4, 7] = np.inf, -np.inf, np.nan
    x.view(np.uint32)[5, 2] = 0x7FFFFFFF  # a NaN that careless rounding carries into the sign
    got = only(compile_afresh(c.model(c.MatMul(c.fed(x), w)), any_pairing, "bf16").run(c.given))
    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(got, rounded(x) @ rounded(w), atol=1e-4)
    assert np.isinf(got[[1, 3]]).all() and np.isnan(got[4:]).all()


def test_a_very_deep_sum_stays_accurate(any_pairing):
    c, depth = Cases(), 300_000
    x, w = np.full((2, depth), 1.1015625, np.float32), np.full((depth, 2), 1.3046875, np.float32)
    expect_product(c, c.MatMul(c.fed(x), w), np.matmul, x, w, within=1e-4)
    c.check(any_pairing, "bf16")


def attention(depth, features, scale, masked):
    net = Net()
    q, k = net.input([2, "q", depth]), net.input([2, "k", depth])
    v = net.input([2, "k", features])
    scores = net.Mul(net.MatMul(q, net.Transpose(k, perm=[0, 2, 1])), np.float32(scale))
    scores = net.Add(scores, net.input(["q", "k"])) if masked else scores
    return net.model(net.MatMul(net.Softmax(scores), v))


def check_attention(model, scale, q, k, v, *masks):
    """Rounding a weight to bfloat16 changes it by at most one part in 256."""
    got = only(model.run({f"x{n}": x for n, x in enumerate((q, k, v, *masks))}))
    with np.errstate(invalid="ignore"):
        scores = rounded(q) @ rounded(k).swapaxes(1, 2) * np.float32(scale) + sum(masks)
        weights = np.exp(scores - scores.max(-1, keepdims=True))
        weights /= weights.sum(-1, keepdims=True)
        want, bound = weights @ rounded(v), (2**-8 + 1e-4) * (weights @ abs(rounded(v)))
        np.testing.assert_array_equal(np.where(abs(got - want) <= bound, want, got), want)


@pytest.mark.parametrize(
    ("depth", "features", "scale", "masked"),
    [(64, 64, 0.125, False), (38, 21, 0.2, True), (2, 1, -0.7, False)],
)
def test_attention_for_any_lengths(pairing, rng, depth, features, scale, masked):
    source = attention(depth, features, scale, masked)
    assert left_types(source) == ["bfloat16"]
    model = compile_afresh(source, pairing, "bf16")

    @settings(max_examples=25)
    @given(st.integers(1, 70), st.integers(1, 300))
    def check(queries, keys):
        shapes = (queries, depth), (keys, depth), (keys, features)
        operands = [rng.standard_normal((2, *shape), np.float32) for shape in shapes]
        mask = np.triu(np.full((queries, keys), -np.inf, np.float32), 1 + keys // 2)
        check_attention(model, scale, *operands, *[mask] * masked)

    check()


def test_attention_with_special_values_and_very_many_keys(any_pairing, rng):
    model = compile_afresh(attention(8, 3, 0.3, True), any_pairing, "bf16")
    for keys in (1, 7, 20_001):
        q, k, v = (rng.standard_normal((2, *x), np.float32) for x in [(4, 8), (keys, 8), (keys, 3)])
        mask = np.zeros((4, keys), np.float32)
        v[0, -1, 1], q[1, 2, 5], mask[1] = np.inf, np.nan, -np.inf  # the last key has no partner
        mask.view(np.uint32)[3, 0] = 0x7FFFFFFF
        check_attention(model, 0.3, q, k, v, mask)


def encoder():
    net = Net()
    return net, net.model(layers.encoder(net, layers=1, heads=3, depth=16))


def test_results_do_not_depend_on_the_threads(any_pairing, tmp_path):
    net, source = encoder()
    model, feeds = compile_afresh(source, any_pairing, "bf16"), net.feeds(b=2, s=150)
    model.save(tmp_path / "m.kw")
    for threads in THREAD_COUNTS:
        assert_identical(kernweave.load(tmp_path / "m.kw", threads).run(feeds), model.run(feeds))


def test_what_stays_in_float32():
    net = Net()
    x, image = net.input([4, 32]), net.input([1, 1, 40])
    huge = np.full((32, 32), np.finfo(np.float32).max)
    codes = net.DequantizeLinear(np.ones((32, 400), np.int8), np.float32(0.5))
    outputs = [net.MatMul(x, w) for w in (net.input([32, 32]), net.weight(32, 4), huge)]
    outputs += [net.MatMul(net.Relu(x), codes), net.Conv(image, net.weight(32, 1, 9))]
    for y in outputs:
        assert left_types(net.model(y)) == ["float32"]
    assert left_types(attention(7, 8, 0.5, False)) == ["float32"]
    assert set(left_types(encoder()[1], target=WITHOUT)) == {"float32"}
    assert {x.inputs[0].dtype.name for x in products_in(optimised(encoder()[1], WITH))} == {
        "float32"
    }


def test_attention_can_be_kept_in_float_on_any_target():
    source = attention(8, 8, 0.5, False)
    for number, node in enumerate(source.graph.node):
        node.name = f"attend/{number}"
    for target in (WITH, WITHOUT):
        assert left_types(source, ["attend/*"], target) == ["float32"]


@pytest.mark.parametrize("stored", ["bfloat16", "float16"])
def test_weights_that_are_stored_in_16_bits_pair_up_too(any_pairing, stored):
    c = Cases()
    x, w = c.normal(5, 128), c.normal(128, 128, dtype=stored)
    y = c.MatMul(c.fed(x), c.Cast(w, to=onnx.TensorProto.FLOAT))
    expect_product(c, y, np.matmul, x, w.astype(np.float32))
    c.check(any_pairing, "bf16")
    assert stored_bytes(c.whole, "bf16") == w.nbytes


def test_the_instruction_is_used_and_only_its_users_need_it():
    def planned(precision):
        return plan_program(optimised(encoder()[1], WITH, precision), TARGETS[WITH])

    narrow = planned("bf16")
    for step in (x for x in narrow.steps if x.kernel.kind in ("matmul", "attention")):
        assert re.search("vdpbf16ps", assembly([step.kernel.function], narrow.target))
    assert "avx512bf16" in narrow.target.features
    assert planned(None).target.features == TARGETS["x86-64-v4"].features
    assert planned("int8").target.features == TARGETS[WITHOUT].features


@pytest.mark.parametrize(("is_intel", "chosen"), [(False, WITH), (True, WITHOUT)])
def test_the_default_target_has_the_instruction_only_where_it_is_fast(
    monkeypatch, is_intel, chosen
):
    monkeypatch.setattr(targets, "host_architecture", lambda: "x86_64")
    monkeypatch.setattr(targets, "host_features", lambda: TARGETS[WITH].features)
    monkeypatch.setattr(targets, "_is_intel", lambda: is_intel)
    assert targets.resolve_target("cpu").name == chosen


@needs_the_instruction
def test_a_load_takes_the_build_that_is_faster_here(monkeypatch, cli):
    net = Net()
    onnx.save(net.model(layers.dense(net, net.input([4, 32]), 32, 32)), "m.onnx")
    cli(f"compile m.onnx -o m.kw --precision bf16 --target {WITHOUT},{WITH}")
    for is_intel, chosen in [(False, WITH), (True, WITHOUT)]:
        monkeypatch.setattr(targets, "_is_intel", lambda is_intel=is_intel: is_intel)
        assert kernweave.load("m.kw").target == chosen
    monkeypatch.setattr(targets, "_is_intel", lambda: False)
    monkeypatch.setattr(targets, "host_features", lambda: TARGETS[WITHOUT].features)
    assert kernweave.load("m.kw").target == WITHOUT


@needs_the_instruction
def test_verify_lists_attention_among_the_layers(cli):
    onnx.save(attention(8, 8, 0.5, False), "m.onnx")
    shapes = "--shape q=5 --shape k=9"
    (layer,) = cli(f"verify m.onnx --precision bf16 --target {WITH} {shapes} --json")["layers"]
    assert layer["kind"] == "attention" and 1e-4 < layer["error"] < 2e-2
