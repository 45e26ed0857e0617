"""Batch inference on a real Ray instance, which stays on loopback and reports nothing."""

import functools
import os
import signal
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import onnxruntime
import pytest

import kernweave
from tests.helpers import layers
from tests.helpers.nets import Net
from tests.helpers.processes import call_isolated
from tests.helpers.scripted_model import save_scripted_model

ROWS, WORKERS = 1200, 2
SAMPLING = {"temperature": 2.0, "max_tokens": 6}


def source(batch="b"):
    net = Net()
    rows = net.Gather(net.weight(50, 16), net.input([batch, "s"], "int64", "ids"))
    return net.model(net.ReduceMean(layers.dense(net, rows, 16, 8), [1], keepdims=0))


def ids_of(row):
    return (np.arange(3 + row % 4 if row >= ROWS // 2 else 5) * 7 + row) % 50


def scripted_decoder(folder):
    template = "{{ messages[-1].content }}{{ suffix }}"
    return kernweave.Decoder(save_scripted_model(Path(folder), ["abcd", "xx"], template), threads=3)


def generated_rows(folder):
    import ray

    from kernweave.ray import generate

    dataset = ray.data.from_items([{"row": n, "prompt": "ax"[n % 2]} for n in range(11)])
    options = {"workers": 1, "batch_size": 4, "seed": "row", **SAMPLING}
    return generate(dataset, scripted_decoder(f"{folder}/model"), **options).take_all()


def planned_pools(dataset):
    """The bounds of the pool that Ray plans for each way to size it."""
    from ray.data import ActorPoolStrategy

    from kernweave.ray import map_batches

    mapped = functools.partial(map_batches, dataset, kernweave.compile(source()))
    sizes = [{}, {"workers": 2}, {"concurrency": 3}, {"concurrency": (2, 4)}]
    sizes += [{"compute": ActorPoolStrategy(size=5)}, {"workers": 6, "concurrency": None}]
    sizes += [{"concurrency": 7, "max_restarts": 2, "num_cpus": 0.5}]
    pools = [mapped(**options)._logical_plan.dag for options in sizes]
    pools = [getattr(x, "compute", None) or x._compute for x in pools]
    return [[pool.min_size, min(pool.max_size, 99)] for pool in pools]


def inference_with_a_killed_worker(folder):
    import ray

    from kernweave import ray as batches

    class Watched(batches._Predictor):
        """Notes each load. The first worker to reach its fifth batch dies in the middle of it."""

        def __init__(self, *arguments):
            super().__init__(*arguments)
            self.batches = 0
            os.close(tempfile.mkstemp(prefix=f"load-{os.getpid()}-", dir=folder)[0])

        def __call__(self, batch):
            self.batches += 1
            if self.batches == 5 and not os.path.exists(f"{folder}/killed"):
                Path(folder, "killed").touch()
                os.kill(os.getpid(), signal.SIGKILL)
            return super().__call__(batch)

    batches._Predictor = Watched
    ray.init("local", num_cpus=WORKERS + 1, include_dashboard=False, object_store_memory=100 << 20)
    try:
        assert [node["NodeManagerAddress"] for node in ray.nodes()] == ["127.0.0.1"]
        items = [{"row": row, "ids": ids_of(row)} for row in range(ROWS)]
        dataset = ray.data.from_items(items, override_num_blocks=12)
        mapped = batches.map_batches(dataset, kernweave.compile(source()), workers=WORKERS)
        name = source().graph.output[0].name
        rows = [[int(x["row"]), np.asarray(x[name]).tolist()] for x in mapped.take_all()]
        return rows, planned_pools(dataset), generated_rows(folder)
    finally:
        ray.shutdown()


@pytest.fixture(scope="module")
def on_ray(tmp_path_factory):
    """What the one real instance found, and the folder in which its workers left notes."""
    pytest.importorskip("ray")
    tmp_path = tmp_path_factory.mktemp("ray")
    # Without this file, Ray asks the clouds' metadata servers where it is, even with reports off.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    with tempfile.TemporaryDirectory() as short:  # sockets' paths have a low limit
        environment = os.environ | {
            "HOME": str(tmp_path),
            "RAY_TMPDIR": short,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # loopback, on any system
            "RAY_DATA_DISABLE_PROGRESS_BARS": "1",
        }
        found = call_isolated(inference_with_a_killed_worker, str(tmp_path), env=environment)
    return *found, tmp_path


def test_ray_honours_each_way_to_size_the_pool(on_ray):
    _, pools, _, _ = on_ray
    assert pools == [[1, 99], [2, 2], [3, 3], [2, 4], [5, 5], [6, 6], [7, 7]]


def test_no_row_is_lost_with_a_worker(on_ray):
    found, _, _, tmp_path = on_ray
    assert (tmp_path / "killed").exists()
    assert sorted(row for row, _ in found) == list(range(ROWS))
    oracle = onnxruntime.InferenceSession(source().SerializeToString())
    for row, values in found:
        (expected,) = oracle.run(None, {"ids": ids_of(row)[None]})
        np.testing.assert_allclose(values, expected[0], atol=1e-5)
    loaders = [path.name.split("-")[1] for path in tmp_path.glob("load-*")]
    assert WORKERS <= len(loaders) == len(set(loaders)) <= WORKERS + 2


@pytest.fixture(scope="module")
def decoder(tmp_path_factory):
    return scripted_decoder(tmp_path_factory.mktemp("scripted"))


def test_each_generated_row_is_the_reply_that_its_prompt_gets_alone(on_ray, decoder):
    _, _, rows, _ = on_ray
    assert sorted(x["row"] for x in rows) == list(range(11))
    assert len({x["generated_text"] for x in rows}) > 2
    for row in rows:
        reply = decoder.generate(row["prompt"], seed=row["row"], **SAMPLING)
        expected = [reply.read(), reply.tokens, reply.report["stop_reason"]]
        assert [row[x] for x in ("generated_text", "generated_tokens", "stop_reason")] == expected


@pytest.fixture
def batches(monkeypatch):
    """The module, with no cluster behind it."""
    batches = pytest.importorskip("kernweave.ray")
    for name in ("get", "put"):
        monkeypatch.setattr(batches.ray, name, lambda stored: stored)
    return batches


@pytest.fixture
def predictor(batches):
    return lambda model: batches._Predictor(batches._sent(model), 1)


def test_a_worker_takes_each_form_of_prompt_and_shows_a_bad_row(batches, decoder):
    decoder.generate("a").read()  # so that the tokenizer and the pools exist
    worker = batches._Generator(batches._sent(decoder), 1, ["prompt"], {"max_tokens": 2})
    assert worker._decoder._engine.model.threads == 1
    for prompt in ("a", [{"role": "user", "content": "a"}], decoder.encode("a")):
        batch = worker(batches.pyarrow.table({"prompt": [prompt]}))
        assert batch["generated_text"].to_pylist() == ["bc"]
    with pytest.raises(kernweave.KernweaveError, match="^the row with id=8, prompt=None: "):
        worker(batches.pyarrow.table({"id": [7, 8], "prompt": ["a", None]}))
    with pytest.raises(kernweave.KernweaveError, match="'generated_text' would be overwritten"):
        worker(batch)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"top_p": 2}, "top_p must be"),
        ({"logit_bias": {999: 1}}, "999"),
        ({"sufix": "a"}, "'sufix' is neither an option nor a variable"),
        ({"column": "text"}, "'text' is not among the columns"),
        ({"seed": "id"}, "'id' is not among the columns"),
        ({"ray_options": {"max_calls": 1}}, "max_calls="),
    ],
)
def test_the_options_of_generation_are_checked_before_any_row(batches, decoder, options, message):
    dataset = mock.Mock(**{"columns.return_value": ["prompt"]})
    with pytest.raises(kernweave.KernweaveError, match=message):
        batches.generate(dataset, decoder, **options)


