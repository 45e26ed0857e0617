"""How `int4` and `int8` round: searched scales, shared bits, balanced channels, error feedback."""

import json
from unittest.mock import Mock

import numpy as np
import pytest
from safetensors.numpy import save_file
from threadpoolctl import threadpool_info, threadpool_limits
from tokenizers import Tokenizer, models, pre_tokenizers

import kernweave
from kernweave.driver.cache import options_key
from kernweave.driver.options import CompileOptions
from kernweave.driver.pipeline import Build, plan_graph
from kernweave.frontends.decoder.file import DecoderFile
from kernweave.frontends.decoder.locating import locate_config
from kernweave.ir.builder import Builder
from kernweave.ir.formats.blocks import BlockFormat, Blocks, block_weights
from kernweave.ir.graph import FLOAT32, INT64
from kernweave.ir.interpreter import interpret, static_value
from kernweave.machine.target import resolve_target
from kernweave.passes.pipeline import optimise
from kernweave.passes.precision import block_packing, calibration, weight_rows
from kernweave.passes.precision.bit_budget import mean_bits, shared_out
from kernweave.passes.precision.request import Precision
from kernweave.passes.precision.scale_search import Grid, rounded
from kernweave.plan.sharing import WeightStore
from kernweave.support.difference import relative_error
from kernweave.support.errors import InputError, KernweaveError, UnsupportedError
from kernweave.workload.samples import with_samples
from tests.helpers.checks import assert_close, compile_afresh, only, optimised, stored_bytes
from tests.helpers.nets import Net, graph_of

TARGET = resolve_target("x86-64-v3")


def narrowed(graph, name, samples=None):
    return optimise(graph, TARGET, with_samples(Precision(name), samples, list))


def widths_in(graph):
    return [
        x.attrs["layout"].bits for x in graph.nodes if x.op in ("block_product", "block_lookup")
    ]


@pytest.mark.parametrize("grid", [Grid(4, 32, 8), Grid(4, 32, 127), Grid(6, 32, 127)])
def test_searched_scales_beat_those_from_each_block_s_peak(grid, rng):
    values, half = rng.standard_normal((250, 300), np.float32), 2 ** (grid.bits - 1)
    codes, steps, scale = rounded(values, grid)
    assert -half <= codes.min() and codes.max() < half and np.abs(steps).max() <= grid.most_step
    blocks = np.pad(values, [(0, 6), (0, 0)]).reshape(8, 32, -1)
    peaks = np.take_along_axis(blocks, np.abs(blocks).argmax(1)[:, None], 1)
    step = np.rint(peaks / -half / scale) * scale
    plain = np.clip(np.rint(blocks / step), -half, half - 1) * step
    found = codes * np.repeat(steps * scale, 32, 0)[:250]
    assert np.square(found - values).sum() < 0.96 * np.square(plain - blocks).sum()


def test_bits_go_where_they_remove_the_most_harm_and_stay_in_the_budget(rng):
    b = Builder()
    tensors = [b.input(f"w{n}", FLOAT32, (int(rng.integers(50, 100)),)) for n in range(60)]
    density = dict(zip(tensors, np.exp(rng.normal(0, 1.5, 60)), strict=True))
    harm, total = {x: density[x] * x.size for x in tensors}, sum(x.size for x in tensors)
    for mean in (4, 4.35, 5.25):
        bits = shared_out(harm, dict.fromkeys(tensors, (4, 5, 6)), mean)
        assert 0 <= mean * total - sum(bits[x] * x.size for x in tensors) < 100
        ordered = [bits[x] for x in sorted(tensors, key=density.get)]
        assert np.diff(ordered).min() >= -1 and (np.diff(ordered) < 0).sum() <= 1


def test_a_large_model_stays_below_five_bits():
    steps = 8 / 32
    assert all(mean_bits(n, True) + steps < 5 for n in (10**9, 10**10, 10**12))
    assert mean_bits(1000, False) + steps == 5 and mean_bits(1000, True) + steps == 5.5


