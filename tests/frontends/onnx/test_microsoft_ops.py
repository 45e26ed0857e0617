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
    "ends and starts": (["ends"], [5, 4, 0, 2]),
    "ends of an open count": (["ends"], [5, 3]),
    "ends and offsets": (["ends"], [5, 3, 0, 3, 6, 0, 5, 10]),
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
    net = Net()
    x, past = net.input(["n", "new", 6]), net.input([2, "n", 2, "old", 4])
    mask, given = with_mask(net, form)
    operands = (x, net.weight(6, 24), net.weight(24), mask, past)
    outputs = net.Attention(*operands, num_heads=2, unidirectional=causal, outputs=2, **OWN)
    feeds = net.feeds(n=2, new=3, old=2, all=5, ends=0) | given
    check(net, outputs, feeds, 1)


def test_a_mask_of_one_flag_hides_nothing():
    net = Net()
    x, mask = net.input(["n", "t", 6]), net.input(["n", "t"], "int32")
    model = net.model(net.Attention(x, net.weight(6, 24), net.weight(24), mask, num_heads=2, **OWN))
    feeds = net.feeds(n=2, t=3) | {mask: np.int32([[1]])}
    assert_close(kernweave.compile(model).run(feeds), onnxruntime_of(model)(feeds), 2e-5)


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


@pytest.mark.parametrize("beams", [0, 2])
@pytest.mark.parametrize("op", ["MultiHeadAttention", "DecoderMaskedMultiHeadAttention"])
def test_a_buffer_that_past_and_present_share(op, beams):
    net = Net()
    q, k, v = (net.input(["n", 1, 8]) for _ in range(3))
    past = [*(net.input(["n", 2, "room", 4]) for _ in range(2)), net.input([1], "int32", "filled")]
    sources = net.input(["groups", 2, "room"], "int32", "sources") if beams else None
    bias, mask = net.weight(24), net.input(["n", "all"], "int32", "mask")
    if op == "MultiHeadAttention":
        operands, attributes = (bias, mask, None, *past, sources), {}
    else:
        operands = (mask, None, *past, np.int32([beams or 1]), sources, bias)
        attributes = {"past_present_share_buffer": 1}
    outputs = net.node(op, q, k, v, *operands, outputs=3, num_heads=2, **attributes, **OWN)
    model = net.model(*outputs)
    compiled, oracle = kernweave.compile(model), onnxruntime_of(model)
    for filled in (3, 6):
        feeds = net.feeds(n=4, groups=2, room=7, all=filled + 1) | {"filled": np.int32([filled])}
        feeds |= {name: feeds[name] % 2 for name in ("mask", "sources") if name in feeds}
        feeds["mask"][:, 0] = 1
        assert_close(compiled.run(feeds), oracle(feeds), 2e-5)
    with pytest.raises(InputError, match="must fit in the past's buffer"):
        compiled.run(feeds | {"filled": np.int32([7]), "mask": np.ones((4, 8), np.int32)})


def test_forms_of_attention_that_only_a_gpu_has_in_onnxruntime():
    """Each is compared with the same layer in operators that its CPU kernels do take."""
    ours, theirs = Net(), Net()
    w, bias = (ours.rng.standard_normal(shape).astype("f4") for shape in ((6, 48), (48,)))
    mask = np.tril(np.ones((2, 1, 9, 9), np.int32))
    x, past = ours.input([2, 3, 6]), ours.input([2, 2, 2, 9, 8])
    forms = {"do_rotary": 1, "rotary_embedding_dim": 4, "past_present_share_buffer": 1}
    operands = (x, w, bias, mask, past, None, np.int32([4]))
    model = ours.model(*ours.Attention(*operands, num_heads=2, outputs=2, **forms, **OWN))

    x, old = theirs.input([2, 3, 6]), [theirs.input([2, 2, 4, 8]) for _ in range(2)]
    q, k, v = theirs.Split(theirs.Add(theirs.MatMul(x, w), bias), axis=2, num_outputs=3, outputs=3)
    angles = np.float32(np.arange(9)[:, None] * [1, 0.01])
    tables, how = ([4], np.cos(angles), np.sin(angles)), {"num_heads": 2, **OWN}
    q, k = (theirs.RotaryEmbedding(y, *tables, rotary_embedding_dim=4, **how) for y in (q, k))
    operands = (q, k, v, None, None, None, *old)
    plain = theirs.model(*theirs.MultiHeadAttention(*operands, unidirectional=1, outputs=3, **how))

    feeds = ours.feeds()
    old_keys, old_values = feeds[past][:, :, :, :4].copy()
    y, *rows = onnxruntime_of(plain)({x: feeds[x], old[0]: old_keys, old[1]: old_values}).values()
    present = np.concatenate([np.stack(rows), feeds[past][:, :, :, 7:]], 3)
    got = interpret(graph_of(model), feeds)
    assert_close(got, dict(zip(got, (y, present), strict=True)), 2e-5)


