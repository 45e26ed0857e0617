"""A kernel as the straight-line PyTorch function that a user would write, op for op.

It is source text, and not an interpreter for torch.compile to trace, because every object that
tracing touches becomes a guard that each call has to check.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks.akg.kernel import ASSIGNMENTS, NZ, Kernel, Op, Tensor
from benchmarks.akg.reference import BINARY, shape_in, slices

# These take a Python number for either operand.
_OPERATORS = {
    "Add": "+",
    "Equal": "==",
    "Greater": ">",
    "GreaterEqual": ">=",
    "Less": "<",
    "LessEqual": "<=",
    "LogicalAnd": "&",
    "LogicalOr": "|",
    "Mul": "*",
    "NotEqual": "!=",
    "Pow": "**",
    "RealDiv": "/",
    "Sub": "-",
    "TensorAdd": "+",
}
_FUNCTIONS = {
    "Abs": "abs",
    "CImag": "imag",
    "CReal": "real",
    "Complex": "complex",
    "Exp": "exp",
    "IsInf": "isinf",
    "IsNan": "isnan",
    "Log": "log",
    "LogicalNot": "logical_not",
    "Maximum": "maximum",
    "Minimum": "minimum",
    "Neg": "neg",
    "Reciprocal": "reciprocal",
    "Rsqrt": "rsqrt",
    "Sqrt": "sqrt",
    "Tanh": "tanh",
    "ZerosLike": "zeros_like",
}
_ON_PAIRS = {"CReal": "{}[..., 0]", "CImag": "{}[..., 1]", "Complex": "torch.stack([{}, {}], -1)"}


def works_on_pairs(kernel: Kernel) -> bool:
    """Whether there are complex numbers, and they are only taken apart and put together."""
    users = [op for op in kernel.ops if any(x.dtype.kind == "c" for x in (*op.operands, op.result))]
    return bool(users) and all(op.name in _ON_PAIRS for op in users)


def _dtype(tensor: Tensor) -> str:
    """PyTorch has no arithmetic on uint32, and int32 wraps to the same bits."""
    return "torch.int32" if tensor.dtype == np.uint32 else f"torch.{tensor.dtype.name}"


def _to_fractal(x: str) -> str:
    padded = f"F.pad({x}, (0, -{x}.shape[-1] % 16, 0, -{x}.shape[-2] % 16))"
    return f"{padded}.unflatten(-1, (-1, 16)).unflatten(-3, (-1, 16)).movedim(-2, -4)"


def _from_fractal(x: str) -> str:
    return f"{x}.movedim(-4, -2).flatten(-2).flatten(-3, -2)"


def _cropped(x: str, shape: tuple[int, ...]) -> str:
    return f"{x}[..., {', '.join(f':{size:d}' for size in shape)}]"


def _matmul(op: Op, a: str, b: str, bias: str = "") -> str:
    a = _from_fractal(a) if op.attrs.get("left_format") == NZ else a
    b = _from_fractal(b) if op.attrs.get("right_format") == NZ else b
    a += ".mT" if op.attrs.get("transpose_a") else ""
    b += ".mT" if op.attrs.get("transpose_b") else ""
    return f"{a} @ {b} + {bias}" if bias else f"{a} @ {b}"


def _expression(op: Op, operands: list[str], plain: bool) -> str:
    x, listed, shape = operands[0], ", ".join(operands), op.result.shape
    if op.name in _OPERATORS:
        return f" {_OPERATORS[op.name]} ".join(operands)
    if op.name in _ON_PAIRS and plain:
        return _ON_PAIRS[op.name].format(*operands)
    if op.name in _FUNCTIONS:
        return f"torch.{_FUNCTIONS[op.name]}({listed})"
    widened = [f"{name}.float()" for name in operands] if plain else operands
    match op.name:
        case "Cast":
            return x
        case "AddN":
            return " + ".join(operands)
        case "Select":
            return f"torch.where({x}.bool(), {operands[1]}, {operands[2]})"
        case "ReduceSum" | "ReduceMax":
            method = "sum" if op.name == "ReduceSum" else "amax"
            return f"{x}.{method}({op.integers('axis') or ''}).reshape({shape})"
        case "ElemAny":
            return f"({x} > 0).any()"
        case "Reshape" | "EquivFormat":
            return f"{x}.reshape({shape})"
        case "BroadcastTo":
            return f"{x}.expand({shape})"
        case "Transpose":
            return f"{x}.permute({op.integers('perm')})"
        case "Tile":
            return f"{x}.tile({op.integers('multiples')})"
        case "Concat":
            return f"torch.cat([{listed}], {op.integers('axis')[0]})"
        case "Gather":
            axis = op.integers("axis")[0]
            return f"{x}.index_select({axis}, {operands[1]}.flatten()).reshape({shape})"
        case "StridedSlice":
            return f"{x}[{slices(op)}]"
        case "PadAkg":
            widths = np.ravel([op.integers("head")[::-1], op.integers("tail")[::-1]], "F").tolist()
            return f"F.pad({x}, {widths}, value={float(op.attrs['pad_val'])})"
        case "UnPadAkg":
            return _cropped(x, shape)
        case "OneHot":
            classes = f"torch.arange({op.integers('depth')[0]}, dtype={x}.dtype, device={x}.device)"
            hot = f"{x}[..., None] == {classes}"
            axis = int(op.attrs.get("axis", -1))
            return f"torch.where({hot}, {operands[1]}, {operands[2]}).movedim(-1, {axis})"
        case "TransData" if op.result.format == NZ:
            return _to_fractal(x)
        case "TransData":
            return _cropped(_from_fractal(x), shape[-2:])
        case "MatMul" | "BatchMatMul":
            return _matmul(op, *widened)
        case "Conv2D":  # the permutes are views, which make both operands channels-last
            data, filters = (f"{name}.permute(0, 3, 1, 2)" for name in widened)
            steps = f"stride={op.integers('stride')[-2:]}, dilation={op.integers('dilation')[-2:]}"
            return f"F.conv2d({data}, {filters}, {steps}).permute(0, 2, 3, 1)"
        case "Assign" | "InplaceAssign":
            return operands[-1]
    raise NotImplementedError(f"no PyTorch form of {op.name!r}")


def torch_source(kernel: Kernel, plain: bool, device: str = "cpu") -> str:
    """`def kernel(*inputs)`, which returns the real outputs, dense.

    With `plain`, products are computed in float32 and complex numbers are pairs of floats.
    """
    defined = {x.name: (f"t{number}", x.shape) for number, x in enumerate(kernel.tensors())}

    def shaped(tensor: Tensor, wanted: tuple[int, ...]) -> str:
        name, shape = defined[tensor.name]
        return name if wanted == shape else f"{name}.reshape({wanted})"

    def operand(op: Op, tensor: Tensor) -> str:
        if tensor.value is not None:
            number = np.asarray(tensor.value, tensor.dtype).item()
            if op.name in _OPERATORS and any(x.value is None for x in op.operands):
                return f"({number})"
            return f"torch.full((), {number}, dtype={_dtype(tensor)}, device={device!r})"
        return shaped(tensor, shape_in(op, tensor) if op.name in BINARY else tensor.shape)

    lines = []
    for op in kernel.ops:
        operands, result = [operand(op, x) for x in op.operands], defined[op.result.name][0]
        if op.name in ASSIGNMENTS:
            lines.append(f"{operands[0]}.copy_({operands[1]})")
        value = f"({_expression(op, operands, plain)})"
        if op.result.dtype.kind != "c":
            value += f".to({_dtype(op.result)})"
            value += f".reshape({op.result.shape})" if op.result.size == 1 else ""
        lines.append(f"{result} = {value}")
        if op.name in ("MatMul", "BatchMatMul") and op.result.format == NZ:
            lines.append(f"{result} = {_to_fractal(result)}")
    outputs = ", ".join(f"{shaped(x, x.shape)}.contiguous()" for x in kernel.real_outputs)
    head = f"def kernel({', '.join(defined[x.name][0] for x in kernel.inputs)}):"
    return "\n    ".join([head, *lines, f"return [{outputs}]"])


def torch_function(kernel: Kernel, plain: bool, device: str = "cpu") -> Callable[..., Any]:
    import torch

    scope = {"torch": torch, "F": torch.nn.functional, "inf": math.inf, "nan": math.nan}
    exec(torch_source(kernel, plain, device), scope)
    function: Callable[..., Any] = scope["kernel"]
    return function


def torch_operand(array: np.ndarray, plain: bool) -> Any:
    """An input as the function takes it, in the array's own memory."""
    import torch

    tensor = torch.from_numpy(array.view(np.int32) if array.dtype == np.uint32 else array)
    return torch.view_as_real(tensor) if plain and tensor.is_complex() else tensor
