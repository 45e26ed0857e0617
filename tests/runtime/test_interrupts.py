"""Ctrl-C stops a command or a call wherever it arrives."""

import ctypes
import math
import os
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import pytest

import kernweave
from kernweave.runtime import interrupts
from tests.helpers.checks import only
from tests.helpers.nets import Net
from tests.helpers.processes import call_isolated

SCRIPT = """
import signal, time
import kernweave.cli.commands

class Interrupted:
    def __del__(self):
        raise KeyboardInterrupt

def command(*arguments, **options):
    Interrupted()
    try:
        for _ in range(2000):
            time.sleep(0.01)
    except KeyboardInterrupt:
        print("stopped")

signal.signal(signal.SIGINT, signal.default_int_handler)  # CI may be ignoring it
kernweave.cli.commands.make_app = lambda: command
kernweave.cli.main([])
"""


def test_an_interrupt_in_a_finaliser_is_not_lost():
    done = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("stopped\n", "")


def interrupted_call():
    """Uninterrupted, the large call is 200 million million operations: far past the time limit."""
    net = Net()
    x = net.input(["n", "n"])
    y = x
    for _ in range(1500):
        y = net.MatMul(y, x)
    model = kernweave.compile(net.model(y), threads=2)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    large = np.eye(4096, dtype="f")
    threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        model(x0=large)
    return only(model(x0=np.eye(2, dtype="f")[::-1])).tolist()


@pytest.mark.slow
def test_a_long_call_stops_and_leaves_the_model_usable():
    assert call_isolated(interrupted_call) == [[0, 1], [1, 0]]


def test_a_long_call_gives_its_result_or_its_error():
    net = Net()
    model = kernweave.compile(net.model(net.Gather([4.0, 5.0], net.input(["n"], "int64"))))
    indices = np.arange(5_000_000) % 2
    for last in (2, 3):  # on another thread, and then on this one
        with pytest.raises(kernweave.KernweaveError, match=f"index {last} "):
            model(x0=np.append(indices, last))
        np.testing.assert_array_equal(only(model(x0=indices)), indices + 4)


