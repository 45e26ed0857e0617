"""What an AKG kernel computes, op by op in NumPy.

    kernel = Kernel.read(path)                     # or Kernel.of(parsed_json)
    feeds = make_inputs(kernel)
    outputs, updated = evaluate(kernel, feeds)     # by tensor name; `feeds` is left as it is

Every result is rounded to its declared type. Placeholders are zeros.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import reduce
from typing import Any, TypeAlias

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from benchmarks.akg.kernel import ASSIGNMENTS, NZ, Kernel, Op, Tensor

Arrays: TypeAlias = dict[str, np.ndarray]

UNARY: dict[str, Callable[..., Any]] = {
    "Abs": np.abs,
    "CImag": np.imag,
    "CReal": np.real,
    "Exp": np.exp,
    "IsInf": np.isinf,
    "IsNan": np.isnan,
    "Log": np.log,
    "LogicalNot": np.logical_not,
    "Neg": np.negative,
    "Reciprocal": lambda x: 1 / x,
    "Rsqrt": lambda x: 1 / np.sqrt(_widened(x, np.float32)),
    "Sqrt": np.sqrt,
    "Tanh": np.tanh,
    "ZerosLike": np.zeros_like,
}
BINARY: dict[str, Callable[..., Any]] = {
    "Add": np.add,
    "Equal": np.equal,
    "Greater": np.greater,
    "GreaterEqual": np.greater_equal,
    "Less": np.less,
    "LessEqual": np.less_equal,
    "LogicalAnd": np.logical_and,
    "LogicalOr": np.logical_or,
    "Maximum": np.maximum,
    "Minimum": np.minimum,
    "Mul": np.multiply,
    "NotEqual": np.not_equal,
    "Pow": np.power,
    "RealDiv": np.true_divide,
    "Sub": np.subtract,
    "TensorAdd": np.add,
}


def _widened(x: np.ndarray, accumulator: type) -> np.ndarray:
    return x.astype(np.promote_types(x.dtype, accumulator), copy=False)


def to_fractal(x: np.ndarray) -> np.ndarray:
    *batch, rows, columns = x.shape
    if rows % 16 or columns % 16:
        x = np.pad(x, [(0, 0)] * len(batch) + [(0, -rows % 16), (0, -columns % 16)])
    blocks = x.reshape(*batch, x.shape[-2] // 16, 16, x.shape[-1] // 16, 16)
    return np.moveaxis(blocks, -2, -4)


def from_fractal(x: np.ndarray) -> np.ndarray:
    """The logical matrix, with its padding."""
    *batch, column_blocks, row_blocks, _, _ = x.shape
    return np.moveaxis(x, -4, -2).reshape(*batch, row_blocks * 16, column_blocks * 16)


def shape_in(op: Op, operand: Tensor) -> tuple[int, ...]:
    """The shape with which an operand of a binary op broadcasts."""
    if operand.format == NZ or operand.size == 1 or all(x.format != NZ for x in op.operands):
        return operand.shape
    *batch, rows, columns = (1, *operand.shape) if len(operand.shape) == 1 else operand.shape
    if rows == columns == 1:
        return (*batch, 1, 1, 1, 1)
    return (*batch, columns // 16, 1, 1, 16) if rows == 1 else (*batch, 1, rows // 16, 16, 1)


def slices(op: Op) -> tuple[Any, ...]:
    """A StridedSlice as an index expression."""
    index: list[Any] = []
    bounds = zip(op.integers("begin"), op.integers("end"), op.integers("strides"), strict=True)
    for bit, (begin, end, stride) in enumerate(bounds):
        masks = {name for name, x in op.attrs.items() if name.endswith("_mask") and x >> bit & 1}
        if "ellipsis_mask" in masks:
            index.append(...)
        elif "new_axis_mask" in masks:
            index.append(None)
        elif "shrink_axis_mask" in masks:
            index.append(begin)
        else:
            start = None if "begin_mask" in masks else begin
            index.append(slice(start, None if "end_mask" in masks else end, stride))
    return tuple(index)


def _crop(x: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    return x[(slice(None),) * (x.ndim - len(shape)) + tuple(map(slice, shape))]


def _matmul(op: Op, operands: list[np.ndarray], accumulator: type) -> np.ndarray:
    a, b, *bias = (_widened(x, accumulator) for x in operands)
    a = from_fractal(a) if op.attrs.get("left_format") == NZ else a
    b = from_fractal(b) if op.attrs.get("right_format") == NZ else b
    a = a.mT if op.attrs.get("transpose_a") else a
    b = b.mT if op.attrs.get("transpose_b") else b
    depth = min(a.shape[-1], b.shape[-2])  # they differ where only one side is padded
    product: np.ndarray = a[..., :depth] @ b[..., :depth, :]
    for row in bias:
        product[..., : row.size] += row.ravel()
    return to_fractal(product) if op.result.format == NZ else product


def _conv(op: Op, data: np.ndarray, filters: np.ndarray) -> np.ndarray:
    (down, across), (gap_y, gap_x) = op.integers("stride")[-2:], op.integers("dilation")[-2:]
    span = ((filters.shape[1] - 1) * gap_y + 1, (filters.shape[2] - 1) * gap_x + 1)
    windows = sliding_window_view(data, span, (1, 2))
    taps = windows[:, ::down, ::across, :, ::gap_y, ::gap_x]
    return np.tensordot(taps, filters, ((4, 5, 3), (1, 2, 3)))


def _one_hot(op: Op, indices: np.ndarray, on: np.ndarray, off: np.ndarray) -> np.ndarray:
    hot = indices[..., None] == np.arange(op.integers("depth")[0])
    return np.moveaxis(np.where(hot, on, off), -1, op.attrs.get("axis", -1))


def apply(op: Op, operands: list[np.ndarray], accumulator: type = np.float64) -> Any:
    """One op's value, before it is rounded. Sums and products accumulate in `accumulator`."""
    x = operands[0]
    if op.name in UNARY:
        return UNARY[op.name](x)
    if op.name in BINARY:
        pairs = zip(operands, op.operands, strict=True)
        return BINARY[op.name](*(array.reshape(shape_in(op, tensor)) for array, tensor in pairs))
    match op.name:
        case "Cast":
            return x
        case "AddN":
            return reduce(np.add, operands)
        case "Select":
            return np.where(*operands)
        case "Complex":
            value = np.empty(np.broadcast(*operands).shape, op.result.dtype)
            value.real, value.imag = operands  # a + 1j * b would turn infinities into NaN
            return value
        case "ReduceSum" | "ReduceMax":
            axes, keep = op.integers("axis") or None, bool(op.attrs.get("keep_dims"))
            if op.name == "ReduceMax":
                return x.max(axes, keepdims=keep)
            wide = np.promote_types(x.dtype, accumulator) if x.dtype.kind in "fc" else x.dtype
            return x.sum(axes, wide, keepdims=keep)
        case "ElemAny":
            return (x > 0).any().reshape(1)
        case "Reshape" | "EquivFormat":
            return x.reshape(op.result.shape)
        case "BroadcastTo":
            return np.broadcast_to(x.reshape(()) if x.size == 1 else x, op.result.shape)
        case "Transpose":
            return x.transpose(op.integers("perm"))
        case "Tile":
            return np.tile(x, op.integers("multiples"))
        case "Concat":
            return np.concatenate(operands, op.integers("axis")[0])
        case "Gather":
            return np.take(x, operands[1], op.integers("axis")[0])
        case "StridedSlice":
            return x[slices(op)]
        case "PadAkg":
            widths = list(zip(op.integers("head"), op.integers("tail"), strict=True))
            return np.pad(x, widths, constant_values=op.attrs["pad_val"])
        case "UnPadAkg":
            return _crop(x, tuple(np.subtract(x.shape, op.integers("tail"))))
        case "OneHot":
            return _one_hot(op, *operands)
        case "TransData" if op.attrs["dst_format"] == NZ:
            return to_fractal(x)
        case "TransData":
            return _crop(from_fractal(x), op.integers("output_shape")[-2:])
        case "MatMul" | "BatchMatMul":
            return _matmul(op, operands, accumulator)
        case "Conv2D":
            return _conv(op, *(_widened(array, accumulator) for array in operands))
        case "InplaceAssign" if op.attrs.get("fake_output"):
            return np.zeros(op.result.shape, op.result.dtype)
        case "Assign" | "InplaceAssign":
            return operands[-1]
    raise NotImplementedError(f"the reference has no op {op.name!r}")


