"""Describes a group's kernel, and writes that description in the form that tuning tables hash.

Users' tuning tables file each measurement under the `kernel_digest` of a description. The text
written here is therefore a stored format. It spells out every name itself, so that classes and
their fields can be renamed freely. The names of ops and of their attributes are part of the text,
and must stay.
"""

from __future__ import annotations

import hashlib
from collections.abc import Collection, Hashable, Mapping
from functools import cache
from typing import Any

import numpy as np

from kernweave.contract.formula_graph import remembered
from kernweave.contract.symbolic import Atom, Call, Dim, Expr, Shape, Symbol, as_atom
from kernweave.fusion.groups import Group, is_free
from kernweave.ir.cells import Activation, Cell
from kernweave.ir.graph import Node
from kernweave.ir.interpreter import static_value
from kernweave.ir.ops.windows import Window

_LONGEST_CALL = 1 << 12  # characters; a longer division, minimum or maximum is written as a digest


@cache
def _name_of(dtype: np.dtype[Any]) -> str:
    return dtype.name  # which NumPy works out anew each time


def describe_group(
    group: Group, strides: Mapping[Node, Shape], overwriting: Collection[Node]
) -> tuple[Hashable, list[Node]]:
    """Returns all that a group's code depends on, and its nodes in the description's order.

    Groups with equal descriptions get the same code. `strides` are those of the padded tensors,
    and `overwriting` holds the nodes that are stored over an input.
    """
    nodes = list(group.stored)
    numbers = {node: number for number, node in enumerate(nodes)}
    entries: list[Hashable] = [group.domain, group.axes, len(nodes)]
    for node in nodes:  # The list grows as operands are found.
        entries.append((_name_of(node.dtype), node.shape, node.static, strides.get(node)))
        entries.append(node in overwriting)
        if node.static and node.size == 1 and is_free(node):
            entries.append(static_value(node).tobytes())
        elif node.op == "widen":
            entries.append((tuple(node.attrs.items()), *(x.dtype.name for x in node.inputs)))
        elif group.computes(node):
            for operand in node.inputs:
                if numbers.setdefault(operand, len(nodes)) == len(nodes):
                    nodes.append(operand)
            operands = tuple(numbers[operand] for operand in node.inputs)
            attrs = tuple(item for item in node.attrs.items() if item[0] != "output")
            entries.append((node.op, attrs, operands, group.members.get(node)))
    return tuple(entries), nodes


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


@remembered
def _call_text(call: Call) -> str:
    if call.function == "//":
        text = "({}//{})".format(*map(_bracketed_text, call.operands))
    else:
        text = "{}({}, {})".format(call.function, *map(serialised, call.operands))
    return text if len(text) <= _LONGEST_CALL else f"#{_digest(text)}"


def _atom_text(atom: Atom) -> str:
    if isinstance(atom, Symbol):
        return atom.name
    assert isinstance(atom, Call)
    return _call_text(atom)


def _bracketed_text(size: Dim) -> str:
    text = serialised(size)
    return text if isinstance(size, int) or as_atom(size) else f"({text})"


def _expression_text(size: Expr) -> str:
    text = ""
    for atoms, factor in size.terms:
        number = [] if abs(factor) == 1 and atoms else [str(abs(factor))]
        signs = (" + ", " - ") if text else ("", "-")
        text += signs[factor < 0] + "*".join([*number, *map(_atom_text, atoms)])
    return text


def _record_text(name: str, /, **fields: Any) -> str:
    return f"{name}({', '.join(f'{key}={serialised(x)}' for key, x in fields.items())})"


def serialised(value: Any) -> str:
    """Returns the stored text of a description, or of any value in one."""
    match value:
        case np.bool_():
            return f"np.{bool(value)}_"
        case np.integer() | np.floating():
            return f"np.{value.dtype.name}({value!s})"
        case None | int() | float() | str() | bytes():
            return repr(value)  # Python's own literal
        case Expr():
            return _expression_text(value)
        case np.dtype():
            return f"dtype('{value.name}')" if value.isbuiltin != 2 else f"dtype({value.name})"
        case Activation(name, alpha, beta):
            return _record_text("Activation", name=name, alpha=alpha, beta=beta)
        case Window():
            return _record_text(
                "Window",
                sizes=value.sizes,
                strides=value.strides,
                dilations=value.dilations,
                before=value.before,
                after=value.after,
            )
        case Cell():
            return _record_text(
                "Cell",
                kind=value.kind,
                activations=value.activations,
                clip=value.clip,
                couples_gates=value.couples_gates,
                resets_product=value.resets_product,
            )
        case tuple():
            return f"({', '.join(map(serialised, value))}{',' * (len(value) == 1)})"
    raise TypeError(f"an op's attribute cannot be a {type(value).__name__}: it has no stored form")


def kernel_digest(description: Hashable) -> str:
    """Returns the name under which tuning tables file a kernel."""
    return _digest(serialised(description))
