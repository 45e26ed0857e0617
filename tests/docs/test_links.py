"""Links within the documentation lead somewhere."""

from urllib.parse import unquote, urlsplit

import pytest

from tests import ROOT
from tests.docs.pages import PAGES, anchors, links, read


def resolves(target, anchor):
    if anchor and target.is_file() and target.suffix == ".md":
        return anchor in anchors(target.read_text(encoding="utf-8"))
    return target.exists()


def broken_links(path):
    """The relative links on a page whose file or heading does not exist."""
    broken = []
    for link in links(path.read_text(encoding="utf-8")):
        address = urlsplit(link)
        if address.scheme:
            continue
        target = path.parent / unquote(address.path) if address.path else path
        if not resolves(target, unquote(address.fragment)):
            broken.append(link)
    return broken


@pytest.mark.parametrize("page", PAGES)
def test_relative_links_and_anchors_resolve(page):
    assert broken_links(ROOT / page) == []


def test_the_readme_links_every_page_of_the_manual():
    linked = {urlsplit(link).path for link in links(read("README.md"))}
    assert [page for page in PAGES if page.startswith("docs/") and page not in linked] == []


def test_broken_links_are_found(tmp_path):
    (tmp_path / "other.md").write_text("# `torch.compile`, again\n# Same\n# Same\n```\n# code\n```")
    good = ["other.md#torchcompile-again", "other.md#same-1", "#own", "https://example.com/a.md"]
    bad = ["absent.md", "other.md#code", "other.md#same-2", "#same"]
    rows = "".join(f"| [text]({link}) |\n" for link in good + bad)
    (tmp_path / "page.md").write_text(f"# Own\n\n| Links |\n|---|\n{rows}\n![](absent.png)")
    assert broken_links(tmp_path / "page.md") == [*bad, "absent.png"]