def _declared(value: Any, tensor: Tensor) -> np.ndarray:
    """`value` with the tensor's type and shape. Only axes of one may be added or dropped."""
    array = np.asarray(value, tensor.dtype)
    if array.size == 1:
        return np.broadcast_to(array.reshape(()), tensor.shape)
    if [n for n in array.shape if n != 1] != [n for n in tensor.shape if n != 1]:
        raise ValueError(f"{tensor.name} is declared {tensor.shape}, but is {array.shape}")
    return array.reshape(tensor.shape)


def evaluate(
    kernel: Kernel, feeds: Mapping[str, np.ndarray], accumulator: type = np.float64
) -> tuple[Arrays, Arrays]:
    """The outputs, and the new contents of the assigned inputs. Some may be read-only views."""
    values = dict(feeds)
    last_use = {x.name: op for op in kernel.ops for x in op.operands}
    kept = {x.name for x in (*kernel.inputs, *kernel.outputs)}
    with np.errstate(all="ignore"):
        for op in kernel.ops:
            operands = [
                _declared(values[x.name] if x.value is None else x.value, x) for x in op.operands
            ]
            values[op.result.name] = _declared(apply(op, operands, accumulator), op.result)
            if op.name in ASSIGNMENTS:
                stored = _declared(operands[1], op.operands[0])
                for name in values.keys() & kernel.views(op.operands[0].name):
                    values[name] = stored.reshape(values[name].shape)
            for name in {x.name for x in op.operands if last_use[x.name] is op} - kept:
                values.pop(name, None)
    outputs, updated = (
        {x.name: np.asarray(_declared(values[x.name], x), order="C") for x in side}
        for side in (kernel.outputs, kernel.assigned)
    )
    return outputs, updated
