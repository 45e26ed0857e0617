"""Writes docs/api.md from the signatures and docstrings of Kernweave's public names.

Run it as `python -m scripts.api_reference`. It starts from each public module's `__all__`, and
follows return annotations to the classes that users get but never import.

A docstring is Markdown. It may end with the sections `Args:`, `Attributes:`, `Returns:` and
`Raises:`, whose text is indented as in Google's style.
"""

from __future__ import annotations

import inspect
import re
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any, get_args, get_type_hints

import kernweave

PAGE = Path(__file__).parents[1] / "docs" / "api.md"
MODULES = ("kernweave", "kernweave.onnx_backend", "kernweave.ray", "kernweave.torch_backend")

_WIDTH = 100
# Signatures name these, although their modules import them only on use.
_LAZY_NAMES = {"Any": Any, **{name: getattr(kernweave, name) for name in dir(kernweave)}}
_SPECIAL_METHODS = ("__call__", "__iter__", "__len__")  # the only ones with underscores to list
_SECTION = re.compile(r"^(Args|Attributes|Returns|Raises):\n", re.MULTILINE)
_TABLE_HEADINGS = {"Args": "Argument", "Attributes": "Attribute"}
_INTRODUCTION = """\
# API reference

<!-- Generated from the docstrings by `python -m scripts.api_reference`. Edit those instead. -->

This page lists Kernweave's public Python names. Everything else in the package is private. For
examples, start with [the tutorial](tutorial.md) and [the Python interface](python.md).

A class whose heading has no `kernweave.` before it is one that a function returns. You never import
or construct it yourself."""


@dataclass(frozen=True)
class Entry:
    """A function, class, method or property, under the name that the page gives it."""

    name: str
    value: Any
    is_member: bool = False
    is_returned: bool = False  # a class that users do not construct

    @property
    def docstring(self) -> str:
        """Its own, and never one that it inherits or that a dataclass or named tuple makes up."""
        text = inspect.cleandoc(self.value.__doc__ or "")
        is_made_up = inspect.isclass(self.value) and text.startswith(f"{self.value.__name__}(")
        return "" if is_made_up else text

    @property
    def signature(self) -> inspect.Signature | None:
        """How a user calls it, or None if they do not."""
        if self.is_returned or isinstance(self.value, property) or _is_error(self.value):
            return None
        signature = inspect.signature(self.value)
        if inspect.isclass(self.value):
            return signature.replace(return_annotation=signature.empty)
        return signature.replace(parameters=list(signature.parameters.values())[self.is_member :])

    @property
    def attributes(self) -> list[str]:
        """The public fields that a class declares."""
        declared = inspect.get_annotations(self.value) if inspect.isclass(self.value) else {}
        return [name for name in declared if not name.startswith("_")]

    def section(self, title: str) -> dict[str, str]:
        """The `name: meaning` items in one section of the docstring."""
        return _items(_sections(self.docstring)[1].get(title, ""))


def _is_error(value: Any) -> bool:
    return inspect.isclass(value) and issubclass(value, Exception)


def _members(owner: Entry) -> Iterator[Entry]:
    """A class's public methods and properties. An error's methods are only for raising it."""
    if not inspect.isclass(owner.value) or _is_error(owner.value):
        return
    for name, member in vars(owner.value).items():
        is_public = not name.startswith("_") or name in _SPECIAL_METHODS
        if is_public and (inspect.isfunction(member) or isinstance(member, property)):
            yield Entry(f"{owner.value.__name__}.{name}", member, is_member=True)


def _own_classes(annotation: Any) -> Iterator[type]:
    """Kernweave's classes in an annotation such as `list[TensorSpec]`."""
    if inspect.isclass(annotation) and annotation.__module__.partition(".")[0] == "kernweave":
        yield annotation
    for argument in get_args(annotation):
        yield from _own_classes(argument)


def _with_related(entry: Entry, listed: list[Any]) -> Iterator[Entry]:
    """An entry, its members, and then the classes that they return and that are not yet listed."""
    own = [entry, *_members(entry)]
    yield from own
    for function in (x.value.fget if isinstance(x.value, property) else x.value for x in own):
        for result in _own_classes(get_type_hints(function, localns=_LAZY_NAMES).get("return")):
            if result not in listed:
                listed.append(result)
                yield from _with_related(Entry(result.__name__, result, is_returned=True), listed)


