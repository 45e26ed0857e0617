"""Checks that a saved graph holds nothing that would run as code.

PyTorch pastes a graph's names into Python source, and evaluates its size expressions.
"""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch._export.serde import serialize
from torch.utils._sympy import functions

from kernweave.support.errors import UnsupportedError, check
from kernweave.support.limits import LARGEST_EXPONENT

_ARITHMETIC: tuple[type, ...] = (ast.Expression, ast.keyword, ast.Name, ast.Load, ast.UnaryOp)
_ARITHMETIC += (ast.Compare, ast.unaryop, ast.cmpop, ast.BinOp, ast.Add, ast.Sub, ast.Mult)
_ARITHMETIC += (ast.Div, ast.FloorDiv, ast.Mod)
_SYMPY = "Symbol Integer Rational Float Add Mul Pow Abs floor ceiling And Or Not Piecewise"
_SYMPY += " ExprCondPair Equality Unequality LessThan GreaterThan StrictLessThan StrictGreaterThan"
_FUNCTIONS = {*_SYMPY.split(), *(name for name in vars(functions) if name[0].isupper())}
_POWER = re.compile("Pow|Shift")
_QUOTABLE = re.compile(r"[^\"'\\\x00-\x1f]*")
_NOT_CODE = ("in_spec", "out_spec", "guards_code", "as_string", "as_strings")


def _texts(data: Any, key: str = "") -> Iterator[tuple[str, str]]:
    """Yields each string in a JSON value, with the name of the member that holds it."""
    if isinstance(data, dict):
        for name, value in data.items():
            yield from () if name == "metadata" else _texts(value, name)
    elif isinstance(data, list):
        for item in data:
            yield from _texts(item, key)
    elif isinstance(data, str):
        yield key, data


def _is_modest_power(call: ast.Call) -> bool:
    """Returns whether a power or shift is small enough to evaluate, and holds no other."""
    inner = [x for part in call.args for x in ast.walk(part)]
    if any(isinstance(x, ast.Name) and _POWER.search(x.id) for x in inner):
        return False
    exponent = [x for part in call.args[1:] for x in ast.walk(part)]
    numbers = [x.value for x in exponent if isinstance(x, ast.Constant) and type(x.value) is int]
    return len(numbers) <= 2 and max(numbers, default=0) <= LARGEST_EXPONENT


def _check_size(text: str) -> None:
    for part in ast.walk(ast.parse(text, mode="eval")):
        plain = isinstance(part, _ARITHMETIC)
        if isinstance(part, ast.Call):
            name = ast.unparse(part.func)
            plain = name in _FUNCTIONS and (not _POWER.search(name) or _is_modest_power(part))
        elif isinstance(part, ast.Constant):
            plain = bool(re.fullmatch(r"[\w.+-]+", str(part.value)))
        check(plain, f"{text!r} is not a size")


def _check_operator(name: str) -> None:
    """Checks that a name is an operator.

    PyTorch would accept any attribute that it can reach, such as `torch.os.system`.
    """
    check(bool(re.fullmatch(r"\w+(\.\w+)*", name)), f"{name!r} is not an operator")
    found = serialize.GraphModuleDeserializer.deserialize_operator(None, name)
    if isinstance(found, torch._ops.OpOverload):
        if any(x.name in ("filename", "path") for x in found._schema.arguments):
            raise UnsupportedError(f"{name} would open a file")
        return
    is_known = isinstance(found, str | torch._ops.HigherOrderOperator)  # a str if not installed
    is_wrapper = re.fullmatch(r"torch\._functorch\.predispatch\._\w+", name) and (
        getattr(found, "__module__", "") == "torch._functorch.predispatch"
    )
    is_arithmetic = any(found is op for op in serialize._SYM_OPS)
    check(is_known or is_arithmetic or bool(is_wrapper), f"{name!r} is not an operator")


def check_quotable(name: str) -> None:
    """Checks that a name cannot break out of a Python string literal."""
    check(bool(_QUOTABLE.fullmatch(name)), f"{name!r} cannot be a name in a program")


def check_graph(data: Any) -> None:
    """Checks every string in a graph's JSON, according to how PyTorch will use it."""
    for key, text in dict.fromkeys(_texts(data)):
        if key == "expr_str":
            _check_size(text)
        elif key in ("target", "as_operator"):
            _check_operator(text)
        elif key in ("name", "as_name", "forward_arg_names"):
            check(not text or text.isidentifier(), f"{text!r} cannot be a name in a program")
        elif key not in _NOT_CODE:
            check_quotable(text)
