"""The `kernweave` command. Each subcommand imports only what it needs."""

from __future__ import annotations

import sys
from collections.abc import Sequence


def main(arguments: Sequence[str] | None = None) -> None:
    words = list(sys.argv[1:] if arguments is None else arguments)
    # `exec` delays the start of another program, so its usual forms do without the parser.
    match words:
        case ["exec", "--", _, *_]:
            command = words[2:]
        case ["exec", program, *_] if not program.startswith("-"):
            command = words[1:]
        case _:
            from kernweave.cli.commands import run_command

            return run_command(words)
    from kernweave.cli.execute import execute

    execute(command)
