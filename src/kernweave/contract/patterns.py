"""Regular expressions. ONNX specifies RE2's, which also take linear time on any text."""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from kernweave.support.errors import ModelError, UnsupportedError

# A run of plain characters and ranges means the same to Python's own engine, which is many times
# faster at listing matches. Nearly every tokeniser's pattern is one.
_PLAIN_RUN = re.compile(r"\[\^?(?:[a-zA-Z0-9]-[a-zA-Z0-9]|\\w|\\d|[\w'.,;:!?#@ ])+\]\+|\\[wd]\+")


@lru_cache(256)
def compiled(pattern: str) -> Any:
    """Returns a pattern that finds the longest match."""
    if _PLAIN_RUN.fullmatch(pattern):
        try:
            return re.compile(pattern, re.ASCII)
        except re.error as error:
            raise ModelError(f"{pattern!r} is not a regular expression: {error}") from None
    try:
        import re2  # Few models need it, and so few programs pay for its import.
    except ImportError:
        raise UnsupportedError("a regular expression, which needs the package google-re2") from None
    options = re2.Options()
    options.longest_match, options.log_errors = True, False
    try:
        return re2.compile(pattern, options)
    except (re2.error, UnicodeError) as error:
        raise ModelError(f"{pattern!r} is not a regular expression: {error}") from None


@lru_cache(256)
def finder(pattern: str, shortest: int) -> Callable[[str], list[str]]:
    """Returns a function that lists the matches that have at least `shortest` characters."""
    expression = compiled(pattern)
    if isinstance(expression, re.Pattern):
        return re.compile(f"{pattern[:-1]}{{{shortest},}}", re.ASCII).findall

    def matches(text: str) -> list[str]:
        found = [(x.start(), x.group()) for x in expression.finditer(text)]
        # After a match that is too short, the search goes on from that match's second character.
        if all(len(match) >= shortest or len(match) <= 1 for _, match in found):
            return [match for _, match in found if len(match) >= shortest]
        tokens, start = [], 0
        while start < len(text) and (match := expression.search(text, start)):
            is_long = len(match.group()) >= shortest
            tokens += [match.group()] * is_long
            start = match.end() if is_long else match.start() + 1
        return tokens

    return matches


def pieces(pattern: str, text: str) -> list[str]:
    """Returns the text between the matches. An empty match takes the character after it."""
    found, start = [], 0
    for match in compiled(pattern).finditer(text):
        if match.start() >= start:
            found.append(text[start : match.start()])
            start = max(match.end(), match.start() + 1)
    return [*found, text[start:]]
