"""The command `kernweave exec`, which runs a program with Kernweave as `onnxruntime`."""

from __future__ import annotations

import os
import signal
import sys

from kernweave.onnxruntime_api.replacing import replacing_variables

_NOT_RUNNABLE, _NOT_FOUND = 126, 127  # a shell's statuses
_LONGEST_FIRST_LINE = 256


def _which(program: str) -> str:
    """Finds a program, or returns "". Importing `shutil` for this would delay every start."""
    folders = [""] if os.path.dirname(program) else os.get_exec_path()
    paths = (os.path.join(folder, program) for folder in folders)
    return next((x for x in paths if os.path.isfile(x) and os.access(x, os.X_OK)), "")


def _with_interpreter(command: list[str]) -> list[str]:
    """Returns the command. For a Python script, the words of its `#!` line come first."""
    try:
        with open(path := _which(command[0]), "rb") as file:
            line = file.readline(_LONGEST_FIRST_LINE)
    except OSError:
        return command
    words = os.fsdecode(line[2:]).split() if line.startswith(b"#!") else []
    for position, word in enumerate(words):
        if _is_python(word):
            return [*words[position:], path, *command[1:]]
    return command


def _is_python(program: str) -> bool:
    return os.path.basename(program).startswith("python")


def _reading_environment(command: list[str]) -> list[str] | None:
    """Returns a command without Python's flags `-E` and `-I`, or None if it has neither.

    They make Python ignore `PYTHONPATH`. What else `-I` does, `-s` and `-P` do too.
    """
    given = _with_interpreter(command)
    if not any(word.startswith("-") and ("E" in word or "I" in word) for word in given):
        return None
    import re  # Most commands are spared the wait for this.

    words, position = given.copy(), 1
    while _is_python(words[0]) and position < len(words):
        # Flags without a value come first in a word. `-c` and `-m` end Python's own options.
        if not (match := re.fullmatch(r"-(?=\w)([^cmWX]*)([cmWX]?)(.*)", words[position], re.S)):
            break
        flags, option, value = match.groups()
        rest = flags.replace("E", "").replace("I", "sP") + option + value
        words[position : position + 1] = [f"-{rest}"] if rest else []
        if option in ("c", "m"):
            break
        position += bool(rest) + bool(option and not value)
    return None if words == given else words


def execute(command: list[str]) -> None:
    """Becomes the program, in which and in whose children Kernweave is onnxruntime."""
    if plain := _reading_environment(command):
        command = plain  # Python must still see none of the variables that those flags hide.
        for name in [x for x in os.environ if x.startswith("PYTHON")]:
            del os.environ[name]
    # Python ignores these signals, and the program would inherit that.
    handlers = {x: signal.signal(x, signal.SIG_DFL) for x in (signal.SIGPIPE, signal.SIGXFSZ)}
    try:
        # The program takes over this process, so its signals and its status need no passing on.
        os.execvpe(command[0], command, os.environ | replacing_variables())
    except (OSError, ValueError) as error:
        from kernweave.reports.display import say

        for number, handler in handlers.items():
            signal.signal(number, handler)
        hint = f"; try `python {command[0]}`" * command[0].endswith(".py")
        reason = getattr(error, "strerror", "not a command")
        if isinstance(error, FileNotFoundError) and _which(command[0]):
            reason = "its interpreter is missing, or its `#!` line has a Windows line ending"
        say(f"kernweave: cannot run {command[0]!r}: {reason}{hint}", file=sys.stderr)
        is_missing = isinstance(error, FileNotFoundError | ValueError)
        raise SystemExit(_NOT_FOUND if is_missing else _NOT_RUNNABLE) from None