@pytest.mark.parametrize("count", [2, 3])
def test_packed_operands(count):
    packed, apart = Net(), Net()
    operands = [packed.input(shape) for shape in ([2, 3, 8], [2, 3, 2, count, 4])[count - 2 :]]
    model = packed.model(packed.MultiHeadAttention(*operands, num_heads=2, **OWN))
    names = [apart.input([2, 3, 8]) for _ in range(3)]
    plain = apart.model(apart.MultiHeadAttention(*names, num_heads=2, **OWN))
    *first, last = (feeds := packed.feeds()).values()
    arrays = [*first, *(last[:, :, :, n].reshape(2, 3, 8) for n in range(count))]
    want = onnxruntime_of(plain)(dict(zip(names, arrays, strict=True)))
    assert_close(interpret(graph_of(model), feeds), want)


def test_the_scores_of_cross_attention():
    net = Net()
    q, k, v = net.input([2, 1, 8]), net.input([2, 2, 5, 4]), net.input([2, 2, 5, 4])
    mask = np.int32([[1, 1, 1, 1, 0], [1] * 5])
    outputs = net.DecoderMaskedMultiHeadAttention(
        q, k, v, mask, num_heads=2, output_qk=1, mask_filter_value=-3.0, outputs=4, **OWN
    )
    net.nodes[-1].output[1:3] = ["", ""]
    model, feeds = net.model(outputs[0], outputs[3]), net.feeds()
    model.graph.output[1].type.tensor_type.elem_type = 1
    assert_close(interpret(graph_of(model), feeds), onnxruntime_of(model)(feeds))


def test_rarer_forms_of_quantised_operators():
    net = Net()

    def codes(*shape, dtype="uint8"):
        return net.rng.integers(0, 100, shape).astype(dtype)

    def coding(*shape, dtype="uint8"):
        return np.float32(net.rng.uniform(0.05, 0.1, shape)), codes(*shape, dtype=dtype)

    x, ids = net.input([3, 4], "uint8"), net.input([2], "int32")
    right = (codes(5, 3, dtype="int8"), *coding(5, dtype="int8"))
    blocks = {"K": 32, "N": 3, "block_size": 16}
    groups = np.int32(net.rng.permutation(32) // 16)
    outputs = [
        net.QLinearWhere(codes(4) < 50, x, *coding(), codes(3, 1), *coding(), *coding(), **OWN),
        net.QGemm(
            x, *coding(), *right, codes(5, dtype="int32"), transA=1, transB=1, alpha=0.5, **OWN
        ),
        net.MatMulNBits(
            net.input([2, 32]), codes(3, 2, 8), net.weight(6), None, groups, **blocks, **OWN
        ),
    ]
    for bits in (2, 4, 8):
        for zero in (None, codes(6, -(-3 * bits // 8))):
            table = (codes(6, 6 * bits) * 2, ids, net.weight(6, 3), zero)
            outputs.append(net.GatherBlockQuantized(*table, bits=bits, block_size=16, **OWN))
    check(net, outputs, net.feeds() | {ids: np.int32([5, 1])})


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
    {"causal": 0},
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
