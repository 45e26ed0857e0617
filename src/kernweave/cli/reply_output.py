"""Prints a model's reply as it comes, which is the only output that does not go through `say`."""

from __future__ import annotations

import io
import os
import sys
from collections.abc import Iterable, Mapping
from typing import Any, TextIO

from kernweave.generation.parts import Part
from kernweave.reports.display import counted
from kernweave.support.printable import printable

_ENDINGS = {"max_tokens": "; stopped at --max-tokens", "context": "; the model's context is full"}


def _write(text: str, file: TextIO, is_dim: bool = False) -> None:
    """A terminal gets no control character of the text but line feeds and tabs."""
    if file.isatty():
        text = "".join(x if x in "\n\t" else printable(x) for x in text)
        if is_dim and os.environ.get("TERM") != "dumb":
            text = f"\x1b[2m{text}\x1b[22m"
    print(text, end="", file=file, flush=True)


def print_note(text: str) -> None:
    """Prints a line on standard error, dimmed so that it stands apart from a reply."""
    _write(printable(text), sys.stderr, is_dim=True)
    _write("\n", sys.stderr)


def print_reply(parts: Iterable[Part]) -> None:
    """Prints the answer on standard output, and any reasoning dimmed on standard error."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a model writes more than some encodings hold
    was_reasoning = False
    try:
        for kind, text in parts:
            is_reasoning = kind == "reasoning"
            if is_reasoning != was_reasoning:
                _write("Thinking: " if is_reasoning else "\n\n", sys.stderr, is_dim=True)
            was_reasoning = is_reasoning
            _write(text, sys.stderr if is_reasoning else sys.stdout, is_reasoning)
    finally:
        if was_reasoning:
            _write("\n", sys.stderr)
        _write("\n", sys.stdout)


def summary(report: Mapping[str, Any]) -> str:
    """Returns a reply's counts and speeds as a line."""

    def speed(stage: str) -> str:
        rate = report[f"{stage}_tokens_per_second"]
        return f", {rate:.1f} tokens/s" if rate else ""

    reused = f" ({report['reused_tokens']} reused)" if report["reused_tokens"] else ""
    guesses = f" ({report['accepted_guesses']} guessed ahead)" if report["accepted_guesses"] else ""
    return (
        f"prompt: {counted(report['prompt_tokens'], 'token')}{reused}{speed('prefill')}; "
        f"reply: {counted(report['generated_tokens'], 'token')}{guesses}{speed('decode')}"
        + _ENDINGS.get(report["stop_reason"], "")
    )
