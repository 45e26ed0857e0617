"""Lists the subcommands, parses a command line and prints its errors."""

from __future__ import annotations

import io
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from kernweave.reports.display import say
from kernweave.runtime.interrupts import no_lost_interrupts
from kernweave.support.errors import KernweaveError, memory_to
from kernweave.support.printable import printable

# Each subcommand is the function that has its module's name. `table` is a group of its own.
_NAMES = ["run", "exec", "compile", "bench", "verify", "tune", "plan", "census", "explain"]
_NAMES += ["export", "generate", "chat", "serve", "keys", "table"]
_MODULES = {"compile": "build"}


@contextmanager
def _printable_usage_errors() -> Iterator[None]:
    """Escapes control characters in usage errors.

    The parser quotes arguments as they are, and a shell's glob can make any file name an argument.
    """
    try:
        yield
    except Exception as error:
        # The classes of these errors are click's in some versions of typer, and private in others.
        if hasattr(error, "format_message") and type(error).__name__ != "NoArgsIsHelpError":
            vars(error)["message"] = printable(vars(error)["message"])
        raise


class _Commands(TyperGroup):
    @_printable_usage_errors()
    def parse_args(self, *arguments: Any, **options: Any) -> Any:
        return super().parse_args(*arguments, **options)

    @_printable_usage_errors()
    def invoke(self, *arguments: Any, **options: Any) -> Any:
        return super().invoke(*arguments, **options)


def _execute(
    command: Annotated[
        list[str], typer.Argument(metavar="-- COMMAND...", help="A program and its arguments.")
    ],
) -> None:
    """Run a program, and its child processes, with Kernweave as onnxruntime."""
    from kernweave.cli.execute import execute

    execute(command)


def make_app(first_word: str = "") -> typer.Typer:
    """Returns the parser. If the first word names a subcommand, the others are left out."""
    app = typer.Typer(
        cls=_Commands,
        callback=lambda: None,  # Without one, a lone subcommand would become the whole command.
        help="Compile models to native code; run, time, check, tune and export them; "
        "generate text.",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    for name in [first_word] if first_word in _NAMES else _NAMES:
        if name == "exec":
            app.command(name, context_settings={"allow_interspersed_args": False})(_execute)
            continue
        module = import_module(f"kernweave.cli.{(home := _MODULES.get(name, name))}")
        if name == "table":
            app.add_typer(module.app, name=name)
        else:
            app.command(name)(getattr(module, home))
    return app


def run_command(words: list[str]) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # the terminal's encoding may lack a character
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with no_lost_interrupts(), memory_to("run the command"):
            make_app(*words[:1])(words, prog_name="kernweave")
    except (KernweaveError, OSError) as error:
        say("kernweave: " + str(error), file=sys.stderr)
        sys.exit(1)
