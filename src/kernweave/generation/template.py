"""Running a chat template, which is a program from the model's folder."""

from __future__ import annotations

import json
import sys
from collections.abc import Iterator, Mapping, Sized
from contextlib import contextmanager
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension
from jinja2.sandbox import ImmutableSandboxedEnvironment

from kernweave.support.errors import InputError
from kernweave.support.limits import GROWTH, MOST_TEMPLATE_STEPS, MOST_TEMPLATE_TEXT, check_limit


class _GenerationTag(Extension):
    """Templates mark the assistant's part with it, for training. It changes no text."""

    tags = {"generation"}

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(["*", "**"])

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        """These two make a vast value in one step."""
        for value, times in ((left, right), (right, left)):
            if isinstance(times, int) and isinstance(value, Sized):
                check_limit(len(value) * times, MOST_TEMPLATE_STEPS, "it repeats to {} items")
        if isinstance(left, int) and isinstance(right, int):
            bits = left.bit_length() * (right if operator == "**" else 1)
            check_limit(bits, 1 << 12, "it makes a number of {} bits")
        return super().call_binop(context, operator, left, right)


def _reject(message: str) -> NoReturn:
    raise InputError(f"the chat template refuses these messages: {message}")


def _environment() -> jinja2.Environment:
    """With the settings and helpers that templates on the hub are written for."""
    extensions: list[Any] = ["jinja2.ext.loopcontrols", _GenerationTag]
    box = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
    box.filters["tojson"] = lambda value, **how: json.dumps(value, **{"ensure_ascii": False} | how)
    box.globals.update(raise_exception=_reject)
    box.globals.update(tools=None, documents=None)  # `is none` is false of an undefined name
    return box


@lru_cache(16)
def _compiled(text: str) -> jinja2.Template:
    """One chat is rendered several times, and compiling takes far longer than rendering."""
    return _environment().from_string(text)


@contextmanager
def _counting_steps() -> Iterator[None]:
    """Jinja has no hook in its loops, so the lines of the template's own code are traced."""
    steps, earlier = 0, sys.gettrace()

    def step(frame: Any, event: str, argument: Any) -> Any:
        nonlocal steps
        steps += 1
        check_limit(steps, MOST_TEMPLATE_STEPS, "it takes {} steps")
        return step

    sys.settrace(lambda frame, *_: step if frame.f_code.co_filename == "<template>" else None)
    try:
        yield
    finally:
        sys.settrace(earlier)


def render(text: str, variables: Mapping[str, Any]) -> str:
    template = _compiled(text)
    limit = MOST_TEMPLATE_TEXT + GROWTH * len(repr(variables))
    pieces, length = [], 0
    with _counting_steps():
        for piece in template.generate(variables, strftime_now=datetime.now().strftime):
            length += len(piece)
            check_limit(length, limit, "it writes {} characters")
            pieces.append(piece)
    return "".join(pieces)
