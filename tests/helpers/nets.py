"""Small ONNX models, written as calls: `net.Relu(net.MatMul(x, weights))`."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

from kernweave.frontends.formats import open_model_file
from kernweave.frontends.sources import locate


def code_of(dtype):
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def random_array(rng, shape, dtype="float32"):
    kind = np.dtype(dtype).kind
    if "float" in np.dtype(dtype).name:
        return np.asarray(rng.standard_normal(shape), dtype)
    if kind == "b":
        return np.asarray(rng.random(shape) < 0.5)
    return np.asarray(rng.integers(-9 if kind == "i" else 0, 10, shape), dtype)


def graph_of(model, shapes=None):
    return open_model_file(locate(model)).convert(shapes).graph


class Net:
    """A tensor is its name. Any other operand becomes an initializer, and None is left out."""

    def __init__(self, opset=21, seed=0):
        self.opset, self.rng = opset, np.random.default_rng(seed)
        self.inputs, self.nodes, self.initializers = {}, [], []

    def input(self, shape, dtype="float32", name=None):
        name = name or f"x{len(self.inputs)}"
        self.inputs[name] = (list(shape), dtype)
        return name

    def constant(self, value):
        array = np.asarray(value)
        if array.dtype == np.float64 and not isinstance(value, np.ndarray | np.generic):
            array = array.astype(np.float32 if array.size else np.int64)
        self.initializers.append(numpy_helper.from_array(array, f"c{len(self.initializers)}"))
        return self.initializers[-1].name

    def weight(self, *shape, scale=1.0):
        return self.constant(np.asarray(random_array(self.rng, shape) * np.float32(scale)))

    def node(self, op, *operands, outputs=1, **attributes):
        names = [
            x if isinstance(x, str) else "" if x is None else self.constant(x) for x in operands
        ]
        results = [f"t{len(self.nodes)}" + f"_{i}" * (i > 0) for i in range(outputs)]
        self.nodes.append(helper.make_node(op, names, results, **attributes))
        return results[0] if outputs == 1 else results

    def __getattr__(self, op):
        if not op[0].isupper():
            raise AttributeError(op)
        return lambda *operands, **attributes: self.node(op, *operands, **attributes)

    def cast(self, x, dtype):
        return self.Cast(x, to=code_of(dtype))

    def model(self, *outputs):
        inputs = [
            helper.make_tensor_value_info(name, code_of(dtype), shape)
            for name, (shape, dtype) in self.inputs.items()
        ]
        results = [onnx.ValueInfoProto(name=name) for name in outputs]
        graph = helper.make_graph(self.nodes, "net", inputs, results, self.initializers)
        opsets = [helper.make_opsetid("", self.opset)]
        opsets += [helper.make_opsetid(x, 1) for x in {node.domain for node in self.nodes} if x]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10)

    def feeds(self, **sizes):
        """Random inputs, given a size for each named axis."""
        return {
            name: random_array(self.rng, [sizes.get(n, n) for n in shape], dtype)
            for name, (shape, dtype) in self.inputs.items()
        }
