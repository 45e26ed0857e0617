"""Renders a chat template as transformers does, within limits on its steps and its memory.

A template is a program from the model's folder, so it is not trusted. Jinja's sandbox keeps it away
from files and from Python's internals, but lets it use any amount of time and memory. So each
rendering gets a fixed supply of fuel (fuel.py), every operation has a cost (costs.py), and the
sandbox charges that cost before it runs the operation (sandbox.py).

The engine is Jinja2, as in transformers, because templates rely on Python's own behaviour.
MiniJinja has a fuel limit built in, but it prints floats and strips white space differently, which
changes the prompts of real models, and a template can crash it.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension
from jinja2.parser import Parser

from kernweave.generation.template import fuel
from kernweave.generation.template.sandbox import MeteredSandbox
from kernweave.support.errors import InputError
from kernweave.support.limits import GROWTH, MOST_TEMPLATE_TEXT, check_limit


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training. Here it only opens a scope."""

    tags = {"generation"}

    def parse(self, parser: Parser) -> nodes.Scope:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body, lineno=line)


def _tojson(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | str | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Unlike Jinja's own filter, this one does not escape HTML."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _raise_exception(message: str) -> NoReturn:
    raise InputError(f"the chat template refuses these messages: {message}")


def _strftime_now(format: str) -> str:
    return datetime.now().strftime(format)


@lru_cache(16)
def _compiled(text: str) -> jinja2.Template:
    """Compiles a template with the settings and helpers that transformers gives it.

    The result is cached because one chat is rendered several times, and compiling takes far longer.
    """
    sandbox = MeteredSandbox(
        filters={"tojson": _tojson},
        functions={"raise_exception": _raise_exception, "strftime_now": _strftime_now},
        extensions=["jinja2.ext.loopcontrols", _GenerationTag],
        trim_blocks=True,
        lstrip_blocks=True,
    )
    sandbox.globals.update(tools=None, documents=None)  # `is none` is false of an undefined name
    return sandbox.metered_template(text)


def render(text: str, variables: Mapping[str, Any]) -> str:
    """Returns the output of the template `text`. Exceeding a limit raises `ModelError`."""
    template = _compiled(text)
    limit = MOST_TEMPLATE_TEXT + GROWTH * len(repr(variables))
    pieces, length = [], 0
    with fuel.full_tank():
        for piece in template.generate(variables):
            length += len(piece)
            check_limit(length, limit, "it writes {} characters")
            pieces.append(piece)
    return "".join(pieces)
