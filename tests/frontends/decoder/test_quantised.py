"""Quantised checkpoints, against the floats that their tensors stand for."""

import json
from functools import partial

import numpy as np
import pytest
from safetensors.numpy import save_file

import kernweave
from kernweave.frontends.checkpoint import Checkpoint
from kernweave.frontends.decoder.options import Options
from kernweave.frontends.decoder.quantised import read_quantisation
from kernweave.frontends.decoder.weights import StoredWeights
from kernweave.ir.builder import Builder
from kernweave.ir.graph import FLOAT32
from kernweave.ir.interpreter import interpret, static_part, static_value
from kernweave.machine.target import resolve_target
from kernweave.passes.pipeline import optimise
from kernweave.plan.program import plan_program
from kernweave.support.errors import ModelError, UnsupportedError
from kernweave.support.json_fields import Field
from tests.helpers import quantised_checkpoints as makers

SHAPE, TARGET = (72, 320), resolve_target("x86-64-v3")


def gptq(**options):
    config = {"quant_method": "gptq", "bits": 4, "group_size": 32} | options
    return config, partial(makers.gptq, **options)


def compressed(format, make, **weights):
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    config = {"quant_method": "compressed-tensors", "format": format, "config_groups": groups}
    return config | {"ignore": ["lm_head", "re:.*gate$"], "sparsity_config": {}}, make


def integers(format, **weights):
    make = partial(makers.compressed_integers, packed=format == "pack-quantized", **weights)
    return compressed(format, make, **{"num_bits": 4, "group_size": -1} | weights)


def floats(tile, **weights):
    make = partial(makers.fp8, tile=tile, scale_name="weight_scale")
    return compressed("float-quantized", make, type="float", **weights)


FP8 = {"quant_method": "fp8"}
FORMATS = {
    "gptq": gptq(),
    "gptq-2-bits": gptq(bits=2, sym=False, group_size=16),
    "gptq-3-bits-act-order": gptq(bits=3, sym=False, desc_act=True),
    "gptq-short-last-group": gptq(group_size=128, desc_act=True),
    "gptq-v2-whole-rows": gptq(bits=8, sym=False, group_size=-1, checkpoint_format="gptq_v2"),
    "gptq-dynamic": (
        gptq()[0] | {"dynamic": {"+:.*up": {"bits": 8, "group_size": 64}, "-:.*gate": {}}},
        partial(makers.gptq, bits=8, group_size=64),
    ),
    "awq": ({"quant_method": "awq", "version": "GEMM", "group_size": 32}, makers.awq),
    "packed": integers("pack-quantized", group_size=64),
    "packed-zeros": integers("pack-quantized", group_size=32, symmetric=False, actorder="group"),
    "packed-6-bits": integers("pack-quantized", num_bits=6, symmetric=False),
    "bytes": integers("int-quantized", num_bits=8),
    "bytes-4-bits-zeros": integers("int-quantized", group_size=32, symmetric=False),
    "floats-by-row": floats((1, None), strategy="channel"),
    "floats-by-tile": floats((32, 64), strategy="block", block_structure=[32, 64]),
    "fp8-tiles": (FP8 | {"weight_block_size": [128, 128]}, makers.fp8),
    "fp8-by-row": (FP8, partial(makers.fp8, tile=(1, None))),
    "fp8-whole": (FP8, partial(makers.fp8, tile=(None, None), scale_name="weight_scale")),
}


def save(tensors, folder):
    save_file(
        {name: np.asarray(x, order="C") for name, x in tensors.items()},
        folder / "model.safetensors",
    )


def opened(folder, config, tensors):
    save(tensors, folder)
    root, b = Field({"quantization_config": config}, "config.json", ModelError), Builder()
    return b, StoredWeights(b, Checkpoint(folder), read_quantisation(Options(root, root, {})))


def within(module, tensors):
    return {f"{module}.{name}": x for name, x in tensors.items()}


def stored_bytes(graph):
    return sum(x.size for x in plan_program(graph, TARGET).weights)


def check_product(b, matrices, want, rng):
    """Checks a product with [..., depth, columns], and that its weights are not widened."""
    *experts, depth, columns = want.shape
    feeds = {"x": rng.normal(size=(5, 2, depth)).astype("f4")}
    x = b.input("x", FLOAT32, (5, 2, depth))
    if experts:
        feeds["scores"] = rng.normal(size=(5, *experts)).astype("f4")
        picks = b.emit("top_k", b.input("scores", FLOAT32, (5, *experts)), count=2)
        graph = b.graph({"y": b.emit("routed_matmul", x, matrices, picks), "picks": picks})
    else:
        graph = b.graph({"y": b.emit("matmul", x, matrices)})
    got = interpret(graph := optimise(graph, TARGET), feeds)
    exact = (feeds["x"][..., None, :] @ (want[got["picks"]] if experts else want))[..., 0, :]
    assert np.linalg.norm(got["y"] - exact) < 0.02 * np.linalg.norm(exact)
    assert stored_bytes(graph) < 1.7 * want.size


