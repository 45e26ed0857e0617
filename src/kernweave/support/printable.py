"""Text that a terminal shows as it is, whatever names from a file it holds.

Every error, warning, log line, repr and line of a command's report goes through `printable`.
"""

from __future__ import annotations

import unicodedata

_JOINERS = "\u200c\u200d"  # Persian, the Indic scripts and emoji are spelt with these


class Lines(str):
    """Printable text whose line breaks are Kernweave's own, and so are not escaped.

    Adding a prefix with `+` keeps the line breaks. An f-string gives plain text, in which they are
    escaped like any others.
    """

    def __str__(self) -> str:
        return self  # so that an error's text is still of this class

    def __radd__(self, prefix: str) -> Lines:
        return Lines(f"{printable(prefix)}{self}")


def _shown(character: str) -> str:
    is_text = character.isprintable() or character in _JOINERS
    return (
        character if is_text or unicodedata.category(character) == "Zs" else repr(character)[1:-1]
    )


def printable(text: str) -> str:
    """Escapes controls, line breaks and invisible characters, as a Python literal would."""
    return text if isinstance(text, Lines) or text.isprintable() else "".join(map(_shown, text))


def lines(*parts: str) -> Lines:
    """Joins the parts as lines. A line break within a part, as in a file's name, is escaped."""
    return Lines("\n".join(map(printable, parts)))
