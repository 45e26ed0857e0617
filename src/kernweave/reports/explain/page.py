"""Renders a report as one HTML file that needs no network."""

from __future__ import annotations

import base64
import gzip
import hashlib
import json
from importlib.resources import files
from string import Template

from kernweave.reports.explain.report import Report

# The scripts share one scope. Shared code comes first, then the views, then what starts them.
_SCRIPTS = ["text", "state", "names", "canvas"]
_SCRIPTS += ["summary", "roofline", "table", "timeline", "detail", "main"]


def _asset(name: str) -> str:
    return (files("kernweave.reports.explain") / "assets" / name).read_text("utf-8")


def _packed(text: str) -> str:
    """Compresses text into base64, so that no name in a model can be taken for HTML."""
    return base64.b64encode(gzip.compress(text.encode(errors="replace"), 6, mtime=0)).decode()


def _permit(text: str) -> str:
    """Returns the hash by which a content security policy allows one inline script or style."""
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"


def render(report: Report) -> bytes:
    script, style = "\n".join(_asset(f"{name}.js") for name in _SCRIPTS), _asset("page.css")
    page = Template(_asset("page.html")).substitute(
        policy=f"default-src 'none'; script-src {_permit(script)}; style-src {_permit(style)}",
        style=style,
        script=script,
        report=_packed(json.dumps(report.to_json(), separators=(",", ":"), allow_nan=False)),
        listings=" ".join(_packed(listing.text) for listing in report.listings),
    )
    return page.encode()
