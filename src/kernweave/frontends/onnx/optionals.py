"""Optionals. One that is present is just its value, and one that may be absent is a `Choice`."""

from __future__ import annotations

from kernweave.frontends.onnx.scope import Scope, Structure
from kernweave.frontends.onnx.site import Site
from kernweave.frontends.onnx.values import Choice, Value, equals, rule_out
from kernweave.ir.graph import BOOL
from kernweave.support.errors import check


def _absent_option(value: Choice) -> int | None:
    return next((number for number, x in value.options.items() if x is None), None)


def _optional(scope: Scope, s: Site, operands: list[Value]) -> list[Value]:
    s.attr("type", None)
    return operands[:1] or [None]


def _has_element(scope: Scope, s: Site, operands: list[Value]) -> list[Value]:
    value = operands[0] if operands else None
    if isinstance(value, Choice) and (absent := _absent_option(value)) is not None:
        return [s.b.sizes(1 - equals(value.which, absent), BOOL)]
    return [s.b.constant(value is not None)]


def _element(scope: Scope, s: Site, operands: list[Value]) -> list[Value]:
    value, reason = operands[0], "the optional is empty"
    check(value is not None, reason)
    if isinstance(value, Choice) and (absent := _absent_option(value)) is not None:
        rule_out(s.b, value.which, absent, reason)
        return [value.without(s.b, absent)]
    return [value]


STRUCTURES: dict[str, Structure] = {
    "Identity": lambda scope, s, operands: [operands[0]],
    "Optional": _optional,
    "OptionalHasElement": _has_element,
    "OptionalGetElement": _element,
}