def many_steps(net):
    x = net.input(["n", 1024])
    for _ in range(75):
        x = net.Softmax(net.Tanh(x), axis=len(net.nodes) // 2 % 2)
    return x, {"x0": np.ones((4096, 1024), "f")}


def indices_at_the_end(net, x):
    """The call fails if it gets as far as this, so no clock has to tell whether it stopped."""
    return net.Gather([0.0], net.cast(net.Add(net.Mul(net.ReduceMax(x), 0.0), 7.0), "int64"))


def steps_done_after_ctrl_c():
    net = Net()
    y, feeds = many_steps(net)
    model = kernweave.compile(net.model(indices_at_the_end(net, y)), threads=1)
    run, results = model._run, []
    signal.signal(signal.SIGINT, signal.default_int_handler)

    def pressing_ctrl_c(address):
        threading.Timer(0.02, os.kill, (os.getpid(), signal.SIGINT)).start()
        results.extend(map(run, [address]))  # with no bytecode between, which Ctrl-C could stop
        return results[0]

    model._run = pressing_ctrl_c
    with pytest.raises(KeyboardInterrupt):
        model.run(feeds)
    return results[0], len(model.artifact.manifest["steps"])


def test_many_cheap_steps_stop():
    done, steps = call_isolated(steps_done_after_ctrl_c)
    assert steps >= 75 and done < steps - 2


def boxes_apart(count):
    corners = 2 * np.arange(count, dtype="f")[None, :, None] + np.array([0, 0, 1, 1], "f")
    return {"x0": corners, "x1": np.ones((1, 1, count), "f")}


def suppression(net):
    boxes, scores = net.input([1, "n", 4]), net.input([1, 1, "n"])
    return net.NonMaxSuppression(boxes, scores, [1 << 40], [0.5])


def one_step(kind):
    """Each is one step that would take a minute or more."""
    net = Net()
    if kind == "product":
        x = net.input(["n", "n"])
        y, feeds = net.MatMul(x, x), {"x0": np.zeros((16_000, 16_000), "f")}
    elif kind == "reduction":
        gaps = net.Sub(net.input(["n", 1]), net.input([1, "n"]))
        y = net.ReduceSum(net.Sin(gaps), [1])
        feeds = {"x0": np.ones((4_000_000, 1), "f"), "x1": np.ones((1, 4_000_000), "f")}
    elif kind == "recurrence":
        weights = net.weight(1, 4096, 1), net.weight(1, 4096, 4096, scale=0.01)
        y = net.node("RNN", net.input(["n", 1, 1]), *weights, hidden_size=4096, outputs=2)[1]
        feeds = {"x0": np.ones((30_000, 1, 1), "f")}
    else:
        y, feeds = suppression(net), boxes_apart(4_000_000)
    return kernweave.compile(net.model(y), threads=1), feeds


def seconds_after_ctrl_c(kind):
    """Of the processor's time, which a busy machine does not stretch."""
    model, feeds = one_step(kind)
    signal.signal(signal.SIGPROF, signal.default_int_handler)
    signal.setitimer(signal.ITIMER_PROF, 0.3)
    start = time.process_time()
    with pytest.raises(KeyboardInterrupt):
        model.run(feeds)
    return time.process_time() - start - 0.3


def seconds_of_each_kind():
    kinds = ["product", "reduction", "recurrence", "suppression"]
    return {kind: seconds_after_ctrl_c(kind) for kind in kinds}


@pytest.mark.slow
def test_one_very_long_step_stops():
    seconds = call_isolated(seconds_of_each_kind)
    assert max(seconds.values()) < 10, seconds


def interrupted_after_short_calls():
    model = kernweave.compile((net := Net()).model(suppression(net)), threads=1)
    feeds = boxes_apart(2_000_000)
    interrupts._SHORT_SECONDS = math.inf  # however busy the machine is
    assert len(only(model.run(feeds | {"x0": np.tile(feeds["x0"][:, :1], (1, 2_000_000, 1))}))) == 1
    signal.signal(signal.SIGPROF, signal.default_int_handler)
    signal.setitimer(signal.ITIMER_PROF, 0.3)
    with pytest.raises(KeyboardInterrupt):
        model.run(feeds)  # the same sizes, but now no box suppresses another
    return len(only(model.run(boxes_apart(5))))


def test_a_call_stops_although_earlier_ones_of_its_size_were_short():
    assert call_isolated(interrupted_after_short_calls) == 5


def test_short_calls_stay_on_their_thread_and_one_that_overruns_starts_again(monkeypatch):
    monkeypatch.setattr(interrupts, "_SHORT_SECONDS", math.inf)
    monkeypatch.setattr(interrupts, "_OVERRUN_SECONDS", math.inf)
    net = Net()
    model = kernweave.compile(net.model(net.Neg(net.Softmax(net.input([4096, 1024])))), threads=1)
    feeds, run, is_here = net.feeds(), model._run, []

    def noted(address):
        is_here.append(threading.current_thread() is threading.main_thread())
        while len(is_here) == 4 and not slot.check.value:
            time.sleep(0.01)
        return run(address)

    model._run, (slot,) = noted, model._idle
    results = [only(model.run(feeds)) for _ in range(3)]
    monkeypatch.setattr(interrupts, "_OVERRUN_SECONDS", 0)
    np.testing.assert_array_equal(only(model.run(feeds)), results[0])
    assert is_here == [False, True, True, True, False]


def test_an_interrupted_call_leaves_no_deadline_for_the_next_one(monkeypatch):
    watched, check = [], ctypes.c_int64(0)
    monkeypatch.setattr(interrupts, "watch", watched.append)

    def interrupted():
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        interrupts.Pace(is_short=True).run(interrupted, check, may_repeat=True)
    (deadline,) = watched
    deadline.look(math.inf)
    assert check.value == 0
