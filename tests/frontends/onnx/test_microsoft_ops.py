"""ONNX Runtime's own operators, against ONNX Runtime."""

import numpy as np
import pytest

import kernweave
from kernweave.ir.interpreter import interpret
from kernweave.support.errors import InputError, UnsupportedError
from tests.helpers.checks import assert_close, onnxruntime_of, optimised
from tests.helpers.nets import Net, graph_of

OWN = {"domain": "com.microsoft"}


def check(net, outputs, feeds, attentions=0, compiled=False):
    model = net.model(*([outputs] if isinstance(outputs, str) else outputs))
    want = onnxruntime_of(model)(feeds)
    assert_close(interpret(graph_of(model), feeds), want, 2e-5)
    assert sum(node.op == "attention" for node in optimised(model).nodes) == attentions
    if compiled:
        assert_close(kernweave.compile(model).run(feeds), want, 2e-5)


MASKS = {
    "none": None,
    "ends": (["n"], [5, 3]),
    "ends and starts": ([4], [5, 4, 0, 2]),
    "keys": (["n", "all"], [[1, 1, 0, 1, 1], [1, 1, 1, 0, 0]]),
    "pairs": (["n", "new", "all"], np.arange(30).reshape(2, 3, 5) % 4 < 3),
}


def with_mask(net, form):
    if MASKS[form] is None:
        return None, {}
    shape, values = MASKS[form]
    return net.input(shape, "int32", "mask"), {"mask": np.array(values, np.int32)}


@pytest.mark.parametrize("causal", [0, 1])
@pytest.mark.parametrize("form", MASKS)
def test_attention(form, causal):
    net, batch = Net(), 2 if form == "ends and starts" else "n"
    x, past = net.input([batch, "new", 6]), net.input([2, batch, 2, "old", 4])
    mask, given = with_mask(net, form)
    operands = (x, net.weight(6, 24), net.weight(24), mask, past)
    outputs = net.Attention(*operands, num_heads=2, unidirectional=causal, outputs=2, **OWN)
    feeds = net.feeds(n=2, new=3, old=2, all=5) | given
    check(net, outputs, feeds, 1)


def test_attention_with_a_bias_and_wider_values():
    net = Net()
    x, bias = net.input(["n", "t", 6]), net.input([1, 2, "t", "t"])
    operands = (x, net.weight(6, 28), net.weight(28), None, None, bias)
    y = net.Attention(*operands, num_heads=2, qkv_hidden_sizes=[8, 8, 12], scale=0.3, **OWN)
    check(net, y, net.feeds(n=2, t=5), 1)


@pytest.mark.parametrize("causal", [0, 1])
@pytest.mark.parametrize("form", ["none", "ends", "keys", "pairs"])
def test_multi_head_attention_with_a_past(form, causal):
    net = Net()
    q, k, v = (net.input(["n", "new", 8]) for _ in range(3))
    past = [net.input(["n", 2, "old", 4]) for _ in range(2)]
    mask, given = with_mask(net, form)
    operands = (q, k, v, net.weight(24), mask, net.input(["n", 1, "new", "all"]), *past)
    attributes = {"num_heads": 2, "unidirectional": causal, "mask_filter_value": -3.0}
    outputs = net.MultiHeadAttention(*operands, outputs=3, **attributes, **OWN)
    check(net, outputs, net.feeds(n=2, new=3, old=2, all=5) | given, 1)


@pytest.mark.parametrize("causal, queries", [(0, 3), (1, 1), (1, 5)])
@pytest.mark.parametrize("keys", [["n", "k", 8], ["n", 2, "k", 4]], ids=len)
def test_cross_attention(keys, causal, queries):
    net = Net()
    operands = (net.input(["n", "q", 8]), net.input(keys), net.input(keys), net.weight(24))
    y = net.MultiHeadAttention(*operands, num_heads=2, unidirectional=causal, **OWN)
    check(net, y, net.feeds(n=2, q=queries, k=5), 1)


def grouped(packed=False, extra=None, **attributes):
    net = Net()
    widths = [128] if packed else [64, 32, 32]
    operands = [net.input(["n", "new", width]) for width in widths] + [None, None] * packed
    operands += [net.input(["n", 2, "room", 16]) for _ in range(2)]
    operands += [net.input(["n"], "int32", "last"), net.input([], "int32", "total")]
    operands += [net.weight(12, 8), net.weight(12, 8)] if "do_rotary" in attributes else [None] * 2
    operands += [
        net.input(["n", "new"], "int64", "positions") if extra == "positions" else None,
        net.input([1, 4, "new", "all"]) if extra == "bias" else None,
        net.weight(4) if extra == "sinks" else None,
    ]
    heads = {"num_heads": 4, "kv_num_heads": 2}
    return net, net.GroupQueryAttention(*operands, outputs=3, **heads, **attributes, **OWN)


