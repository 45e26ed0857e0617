"""The thread pool, and what a call leaves behind in its process."""

import os
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import kernweave
from kernweave.ir.interpreter import interpret
from kernweave.support.errors import InputError
from tests.helpers import layers
from tests.helpers.checks import THREAD_COUNTS, assert_close, assert_identical, only
from tests.helpers.nets import Net, graph_of
from tests.helpers.processes import call_isolated, run_script
from tests.helpers.skips import unsuitable

linux_only = pytest.mark.skipif(
    sys.platform != "linux", reason=unsuitable("needs Linux's process controls")
)


def reductions(net):
    x = net.input(["b", "h", "w"])
    return [net.ReduceSum(x), net.ReduceMean(net.Exp(x), [0, 2]), net.Softmax(x, axis=1)]


# Each is large enough to be split many ways.
WORKLOADS = {
    "encoder": (lambda net: [layers.encoder(net, heads=4, depth=40)], {"b": 3, "s": 149}),
    "network": (lambda net: [layers.residual_network(net, 64)], {"b": 2, "h": 101, "w": 90}),
    "one row": (lambda net: [layers.dense(net, net.input([1, 1031]), 1031, 2053)], {}),
    "reductions": (reductions, {"b": 37, "h": 131, "w": 97}),
}


@pytest.mark.parametrize("name", WORKLOADS)
def test_results_are_identical_on_any_number_of_threads(name):
    net, (build, sizes) = Net(), WORKLOADS[name]
    source = net.model(*build(net))
    models = [kernweave.compile(source, threads=count) for count in THREAD_COUNTS]
    assert tuple(model.threads for model in models) == THREAD_COUNTS
    for feeds in (net.feeds(**dict.fromkeys(sizes, 2)), net.feeds(**sizes)):
        first = models[0].run(feeds)
        assert_close(first, interpret(graph_of(source), feeds), 5e-5)
        for model in models * 3:
            assert_identical(model.run(feeds), first, f"on {model.threads} threads")
    assert max(step.tasks for step in models[-1].profile(feeds)) >= 8


def looked_up_product(count=2):
    net = Net()
    rows = net.Gather(net.weight(50, 200), net.input(["n"], "int64"))
    return kernweave.compile(net.model(layers.dense(net, rows, 200, 300)), threads=count)


def test_many_callers_of_one_model_some_of_which_fail():
    model = looked_up_product(3)
    feeds = [{"x0": np.arange(37 * i) % 50} for i in range(1, 9)]
    expected = [model.run(feed) for feed in feeds]

    def call(number):
        if number % 5 == 0:
            with pytest.raises(InputError, match=f"index {number + 50} "):
                model(x0=[0] * 300 + [number + 50])
        assert_identical(model.run(feeds[number % 8]), expected[number % 8])

    with ThreadPoolExecutor(4) as callers:
        assert len(list(callers.map(call, range(400)))) == 400


def test_a_recurrence_is_right_while_its_workers_come_and_go():
    """Its tasks wait for each other, and callers that pause make the pool move the workers."""
    net = Net()
    weights = [net.weight(1, 4 * 512, depth) for depth in (8, 512)]
    source = net.model(net.LSTM(net.input(["s", 1, 8]), *weights, hidden_size=512))
    model, feeds = kernweave.compile(source, threads=6), net.feeds(s=12)
    expected = kernweave.compile(source, threads=1).run(feeds)
    assert [step.tasks for step in model.profile(feeds) if "recurrence" in step.name] == [6]

    def call(number):
        time.sleep(number % 3 / 1000)
        assert_identical(model.run(feeds), expected)

    with ThreadPoolExecutor(3) as callers:
        assert len(list(callers.map(call, range(120)))) == 120


def threads_started_and_cpu_asleep():
    models = [looked_up_product() for _ in range(3)]
    before = len(os.listdir("/proc/self/task"))
    for model in models * 20:
        model(x0=np.zeros(200, np.int64))
    time.sleep(0.1)
    start = time.process_time()
    time.sleep(0.5)
    return len(os.listdir("/proc/self/task")) - before, time.process_time() - start


@linux_only
def test_models_share_one_pool_that_sleeps_when_idle():
    quiet = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
    started, cpu_seconds = call_isolated(threads_started_and_cpu_asleep, env=quiet)
    assert started == 1 and cpu_seconds < 0.05


def exit_codes_of_forks():
    model, feeds, codes = looked_up_product(), {"x0": np.arange(400) % 50}, []
    expected = only(model.run(feeds))

    def is_right():
        return all((only(model.run(feeds)) == expected).all() for _ in range(20))

    with ThreadPoolExecutor(1) as background:
        for busy in (False, True, True, True):  # forking while a call holds the pool
            other = background.submit(is_right if busy else lambda: True)
            child = os.fork()
            if child == 0:
                signal.alarm(30)
                os._exit(not is_right())
            assert is_right() and other.result()
            codes.append(os.waitpid(child, 0)[1])
    return codes


@linux_only
def test_a_forked_child_and_its_parent_both_run():
    assert call_isolated(exit_codes_of_forks) == [0] * 4


@linux_only
def test_an_affinity_mask_of_one_cpu_means_one_thread(tmp_path):
    looked_up_product().save(tmp_path / "m.kw")
    script = (
        "import os, sys, kernweave; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))]);"
        "print(kernweave.load(sys.argv[1]).threads)"
    )
    assert run_script(script, tmp_path / "m.kw") == 1


@pytest.mark.parametrize("group", [1, 16])
def test_denormals_are_flushed_in_products_and_nowhere_else(group):
    """Flushing is what avoids the processor's slow path."""
    net, tiny = Net(), np.float32(1e-39)
    x = net.input([1, 16, 64, 64])
    y = net.Conv(x, np.full((16, 16 // group, 3, 3), tiny), group=group)
    scaled = net.Mul(net.input([1 << 18]), 2.0)
    model = kernweave.compile(net.model(y, scaled), threads=2)
    for _ in range(5):
        outputs = model(x0=np.ones((1, 16, 64, 64), "f"), x1=np.full(1 << 18, tiny))
        # Compared as bits, which no floating-point mode affects.
        assert not (outputs[y].view("u4") << 1).any()
        assert (outputs[scaled].view("u4") == 2 * tiny.view("u4")).all()
        assert (tiny * np.float32(2)).view("u4") == 2 * tiny.view("u4")
