"""Many small cases in one model, and exact NumPy forms of the operators that they use."""

import ml_dtypes
import numpy as np
import pytest

from kernweave.ir.interpreter import interpret
from tests.helpers.checks import compile_afresh
from tests.helpers.nets import Net, graph_of


def forms(*names):
    """Limits a test to some of the `integer_form`s: portable quads take long to compile."""
    return pytest.mark.parametrize("integer_form", names, indirect=True)


class Cases(Net):
    """A net that also keeps its feeds, and what each output should be."""

    def __init__(self, opset=21):
        super().__init__(opset)
        self.given, self.wanted = {}, {}

    def fed(self, array, shape=None):
        name = self.input(array.shape if shape is None else shape, array.dtype)
        self.given[name] = array
        return name

    def codes(self, dtype, *shape):
        limits = ml_dtypes.iinfo(dtype)
        return np.asarray(self.rng.integers(limits.min, limits.max + 1, shape)).astype(dtype)

    def scales(self, *shape, dtype="float32"):
        return np.asarray(self.rng.uniform(0.01, 0.03, shape)).astype(dtype)

    def normal(self, *shape, dtype="float32"):
        return self.rng.standard_normal(shape).astype(dtype)

    def expect(self, name, want, dtype="float32", within=0):
        """`within` bounds the error, of all elements or of each."""
        self.wanted[name] = np.asarray(want, np.float64), np.dtype(dtype), within

    def expect_near(self, name, want, dtype="float32"):
        step = max(float(ml_dtypes.finfo(dtype).eps), 1e-5)
        self.expect(name, want, dtype, step * np.abs(want).max(initial=0))

    @property
    def whole(self):
        return self.model(*self.wanted)

    def compare(self, outputs, engine):
        nodes = {name: node.op_type for node in self.nodes for name in node.output}
        for name, (want, dtype, within) in self.wanted.items():
            note = f"{engine} {nodes[name]} {name} {want.shape}"
            assert (outputs[name].dtype, outputs[name].shape) == (dtype, want.shape), note
            got = outputs[name].astype(np.float64)
            with np.errstate(invalid="ignore"):
                np.testing.assert_array_equal(
                    np.where(np.abs(got - want) <= within, want, got), want, note
                )

    def check(self, target="cpu", precision=None):
        if precision is None:
            self.compare(interpret(graph_of(self.whole), self.given), "interpreted")
        self.compare(compile_afresh(self.whole, target, precision).run(self.given), "compiled")


def wide(array):
    """Float64, which is exact for every sum of integer products in these tests."""
    return np.asarray(0 if array is None else array).astype(np.float64)


def spread(parameter, shape, axis=1, block_size=0):
    """A scale or zero point, for each element of a tensor."""
    parameter = wide(parameter)
    if block_size:
        return parameter.take(np.arange(shape[axis]) // block_size, axis) if parameter.ndim else 0
    return parameter.reshape(-1, *[1] * (len(shape) - 1 - axis % len(shape)))


def dequantised(codes, scale, zero=None, **layout):
    zero, scale = (spread(x, codes.shape, **layout) for x in (zero, scale))
    return (wide(codes) - zero) * scale


def clipped(values, dtype):
    limits = ml_dtypes.iinfo(dtype)
    return np.clip(values, limits.min, limits.max)


def convolved(x, w, pads=None, strides=None, dilations=None, group=1):
    rank, (filters, depth, *kernel) = x.ndim - 2, w.shape
    pads, strides, dilations = (
        pads or [0] * 2 * rank,
        strides or [1] * rank,
        dilations or [1] * rank,
    )
    x = np.pad(wide(x), [(0, 0), (0, 0), *zip(pads[:rank], pads[rank:], strict=True)])
    spans = [(size - 1) * step + 1 for size, step in zip(kernel, dilations, strict=True)]
    windows = np.lib.stride_tricks.sliding_window_view(x, spans, tuple(range(2, x.ndim)))
    windows = windows[(..., *(slice(None, None, step) for step in strides + dilations))]
    spatial = windows.shape[2 : 2 + rank]
    windows = windows.reshape(len(x), group, depth, np.prod(spatial), np.prod(kernel))
    weights = wide(w).reshape(group, filters // group, depth, -1)
    result = np.einsum("ngcpt,gfct->ngfp", windows, weights, optimize=True)
    return result.reshape(len(x), filters, *spatial)