def correlated(rng, rows, channels):
    """Activations that mostly lie in a few directions, of which some channels are large."""
    fixed = np.random.default_rng(channels)
    x = rng.standard_normal((rows, 6)) @ fixed.standard_normal((6, channels))
    x = (x + 0.2 * rng.standard_normal(x.shape)) * np.where(np.arange(channels) % 40, 1, 30)
    return x.astype(np.float32)


@pytest.mark.parametrize(("name", "gain"), [("int4", 4), ("int8", 1.5)])
@pytest.mark.parametrize("is_conv", [False, True])
def test_samples_lower_the_error_on_other_inputs(name, gain, is_conv, rng):
    net, channels = Net(), 160 if is_conv else 1100
    if is_conv:
        y = net.Conv(net.input(["n", channels, 10, 10]), net.weight(24, channels, 2, 2))
    else:
        y = net.MatMul(net.input(["n", 100, channels]), net.weight(channels, 24))

    def drawn(count):
        x = correlated(rng, 100 * count, channels).reshape(count, 100, channels)
        return {"x0": x.swapaxes(1, 2).reshape(count, -1, 10, 10).copy() if is_conv else x}

    graph, samples, feeds = graph_of(net.model(y)), drawn(12), drawn(1)
    samples["x0"][0, 0, 0] = np.nan
    want = only(interpret(graph, feeds))
    blind, guided = (
        relative_error(only(interpret(narrowed(graph, name, x), feeds)), want)
        for x in (None, samples)
    )
    assert guided < blind / gain


def test_the_rounding_does_not_depend_on_numpy_s_threads():
    net = Net()
    hidden = net.Tanh(net.MatMul(net.input(["n", 700]), net.weight(700, 900, scale=0.03)))
    graph, feeds = graph_of(net.model(net.MatMul(hidden, net.weight(900, 333)))), net.feeds(n=301)

    def weights(threads):
        with threadpool_limits(threads, "blas"):
            before, nodes = threadpool_info(), narrowed(graph, "int4", [feeds]).nodes
            found = [static_value(x.inputs[1]).tobytes() for x in nodes if x.op == "block_product"]
            assert len(found) == 2 and threadpool_info() == before
        return found

    assert weights(1) == weights(2)


def test_samples_are_in_the_cache_key_and_are_copied(rng):
    given = {"x": rng.standard_normal((3, 4))}

    def key(samples):
        return options_key(CompileOptions(precision=with_samples(Precision("int4"), samples, list)))

    first, kept = key(given), with_samples(Precision("int4"), given, list)
    assert first == key({"x": given["x"].copy()}) != key(None)
    given["x"][:] = 0
    assert key(given) != first and kept.samples.split([])[0]["x"].all()


def test_samples_that_cannot_be_used_are_refused():
    net = Net()
    y = net.MatMul(net.input(["n", 64]), net.weight(64, 64))
    model, good = net.model(y), net.feeds(n=2)
    with pytest.raises(UnsupportedError, match="int8 and int4, but the precision is f16"):
        kernweave.compile(model, precision="f16", samples=good)
    with pytest.raises(InputError, match=r"sample 2.*must have shape"):
        kernweave.compile(model, precision="int4", samples=[good, {"x0": good["x0"][:, :9]}])
    with pytest.raises(UnsupportedError, match="sizes from its data"):
        kernweave.compile(net.model(net.NonZero(y)), precision="int4", samples=good)


def test_rows_that_are_joined_or_cut_within_a_block(rng):
    net = Net()
    rows = net.Gather(net.weight(300, 45), net.input(["n"], "int64"))
    joined = net.Concat(net.input(["n", 13]), net.Tanh(rows), axis=1)
    model = net.model(net.MatMul(joined, net.weight(58, 40)), rows)
    feeds = {"x0": np.array([0, 299, -7]), "x1": rng.standard_normal((3, 13), np.float32)}
    want = interpret(optimised(model, "cpu", "int4"), feeds)
    assert_close(compile_afresh(model, "cpu", "int4").run(feeds), want, 1e-5)