def step(net, new, room, lengths):
    feeds = net.feeds(n=len(lengths), new=new, room=room, all=max(lengths))
    if "positions" in feeds:
        feeds["positions"] = np.abs(feeds["positions"]) % 7
    return feeds | {"last": np.int32(lengths) - 1, "total": np.array(max(lengths), np.int32)}


STEPS = {
    "prompt": (5, 0, [5, 5]),
    "padded prompt": (5, 0, [5, 3]),
    "token": (1, 6, [7, 4]),
    "token in a roomy cache": (1, 9, [7, 4]),
    "later prompt": (3, 4, [7]),
}
VARIANTS = [
    {},
    {"packed": True, "do_rotary": 1, "local_window_size": 3},
    {"do_rotary": 1, "rotary_interleaved": 1, "softcap": 2.0, "scale": 0.4},
    {"do_rotary": 1, "extra": "positions"},
    {"extra": "bias", "smooth_softmax": 1},
    {"extra": "sinks", "softcap": 2.0},
]


@pytest.mark.parametrize("variant", VARIANTS, ids=lambda variant: " ".join(variant))
def test_group_query_attention(variant):
    net, outputs = grouped(**variant)
    model = net.model(*outputs)
    assert sum(node.op == "attention" for node in optimised(model).nodes) == 1
    graph, oracle = graph_of(model), onnxruntime_of(model)
    compiled = "packed" in variant and kernweave.compile(model)
    for name, (new, room, lengths) in STEPS.items():
        feeds = step(net, new, room, lengths)
        got, want = compiled.run(feeds) if compiled else interpret(graph, feeds), oracle(feeds)
        for sequence, length in enumerate(lengths):  # what follows is not specified
            for results in (got, want):
                y, keys, values = results.values()
                y[sequence, length:] = keys[sequence, :, length:] = values[sequence, :, length:] = 0
        assert_close(got, want, 2e-5, name)


@pytest.mark.parametrize("last", [-1, 7])
def test_a_length_that_the_cache_cannot_have_is_an_error(last):
    net, outputs = grouped()
    feeds = step(net, 1, 6, [7]) | {"last": np.int32([last])}
    with pytest.raises(InputError, match="GroupQueryAttention"):
        interpret(graph_of(net.model(*outputs)), feeds)


def test_a_quantised_cache_is_refused():
    net, outputs = grouped(k_quant_type="PER_TENSOR")
    with pytest.raises(UnsupportedError, match="k_quant_type"):
        graph_of(net.model(*outputs))


@pytest.mark.parametrize("positions", [[3], [[4, 0, 1], [2, 2, 5]]], ids=["first", "each"])
@pytest.mark.parametrize(
    "shape, attributes",
    [
        ([2, "t", 16], {}),
        ([2, 2, "t", 8], {"interleaved": 1}),
        ([2, "t", 24], {"num_heads": 2, "rotary_embedding_dim": 8}),
    ],
)
def test_rotary_embedding(shape, attributes, positions):
    net = Net()
    operands = (net.input(shape), positions, net.weight(7, 4), net.weight(7, 4))
    check(net, net.RotaryEmbedding(*operands, **attributes, **OWN), net.feeds(t=3))


def test_fused_layers():
    net = Net()
    x, skip, vector = net.input(["n", "t", 8]), net.input([1, "t", 8]), lambda: net.weight(8)
    outputs = []
    for op, count in ("SkipLayerNormalization", 3), ("SkipSimplifiedLayerNormalization", 2):
        y, _, _, summed = net.node(op, x, skip, *(vector() for _ in range(count)), outputs=4, **OWN)
        net.nodes[-1].output[1:3] = ["", ""]
        outputs += [y, summed, net.node(op, x, x, vector(), epsilon=0.1, **OWN)]
    outputs += [
        net.SimplifiedLayerNormalization(x, vector(), epsilon=0.1),
        net.Gelu(x, **OWN),
        net.BiasGelu(x, vector(), **OWN),
        net.FastGelu(x, **OWN),
        net.FastGelu(x, vector(), **OWN),
        net.QuickGelu(x, **OWN),
        net.FusedMatMul(x, x, transA=1, alpha=0.5, **OWN),
        net.FusedMatMul(x, x, transB=1, transBatchA=1, transBatchB=1, **OWN),
    ]
    check(net, outputs, net.feeds(n=2, t=3), compiled=True)


@pytest.mark.parametrize("full", [False, True])
def test_embed_layer_norm(full):
    net = Net()
    ids, segments, mask, positions = (net.input(["n", "t"], "int32") for _ in range(4))
    words, places, kinds = (net.weight(10, 8) for _ in range(3))
    operands = [ids, segments, words, places, kinds, net.weight(8), net.weight(8), mask, positions]
    operands = [
        x if full or x not in (segments, kinds, mask, positions) else None for x in operands
    ]
    feeds = {name: np.abs(x) for name, x in net.feeds(n=2, t=3).items()}
    feeds[mask] = np.int32([[1, 1, 1], [1, 0, 0]])
    check(net, net.EmbedLayerNormalization(*operands, outputs=3, **OWN), feeds)
