"""A compile does without its threads where Python gives it none."""

import threading
from unittest import mock

import pytest

from kernweave.support.workers import Workers
from tests.helpers.processes import run_script

AFTER_THE_MAIN_THREAD = """
import sys, threading, numpy as np, kernweave
from tests.helpers.nets import Net

def compile_and_run(width):
    net = Net()
    model = net.model(net.Mul(net.input(["n", width]), np.full(width, 3, np.float32)))
    return kernweave.InferenceSession(model.SerializeToString()).run(None, {"x0": [[2] * width]})

def late():
    threading.main_thread().join()
    print(compile_and_run(2_200_000)[0].max())  # It is hashed in several pieces.

if sys.argv[1] == "True":
    compile_and_run(5)
threading.Thread(target=late).start()
"""


@pytest.mark.slow
@pytest.mark.parametrize("has_compiled", [False, True])
def test_a_thread_compiles_after_the_main_thread_has_ended(cache_dir, has_compiled):
    assert run_script(AFTER_THE_MAIN_THREAD, has_compiled) == 6


def test_jobs_are_done_though_no_thread_can_start():
    refusal = RuntimeError("can't start new thread")
    with mock.patch.object(threading.Thread, "start", side_effect=refusal), Workers(2) as workers:
        assert list(workers.map(abs, [-1, 2, -3])) == [1, 2, 3]
