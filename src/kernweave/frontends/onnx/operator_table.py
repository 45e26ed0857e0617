"""The table of operators in the documentation. Run this module on the page to rewrite it."""

from __future__ import annotations

import sys
from collections import defaultdict
from pathlib import Path

import onnx

from kernweave.frontends.onnx.functions import has_function_body
from kernweave.frontends.onnx.importer import STRUCTURES
from kernweave.frontends.onnx.registry import CONVERTERS, NEWEST_OPSET

_START, _END = "<!-- generated: start -->\n", "<!-- generated: end -->\n"
_STANDARD = "ai.onnx"
_WAYS = ("converter", "function body", "refused")


def operator_table() -> str:
    names: dict[tuple[str, str], set[str]] = defaultdict(set)
    converted = {*CONVERTERS, *STRUCTURES}
    for kind in converted:
        domain, _, name = kind.rpartition(".")
        names[domain or _STANDARD, "converter"].add(name)
    for schema in onnx.defs.get_all_schemas():
        if f"{schema.domain}.{schema.name}".lstrip(".") not in converted:
            node = onnx.helper.make_node(schema.name, [], [], domain=schema.domain)
            way = "function body" if has_function_body(node, {"": NEWEST_OPSET}) else "refused"
            names[schema.domain or _STANDARD, way].add(schema.name)
    lines = ["| Domain | How | Count | Operators |", "|---|---|---|---|"]
    for domain, way in sorted(names, key=lambda key: (key[0], _WAYS.index(key[1]))):
        listed = " ".join(f"`{name}`" for name in sorted(names[domain, way]))
        lines.append(f"| `{domain}` | {way} | {len(names[domain, way])} | {listed} |")
    return "\n".join(lines) + "\n"


def with_current_table(page: str) -> str:
    """Returns the page with the text between its markers generated afresh."""
    return page[: page.index(_START)] + _START + operator_table() + page[page.index(_END) :]


if __name__ == "__main__":
    for path in map(Path, sys.argv[1:]):
        path.write_text(with_current_table(path.read_text()))
