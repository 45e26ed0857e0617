"""A Jinja sandbox that charges fuel for everything that a template does.

Jinja's hooks cover calls, arithmetic and item lookups, and its filters and tests can be wrapped. It
has no hook in loops, comparisons, slices, `~` or printing, so `_Meter` inserts charges for those
into the parsed template.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from types import BuiltinMethodType, FunctionType, MethodType
from typing import Any

import jinja2
from jinja2 import nodes
from jinja2.filters import sync_do_join
from jinja2.runtime import BlockReference, Context, LoopContext, Macro
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Joiner
from jinja2.visitor import NodeTransformer

from kernweave.generation.template import costs, fuel
from kernweave.support.errors import ModelError

_OPERATION_STEPS = 4  # what any operator, filter, test or call costs, besides its data
_BODIES = ("body", "else_")  # the fields of a statement that hold other statements
# Calling one of these runs more of the template, which pays for itself, or does next to nothing.
_FREE_TO_CALL = (Macro, LoopContext, BlockReference, Joiner, jinja2.Undefined)


def _refuse(name: str) -> costs.Cost:
    def cost(*values: Any, **named: Any) -> None:
        raise ModelError(f"it uses {name}, which is not supported")

    return cost


def _metered(operation: Callable[..., Any], cost: costs.Cost) -> Callable[..., Any]:
    """Returns a filter or test that pays `cost`, runs `operation`, and pays for the result."""

    @jinja2.pass_context  # This also keeps Jinja from running it while it compiles.
    def run(context: Context, /, *values: Any, **named: Any) -> Any:
        fuel.spend(_OPERATION_STEPS)
        cost(*values, **named)
        result = context.call(operation, *values, **named)
        if cost is costs.free or isinstance(result, LoopContext):
            return result
        is_lazy = isinstance(result, Iterator)
        return fuel.LazyItems(result) if is_lazy else fuel.spend_on_result(result)

    return run


@jinja2.pass_context
def _spend(context: Context, value: Any, steps: int) -> Any:
    fuel.spend(steps)
    return value


@jinja2.pass_context
def _compared(context: Context, value: Any) -> Any:
    costs.OPERATORS["=="](value)
    return value


@jinja2.pass_context
def _unpacked(context: Context, value: Any) -> Any:
    fuel.spend(fuel.length_of(value))
    return value


@jinja2.pass_context
def _sliced(context: Context, value: Any) -> Any:
    return fuel.spend_on_result(value)


@jinja2.pass_context
def _printed(context: Context, value: Any) -> str:
    fuel.spend_on_processing(fuel.size_of(value))
    return value if isinstance(value, str) else fuel.spend_on_result(str(value))


# The filters that `_Meter` inserts. A template cannot spell their names.
_CHARGES = {
    "<spend>": _spend,
    "<compared>": _compared,
    "<unpacked>": _unpacked,
    "<sliced>": _sliced,
    "<printed>": _printed,
}


def _through(name: str, value: nodes.Expr, *constants: int) -> nodes.Filter:
    """Returns the expression `value | name(constants)`."""
    arguments = [nodes.Const(constant) for constant in constants]
    return nodes.Filter(value, name, arguments, [], None, None, lineno=value.lineno)


def _steps_of(node: nodes.Node) -> int:
    """Returns the cost of running a node once: a step for each part, except for nested bodies."""
    text = getattr(node, "data", None) or getattr(node, "value", None)
    steps = 1 + (len(text) // fuel.PROCESSED_PER_STEP if isinstance(text, str) else 0)
    return steps + sum(map(_steps_of, node.iter_child_nodes(exclude=_BODIES)))


class _Meter(NodeTransformer):
    """Inserts the charges into a parsed template."""

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> Any:
        """Makes each body pay for its statements whenever it is entered."""
        bodies = [body for name in _BODIES if isinstance(body := getattr(node, name, 0), list)]
        # A loop's variables and a macro's parameters are bound again for each entry.
        binds_names = isinstance(node, nodes.For | nodes.Macro | nodes.CallBlock)
        entry = _steps_of(node) if binds_names else 0
        charges = [entry + sum(map(_steps_of, body)) for body in bodies]
        super().generic_visit(node)
        for body, steps in zip(bodies, charges, strict=True):
            if steps:
                body.insert(0, nodes.ExprStmt(_through("<spend>", nodes.Const(None), steps)))
        for name in ("dyn_args", "dyn_kwargs"):  # as in `f(*items)`
            if (items := getattr(node, name, None)) is not None:
                setattr(node, name, _through("<unpacked>", items))
        return node

    def visit_For(self, node: nodes.For) -> nodes.For:
        """In `for x in items if test`, the test also runs for items that never reach the body."""
        steps = _steps_of(node)
        self.generic_visit(node)
        if isinstance(node.test, nodes.Expr):
            node.test = _through("<spend>", node.test, steps)
        return node

    def visit_Output(self, node: nodes.Output) -> nodes.Output:
        self.generic_visit(node)
        fixed = nodes.Const | nodes.TemplateData  # `_steps_of` counts their text
        node.nodes = [x if isinstance(x, fixed) else _through("<printed>", x) for x in node.nodes]
        return node

    def visit_Concat(self, node: nodes.Concat) -> nodes.Filter:
        self.generic_visit(node)
        return _through("<concatenate>", nodes.List(node.nodes, lineno=node.lineno))

    def visit_Compare(self, node: nodes.Compare) -> nodes.Compare:
        self.generic_visit(node)
        # Equality with a constant reads no more than the constant, which `_steps_of` counts.
        if not all(x.op in ("eq", "ne") and isinstance(x.expr, nodes.Const) for x in node.ops):
            node.expr = _through("<compared>", node.expr)
            for operand in node.ops:
                operand.expr = _through("<compared>", operand.expr)
        return node

    def visit_Pair(self, node: nodes.Pair) -> nodes.Pair:
        """The key of a dict's entry is hashed, which reads as much of it as comparing does."""
        self.generic_visit(node)
        node.key = _through("<compared>", node.key)
        return node

    def visit_Getitem(self, node: nodes.Getitem) -> nodes.Expr:
        self.generic_visit(node)
        return _through("<sliced>", node) if isinstance(node.arg, nodes.Slice) else node


