"""Where an oracle departs from the operator's specification, or fills a gap in it otherwise."""

import numpy as np
from onnx.helper import get_attribute_value

from kernweave.ir.interpreter import interpret
from tests.helpers.nets import graph_of


def aborts_onnxruntime(net, feed):
    """These operators end its whole process when given an empty tensor."""
    names = [x.input[0] for x in net.nodes if x.op_type in ("GRU", "InstanceNormalization")]
    operands = interpret(graph_of(net.model(*names)), feed) if names else {}
    return any(array.size == 0 for array in operands.values())


def _pads_below_zero(given, x):
    """Whether SAME padding's formula is negative. We then pad nothing, as TensorFlow does."""
    if not given.get("auto_pad", b"").startswith(b"SAME"):
        return False
    axes = zip(x.shape[2:], given["kernel_shape"], given["strides"], strict=True)
    return any((size - 1) // stride * stride + taps < size for size, taps, stride in axes)


def _of_reference(op, given, operands, opset):
    if op == "BatchNormalization" and opset < 14:
        return "mixes the batch's statistics into BatchNormalization before opset 14"
    if op == "Loop":
        return "joins a Loop's scan outputs along their first axis, instead of stacking them"
    if op == "ConvTranspose" and given["group"] > 1:
        return "gives each group of a ConvTranspose the first group's bias"
    if op == "MaxPool" and given.get("auto_pad") == b"SAME_LOWER":
        return "pads a SAME_LOWER MaxPool as SAME_UPPER, and rounds its size down"
    if op == "MaxPool" and max(given["strides"]) == 1 and any(given.get("pads", ())):
        return "misplaces a MaxPool's pads when its strides are 1"
    if op == "MaxPool" and 0 in operands[0].shape[2:]:
        return "gives 0, not minus infinity, for a MaxPool's window that holds only padding"
    if op == "AveragePool" and given.get("ceil_mode") and given.get("count_include_pad"):
        return "counts the overhang of ceil_mode as padding"
    if op in ("AveragePool", "LpPool") and given.get("ceil_mode") and max(given["strides"]) > 2:
        return "splits the overhang of ceil_mode between both ends"
    if op in ("Erf", "Gelu") and operands[0].dtype == np.float64:
        return "computes a float64 Erf in float32"
    return None


def _of_onnxruntime(op, given, operands, opset):
    if op in ("LSTM", "GRU", "RNN") and not len(operands[0]):
        return "ends an empty sequence in zeros, not in the initial state"
    return None


def _is_sigmoid_tail(node, result):
    """Whether the node is a float32 Sigmoid, or has one in its body, and gives only tiny values."""
    nodes = [node, *(inner for x in node.attribute for inner in x.g.node)]
    is_tiny = result.dtype == np.float32 and np.abs(result).max(initial=0) < 1e-3
    return is_tiny and any(x.op_type == "Sigmoid" for x in nodes)


def fault_at(oracle, node, operands, result, opset):
    """The known fault of this oracle that the node meets, if any. `result` is our first output."""
    op, given = node.op_type, {x.name: get_attribute_value(x) for x in node.attribute}
    if (op == "Conv" or op.endswith("Pool")) and _pads_below_zero(given, operands[0]):
        return f"{oracle} crops where SAME padding would be negative"
    if op == "HardSwish" and operands[0].dtype == np.float64:
        return f"{oracle} rounds the 1/6 of a float64 HardSwish to float32"
    if oracle == "onnxruntime" and _is_sigmoid_tail(node, result):
        return "onnxruntime keeps few digits of a tiny Sigmoid"
    find = {"reference": _of_reference, "onnxruntime": _of_onnxruntime}[oracle]
    fault = find(op, given, operands, opset)
    return fault and f"{oracle} {fault}"


def fault_on_the_way(node, operands, results):
    """The known fault of ONNX Runtime that a node meets, wherever in the model it lies.

    Some of these end the process, so ONNX Runtime is not given such a feed.
    """
    if node.op_type == "Scan" and not all(x.size for x in operands):
        return "onnxruntime fails or crashes in a Scan of an empty tensor"
    if node.op_type == "Loop":
        kinds = [x.type for x in get_attribute_value(node.attribute[0]).input[2:]]
        for kind, first, last in zip(kinds, operands[2:], results, strict=False):
            if kind.HasField("optional_type") and np.shape(first) != np.shape(last):
                return "onnxruntime infers that an optional keeps its shape through a Loop"
    return None


def fault_in_loading(error):
    """The known fault of ONNX Runtime, if any, for which it refuses a usable model."""
    if "Op (If)" in str(error) and "must be 1 instead of" in str(error):
        return "onnxruntime refuses a Squeeze of a longer axis in a branch that is never taken"
    if "_inlfunc_SequenceMap" in str(error) and "topologically sorted" in str(error):
        return "onnxruntime mixes up names when it inlines a SequenceMap within another"
    return None