@pytest.mark.parametrize("format", FORMATS)
def test_a_matrix_is_read_as_stored(format, tmp_path, rng):
    config, make = FORMATS[format]
    tensors, want = make(rng, SHAPE)
    ignored = rng.normal(size=(3, 8)).astype("f2")
    b, weights = opened(tmp_path, config, within("model.up", tensors) | {"gate.weight": ignored})
    assert "up.weight" in weights and "down.weight" not in weights
    node = weights("up.weight", SHAPE)
    np.testing.assert_array_equal(static_value(weights("gate.weight", (3, 8))), ignored)
    assert not weights.unused
    np.testing.assert_allclose(static_value(node), want, rtol=0, atol=1e-7)
    np.testing.assert_allclose(static_part(node, 0, 35, 61), want[35:61], rtol=0, atol=1e-7)
    check_product(b, b.swap_last(node), want.T, rng)


@pytest.mark.parametrize(
    "format", ["gptq-short-last-group", "awq", "bytes", "fp8-tiles", "fp8-whole"]
)
def test_experts_that_are_stored_one_by_one(format, tmp_path, rng):
    config, make = FORMATS[format]
    made = [make(rng, SHAPE) for _ in range(3)]
    tensors = {k: x for n in range(3) for k, x in within(f"experts.{n}.up", made[n][0]).items()}
    b, weights = opened(tmp_path, config, tensors)
    node, want = weights("experts.*.up.weight", (3, *SHAPE)), np.stack([x for _, x in made])
    np.testing.assert_allclose(static_part(node, 1, 5, 40), want[:, 5:40], rtol=0, atol=1e-7)
    check_product(b, b.swap_last(node), want.swapaxes(1, 2), rng)


def test_a_matrix_that_was_left_out_widens_no_other(tmp_path, rng):
    tensors = within("0", makers.fp8(rng, SHAPE)[0]) | {"1.weight": np.ones(SHAPE, "f2")}
    b, weights = opened(tmp_path, FP8, tensors)
    x = b.input("x", FLOAT32, (5, SHAPE[1]))
    products = {n: b.emit("matmul", x, b.swap_last(weights(f"{n}.weight", SHAPE))) for n in "01"}
    graph = b.graph({n: b.reshape(y, (5, 2, 36)) for n, y in products.items()})
    assert stored_bytes(optimise(graph, TARGET)) < 4 * np.prod(SHAPE)  # Widened, they take 8.
    with pytest.raises(UnsupportedError, match="not all stored in one format"):
        weights("*.weight", (2, *SHAPE))


def test_stacked_experts_in_fp8(tmp_path, rng):
    made = [makers.fp8(rng, (144, 320)) for _ in range(3)]
    codes, scales = map(np.stack, zip(*(x.values() for x, _ in made), strict=True))
    b, weights = opened(tmp_path, FP8, {"both": codes, "both_scale_inv": scales})
    up = b.narrow(weights("both", (3, 144, 320)), 1, 72, 72)
    check_product(b, b.swap_last(up), np.stack([x[72:].T for _, x in made]), rng)


def test_experts_in_mxfp4(tmp_path, rng):
    blocks, scales, want = makers.mxfp4(rng, (3, 96, 80))
    tensors = {"both_blocks": blocks, "both_scales": scales}
    b, weights = opened(tmp_path, {"quant_method": "mxfp4"}, tensors)
    node = weights("both", want.shape)
    np.testing.assert_array_equal(static_value(node), want)
    check_product(b, b.narrow(node, 2, 1, 40, 2), want[..., 1::2], rng)


def test_a_quantised_model_gives_the_logits_of_its_floats(tmp_path, rng):
    quantisation, make = gptq(sym=False, desc_act=True)
    config = {"model_type": "mixtral", "vocab_size": 64, "hidden_size": 64, "num_hidden_layers": 1}
    config |= {"num_attention_heads": 2, "num_key_value_heads": 1, "intermediate_size": 96}
    config |= {"num_local_experts": 2, "num_experts_per_tok": 2, "tie_word_embeddings": True}
    shapes = {f"self_attn.{x}_proj": (32 if x in "kv" else 64, 64) for x in "qkvo"}
    for expert in ("block_sparse_moe.experts.0", "block_sparse_moe.experts.1"):
        shapes |= within(expert, {"w1": (96, 64), "w3": (96, 64), "w2": (64, 96)})
    norms = ["norm", "layers.0.input_layernorm", "layers.0.post_attention_layernorm"]
    plain = {f"{name}.weight": np.ones(64, "f4") for name in norms}
    for name, rows in (("embed_tokens", 64), ("layers.0.block_sparse_moe.gate", 2)):
        plain[f"{name}.weight"] = rng.normal(0, 0.2, (rows, 64)).astype("f4")
    quantised, logits = dict(plain), []
    for name, shape in shapes.items():
        tensors, plain[f"layers.0.{name}.weight"] = make(rng, shape)
        quantised |= within(f"layers.0.{name}", tensors)
    for tensors, extra in ((plain, {}), (quantised, {"quantization_config": quantisation})):
        save(tensors, tmp_path)
        (tmp_path / "config.json").write_text(json.dumps(config | extra))
        logits.append(kernweave.Decoder(tmp_path).start().feed(range(20), logits=20))
    assert 0 < np.linalg.norm(logits[1] - logits[0]) < 0.05 * np.linalg.norm(logits[0])


