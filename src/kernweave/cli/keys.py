"""The command `kernweave keys`, which prints an AKG kernel's keys in a tuning table."""

from __future__ import annotations

from dataclasses import asdict
from typing import Annotated

import typer

from kernweave.cli import options
from kernweave.frontends.akg.description import read_description
from kernweave.frontends.sources import locate
from kernweave.reports.display import say, table, to_json
from kernweave.tuning.tables.keys import description_keys


def keys(
    file: Annotated[str, typer.Argument(metavar="FILE", help="An AKG kernel description.")],
    as_json: options.Json = False,
) -> None:
    """Print the keys that a tuning table files an AKG kernel under."""
    found = asdict(description_keys(read_description(locate(file))))
    say(to_json(found) if as_json else table(list(found.items()), "<<"))
