"""The project's Markdown pages, and the examples, links and headings in them."""

import re
from collections import Counter
from functools import cache

from markdown_it import MarkdownIt

from tests import ROOT

PAGES = [
    path.relative_to(ROOT).as_posix()
    for path in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
]


@cache
def _tokens(text):
    return MarkdownIt("commonmark").enable("table").parse(text)


def read(page):
    return (ROOT / page).read_text(encoding="utf-8")


def python_blocks(text):
    """The source of each block, padded so that a traceback gives the page's own line numbers."""
    return [
        "\n" * (token.map[0] + 1) + token.content
        for token in _tokens(text)
        if token.type == "fence" and token.info.strip().lower().startswith("py")
    ]


def links(text):
    """The address of each link and image."""
    return [
        child.attrs["href" if child.type == "link_open" else "src"]
        for token in _tokens(text)
        for child in token.children or ()
        if child.type in ("link_open", "image")
    ]


def anchors(text):
    """The anchor that GitHub gives each heading. A repeated one is numbered from 1."""
    tokens, seen, found = _tokens(text), Counter(), set()
    for opening, heading in zip(tokens, tokens[1:], strict=False):
        if opening.type == "heading_open":
            title = "".join(
                x.content for x in heading.children if x.type in ("text", "code_inline")
            )
            anchor = re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-")
            found.add(f"{anchor}-{seen[anchor]}" if seen[anchor] else anchor)
            seen[anchor] += 1
    return found