def with_nan(x):
    x = x.copy()
    x.flat[-1] = np.nan
    return x


@pytest.mark.parametrize(
    ("format", "name", "change", "message"),
    [
        ("gptq", "qweight", lambda x: x[1:], r"qweight' has the shape \[39, 72\]"),
        ("gptq", "qzeros", None, "'up.qzeros', which it lacks"),
        ("gptq", "qzeros", lambda x: x.astype("i8"), "qzeros' is I64, and it has to be I32"),
        ("gptq", "scales", with_nan, "scales' is damaged"),
        ("gptq", "g_idx", lambda x: x + 1, "does not form groups of 32"),
        ("gptq-short-last-group", "g_idx", None, "'up.g_idx', which it lacks"),
        ("awq", "scales", lambda x: x.T, r"scales' has the shape \[72, 10\]"),
        ("packed", "weight_shape", lambda x: x - 1, r"weight_shape' is \[71, 319\]"),
        ("packed", "weight_scale", lambda x: x[:, 1:], "weight_scale' has the shape"),
        ("packed-zeros", "weight_zero_point", None, "zero_point', which it lacks"),
        ("packed-zeros", "weight_g_idx", None, "g_idx', which it lacks"),
        ("bytes", "weight_scale", None, "weight_scale', which it lacks"),
        ("bytes", "weight", lambda x: x.astype("f4"), "weight' is F32, and it has to be I8"),
        ("bytes-4-bits-zeros", "weight", lambda x: 2 * x, "does not fit in 4 bits"),
        ("fp8-tiles", "weight_scale_inv", None, "scale_inv', which it lacks"),
        ("fp8-tiles", "weight_scale_inv", lambda x: x[:, 1:], "scale_inv' has the shape"),
        ("fp8-tiles", "weight_scale_inv", with_nan, "scale_inv' is damaged"),
        ("fp8-tiles", "weight", lambda x: x.view("i1"), "is I8, and it has to be F8_E4M3"),
    ],
)
def test_damaged_tensors_are_refused(format, name, change, message, tmp_path, rng):
    config, make = FORMATS[format]
    tensors = make(rng, SHAPE)[0]
    old = tensors.pop(name)
    tensors |= {name: change(old)} if change else {}
    with pytest.raises(kernweave.KernweaveError, match=message):
        static_value(opened(tmp_path, config, within("up", tensors))[1]("up.weight", SHAPE))


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"quant_method": "bitsandbytes"}, "'bitsandbytes' is not supported; Kernweave takes awq"),
        ({"load_in_4bit": True}, "'bitsandbytes' is not supported"),
        ({"bits": 4}, "it names no quant_method"),
        (gptq(bits=5)[0], "5 bits are not supported"),
        (gptq(checkpoint_format="marlin")[0], "'marlin' is not supported"),
        (gptq(rotation="hadamard")[0], "rotation: 'hadamard' is not supported"),
        (gptq(group_size=8)[0], "in groups of 8, and both have to be multiples of 16"),
        ({"quant_method": "awq", "version": "gemv"}, "'gemv' is not supported"),
        (FP8 | {"expert_dtype": "fp4"}, "'fp4' is not supported"),
        (integers("nvfp4-pack-quantized")[0], "'nvfp4-pack-quantized' is not supported"),
        (floats(None, strategy="tensor_group")[0], "'tensor_group' is not supported"),
        (FORMATS["packed"][0] | {"transform_config": {"a": 1}}, "transform_config: this option"),
        (FORMATS["packed"][0] | {"kv_cache_scheme": {"num_bits": 8}}, "kv_cache_scheme: this"),
        (FORMATS["packed"][0] | {"sparsity_config": {"format": "bitmask"}}, "'bitmask' is not"),
    ],
)
def test_other_methods_and_options_are_refused_by_name(config, message, tmp_path, rng):
    tensors = within("up", makers.gptq(rng, SHAPE, group_size=8)[0])
    with pytest.raises(UnsupportedError, match=message):
        opened(tmp_path, config, tensors)[1]("up.weight", SHAPE)
