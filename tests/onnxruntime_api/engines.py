"""Small models as text, and both engines, for tests that hold Kernweave to ONNX Runtime."""

import numpy as np
import onnx
import onnxruntime
import pytest

import kernweave

NEGATION = "g (float[n] x) => (float[n] y) { y = Neg(x) }"
# Its `far` fails for any index past 3, so a run that succeeds with one has not computed it.
TWO_HEADS = """g (float[4] x, int64[1] i) => (float[4] near, float[1] far, float[4] same) {
    near = Neg(x)
    far = Gather(x, i)
    same = Identity(near)
}"""
BRANCH = """g (float[n] x, bool flag) => (float[n] y, float[n] z) {
    y = If(flag) <
        then_branch = yes () => (float[n] a) { a = Neg(x) },
        else_branch = no () => (float[n] b) { b = Identity(x) }>
    z = Add(x, y)
}"""
X = np.float32([1, -2, 3, 4])

both_engines = pytest.mark.parametrize("ort", [kernweave, onnxruntime], ids=["ours", "theirs"])


def parsed(text):
    return onnx.parser.parse_model(
        f'<ir_version: 9, opset_import: ["": 18, "ai.onnx.ml": 3]> {text}'
    )


def session_of(ort, text, options=None):
    return ort.InferenceSession(parsed(text).SerializeToString(), options)


def ports(described):
    return [(x.name, x.type, x.shape) for x in described]


def assert_same(found, wanted):
    for got, want in zip(found, wanted, strict=True):
        np.testing.assert_array_equal(got, want, strict=True)
