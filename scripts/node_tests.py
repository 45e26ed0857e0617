"""Compiles ONNX's node tests, holds each to its own tolerance, and counts those that pass."""

from __future__ import annotations

import argparse
import fnmatch
import warnings
from collections import Counter
from typing import Any

import onnx
from onnx.backend.test.case.node import collect_testcases
from onnx.backend.test.case.test_case import TestCase
from onnx.backend.test.runner import Runner

from kernweave import KernweaveError, onnx_backend
from kernweave.support.errors import one_line


def _value(given: Any) -> Any:
    if isinstance(given, list):
        return list(map(_value, given))
    return onnx.numpy_helper.to_array(given) if isinstance(given, onnx.TensorProto) else given


def _compare(expected: Any, found: Any, test: TestCase) -> None:
    """Opens sequences for ONNX's runner, which fails on a sequence that holds a scalar."""
    if not isinstance(expected, list):
        Runner.assert_similar_outputs([expected], [found], test.rtol, test.atol)
        return
    assert len(found) == len(expected), f"{len(found)} values in place of {len(expected)}"
    for pair in zip(expected, found, strict=True):
        _compare(*pair, test)


def _outcome(test: TestCase) -> tuple[str, str]:
    """Returns what became of a test, and why. ONNX's own runner judges the outputs."""
    assert test.model is not None and test.data_sets is not None
    try:
        model = onnx_backend.prepare(test.model, threads=1)
        for inputs, expected in test.data_sets:
            outputs = model.run(_value(list(inputs)))
            _compare(_value(list(expected)), outputs, test)
    except KernweaveError as error:
        return "refused", one_line(error)
    except AssertionError as error:
        return "wrong", one_line(error)
    except Exception as error:  # One crash should not hide the other results.
        return "crashed", repr(error)
    return "passed", ""


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m scripts.node_tests", description=__doc__)
    parser.add_argument("patterns", nargs="*", default=["*"], help="names, such as 'test_conv*'")
    patterns, counts = parser.parse_args().patterns, Counter[str]()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The tests overflow on purpose as they are made.
        tests = collect_testcases()
    for test in (x for x in tests if any(fnmatch.fnmatch(x.name, name) for name in patterns)):
        outcome, reason = _outcome(test)
        counts[outcome] += 1
        if reason:
            print(f"{outcome:8}{test.name}: {reason[:200]}", flush=True)
    summary = ", ".join(f"{count:,} {outcome}" for outcome, count in counts.most_common())
    print(f"onnx {onnx.__version__}, {counts.total():,} tests: {summary}")


if __name__ == "__main__":
    main()