def test_every_build_of_a_model_has_the_same_blocks():
    net = Net()
    x = net.input(["n", 128])
    graph = graph_of(net.model(*(net.Relu(net.MatMul(x, net.weight(128, 96))) for _ in range(2))))
    first, second = (
        [
            x.inputs[1].attrs["data"]
            for x in narrowed(graph, "int4").nodes
            if x.op == "block_product"
        ]
        for _ in range(2)
    )
    assert first == second and first[0] != first[1]


@pytest.mark.parametrize("precision", ["int8", "int4"])
def test_a_second_build_stores_no_rounded_weights_again(precision):
    net, store, sizes = Net(), WeightStore(), []
    y = net.Conv(net.input([1, 96, 5, 5]), net.weight(96, 96, 2, 2))
    graph = graph_of(net.model(y, net.Gather(net.weight(9000, 64), net.input([3], "int64"))))
    for _ in range(2):
        store.add(plan_graph(graph, Build(resolve_target("cpu"), Precision.of(precision))))
        sizes.append(store.size)
    assert sizes[0] == sizes[1]


def test_a_weight_that_only_loads_whole_is_not_loaded_for_each_part(rng, monkeypatch):
    monkeypatch.setattr(weight_rows, "_CHUNK_WEIGHTS", 1024)
    monkeypatch.setattr(block_packing, "_PIECE_WEIGHTS", 2048)
    b, load = Builder(), Mock(return_value=rng.standard_normal((512, 64), np.float32))
    table = b.weight(load, FLOAT32, (512, 64))
    rows = b.emit("gather", table, b.input("x", INT64, (50,)), axis=0)
    y = b.emit("matmul", rows, b.swap_last(table))
    graph, feeds = b.graph({"y": y}), {"x": np.arange(50) * 10}
    found = only(interpret(narrowed(graph, "int4", feeds), feeds))
    assert load.call_count == 3  # to plan, for the sample, and to round
    assert relative_error(found, only(interpret(graph, feeds))) < 0.2


def test_short_rows_are_not_padded_to_a_block():
    net = Net()
    model = net.model(net.Gather(net.weight(5000, 4), net.input(["n"], "int64")))
    assert stored_bytes(model, "int4") < stored_bytes(model) / 2


def test_experts_biases_are_not_rounded(rng):
    b = Builder()
    x, picks = b.input("x", FLOAT32, (3, 2, 64)), b.input("scores", FLOAT32, (3, 8))
    picks = b.emit("top_k", picks, count=2)
    weights = b.constant(rng.standard_normal((8, 64, 40), np.float32))
    biases = b.emit("gather", b.constant(rng.standard_normal((8, 40), np.float32)), picks, axis=0)
    graph = b.graph({"y": b.emit("routed_matmul", x, weights, picks), "biases": biases})
    feeds = {name: rng.standard_normal(x.shape, np.float32) for name, x in graph.inputs.items()}
    found, exact = (interpret(g, feeds) for g in (narrowed(graph, "int4"), graph))
    assert relative_error(found["biases"], exact["biases"]) == 0
    assert relative_error(found["y"], exact["y"]) > 0.01


def test_a_choice_s_int4_has_four_bits():
    net = Net()
    y = net.MatMul(net.input(["n", 128]), net.weight(128, 128), name="only")
    graph = optimise(graph_of(net.model(y)), TARGET, Precision.by_layer({"only": "int4"}))
    assert [x.inputs[0].dtype.name for x in graph.nodes if x.op == "widen"] == ["int4"]


@pytest.mark.parametrize(
    ("stored", "name", "expected"),
    [
        ([8, 8], "int4", [4, 5]),
        ([8, 3], "int4", [3, 8]),
        ([8, 8], "int8", [8, 8]),
        ([4], "f16", [4]),
    ],
)
def test_blocks_are_rounded_again_only_from_eight_bits(stored, name, expected, rng):
    b = Builder()
    x = b.input("x", FLOAT32, (2, 128))
    for bits in stored:
        blocks = Blocks(rng.integers(0, 2**bits, (128, 128), np.uint8), np.ones((128, 4), "f2"))
        format = BlockFormat("given", bits, 32, 2 ** (bits - 1))
        x = b.emit("matmul", x, b.swap_last(block_weights(b, format, (128, 128), blocks.rows)))
    assert sorted(widths_in(narrowed(b.graph({"y": x}), name))) == expected


