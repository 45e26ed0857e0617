"""Ctrl-C stops a command or a call wherever it arrives."""

import os
import signal
import subprocess
import sys
import threading

import numpy as np
import pytest
from checks import only
from nets import Net
from processes import call_isolated

import kernweave
from kernweave.runtime import model as runtime

SCRIPT = """
import signal, time
import kernweave.cli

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
kernweave.cli.app = command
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


def test_a_long_call_stops_and_leaves_the_model_usable():
    assert call_isolated(interrupted_call) == [[0, 1], [1, 0]]


def test_a_long_call_gives_its_result_or_its_error(monkeypatch):
    monkeypatch.setattr(runtime, "_LONG_CALL", 0)
    net = Net()
    model = kernweave.compile(net.model(net.Gather([4.0, 5.0], net.input(["n"], "int64"))))
    assert only(model(x0=[1, 0])).tolist() == [5, 4]
    assert all(sizing.is_long for sizing in model._sizings.values())
    with pytest.raises(kernweave.KernweaveError, match="index 2 "):
        model(x0=[1, 2])
