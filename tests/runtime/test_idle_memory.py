"""Memory that no call needs goes back to the system, and memory that calls need stays."""

import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import kernweave
from kernweave.machine.system import resident_bytes
from kernweave.runtime import recycling
from tests.helpers.c_programs import export, link
from tests.helpers.checks import only
from tests.helpers.nets import Net
from tests.helpers.processes import call_isolated, run_script
from tests.helpers.skips import unsuitable

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason=unsuitable("reads /proc"))
MB = 1 << 20


def spread(net):
    """An input of 2048 values makes an intermediate of 16 MB."""
    x = net.input(["n"])
    square = net.Softmax(net.Mul(net.Unsqueeze(x, [0]), net.Unsqueeze(x, [1])), axis=0)
    return net.Softmax(square, axis=1)


def model_with(outputs):
    net = Net()
    y = spread(net)
    if outputs == "segments":
        y = net.Gather(y, net.NonZero(net.Add(net.ReduceMax(y, [1], keepdims=0), 1.0)), axis=0)
    return kernweave.compile(net.model(y if outputs == "large" else net.MatMul(y, "x0")), threads=1)


def call(model, size):
    return only(model(x0=np.ones(size, "f")))


def comes_down_to(most, meanwhile=lambda: time.sleep(0.02)):
    deadline = time.monotonic() + 15
    while resident_bytes() > most and time.monotonic() < deadline:
        meanwhile()
    return resident_bytes() <= most


def all_at_once(model, callers):
    """Each call waits until all have their arenas."""
    barrier, run = threading.Barrier(callers), model._run
    model._run = lambda address: (barrier.wait(), run(address))[1]
    with ThreadPoolExecutor(callers) as pool:
        list(pool.map(call, [model] * callers, [2048] * callers))
    model._run = run


def what_is_released():
    recycling.IDLE_SECONDS, found = 0.3, {}
    small, large, segmented = map(model_with, ["small", "large", "segments"])
    most = resident_bytes() + 30 * MB
    all_at_once(small, 8)
    found["after many callers"] = comes_down_to(most)
    call(small, 4096)
    found["among small calls"] = comes_down_to(most, lambda: call(small, 16))
    call(segmented, 4096)
    found["of segments"] = comes_down_to(most)
    call(large, 4096)
    found["of an output"] = comes_down_to(most)
    held = call(large, 4096)
    found["beside a held output"] = comes_down_to(most + held.nbytes) and (held == 2**-12).all()
    del held
    found["of an output that was held long"] = comes_down_to(most)
    call(small, 4096)
    if (child := os.fork()) == 0:
        signal.alarm(60)
        os._exit(not (comes_down_to(most) and call(small, 4096).all() and comes_down_to(most)))
    found["in a forked child"] = os.waitpid(child, 0)[1] == 0
    return [name for name, is_released in found.items() if not is_released], len(found)


@pytest.mark.slow
def test_idle_memory_is_released():
    assert call_isolated(what_is_released) == [[], 7]


def test_memory_stays_between_calls_that_are_two_seconds_apart():
    memory = object()
    kept, start = recycling.Kept(memory, MB, expires=False), time.monotonic()
    assert kept.look(start) and kept.look(start + 4) and kept.memory is memory
    kept.is_needed = True
    assert kept.look(time.monotonic() + 4)
    assert not kept.look(time.monotonic() + 6) and kept.memory is None


def test_steady_calls_keep_their_arena():
    model = model_with("large")
    call(model, 2048)
    arenas = [model._idle[0].arena.memory]
    for _ in range(3):
        time.sleep(0.15)  # so that the watcher looks
        call(model, 2048)
    assert arenas == [model._idle[0].arena.memory]


def test_a_call_during_the_exit():
    script = """
import atexit, tests.runtime.test_idle_memory as t
model = t.model_with("large")
atexit.register(lambda: print(t.call(model, 2048).shape[0]))
t.call(model, 1024)
"""
    assert run_script(script) == 2048


@pytest.mark.slow
def test_an_export_to_c_releases_idle_memory(tmp_path):
    net = Net()
    export(net.model(net.MatMul(spread(net), "x0")), tmp_path / "net.o")
    link(tmp_path, Path(__file__).with_name("c_idle.c"), "net.o")
    done = subprocess.run(["./program"], cwd=tmp_path, capture_output=True, timeout=120)
    assert done.returncode == 0, done.stdout
