"""Where a DynamicDispatch graph's constants come from."""

import json
import os

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

import kernweave
from kernweave import KernweaveError
from tests.helpers.checks import assert_close, assert_identical, only
from tests.helpers.dispatch_files import BF16, SAMPLE, Graph, evaluate, every_op, needs_sample
from tests.helpers.nets import Net


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    (tmp_path / "model").mkdir()
    monkeypatch.chdir(tmp_path / "model")


def layer(dtype=None):
    g = Graph(dtype=dtype)
    g.dense(g.input(1, 3, 96), 96, result="y", label="out")
    return g


def with_files(g, name_of, shared=True):
    """As the vendor writes constants that are not packed."""
    blob = b""
    for name, x in g.state.items():
        record = g.tensors[name]
        data = x.T.astype(ml_dtypes.bfloat16 if record["dtype"] == BF16 else np.float32).tobytes()
        record.update(file_name=name_of(name), file_size=len(data))
        blob = blob + data if shared else data
        with open("meta.bin" if shared else f"{name}.const", "wb") as file:
            file.write(blob)
    return g.save()


@pytest.mark.parametrize(
    "name", ["meta.bin", ".cache\\meta.bin", "C:\\Users\\someone\\meta.bin", "/build/meta.bin"]
)
def test_a_shared_file_is_found_beside_the_graph(name):
    g = layer("float")
    feeds = g.feeds()
    assert_close(kernweave.compile(with_files(g, lambda _: name)).run(feeds), evaluate(g, feeds))


def test_a_file_for_each_constant_has_to_have_its_length():
    g = layer(BF16)
    feeds, path = g.feeds(), with_files(g, lambda name: f"{name}.const", shared=False)
    assert_close(kernweave.compile(path).run(feeds), evaluate(g, feeds, declared=True), 1e-2)
    with open("c2.const", "ab") as file:
        file.write(b"\0\0")
    with pytest.raises(KernweaveError, match="'c2' is bytes 0 to 192 of c2.const, which has 194"):
        kernweave.compile(path)


def test_file_offset_counts_and_a_changed_file_is_not_served_from_the_cache():
    g = layer("float")
    feeds, path = g.feeds(), with_files(g, lambda _: "meta.bin")
    kernweave.compile(path)
    g.state["c2"] += 1
    assert_close(
        kernweave.compile(with_files(g, lambda _: "meta.bin")).run(feeds), evaluate(g, feeds)
    )
    g.tensors["c2"]["file_offset"], g.state["c2"] = 0, g.state["c1"][:, 0]
    assert_close(kernweave.compile(g.save()).run(feeds), evaluate(g, feeds))


@pytest.mark.parametrize("name", ["../meta.bin", "..\\meta.bin", "{outside}", "link.bin"])
def test_constants_outside_the_folder_are_not_read(name, tmp_path):
    outside = tmp_path / "meta.bin"
    path = with_files(layer("float"), lambda _: name.format(outside=outside))
    os.rename("meta.bin", outside)
    os.symlink(outside, "link.bin")
    with pytest.raises(KernweaveError, match="meta.json: the constant 'c1'.*outside the model's"):
        kernweave.compile(path)


@pytest.mark.parametrize("surplus", [0, 64])
def test_the_vendors_blobs_are_refused(surplus):
    g = layer()
    with_files(g, lambda _: "meta.bin")
    g.tensors["c1"]["file_size"] = 96 * 96 * 9 // 8 + surplus
    with pytest.raises(KernweaveError, match="'c1'.*vendor's opaque blob.*--random-weights"):
        kernweave.compile(g.save())


@needs_sample
def test_the_samples_own_weights_are_refused():
    with pytest.raises(KernweaveError, match="NhwcConv_1_weight_NHWC.*vendor's opaque blob"):
        kernweave.compile(SAMPLE)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32])
def test_a_checkpoint_by_file_folder_and_shards(dtype, tmp_path):
    g = layer()
    g.state = {name: x.astype(dtype) for name, x in g.state.items()}
    feeds = g.feeds()
    save_file(g.state, "model.safetensors")
    save_file({}, "model.fp16.safetensors")
    (shards := tmp_path / "pipeline" / "unet").mkdir(parents=True)
    for name, x in g.state.items():
        save_file({name: x}, shards / f"{name}.safetensors")
    index = {"weight_map": {name: f"{name}.safetensors" for name in g.state}}
    (shards / "model.safetensors.index.json").write_text(json.dumps(index))
    for weights in ("model.safetensors", ".", shards.parent):
        model = kernweave.compile(g.bytes(), weights=weights, precision="f32")
        assert_close(model.run(feeds), evaluate(g, feeds))


@pytest.mark.parametrize(
    "change, message",
    [
        (lambda state: state.pop("c2"), "w.safetensors has no 'c2'"),
        (lambda state: state.update(c1=state["c1"][:5]), r"\[5, 96\].*needs \[96, 96\]"),
        (lambda state: state.update(c1=state["c1"].astype(np.int8)), "'c1' is I8"),
        (lambda state: state["c1"].__setitem__((3, 3), np.inf), "'c1' is not finite"),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_refused(change, message):
    g = layer()
    change(g.state)
    save_file(g.state, "w.safetensors")
    with pytest.raises(KernweaveError, match=message):
        kernweave.compile(g.save(), weights="w.safetensors")


def test_a_file_that_is_no_checkpoint_is_refused():
    g = layer()
    save_file(g.state, "w.safetensors")
    os.truncate("w.safetensors", 1000)
    for weights in ("w.safetensors", "missing.safetensors", "..", g.save(), 7):
        with pytest.raises(KernweaveError, match="safetensors|weight_map|a path or a mapping"):
            kernweave.compile(g.bytes(), weights=weights)


def test_random_weights_repeat_and_keep_activations_in_range(cache_dir):
    g = every_op()
    feeds = g.feeds()
    first = kernweave.compile(g.bytes(), weights="random").run(feeds)
    assert_identical(kernweave.compile(g.bytes() + b"\n", weights="random").run(feeds), first)
    assert 0.3 < only(first).std() < 3


def test_other_formats_take_no_weights():
    net = Net()
    model = net.model(net.Relu(net.input([2])))
    for options in ({"weights": "random"}, {"parameters": {"head_size": 1}}):
        with pytest.raises(KernweaveError, match="holds its own weights"):
            kernweave.compile(model, **options)
