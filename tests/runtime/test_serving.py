"""What a long-lived server relies on."""

import gc
import itertools
import os
import signal
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import kernweave
from benchmarks.soak import soak
from tests.helpers import layers
from tests.helpers.checks import assert_close, only, onnxruntime_of
from tests.helpers.nets import Net
from tests.helpers.processes import call_isolated
from tests.helpers.skips import unsuitable


def dense(columns=30):
    net = Net()
    return net.model(layers.dense(net, net.input(["n", 20]), 20, columns))


def test_eight_callers_and_many_loads_get_right_results():
    assert [wrong for wrong, _ in soak(2000, 8, 25).values()] == [0, 0]


def mappings_left_by_loads(path):
    def count():
        return len(Path("/proc/self/maps").read_text().splitlines())

    def use():
        model = kernweave.load(path, threads=1)
        model(x0=np.ones((5000, 20), "f"))
        return weakref.ref(model)

    gc.disable()  # a model goes with its last reference, and waits for no collection
    use()
    before = count()
    assert not any(use()() for _ in range(50))
    return count() - before, len(os.listdir("/proc/self/fd"))


@pytest.mark.skipif(
    not Path("/proc/self/maps").exists(), reason=unsuitable("needs Linux's account of memory")
)
def test_code_weights_and_arena_go_with_the_model(tmp_path):
    kernweave.compile(dense()).save(tmp_path / "m.kw")
    mappings, files = call_isolated(mappings_left_by_loads, str(tmp_path / "m.kw"))
    assert mappings < 10 and files < 10


def test_threads_compile_at_once(cache_dir):
    sources, x = [dense(30 + number % 3) for number in range(6)], {"x0": np.ones((3, 20), "f")}
    with ThreadPoolExecutor(6) as pool:
        for source, model in zip(sources, pool.map(kernweave.compile, sources), strict=True):
            assert_close(model.run(x), onnxruntime_of(source)(x))
    assert len(list(cache_dir.glob("*.kw"))) == 3 and not list(cache_dir.glob(".*"))


def exit_codes_of_children_that_load(path):
    is_loading = True

    def load():
        while is_loading:
            kernweave.load(path)

    (other := threading.Thread(target=load)).start()
    codes = []
    for _ in range(20):
        time.sleep(0.003)
        if (child := os.fork()) == 0:
            signal.alarm(20)
            os._exit(only(kernweave.load(path)(x0=np.ones((2, 20), "f"))).shape != (2, 30))
        codes.append(os.waitpid(child, 0)[1])
    is_loading = False
    other.join()
    return codes


def exit_codes_of_children_that_compile():
    is_compiling = True

    def scaling(width):  # Each width needs new code.
        net = Net()
        return net.model(net.Mul(net.input([width]), np.float32(2)))

    def compile_many():
        for width in itertools.takewhile(lambda _: is_compiling, itertools.count(100)):
            kernweave.compile(scaling(width))

    kernweave.compile(scaling(1))  # A fork in the middle of an import is Python's own hazard.
    (other := threading.Thread(target=compile_many)).start()
    codes = []
    for width in range(2, 8):
        time.sleep(0.02)
        if (child := os.fork()) == 0:
            signal.alarm(60)
            os._exit(int(only(kernweave.compile(scaling(width))(x0=np.ones(width, "f")))[0] != 2))
        codes.append(os.waitpid(child, 0)[1])
    is_compiling = False
    other.join()
    return codes


def test_a_fork_while_another_thread_compiles(cache_dir):
    assert call_isolated(exit_codes_of_children_that_compile) == [0] * 6


def test_a_fork_while_another_thread_loads(tmp_path):
    kernweave.compile(dense()).save(tmp_path / "m.kw")
    assert call_isolated(exit_codes_of_children_that_load, str(tmp_path / "m.kw")) == [0] * 20
