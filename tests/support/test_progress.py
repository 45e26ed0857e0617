"""The progress bar of a compile that Python starts."""

import io
import sys
import threading

import numpy as np
import pytest

import kernweave
from kernweave.driver import pipeline
from kernweave.support import progress
from tests.helpers.nets import Net


def screen(monkeypatch, is_terminal=True, quiet_seconds=0.01):
    output = io.StringIO()
    output.isatty = lambda: is_terminal
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stderr", output)
    monkeypatch.setattr(progress, "_QUIET_SECONDS", quiet_seconds)
    return output


def negation():
    net = Net()
    return net.model(net.Neg(net.input([4])))


def through_torch(model):
    import torch

    torch.compile(lambda x: -x, backend="kernweave")(torch.from_numpy(np.ones(4, "f")))


@pytest.mark.parametrize("start", [kernweave.compile, kernweave.InferenceSession, through_torch])
def test_a_slow_compile_shows_a_bar_even_while_its_stage_is_silent(cache_dir, monkeypatch, start):
    output, plan, show = screen(monkeypatch), pipeline.plan_program, progress._Bar.show
    shown = threading.Event()
    monkeypatch.setattr(progress._Bar, "show", lambda bar: show(bar) or shown.set())
    monkeypatch.setattr(pipeline, "plan_program", lambda *x: shown.wait(60) and plan(*x))
    start(negation())
    assert "Optimising" in output.getvalue() and "━" in output.getvalue()
    assert sys.stderr is output and not progress._open_bar


@pytest.mark.parametrize(("is_terminal", "quiet_seconds"), [(False, 0), (True, 600)])
def test_a_quick_compile_and_one_without_a_terminal_are_silent(
    cache_dir, monkeypatch, is_terminal, quiet_seconds
):
    output = screen(monkeypatch, is_terminal, quiet_seconds)
    kernweave.compile(negation())
    assert output.getvalue() == ""


def test_a_process_without_standard_error_compiles(cache_dir, monkeypatch):
    monkeypatch.setattr(sys, "stderr", None)
    assert kernweave.compile(negation())(x0=np.ones(4, "f"))["t0"].tolist() == [-1] * 4


def test_an_inner_use_shares_the_bar_and_another_thread_does_without(monkeypatch):
    output = screen(monkeypatch)

    def use(stage):
        with progress.compile_progress() as report:
            report(stage, 1, 2)

    with progress.progress_bar():
        use("inner")
        (thread := threading.Thread(target=use, args=["elsewhere"])).start()
        thread.join()
    assert "inner" in output.getvalue() and "elsewhere" not in output.getvalue()
