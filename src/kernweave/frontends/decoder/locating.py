"""Finds the file that describes a language model: its config.json, or its GGUF file."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from kernweave.frontends.gguf.parts import SUFFIX, is_gguf, only_model
from kernweave.frontends.hub import HUB, Address, listed_files, parse_address
from kernweave.frontends.sources import Source, locate
from kernweave.support.errors import ModelError

CONFIG = "config.json"


def _in_folder(folder: Path) -> Source:
    """A checkpoint comes before a GGUF file, which may have been made from it."""
    if os.path.lexists(folder / CONFIG) and any(folder.glob("*.safetensors")):
        return locate(folder / CONFIG)
    return locate(folder / (only_model((x.name for x in folder.glob("*")), str(folder)) or CONFIG))


def _in_repository(uri: Address, tag: str) -> Source:
    """Takes the checkpoint or, if there is none or a `tag` names a type, the GGUF file."""
    failure = None
    if not tag:
        try:
            return locate(str(uri._replace(path=CONFIG)))
        except ModelError as error:
            failure = error
    try:
        paths = listed_files(uri)
    except ModelError as error:
        raise failure or error from None
    if CONFIG in paths and failure:
        raise failure
    if (path := only_model(paths, str(uri), tag)) is None:
        raise failure or ModelError(f"{uri}: it has no GGUF file")
    return locate(str(uri._replace(path=path)))


def locate_config(model: Any) -> Source:
    """Looks for a local file or folder and, failing that, on the hub."""
    if not isinstance(model, str | os.PathLike):
        raise ModelError(
            f"a language model is a folder, a GGUF file or a hub name, not {type(model).__name__}"
        )
    name = os.fsdecode(model)
    if os.path.isdir(name):
        return _in_folder(Path(name))
    if name.lower().endswith(SUFFIX):
        source = locate(name)
        if not is_gguf(source):
            raise ModelError(
                f"{name}: cannot read it as a GGUF file: it does not start with 'GGUF'"
            )
        return source
    if os.path.isfile(name) and (Path(name).name == CONFIG or is_gguf(locate(name))):
        return locate(name)
    unknown = ModelError(
        f"{name}: not a folder with a {CONFIG}, nor a hub name like owner/model, nor a GGUF file"
    )
    if not isinstance(model, str) or os.path.exists(name):
        raise unknown
    address, _, tag = name.removeprefix(HUB).partition(":")
    try:
        uri = parse_address(HUB + address)
    except ModelError:
        raise unknown from None
    if uri.path not in ("", CONFIG):
        raise unknown
    try:
        return _in_repository(uri._replace(path=""), tag)
    except ModelError as error:
        raise ModelError(f"{name} is no folder here, and on the hub: {error}") from None
