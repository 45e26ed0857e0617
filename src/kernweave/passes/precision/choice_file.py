"""Reads the file in which a choice of a format for each layer is stored."""

from __future__ import annotations

import os
from collections.abc import Collection

from kernweave.support.errors import ModelError
from kernweave.support.input_files import read_input
from kernweave.support.json_fields import Field, parse_json

KIND, VERSION = "kernweave precision choice", 1


def open_choice(path: str | os.PathLike[str]) -> Field:
    """Parses the file, and checks that it is a choice in a version that this release reads."""
    root = parse_json(read_input(path, ModelError), os.fsdecode(path), ModelError)
    if not isinstance(root.value, dict) or root.value.get("kind") != KIND:
        raise ModelError(
            f"{root.label} is not a stored choice of formats, whose kind is {KIND!r}; "
            "`kernweave compile --max-error --save-choice` writes one"
        )
    if (version := root["version"].integer(1)) > VERSION:
        root["version"].fail(f"this release reads version {VERSION}, not {version}; upgrade it")
    return root


def layer_formats(root: Field, known: Collection[str]) -> dict[str, str]:
    """Returns the format of each layer by its name. Each has to be one of the `known` formats."""
    layers = root["layers"].members()
    for field in layers.values():
        if field.text() not in known:
            field.expect(f"one of {', '.join(known)}")
    return {name: field.text() for name, field in layers.items()}
