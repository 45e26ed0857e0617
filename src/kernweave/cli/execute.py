"""The command `kernweave exec`, which runs a program with Kernweave as `onnxruntime`."""

from __future__ import annotations

import os
import re
import shutil
import signal
import sys
from contextlib import suppress
from typing import Annotated

import typer

from kernweave.onnxruntime_api.replacing import replacing_variables
from kernweave.reports.display import say
from kernweave.support.errors import UnsupportedError

_NOT_RUNNABLE, _NOT_FOUND = 126, 127  # a shell's statuses
_LONGEST_FIRST_LINE = 256


def _interpreter_line(command: list[str]) -> list[str]:
    """Returns the command, or for a script the words of its `#!` line from the interpreter on."""
    with suppress(OSError), open(shutil.which(command[0]) or "", "rb") as file:
        if (line := file.readline(_LONGEST_FIRST_LINE)).startswith(b"#!"):
            words = os.fsdecode(line[2:]).split()
            return next((words[n:] for n, x in enumerate(words) if "python" in x), command)
    return command


def _check_reads_environment(command: list[str]) -> None:
    """Refuses a Python that would ignore `PYTHONPATH`, and so run on ONNX Runtime unnoticed."""
    program, *arguments = _interpreter_line(command)
    words = iter(arguments if os.path.basename(program).startswith("python") else ())
    for word in words:
        # Flags without a value come first in a word. `-c` and `-m` end Python's own options.
        if not (match := re.fullmatch(r"-(?=\w)([^cmWX]*)([cmWX]?)(.*)", word, re.DOTALL)):
            return
        if barred := set(match[1]) & set("EI"):
            raise UnsupportedError(
                f"{command[0]} starts Python with -{min(barred)}, which ignores PYTHONPATH; run it "
                "as `python PROGRAM` without that flag, or call kernweave.replace_onnxruntime()"
            )
        if match[2] in ("c", "m"):
            return
        if match[2] and not match[3]:
            next(words, None)


def execute(
    command: Annotated[
        list[str], typer.Argument(metavar="-- COMMAND...", help="A program and its arguments.")
    ],
) -> None:
    """Run a program, and its child processes, with Kernweave as onnxruntime."""
    _check_reads_environment(command)
    # Python ignores these signals, and the program would inherit that.
    handlers = {x: signal.signal(x, signal.SIG_DFL) for x in (signal.SIGPIPE, signal.SIGXFSZ)}
    try:
        # The program takes over this process, so its signals and its status need no passing on.
        os.execvpe(command[0], command, os.environ | replacing_variables())
    except (OSError, ValueError) as error:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        hint = f"; try `python {command[0]}`" * command[0].endswith(".py")
        reason = getattr(error, "strerror", "not a command")
        say(f"kernweave: cannot run {command[0]!r}: {reason}{hint}", file=sys.stderr)
        is_missing = isinstance(error, FileNotFoundError | ValueError)
        raise typer.Exit(_NOT_FOUND if is_missing else _NOT_RUNNABLE) from None
