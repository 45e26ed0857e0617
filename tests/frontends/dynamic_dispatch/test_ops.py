"""DynamicDispatch graphs against NumPy, in both modes."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import kernweave
from kernweave.frontends.dynamic_dispatch.shapes import RULES
from kernweave.support.difference import relative_error
from tests.helpers.checks import assert_close, assert_identical, only
from tests.helpers.dispatch_files import BF16, BFP16, Graph, evaluate, every_op, rounded

OUT = {"result": "y", "label": "out"}


def compiled(g, precision="f32", target="cpu", **parameters):
    options = {"precision": precision, "target": target, "parameters": parameters}
    return kernweave.compile(g.bytes(), threads=2, weights=g.state, **options)


def test_every_op_in_float32(width):
    g = every_op()
    assert {op["type"].removesuffix("_noqdq") for op in g.ops} == set(RULES) and len(RULES) == 15
    feeds = g.feeds()
    assert_close(compiled(g, target=width).run(feeds), evaluate(g, feeds))


def test_every_op_rounds_to_its_declared_type(width):
    g = every_op()
    feeds = g.feeds()
    found = only(compiled(g, None, width).run(feeds))
    declared, exact = only(evaluate(g, feeds, declared=True)), only(evaluate(g, feeds))
    assert relative_error(found, declared) < relative_error(declared, exact) / 5 < 0.02
    np.testing.assert_array_equal(found, rounded(found, BF16))


@pytest.mark.parametrize(
    "name, rule", [("even", np.rint), ("trunc", np.trunc), ("floor", np.floor)]
)
def test_the_cast_pads_with_zeros_and_rounds_as_told(name, rule):
    g = Graph()
    g.op("BF16_to_BFP16", [g.input(2, 5, 29)], [2, 8, 29], BFP16, **OUT)
    feeds = g.feeds()
    assert_identical(compiled(g, None, rounding=name).run(feeds), evaluate(g, feeds, True, rule))


def test_what_is_not_finite_passes_through_a_block(width):
    g = Graph()
    g.op("BF16_to_BFP16", [x := g.input(1, 1, 16)], None, BFP16, **OUT)
    row = [np.inf, 1, 2**-6, 2**-8, np.nan, -np.inf, 0, -0.5, 3e38, 1, 0, 0, 0, 0, 0, -1e38]
    values = np.array([[row]], ml_dtypes.bfloat16)
    finite = np.isfinite(values)
    expected = np.where(finite, rounded(np.where(finite, values, 0), BFP16), values)
    np.testing.assert_array_equal(only(compiled(g, None, width).run({x: values})), expected)


@pytest.mark.slow
@settings(max_examples=8)
@given(st.integers(1, 19), st.integers(0, 21), st.integers(1, 2), st.booleans())
def test_padded_keys_are_left_out_of_attention(real, spare, batch, through_a_norm):
    g = Graph(seed=real)
    text = g.op("BF16_to_BFP16", [g.input(batch, real, 24)], [batch, real + spare, 24], BFP16)
    text = g.norm("LayerNorm", text) if through_a_norm else text
    g.attention(g.input(batch, 3, 16), text, 64, **OUT)
    feeds = g.feeds()
    assert_close(compiled(g).run(feeds), evaluate(g, feeds))
    found, expected = compiled(g, None).run(feeds), evaluate(g, feeds, declared=True)
    assert relative_error(only(found), only(expected)) < 2e-3


def test_a_padded_result_is_whole_where_the_caller_sees_it():
    g = Graph()
    g.dense(g.op("BF16_to_BFP16", [g.input(1, 3, 16)], [1, 8, 16], BFP16), 8, **OUT)
    feeds = g.feeds()
    assert_close(compiled(g).run(feeds), evaluate(g, feeds))


@pytest.mark.parametrize("high, out", [(7, 4), (9, 3), (2, 1), (5, 5)])
def test_the_stride_follows_from_the_shapes(high, out):
    g = Graph()
    g.conv(g.input(2, high, high, 5), [2, out, out, 3], **OUT)
    feeds = g.feeds()
    assert_close(compiled(g).run(feeds), evaluate(g, feeds))
    assert_close(compiled(g, None).run(feeds), evaluate(g, feeds, declared=True), 1e-2)


def test_overrides_reach_the_ops_that_they_name():
    g = every_op()
    feeds = g.feeds()
    (attention,) = (op["name"] for op in g.ops if op["type"] == "MHA_noqdq")
    parameters = {"head_size": 32, f"{attention}.scale": 0.3, "MHA*.causal": True, "keys": "4"}
    model = compiled(g, **parameters, **{"LayerNorm.epsilon": 0.5})
    attrs = {"head_size": 32, "scale": 0.3, "causal": 1, "keys": 4}
    expected = evaluate(g, feeds, MHA=attrs, LayerNorm={"epsilon": 0.5})
    assert_close(model.run(feeds), expected)
    assert relative_error(only(expected), only(evaluate(g, feeds))) > 0.05


def test_an_activation_with_no_silu_after_it_needs_a_decision():
    g = Graph()
    g.norm("GroupNorm", g.input(1, 2, 3, 32), activation=1, **OUT)
    with pytest.raises(kernweave.KernweaveError, match="GroupNorm_0.*activation=1 is ambiguous"):
        compiled(g)
    feeds = g.feeds()
    plain = only(evaluate(g, feeds))
    assert_close(compiled(g, activation=0).run(feeds), {"y": plain})
    assert_close(compiled(g, activation=1).run(feeds), {"y": plain / (1 + np.exp(-plain))})


def test_a_group_norm_keeps_its_accuracy_far_from_zero():
    g = Graph()
    g.norm("GroupNorm", x := g.input(1, 48, 48, 40), groups=4, **OUT)
    feeds = {x: g.feeds()[x] + 300}
    assert_close(compiled(g).run(feeds), evaluate(g, feeds), 1e-4)


@pytest.mark.parametrize(
    "parameters, message",
    [
        ({"headsize": 32}, "'headsize' is not a parameter"),
        ({"head_size": 0}, "head_size must be a whole number of 1 or more"),
        ({"head_size": 48}, "128 channels are not heads of 48"),
        ({"scale": "nan"}, "scale must be a finite number"),
        ({"GELU.epsilon": 1}, "no op takes the parameter 'GELU.epsilon'"),
        ({"rounding": "up"}, "one of trunc, floor, even, bump"),
        ({"keys": 6}, "it has 5 keys, not 6"),
        ({"IConv.padding": 0}, "no stride that gives"),
        ({"subgraph": "a"}, "one unnamed graph; not 'a'"),
    ],
)
def test_a_wrong_parameter_is_refused(parameters, message):
    with pytest.raises(kernweave.KernweaveError, match=message):
        compiled(every_op(), **parameters)


def test_all_that_cannot_run_is_listed_at_once():
    g = Graph()
    x = g.op("Softmax", [g.op("Mish", [g.input(1, 8)])])
    g.op("GELU", [x], **OUT)
    g.ops[-1]["type"] = "GELU"  # the quantised kernel
    with pytest.raises(kernweave.KernweaveError, match="(?s)Mish_noqdq.*Softmax_noqdq.*GELU: "):
        compiled(g)
    g = Graph()
    g.op("GELU", [g.norm("GroupNorm", g.input(1, 4, 32), channels_last=0)], alpha=2, **OUT)
    with pytest.raises(kernweave.KernweaveError, match="(?s)channels first.*attribute 'alpha'"):
        compiled(g)


def test_bfp16_weights_stay_nine_bits_when_projections_merge(tmp_path):
    g = Graph()
    x = g.input(1, 4, 512)
    g.attention(x, x, 512, **OUT)
    compiled(g, None).save(tmp_path / "m.kw")
    assert 9 / 8 < (tmp_path / "m.kw").stat().st_size / (3 * 512 * 512) < 1.3
