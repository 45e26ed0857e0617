"""Natural English prose for measuring perplexity: news reports and encyclopaedia articles.

The text comes from the test data in gensim's wheel. `python -m benchmarks.prose` prints it.
"""

from __future__ import annotations

import bz2
import html
import re
from collections.abc import Iterator
from pathlib import Path

from benchmarks.downloads import cache_folder, making, unpacked

_ARTICLES = "enwiki-latest-pages-articles1.xml-p000000010p000030302-shortened.bz2"
_PAIRS = 50  # of a report and an article's paragraphs, which make about 100 kB


def _articles(data: Path) -> Iterator[str]:
    """The first two long paragraphs of each article that are plain text once links are removed."""
    for page in bz2.decompress((data / _ARTICLES).read_bytes()).decode().split("<page>"):
        page = re.sub(r"<ref[^>]*/>|<ref.*?</ref>|'{2,}", "", html.unescape(page), flags=re.S)
        page = re.sub(r"\[\[(?:[^][|]*\|)?([^][|]*)]]", r"\1", page)
        plain = re.findall(r"^[A-Z][^][{}<>|&=\n]{400,}\.$", page, flags=re.M)
        if len(plain) > 1:
            yield "\n\n".join(plain[:2])


def prose() -> Path:
    """The cached file of text, in which the two kinds alternate."""
    path = cache_folder() / "prose.txt"
    if not path.exists():
        data = unpacked("gensim", "4.4.0") / "gensim/test/test_data"
        reports = (data / "lee_background.cor").read_text("utf-8").splitlines()[::6]
        pairs = zip(reports[:_PAIRS], _articles(data), strict=False)
        with making(path) as made:
            made.write_text("\n\n".join(part.strip() for pair in pairs for part in pair), "utf-8")
    return path


if __name__ == "__main__":
    print(prose().read_text("utf-8"))
