"""Finds a model's GGUF files by their names. A split model has several, which are numbered."""

from __future__ import annotations

import re
from collections.abc import Iterable
from pathlib import PurePosixPath

from kernweave.frontends.sources import Source
from kernweave.support.errors import ModelError

SUFFIX, _MAGIC = ".gguf", b"GGUF"
_PART = re.compile(r"(?P<stem>.*)-(?P<number>\d{5})-of-(?P<count>\d{5})(?P<suffix>\.gguf)", re.I)
# Vision towers, multi-token heads and importance matrices are published beside models.
_COMPANION = re.compile(r"mmproj|^mtp-|(^|[-._])imatrix\.gguf$", re.I)


def is_gguf(source: Source) -> bool:
    return source.peek(len(_MAGIC)) == _MAGIC


def part_names(name: str, count: int) -> list[str] | None:
    """Returns the names of all of a model's parts, if `name` is that of one of `count`."""
    if not (found := _PART.fullmatch(name)) or int(found["count"]) != count:
        return None
    return [f"{found['stem']}-{n + 1:05}-of-{count:05}{found['suffix']}" for n in range(count)]


def _stem(path: str) -> str:
    return found["stem"] if (found := _PART.fullmatch(path)) else path[: -len(SUFFIX)]


def only_model(paths: Iterable[str], label: str, tag: str = "") -> str | None:
    """Returns a file of the one model among the paths, or None if they have no GGUF file.

    With a `tag`, such as Q4_K_M, the model's name has to end in it.
    """
    files = sorted(x for x in paths if x.lower().endswith(SUFFIX))
    files = [x for x in files if not _COMPANION.search(PurePosixPath(x).name)] or files
    models = {_stem(path): path for path in reversed(files)}
    ending = re.compile(rf"(.*[-._/])?{re.escape(tag)}" if tag else ".*", re.I | re.S)
    fitting = sorted(path for stem, path in models.items() if ending.fullmatch(stem))
    if len(fitting) == 1 or not models:
        return fitting[0] if fitting else None
    listed = ", ".join(fitting or sorted(models.values()))
    problem = "name one of its GGUF files" if fitting else f"none of its GGUF files is {tag}"
    raise ModelError(f"{label}: {problem}: {listed}")
