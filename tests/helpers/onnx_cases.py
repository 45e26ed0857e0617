"""The onnx package's own node tests, in the forms in which real models use those operators."""

import functools
import warnings
from dataclasses import dataclass, replace

import ml_dtypes
import numpy as np
import onnx
from onnx import numpy_helper


@dataclass(frozen=True)
class Case:
    name: str
    model: onnx.ModelProto
    feeds: dict
    expected: list
    rtol: float
    atol: float

    def check(self, outputs):
        for got, want in zip(*map(_flat, (outputs.values(), self.expected)), strict=True):
            if want is None or isinstance(want, int):
                assert got is want or got == want, self.name
                continue
            if want.dtype.kind in "OU":
                assert (got.dtype, got.tolist()) == (object, want.tolist()), self.name
                continue
            assert (got.dtype, got.shape) == (want.dtype, want.shape), self.name
            if "float" not in want.dtype.name or want.dtype.itemsize == 1:
                exact = np.float32 if want.dtype.isbuiltin != 1 else want.dtype
                np.testing.assert_array_equal(got.astype(exact), want.astype(exact), self.name)
                continue
            # The expected values carry NumPy's own rounding, at each step in a 16-bit type.
            step = float(ml_dtypes.finfo(want.dtype).eps)
            got, want = got.astype(np.float64), want.astype(np.float64)
            largest = float(np.abs(want[np.isfinite(want)]).max(initial=0))
            rtol = max(self.rtol, 4 * step)
            # The case's own absolute tolerance must not swallow an output that is small throughout.
            atol = max(min(self.atol, rtol * largest), step * min(largest, 4))
            np.testing.assert_allclose(got, want, rtol, atol, err_msg=self.name)


def _flat(values):
    """A sequence becomes its length and its tensors."""
    return [y for x in values for y in ([len(x), *x] if isinstance(x, list) else [x])]


def _array(value):
    if isinstance(value, list):
        return list(map(_array, value))
    return numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


@functools.cache
def node_cases():
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        collected = collect_testcases()
    cases = []
    for test in collected:
        inputs, outputs = (list(map(_array, arrays)) for arrays in test.data_sets[0])
        feeds = {x.name: array for x, array in zip(test.model.graph.input, inputs, strict=True)}
        cases.append(Case(test.name, test.model, feeds, outputs, test.rtol, test.atol))
    return cases


def _copy(model):
    return onnx.ModelProto.FromString(model.SerializeToString())


def with_constants(case):
    """Only the first input stays one, so that axes, shapes and weights are known."""
    model, feeds = _copy(case.model), dict(case.feeds)
    for name in list(feeds)[1:]:
        if isinstance(feeds[name], np.ndarray | np.generic):
            array = np.asarray(feeds.pop(name))
            model.graph.initializer.append(numpy_helper.from_array(array, name))
    return replace(case, model=model, feeds=feeds)


def with_open_sizes(case):
    """The same, with a symbol for each size of that input other than 1, which may broadcast."""
    case = with_constants(case)
    for info in case.model.graph.input[:1]:
        for axis, dim in enumerate(info.type.tensor_type.shape.dim):
            if dim.dim_value != 1:
                dim.dim_param = f"n{axis}"
    return case


FORMS = {"as given": lambda case: case, "constants": with_constants, "open sizes": with_open_sizes}