class _Dict:
    """Stands in for `dict`, as in transformers. The class itself could change or nest values."""

    def __call__(self, /, *pairs: Any, **named: Any) -> dict[Any, Any]:
        return dict(*pairs, **named)

    def fromkeys(self, keys: Iterable[Any], value: Any = None) -> dict[Any, Any]:
        return dict.fromkeys(keys, value)


def _concat(pieces: Iterable[str]) -> str:
    """Joins the output of a macro or of a `{% set %}` block."""
    pieces = list(pieces)
    fuel.check_size(sum(map(len, pieces)))
    return str(fuel.spend_on_result("".join(pieces)))


class MeteredSandbox(ImmutableSandboxedEnvironment):
    """A sandbox whose templates spend fuel. They must be rendered within `fuel.full_tank()`.

    `filters` and `functions` are added to Jinja's own. Each needs an entry in costs.py.
    """

    intercepted_binops = frozenset(ImmutableSandboxedEnvironment.default_binop_table)
    concat = staticmethod(_concat)

    def __init__(
        self,
        filters: Mapping[str, Callable[..., Any]],
        functions: Mapping[str, Callable[..., Any]],
        **settings: Any,
    ) -> None:
        super().__init__(optimized=False, **settings)  # Folding constants would run them unmetered.
        self.globals.update(functions, dict=_Dict())
        self._function_costs = {
            id(function): costs.FUNCTIONS.get(name) or _refuse(f"the function {name!r}")
            for name, function in self.globals.items()
        }
        concatenate = _metered(sync_do_join, costs.OPERATORS["~"])
        self.filters = {
            name: _metered(operation, costs.FILTERS.get(name) or _refuse(f"the filter {name!r}"))
            for name, operation in {**self.filters, **filters}.items()
        }
        self.filters.update({**_CHARGES, "<concatenate>": concatenate})
        tests: dict[str, Any] = self.tests
        self.tests = {
            name: _metered(test, costs.TESTS.get(name) or _refuse(f"the test {name!r}"))
            for name, test in tests.items()
        }

    def metered_template(self, text: str) -> jinja2.Template:
        parsed = _Meter().visit(self.parse(text))
        parsed.set_environment(self)
        return self.from_string(parsed.set_lineno(1))

    def getitem(self, obj: Any, argument: Any) -> Any:
        fuel.spend(1 + fuel.size_of(argument) // fuel.COPIED_PER_STEP)  # The key is hashed.
        return super().getitem(obj, argument)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        fuel.spend(_OPERATION_STEPS)
        costs.OPERATORS[operator](left, right)
        return fuel.spend_on_result(super().call_binop(context, operator, left, right))

    def _pay_for_call(self, function: Any, values: tuple[Any, ...], named: dict[str, Any]) -> None:
        if cost := self._function_costs.get(id(function)):
            return cost(*values, **named)
        if isinstance(function, FunctionType):  # The sandbox wraps `str.format` in a function.
            function = getattr(function, "__wrapped__", function)
        if not isinstance(function, BuiltinMethodType | MethodType):
            raise ModelError(f"it calls a {type(function).__name__}, which is not a function")
        name = function.__name__
        cost = costs.METHODS.get(name) or _refuse(f"the method {name!r}")
        cost(function.__self__, *values, **named)

    def call(self, context: Context, function: Any, /, *values: Any, **named: Any) -> Any:
        fuel.spend(2 * _OPERATION_STEPS)
        if isinstance(function, _FREE_TO_CALL):
            return super().call(context, function, *values, **named)
        # Within a loop or a block, Jinja passes its local variables along with each call.
        given = {key: x for key, x in named.items() if key not in ("_loop_vars", "_block_vars")}
        self._pay_for_call(function, values, given)
        result = super().call(context, function, *values, **given)
        if isinstance(result, list):  # The parts of a split are new strings.
            fuel.spend(len(result))
        return fuel.spend_on_result(result)
