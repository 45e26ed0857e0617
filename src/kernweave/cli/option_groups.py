"""Lets several commands share a group of options, which a dataclass declares."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import fields, is_dataclass
from functools import wraps
from typing import Any, get_type_hints


def _parameters(function: Any) -> list[inspect.Parameter]:
    hints = get_type_hints(function, include_extras=True)
    parameters = inspect.signature(function).parameters.values()
    return [x.replace(kind=x.KEYWORD_ONLY, annotation=hints[x.name]) for x in parameters]


def with_option_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Shows the parser the fields of each dataclass that the command takes, in its place."""
    own = _parameters(command)
    groups: dict[str, Any] = {x.name: x.annotation for x in own if is_dataclass(x.annotation)}
    flat = [y for x in own for y in (_parameters(x.annotation) if x.name in groups else [x])]

    @wraps(command)
    def run(**given: Any) -> None:
        made = {
            name: group(**{x.name: given.pop(x.name) for x in fields(group)})
            for name, group in groups.items()
        }
        command(**given, **made)

    vars(run)["__signature__"] = inspect.Signature(flat)
    run.__annotations__ = {x.name: x.annotation for x in flat}
    return run
