"""Runs compile jobs with whichever Kernweave is on the import path, and writes down their code.

This file runs as a script against other commits too. It therefore relies only on what stays the
same between commits: the command line, the artifact's header, and llvmlite.
"""

from __future__ import annotations

import hashlib
import io
import json
import struct
import sys
import tempfile
from collections.abc import Iterator
from contextlib import chdir, redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from typing import Any
from unittest import mock

import llvmlite.binding as llvm

from kernweave.cli import main as run_command

_ARTIFACT_HEADER = struct.Struct("<8sIIQQ")
_parse = llvm.parse_assembly


def _parse_stand_in(text: str, context: Any) -> Any:
    """LLVM takes most of the time, and a module named after the text shows the same changes."""
    return _parse(f"@code_{hashlib.sha256(text.encode()).hexdigest()} = global i8 0", context)


def _describe_file(path: Path) -> Iterator[str]:
    """A file's hash and, for an artifact, its manifest."""
    content = path.read_bytes()
    yield f"; {path.name}: {len(content)} bytes, {hashlib.sha256(content).hexdigest()}"
    if content[1:7] == b"KWEAVE":
        length = _ARTIFACT_HEADER.unpack_from(content)[3]
        yield json.dumps(json.loads(content[_ARTIFACT_HEADER.size :][:length]), indent=1)


def _run(command: list[str]) -> list[str]:
    """Describes what the command writes. A refusal is a result too, so its message is kept."""
    output, errors = io.StringIO(), io.StringIO()
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        with redirect_stdout(output), redirect_stderr(errors), suppress(SystemExit):
            run_command(command)
        written = [line for path in sorted(Path().iterdir()) for line in _describe_file(path)]
    untimed = [line for line in output.getvalue().splitlines() if "seconds" not in line]
    return written or [*untimed, errors.getvalue()]


def dump(jobs: dict[str, list[str]], folder: Path, runs_llvm: bool) -> None:
    """Writes a file for each job. A function stands only under the first job that needs it."""
    for name, command in jobs.items():
        # An export looks its functions up by name, so it needs the real modules.
        parse = _parse if runs_llvm or command[0] == "export" else _parse_stand_in
        with mock.patch.object(llvm, "parse_assembly", side_effect=parse) as parser:
            results = _run(command)
        texts = [call.args[0] for call in parser.call_args_list]
        path = folder / f"{name.replace(':', '-')}.ll"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("\n".join([*texts, *results, ""]))


if __name__ == "__main__":
    dump(json.loads(Path(sys.argv[1]).read_text()), Path(sys.argv[2]), "--machine-code" in sys.argv)
