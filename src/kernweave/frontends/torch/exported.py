"""A `torch.export.ExportedProgram` as a model."""

from __future__ import annotations

import ast
import functools
import math
import operator
import re
import warnings
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import sympy
import torch
from torch.export.graph_signature import ConstantArgument, InputKind, OutputKind

from kernweave.frontends.imported import Imported, refusal
from kernweave.frontends.torch.aliasing import share_memory
from kernweave.frontends.torch.examples import expression_of
from kernweave.frontends.torch.importer import import_program
from kernweave.frontends.torch.inputs import axis_names
from kernweave.frontends.torch.lowering import decompositions, kept_whole
from kernweave.frontends.torch.program import Program, uses_autocast
from kernweave.frontends.torch.registry import converter_for
from kernweave.frontends.torch.tensors import digests
from kernweave.support.errors import ModelError, UnsupportedError, check
from kernweave.support.limits import LARGEST_EXPONENT

_STORED = (InputKind.PARAMETER, InputKind.BUFFER, InputKind.CONSTANT_TENSOR)
_STATE = (OutputKind.BUFFER_MUTATION, OutputKind.PARAMETER_MUTATION)
_RESULTS = (OutputKind.USER_OUTPUT, OutputKind.USER_INPUT_MUTATION, *_STATE)
_SIZE = re.compile(r"L((?:\[[^\]]+\]|\.\w+)+?)\.size\(\)\[(\d+)\]|L((?:\[[^\]]+\])+)")


def _power(base: Any, exponent: Any) -> Any:
    if any(isinstance(x, int) and x > n for x, n in ((base, 2**64), (exponent, LARGEST_EXPONENT))):
        raise OverflowError
    return base**exponent


_OPERATORS: dict[Any, Any] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Div: operator.truediv,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.And: operator.and_,
    ast.Or: operator.or_,
    ast.USub: operator.neg,
    ast.Not: torch.sym_not,
    ast.Pow: _power,
    "min": torch.sym_min,
    "max": torch.sym_max,
    "torch.sym_float": torch.sym_float,
    "math.floor": math.floor,
    "math.ceil": math.ceil,
    "math.trunc": math.trunc,
}


def _evaluated(tree: ast.expr, names: Mapping[str, Any]) -> Any:
    """Evaluates a Python expression of arithmetic. Anything else raises KeyError."""
    kind: Any
    match tree:
        case ast.Constant(int() | float() as value):
            return value
        case ast.Name(name):
            return names[name]
        case ast.BinOp(left, op, right):
            kind, operands = type(op), [left, right]
        case ast.Compare(left, [relation], [right]):
            kind, operands = type(relation), [left, right]
        case ast.BoolOp(joint, operands):
            kind = type(joint)
        case ast.UnaryOp(sign, operand):
            kind, operands = type(sign), [operand]
        case ast.Call(function, operands):
            kind = ast.unparse(function)
        case _:
            raise KeyError(tree)
    function, values = _OPERATORS[kind], [_evaluated(x, names) for x in operands]
    return functools.reduce(function, values) if values[1:] else function(*values)


def _guard(code: str, inputs: Mapping[str, Any]) -> Any:
    """Parses a condition that a program holds only as Python, such as `L['x'].size()[0] > 4`."""
    names: dict[str, Any] = {}

    def named(found: re.Match[str]) -> str:
        path = re.findall(r"\w+", found[1] or found[3])
        node = list(inputs.values())[int(path[1])] if path[0] == "flat_args" else None
        example = (node or inputs["_".join(path).lower()]).meta["val"]
        name = f"size{len(names)}"
        names[name] = example.shape[int(found[2])] if found[2] else example
        return name

    try:
        tree = ast.parse(_SIZE.sub(named, code), mode="eval").body
        return sympy.sympify(expression_of(_evaluated(tree, names)), strict=True)
    except (ArithmeticError, LookupError, RecursionError, SyntaxError, TypeError, ValueError):
        raise UnsupportedError(f"Kernweave does not support the condition {code}") from None


def _conditions(exported: Any, guards: list[str], inputs: Mapping[str, Any]) -> list[Any]:
    """Returns everything that tracing assumed about the sizes, as SymPy conditions."""
    conditions = []
    for size, limits in exported.range_constraints.items():
        # Tracing takes each dynamic size to be at least 2, but PyTorch itself then accepts less.
        if limits.lower.is_Integer and limits.lower > 2:
            conditions.append(sympy.Ge(size, limits.lower, evaluate=False))
        if limits.upper.is_Integer:
            conditions.append(sympy.Le(size, limits.upper, evaluate=False))
    mode = torch._guards.detect_fake_mode([node.meta["val"] for node in inputs.values()])
    if mode is not None and mode.shape_env is not None:
        conditions += [mode.shape_env.replace(guard.expr) for guard in mode.shape_env.guards]
    of_sizes = (code for code in guards if not re.search(r"\.(stride|storage_offset)\(", code))
    return conditions + [_guard(code, inputs) for code in of_sizes]


def _inputs(exported: Any) -> dict[str, Any]:
    """Returns the inputs' placeholders by name, without the arguments exported as constants."""
    nodes = {node.name: node for node in exported.graph.find_nodes(op="placeholder")}
    given = (x.arg for x in exported.graph_signature.input_specs if x.kind == InputKind.USER_INPUT)
    return {x.name: nodes[x.name] for x in given if not isinstance(x, ConstantArgument)}


