"""Runs compile jobs with whichever Kernweave is on the import path, and writes down their code.

This file runs as a script against other commits too. It therefore relies only on what stays the
same between commits: the command line, the artifact's header, and how text reaches LLVM.
"""

from __future__ import annotations

import hashlib
import importlib
import io
import json
import re
import struct
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, chdir, redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from typing import Any
from unittest import mock

import llvmlite.binding as llvm

from kernweave.cli import main as run_command

_ARTIFACT_HEADER = struct.Struct("<8sIIQQ")


def _parsers() -> Iterator[tuple[Any, str]]:
    """Yields each module and function through which text reaches LLVM. Older commits have one."""
    yield llvm, "parse_assembly"
    with suppress(ModuleNotFoundError):
        yield importlib.import_module("kernweave.backend.llvm_calls"), "parse"


def _recording(parse: Callable[..., Any], texts: list[str], runs_llvm: bool) -> Callable[..., Any]:
    """LLVM takes much of the time, and a module named after the text shows the same changes."""

    def record(text: str, context: Any) -> Any:
        texts.append(text)
        stand_in = f"@code_{hashlib.sha256(text.encode()).hexdigest()} = global i8 0"
        return parse(text if runs_llvm else stand_in, context)

    return record


def _without_hashes(text: str) -> tuple[str, str]:
    return re.sub("_[0-9a-f]{24}", "", text), text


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
        is_real, texts = runs_llvm or command[0] == "export", list[str]()
        with ExitStack() as patches:
            for module, parser in _parsers():
                recorder = _recording(getattr(module, parser), texts, is_real)
                patches.enter_context(mock.patch.object(module, parser, recorder))
            results = _run(command)
        texts.sort(key=_without_hashes)  # Threads reach LLVM in any order.
        path = folder / f"{name.replace(':', '-')}.ll"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("\n".join([*texts, *results, ""]))


if __name__ == "__main__":
    dump(json.loads(Path(sys.argv[1]).read_text()), Path(sys.argv[2]), "--machine-code" in sys.argv)
