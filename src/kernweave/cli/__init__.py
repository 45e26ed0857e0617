"""The `kernweave` command. The compiler is imported only by the commands that need it."""

from __future__ import annotations

import io
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import typer
from typer.core import TyperGroup

from kernweave.cli import table
from kernweave.cli.bench import bench
from kernweave.cli.build import build
from kernweave.cli.census import census
from kernweave.cli.execute import execute
from kernweave.cli.explain import explain
from kernweave.cli.export import export
from kernweave.cli.generate import generate
from kernweave.cli.keys import keys
from kernweave.cli.plan import plan
from kernweave.cli.run import run
from kernweave.cli.tune import tune
from kernweave.cli.verify import verify
from kernweave.reports.display import say
from kernweave.runtime.interrupts import no_lost_interrupts
from kernweave.support.errors import KernweaveError, memory_to
from kernweave.support.printable import printable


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


app = typer.Typer(
    cls=_Commands,
    help="Compile models to native code; run, time, check, tune and export them; generate text.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command("run")(run)
app.command("exec", context_settings={"allow_interspersed_args": False})(execute)
app.command("compile")(build)
app.command("bench")(bench)
app.command("verify")(verify)
app.command("tune")(tune)
app.command("plan")(plan)
app.command("census")(census)
app.command("explain")(explain)
app.command("export")(export)
app.command("generate")(generate)
app.command("keys")(keys)
app.add_typer(table.app, name="table")


def main(arguments: Sequence[str] | None = None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # the terminal's encoding may lack a character
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with no_lost_interrupts(), memory_to("run the command"):
            app(arguments, prog_name="kernweave")
    except (KernweaveError, OSError) as error:
        say("kernweave: " + str(error), file=sys.stderr)
        sys.exit(1)
