"""Cutting the weights out of a file changes nothing that protobuf would have read."""

import numpy as np
import onnx
import pytest
from google.protobuf.message import DecodeError
from onnx import helper, numpy_helper

import kernweave
from kernweave.frontends.onnx import attributes
from kernweave.frontends.onnx.reader import OnnxFile
from kernweave.frontends.onnx.skeleton import skeleton_of
from kernweave.frontends.sources import locate
from kernweave.support.errors import ModelError


def weighty(*arrays):
    weights = [numpy_helper.from_array(x, f"w{n}") for n, x in enumerate(arrays)]
    nodes = [helper.make_node("Identity", [x.name], [f"y{x.name}"]) for x in weights]
    outputs = [helper.make_empty_tensor_value_info(x.output[0]) for x in nodes]
    return helper.make_model(helper.make_graph(nodes, "g", [], outputs, weights))


def parsed(content, cut=None):
    try:
        model = onnx.ModelProto.FromString(content)
    except DecodeError:
        return None
    for tensor in model.graph.initializer if cut else ():
        if tensor.raw_data in cut:
            tensor.raw_data = cut[tensor.raw_data].tobytes()
    return model


def test_large_weights_are_cut_and_come_back_in_results(rng):
    arrays = [
        rng.standard_normal(n).astype(t) for n, t in ((4, "f4"), (70_001, "f2"), (9000, "f8"))
    ]
    content = weighty(*arrays).SerializeToString()
    skeleton, cut = skeleton_of(content)
    assert len(cut) == 2 and len(skeleton) < 500
    for result, array in zip(kernweave.compile(content).run({}).values(), arrays, strict=True):
        np.testing.assert_array_equal(result, array)


def test_a_damaged_file_is_read_as_protobuf_reads_it(rng):
    content = weighty(np.ones(20_000, "f4"), np.ones(3, "f4")).SerializeToString()
    readable = 0
    for _ in range(500):
        damaged = bytearray(content)
        damaged[rng.integers(-100, 100)] = rng.integers(256)
        expected = parsed(bytes(damaged))
        assert parsed(*skeleton_of(bytes(damaged))) == expected
        readable += expected is not None
    assert 100 < readable < 500


def test_cut_data_of_the_wrong_length_is_refused_by_name():
    model = weighty(np.ones(20_000, "f4"))
    model.graph.initializer[0].dims[0] = 4  # as many bytes as a token has
    with pytest.raises(ModelError, match="'w0' does not hold its shape"):
        kernweave.compile(model)


def test_the_common_attributes_have_the_types_that_the_schemas_give():
    kinds = attributes._kinds_by_name()
    assert [(name, kind) for name, kind in attributes.COMMON if kind not in kinds[name]] == []


def test_a_model_is_written_out_with_the_data_that_was_cut():
    content = weighty(np.arange(20_000, dtype="f4")).SerializeToString()
    assert OnnxFile(locate(content)).serialised() == content