@pytest.fixture
def folder(tmp_path):
    """A mixture of experts with a tied table, scaled logits, and norms that have outliers."""
    rng, width, inner = np.random.default_rng(0), 80, 64
    config = {"model_type": "granitemoe", "vocab_size": 200, "hidden_size": width}
    config |= {"num_hidden_layers": 1, "num_attention_heads": 4, "num_key_value_heads": 4}
    config |= {"intermediate_size": inner, "num_local_experts": 4, "num_experts_per_tok": 4}
    config |= {"tie_word_embeddings": True, "logits_scaling": 3.0, "attention_multiplier": 0.1}
    gain = np.where(np.arange(width) % 16, 0.2, 4).astype(np.float32)
    tensors = dict.fromkeys(["norm", "layers.0.input_layernorm"], gain)
    tensors["layers.0.post_attention_layernorm"] = gain
    shapes = {f"layers.0.self_attn.{x}_proj": (width, width) for x in "qkvo"}
    experts = {"router.layer": (4, width), "input_linear": (4, 2 * inner, width)}
    experts["output_linear"] = (4, width, inner)
    shapes |= {f"layers.0.block_sparse_moe.{name}": shape for name, shape in experts.items()}
    for name, shape in (shapes | {"embed_tokens": (200, width)}).items():
        tensors[name] = rng.standard_normal(shape, np.float32) / 9
    save_file({f"model.{k}.weight": x for k, x in tensors.items()}, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps(config))
    return tmp_path


def step_graph(folder):
    return DecoderFile(locate_config(folder)).convert(None).graph


def logits_of(graph, tokens):
    return interpret(graph, graph.first_step(graph, np.array(tokens)))["logits"]


@pytest.mark.parametrize(("name", "most", "gain"), [("int4", 0.15, 1.15), ("int8", 0.03, 1.15)])
def test_made_up_tokens_lower_a_language_model_s_error(name, most, gain, folder, monkeypatch):
    graph, tokens = step_graph(folder), range(199, 150, -1)
    want, small = logits_of(graph, tokens), narrowed(graph, name)
    error = relative_error(logits_of(small, tokens), want)
    monkeypatch.setattr(calibration, "_feeds", lambda *_: [])
    assert error < min(most, relative_error(logits_of(narrowed(graph, name), tokens), want) / gain)
    (lookup,) = (x for x in small.nodes if x.op == "block_lookup")
    products = [x for x in small.nodes if x.op == "block_product"]
    assert products[-1].inputs[1] is lookup.inputs[0]  # The tied table is stored once.
    assert sum(len(x.inputs) == 3 for x in products) == 3  # the experts


def test_a_decoder_takes_samples(folder, cli, cache_dir):
    tokenizer = Tokenizer(models.WordLevel({str(n): n for n in range(200)}, "0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "TokenizersBackend"}')
    samples, tokens = [np.arange(300) % 200], [9, 150, 33, 7]
    (folder / "text").write_text(" ".join(map(str, samples[0])))
    decoder = kernweave.Decoder(folder, precision="int4", samples=samples)
    found, graph = decoder.start().feed(tokens, logits=4), step_graph(folder)
    assert relative_error(found, logits_of(graph, tokens)) < 0.15
    assert relative_error(found, logits_of(narrowed(graph, "int4"), tokens)) > 0.005
    cli(f"generate {folder} --prompt 5 --max-tokens 1 --precision int4 --samples text")
    assert len([*cache_dir.glob("*.kw")]) == 1  # The text has the same tokens, and so the same key.
    for bad, message in [([], "list of texts"), ([[1], [200]], "sample 2.*200"), ([3], "sample 1")]:
        with pytest.raises(KernweaveError, match=message):
            kernweave.Decoder(folder, precision="int4", samples=bad)
    with pytest.raises(UnsupportedError, match="the precision is f32"):
        kernweave.Decoder(folder, samples=samples)