def _weights(exported: Any, refused: dict[str, list[str]]) -> dict[Any, Any]:
    """Returns the stored tensors by placeholder. Unsupported inputs are added to `refused`."""
    weights, stored = {}, exported.state_dict | exported.constants
    placeholders = exported.graph.find_nodes(op="placeholder")
    for spec, node in zip(exported.graph_signature.input_specs, placeholders, strict=True):
        if spec.kind in _STORED:
            weights[node] = stored[spec.target]
        elif spec.kind != InputKind.USER_INPUT:
            refused.setdefault(f"a {spec.kind.name.lower()} input", []).append(node.name)
    return weights


def _outputs(exported: Any, *kinds: Any) -> list[tuple[Any, Any]]:
    """Returns the spec and the node of each output that is of one of these kinds."""
    pairs = zip(
        exported.graph_signature.output_specs, exported.graph.output_node().args[0], strict=True
    )
    return [(spec, node) for spec, node in pairs if spec.kind in kinds]


def _state(exported: Any) -> dict[str, tuple[Any, Any]]:
    """Returns the placeholder and the next value of each weight that the program updates."""
    specs, nodes = exported.graph_signature.input_specs, exported.graph.find_nodes(op="placeholder")
    by_name = {spec.target: node for spec, node in zip(specs, nodes, strict=True)}
    return {x.target: (by_name[x.target], new) for x, new in _outputs(exported, *_STATE)}


def _check_apart(state: Mapping[str, Any], weights: Mapping[Any, Any]) -> None:
    """Refuses state that another weight in use would have to change with."""
    shared = [
        name
        for name, (node, _) in state.items()
        if any(
            x is not node and x.users and share_memory(weights[node], weights[x]) for x in weights
        )
    ]
    if shared:
        raise UnsupportedError(refusal({"an updated buffer that shares its memory": shared}))


def output_names(keys: Any, count: int) -> list[str]:
    """Names the outputs by their keys if the result is a flat dictionary, and else by number."""
    if isinstance(keys, list) and len(keys) == count and all(isinstance(x, str) for x in keys):
        return keys
    return ["output"] if count == 1 else [f"output_{n}" for n in range(count)]


class Exported:
    """An exported program. It is decomposed into supported operators when first needed."""

    def __init__(
        self, exported: Any, label: str, keys: Any = None, guards: Sequence[str] = ()
    ) -> None:
        self._guards = [*guards, *exported._guards_code]
        self._exported, self._label = exported, label
        self._keys = keys or exported.call_spec.out_spec.context
        self.axis_names = axis_names(_inputs(exported))

    def _lowered(self) -> Any:
        table = torch.export.default_decompositions()
        for op in [op for op in table if converter_for(op)] + kept_whole():
            table.pop(op, None)
        table.update(decompositions())
        # The program has its own autocast regions, and the caller's must not add to them.
        with warnings.catch_warnings(), torch.autocast("cpu", enabled=False):
            warnings.filterwarnings("ignore", ".*LeafSpec", FutureWarning)  # PyTorch's own use
            try:
                return self._exported.run_decompositions(table)
            except Exception as error:  # tracing fails in as many ways as there are operators
                reason = f"{type(error).__name__}: {str(error).strip()}".partition("\n")[0]
                raise ModelError(f"PyTorch cannot trace the program ({reason})") from error

    @cached_property
    def _program(self) -> Program:
        exported = self._lowered()
        # Lowering may rename the inputs.
        lowered = _inputs(exported).values()
        check(len(lowered) == len(self.axis_names), "its signature and its graph differ in inputs")
        inputs = dict(zip(self.axis_names, lowered, strict=True))
        refused: dict[str, list[str]] = {}
        weights = _weights(exported, refused)
        _check_apart(state := _state(exported), weights)
        for spec, _ in _outputs(exported, *set(OutputKind).difference(_RESULTS)):
            reason = f"a {spec.kind.name.lower().replace('_', ' ')}"
            refused.setdefault(reason, []).append(spec.target or spec.arg.name)
        if refused:
            raise UnsupportedError(refusal(refused))
        names = {node.name: name for name, node in inputs.items()}
        updates = {
            names[x.target]: new for x, new in _outputs(exported, OutputKind.USER_INPUT_MUTATION)
        }
        results = [node for _, node in _outputs(exported, OutputKind.USER_OUTPUT)]
        named = zip(output_names(self._keys, len(results)), results, strict=True)
        outputs = {name: x for name, x in named if x is not None}
        conditions = _conditions(exported, self._guards, inputs)
        return Program(
            exported.graph_module,
            inputs,
            weights,
            outputs,
            updates,
            conditions,
            state=state,
            rounds_results=uses_autocast(self._exported.graph_module),
        )

    def contents(self) -> list[Any]:
        """Returns everything that decides what the program computes.

        It records the weights' digests, so that a write before they are packed is noticed.
        """
        program = self._program
        program.digests = dict(zip(program.weights, digests(program.weights.values()), strict=True))
        return [program.description(), *program.digests.values()]

    def convert(self, shapes: Mapping[str, Any] | None) -> Imported:
        try:
            return import_program(self._program, shapes)
        except (ModelError, UnsupportedError) as error:
            raise error.within(self._label) from None
