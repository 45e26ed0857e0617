"""A program's inputs, and the symbols for their sizes."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from numbers import Integral
from typing import Any

import numpy as np
import sympy
import torch

from kernweave.contract.signature import ValueSymbol
from kernweave.contract.symbolic import Dim, Symbol
from kernweave.frontends.torch.examples import expression_of
from kernweave.frontends.torch.program import Program
from kernweave.frontends.torch.sizes import Sizes
from kernweave.frontends.torch.tensors import check_plain, dtype_of
from kernweave.ir.graph import INT64, Node
from kernweave.ir.origin import Origin
from kernweave.support.errors import ModelError, UnsupportedError, check


def _tensors(inputs: Mapping[str, Any]) -> dict[str, Any]:
    examples = {name: node.meta["val"] for name, node in inputs.items()}
    return {name: x for name, x in examples.items() if isinstance(x, torch.Tensor)}


def _dynamic_sizes(inputs: Mapping[str, Any]) -> dict[Any, str]:
    """Names each dynamic size of the inputs, since PyTorch's own symbols are only numbered."""
    names: dict[Any, str] = {}
    for name, tensor in _tensors(inputs).items():
        for axis, size in enumerate(map(expression_of, tensor.shape)):
            if not isinstance(size, int) and not size.is_Integer:
                is_batch = axis == 0 and tensor.ndim > 1 and "batch" not in names.values()
                names.setdefault(size, "batch" if is_batch else f"{name}_{axis}")
    return names


def axis_names(inputs: Mapping[str, Any]) -> dict[str, list[str] | None]:
    """Returns, for each input, the name of each axis. A fixed axis has an empty name."""
    names, tensors = _dynamic_sizes(inputs), _tensors(inputs)
    shapes = {name: tensors[name].shape if name in tensors else () for name in inputs}
    return {name: [names.get(expression_of(n), "") for n in x] for name, x in shapes.items()}


def _is_size(value: Any) -> bool:
    return isinstance(value, Integral) and int(value) >= 0


def _chosen(program: Program, names: dict[Any, str], shapes: Mapping[str, Any]) -> dict[Any, Dim]:
    """Returns each dynamic size as a symbol, or as the number that `shapes` gives it."""
    sizes: dict[Any, Dim] = {size: Symbol(name).expr for size, name in names.items()}
    tensors, by_name = _tensors(program.inputs), {name: size for size, name in names.items()}
    for name, given in shapes.items():
        pairs: Iterable[tuple[Any, Any]]
        if name in tensors:
            declared = [expression_of(size) for size in tensors[name].shape]
            fits = isinstance(given, list | tuple) and len(given) == len(declared)
            check(fits, f"input {name!r} has {len(declared)} axes, so {given!r} is not its shape")
            pairs = zip(declared, given, strict=True)
        elif name in by_name:
            pairs = [(by_name[name], given)]
        else:
            raise ModelError(
                f"shapes names {name!r}, but the inputs are {list(program.inputs)} "
                f"and the open sizes are {list(by_name)}"
            )
        for size, value in pairs:
            now = sizes[size] if size in sizes else int(size)
            if value is None or (isinstance(value, str) and size in sizes):
                continue
            fits = _is_size(value) and (not isinstance(now, int) or now == value)
            check(fits, f"shapes gives {name!r} the size {value!r} where it has {now}")
            if size in sizes:
                sizes[size] = int(value)
    return sizes


def _bind(sizes: Sizes, chosen: dict[Any, Dim]) -> None:
    """Gives PyTorch's symbols their values in terms of the inputs' sizes.

    An axis may be declared as `a * symbol + c`, and its size is then required to have that form.
    """
    sizes.known |= {e: size for e, size in chosen.items() if e.is_Symbol}
    for e, size in chosen.items():
        for symbol in e.free_symbols - sizes.known.keys():
            slope, offset = e.coeff(symbol), e.subs(symbol, 0)
            if sympy.expand(slope * symbol + offset - e) != 0 or not slope.is_Integer or slope < 1:
                raise UnsupportedError(f"Kernweave does not support an input of the size {e}")
            sizes.known[symbol] = (size - sizes.dim(offset)) // int(slope)
        sizes.b.require(size, "==", sizes.dim(e), "the size is derived from another")


def declare_inputs(sizes: Sizes, program: Program, shapes: Mapping[str, Any]) -> dict[Any, Node]:
    """Declares the program's inputs, and returns each tensor's node by its placeholder."""
    b, values = sizes.b, {}
    b.origins = (Origin.part("the inputs"),)
    chosen = _chosen(program, _dynamic_sizes(program.inputs), shapes)
    tensors = _tensors(program.inputs)
    for name, node in program.inputs.items():
        if name in tensors:
            tensor = tensors[name]
            try:
                check_plain(tensor)
                dtype = dtype_of(tensor.dtype)
            except UnsupportedError as error:
                raise UnsupportedError(
                    f"input {name!r}: Kernweave does not support {error}"
                ) from None
            order = program.orders.get(name, range(tensor.ndim))
            axes = [expression_of(tensor.shape[axis]) for axis in order]
            stored = b.input(name, dtype, tuple(chosen[e] if e in chosen else int(e) for e in axes))
            values[node] = b.transpose(stored, np.argsort(order).tolist())
            continue
        b.input(name, INT64, ())
        symbol = expression_of(node.meta["val"])
        if symbol not in chosen and symbol.is_Symbol:
            b.value_symbols[f"{name}[0]"] = ValueSymbol(f"{name}[0]", name, 0)
            sizes.known[symbol] = Symbol(f"{name}[0]", signed=True).expr
    _bind(sizes, chosen)
    return {node: b.conform(x, sizes.shape(node.meta["val"])) for node, x in values.items()}