def public_entries() -> list[Entry]:
    """Everything that the page lists, in order. In each module, functions come before classes."""
    exported = []
    for module in map(import_module, MODULES):
        names = [Entry(f"{module.__name__}.{x}", getattr(module, x)) for x in module.__all__]
        exported += sorted(names, key=lambda entry: inspect.isclass(entry.value))
    listed = [entry.value for entry in exported]
    return [related for entry in exported for related in _with_related(entry, listed)]


def _sections(docstring: str) -> tuple[str, dict[str, str]]:
    """The description at a docstring's start, and the text of each section after it."""
    description, *rest = _SECTION.split(docstring)
    texts = (textwrap.dedent(text).strip() for text in rest[1::2])
    return description.strip(), dict(zip(rest[::2], texts, strict=True))


def _items(text: str) -> dict[str, str]:
    """Each item starts a line with its name and a colon, and goes on in indented lines."""
    items = (item.partition(": ") for item in re.split(r"\n(?! )", text) if item)
    return {name: " ".join(meaning.split()) for name, _, meaning in items}


def _paragraph(text: str) -> str:
    words = " ".join(text.split())
    return textwrap.fill(words, _WIDTH, break_long_words=False, break_on_hyphens=False)


def _section_markdown(title: str, text: str) -> str:
    if title in _TABLE_HEADINGS:
        rows = [f"| `{name}` | {meaning} |" for name, meaning in _items(text).items()]
        return "\n".join([f"| {_TABLE_HEADINGS[title]} | Meaning |", "|---|---|", *rows])
    if title == "Raises":
        errors = _items(text).items()
        return "\n\n".join(_paragraph(f"**Raises `{error}`:** {why}") for error, why in errors)
    return _paragraph(f"**{title}:** {text}")


class _AsWritten(str):
    """An annotation that a signature prints without quotes."""

    def __repr__(self) -> str:
        return str(self)


def _unquoted(annotation: Any) -> Any:
    return _AsWritten(annotation) if isinstance(annotation, str) else annotation


def _call_text(name: str, signature: inspect.Signature) -> str:
    """The signature on one line or, if that is too long, with a line for each parameter."""
    parameters = [
        x.replace(annotation=_unquoted(x.annotation)) for x in signature.parameters.values()
    ]
    result = _unquoted(signature.return_annotation)
    line = f"{name}{inspect.Signature(parameters, return_annotation=result)}"
    if len(line) <= _WIDTH:
        return line
    lines = list(map(str, parameters))
    kinds = [x.kind for x in parameters]
    if inspect.Parameter.KEYWORD_ONLY in kinds and inspect.Parameter.VAR_POSITIONAL not in kinds:
        lines.insert(kinds.index(inspect.Parameter.KEYWORD_ONLY), "*")
    arrow = "" if result is signature.empty else f" -> {inspect.formatannotation(result)}"
    return "\n".join([f"{name}(", *(f"    {x}," for x in lines), f"){arrow}"])


def _entry_markdown(entry: Entry) -> Iterator[str]:
    yield f"{'###' if entry.is_member else '##'} `{entry.name}`"
    name = entry.name.rpartition(".")[2]
    # The blocks are `text`, because the tests run every `python` block of the docs.
    if isinstance(entry.value, property) and entry.value.fget:
        yield f"```text\n{name}: {inspect.signature(entry.value.fget).return_annotation}\n```"
    elif signature := entry.signature:
        yield f"```text\n{_call_text(name, signature)}\n```"
    description, sections = _sections(entry.docstring)
    yield description
    for title, text in sections.items():
        yield _section_markdown(title, text)


def reference() -> str:
    """The text of the page."""
    entries = public_entries()
    contents = "\n".join(
        f"- [`{x.name}`](#{x.name.lower().replace('.', '')})" for x in entries if not x.is_member
    )
    parts = [part for entry in entries for part in _entry_markdown(entry)]
    return "\n\n".join([_INTRODUCTION, contents, *parts]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(reference(), encoding="utf-8")
