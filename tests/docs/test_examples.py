"""Runs the Python examples of every page, as a reader who pastes them in order would.

A page's blocks share one namespace, in a temporary folder. Every page may assume a small
`model.onnx`, and its inputs `ids` and `mask`. A page that assumes more has a fixture in `SET_UPS`,
which writes the other files and returns the other variables. No block can opt out, so write a
sketch that is not meant to run in a `text` block.
"""

import json
import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest
from huggingface_hub import hf_hub_download
from safetensors.numpy import save_file

import kernweave
from tests import ROOT
from tests.docs.pages import PAGES, python_blocks, read
from tests.helpers import descriptions, dispatch_files
from tests.helpers.nets import Net
from tests.helpers.scripted_model import save_scripted_model

# A page's fixture, and whether the page is slow because it needs a download or a large import.
SET_UPS = {
    "README.md": ("minilm", True),
    "docs/akg.md": ("akg_kernel", False),
    "docs/classical.md": ("common", True),
    "docs/cuda.md": ("gpu_and_pytorch", True),
    "docs/dispatch.md": ("dynamic_dispatch_graph", False),
    "docs/generation.md": ("smollm", True),
    "docs/limits.md": ("bad_upload", False),
    "docs/production.md": ("deployment", True),
    "docs/pytorch.md": ("pytorch", True),
    "docs/tuning.md": ("tuning_table", False),
    "docs/tutorial.md": ("minilm", True),
}


def text_classifier():
    net = Net()
    ids = net.input(["batch", "length"], "int64", "input_ids")
    mask = net.input(["batch", "length"], "int64", "attention_mask")
    words = net.Gather(net.weight(100, 32), ids)
    present = net.Unsqueeze(net.cast(mask, "float32"), [2])
    logits = net.MatMul(net.Mul(words, present), net.weight(32, 16), name="/classifier/MatMul")
    return net.model(logits)


@pytest.fixture
def common(tmp_path, monkeypatch):
    """Enters the page's folder, and gives what every page may assume."""
    monkeypatch.chdir(tmp_path)
    onnx.save(text_classifier(), "model.onnx")
    return {"ids": np.arange(16).reshape(2, 8), "mask": np.ones((2, 8), np.int64)}


def download_or_skip(repository, *files):
    try:
        for file in files:
            hf_hub_download(repository, file)
    except Exception as error:  # The client's errors share no base class with its transport's.
        pytest.skip(f"the hub is out of reach: {error}")


@pytest.fixture
def minilm():
    download_or_skip("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx", "tokenizer.json")


@pytest.fixture
def smollm():
    download_or_skip("HuggingFaceTB/SmolLM2-135M-Instruct", "config.json", "model.safetensors")


@pytest.fixture
def akg_kernel(common):
    kernel = descriptions.Builder()
    weight, step = kernel.input("weight", [4, 8]), kernel.input("step", [4, 8])
    kernel.store(weight, kernel.op("Sub", weight, step))
    Path("kernel.info").write_text(json.dumps(kernel.finish()))


@pytest.fixture
def dynamic_dispatch_graph(common):
    graph = dispatch_files.Graph()
    graph.dense(graph.input(1, 16, 32), 16, result="y", label="out")
    graph.save("meta.json")
    (folder := Path("sdxl-turbo/unet")).mkdir(parents=True)
    save_file(graph.state, folder / "model.safetensors")


@pytest.fixture
def tuning_table(common):
    Path("tuned.json").write_text("{}")


@pytest.fixture
def bad_upload(common):
    Path("upload.onnx").write_text("<!DOCTYPE html><html>Sign in</html>")


@pytest.fixture
def gpu_and_pytorch(request):
    pytest.importorskip("torch")  # First, because its import needs the real driver's module.
    request.getfixturevalue("gpu")


@pytest.fixture
def pytorch():
    """An example must not pass by falling back to PyTorch."""
    pytest.importorskip("torch").compiler.reset()
    from kernweave.torch_backend import FallbackWarning

    with warnings.catch_warnings():
        warnings.simplefilter("error", FallbackWarning)
        yield


class LocalDataset:
    """Stands in for a Ray data set of one batch, and maps it in this process."""

    def __init__(self, batch):
        self.batch = batch

    def columns(self, fetch_if_missing):
        return None

    def map_batches(self, worker, fn_constructor_args, **options):
        return LocalDataset(worker(*fn_constructor_args)(self.batch))


@pytest.fixture
def deployment(common, monkeypatch):
    """An artifact, and requests for it. No cluster starts here; test_ray.py has a real one."""
    ray = pytest.importorskip("ray")
    monkeypatch.setattr(ray, "init", lambda *_, **__: pytest.fail("the example started Ray"))
    monkeypatch.setattr(ray, "put", lambda value: value)
    monkeypatch.setattr(ray, "get", lambda value: value)
    kernweave.compile("model.onnx").save("model.kw")
    feeds = {"input_ids": common["ids"], "attention_mask": common["mask"]}
    save_scripted_model(Path("path/to/model"), ["?!"], None)
    questions = LocalDataset(pytest.importorskip("pyarrow").table({"question": ["Why?"]}))
    return {"requests": [feeds] * 8, "dataset": LocalDataset(feeds), "questions": questions}


def run_examples(text, path, variables):
    namespace = {"__name__": "example", **variables}
    for block in python_blocks(text):
        exec(compile(block, path, "exec"), namespace)


def pages_with_examples():
    for page in PAGES:
        set_up, is_slow = SET_UPS.get(page, (None, False))
        if python_blocks(read(page)):
            yield pytest.param(page, set_up, id=page, marks=[pytest.mark.slow] if is_slow else [])


@pytest.mark.parametrize(("page", "set_up"), list(pages_with_examples()))
def test_the_examples_run(page, set_up, common, request):
    own = request.getfixturevalue(set_up) if set_up else None
    run_examples(read(page), ROOT / page, common | (own or {}))


def test_every_set_up_serves_a_page_with_examples():
    assert [page for page in SET_UPS if not python_blocks(read(page))] == []


def test_a_broken_example_fails_at_its_own_line():
    text = "```python\nx = 1\n```\n\n- In a list:\n\n  ```py\n  x += y\n  x / 0\n  ```\n"
    with pytest.raises(ZeroDivisionError) as caught:
        run_examples(text, "page.md", {"y": 2})
    last = caught.traceback[-1]
    assert (last.lineno + 1, last.locals["x"]) == (9, 3)
