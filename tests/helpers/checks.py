"""The oracles, and comparisons with them."""

from functools import partial

import ml_dtypes
import numpy as np

import kernweave
from kernweave.driver.compiling import compile_graph
from kernweave.driver.options import CompileOptions
from kernweave.ir.inspect import verify_graph
from kernweave.ir.interpreter import interpret
from kernweave.machine.target import resolve_target
from kernweave.passes.pipeline import optimise
from kernweave.passes.precision.request import Precision
from kernweave.plan.program import plan_program
from kernweave.support.difference import is_inexact
from tests.helpers.nets import graph_of

THREAD_COUNTS = (1, 2, 3, 8, 64)


def onnxruntime_of(model):
    """ONNX Runtime without its own rewrites, as a function of the feeds."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    source = model if isinstance(model, str) else model.SerializeToString()
    session = onnxruntime.InferenceSession(source, options)
    names = [output.name for output in session.get_outputs()]
    return lambda feeds: dict(zip(names, session.run(names, feeds), strict=True))


def assert_close(got, want, tolerance=1e-5, note="", scale=0.0):
    """Names, dtypes and shapes are equal, and so are integers, infinities and the places of NaNs.

    Other floats may differ in proportion to the largest finite value of their output, however small
    that is. Where an output is small because larger terms cancel, `scale` gives the terms' size. It
    may be a function, which is called only if the outputs are not close without it.
    """
    if callable(scale):
        try:
            return assert_close(got, want, tolerance, note)
        except AssertionError:
            scale = scale()
    assert list(got) == list(want)
    for name, expected in want.items():
        found, where = got[name], f"{name} {note}"
        assert (found.dtype, found.shape) == (expected.dtype, expected.shape), where
        if not is_inexact(expected.dtype):
            np.testing.assert_array_equal(found, expected, where)
            continue
        limits = ml_dtypes.finfo(expected.dtype)
        found, expected = _real_parts(found), _real_parts(expected)
        largest = np.abs(expected[np.isfinite(expected)]).max(initial=scale)
        if limits.bits <= 8:  # a step is a large part of the range, so each value gets its own
            own, shared = float(limits.eps), tolerance * largest
        else:
            own, shared = 0, max(tolerance, 2 * float(limits.eps)) * largest
        if largest:  # among the subnormals a step no longer shrinks with the value
            shared = max(shared, float(limits.smallest_subnormal))
        np.testing.assert_allclose(found, expected, rtol=own, atol=shared, err_msg=where)


def _real_parts(array):
    """As float64, in which NumPy knows a narrow type's NaNs and compares complex parts apart."""
    parts = np.stack([array.real, array.imag]) if array.dtype.kind == "c" else array
    return parts.astype(np.float64)


def assert_identical(got, want, note=""):
    assert list(got) == list(want)
    for name, expected in want.items():
        np.testing.assert_array_equal(got[name], expected, f"{name} {note}", strict=True)


def check_compiled(model, feeds, target="cpu", tolerance=1e-5, scale=lambda feed: 0):
    """Compile once, and compare with the interpreter on each of the feeds."""
    graph, compiled = graph_of(model), kernweave.compile(model, threads=2, target=target)
    for feed in [feeds] if isinstance(feeds, dict) else feeds:
        note = f"on {target} at {[array.shape for array in feed.values()]}"
        assert_close(
            compiled.run(feed), interpret(graph, feed), tolerance, note, partial(scale, feed)
        )
    return compiled


def compile_afresh(model, target="cpu", precision=None):
    return compile_graph(
        graph_of(model), CompileOptions(threads=2, target=target, precision=Precision.of(precision))
    )


def optimised(model, target="cpu", precision=None, keep_float=None):
    graph = optimise(graph_of(model), resolve_target(target), Precision.of(precision, keep_float))
    verify_graph(graph)
    return graph


def products_in(graph):
    return [node for node in graph.nodes if node.op in ("matmul", "conv") and not node.static]


def stored_bytes(model, precision=None, keep_float=None):
    """The size of the weights in the model's artifact."""
    program = plan_program(optimised(model, "cpu", precision, keep_float), resolve_target("cpu"))
    return sum(weight.size for weight in program.weights)


def only(outputs):
    (value,) = outputs.values()
    return value