def test_a_model_fixed_to_one_row_takes_them_one_by_one(predictor):
    ids = np.arange(12).reshape(4, 3)
    ((name, expected),) = kernweave.compile(source())(ids=ids).items()
    found = predictor(kernweave.compile(source(1)))({"ids": ids})
    np.testing.assert_allclose(found[name], expected, atol=1e-6)


def test_columns_and_models_that_do_not_fit(predictor):
    from kernweave.ray import map_batches

    with pytest.raises(kernweave.KernweaveError, match=r"'ids' is not among the columns \['x'\]"):
        predictor(kernweave.compile(source()))({"x": np.zeros(3)})
    with pytest.raises(kernweave.KernweaveError, match=r"'ids' has the shape \[4, 's'\]"):
        map_batches(None, kernweave.compile(source(4)))
    net = Net()
    total = kernweave.compile(net.model(net.ReduceSum(net.input(["b"]))))
    with pytest.raises(kernweave.KernweaveError, match="one row for each of 3"):
        predictor(total)({"x0": np.zeros(3, np.float32)})


@pytest.mark.parametrize(
    "options",
    [
        {"workers": 2, "concurrency": 2},
        {"workers": 2, "compute": "actors"},
        {"concurrency": 2, "compute": "actors"},
        {"batch_format": "pandas"},
        {"max_calls": 1},
        {"worker": 2},
        {"max_restarts": "many"},
        {"fn_args": [1]},
        {"fn_kwargs": {"scale": 1}},
        {"fn_constructor_args": [1]},
        {"fn_constructor_kwargs": {"scale": 1}},
    ],
    ids=",".join,
)
def test_options_that_cannot_be_honoured_are_refused_by_name(options, batches):
    with pytest.raises(kernweave.KernweaveError, match=".*".join(f"{x}=" for x in options)):
        batches.map_batches(mock.Mock(), kernweave.compile(source()), **options)
