"""The command `kernweave generate`, which runs a language model."""

from __future__ import annotations

import io
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

import typer

from kernweave.cli import options
from kernweave.cli.destination import check_destination
from kernweave.cli.language_options import (
    MaxTokens,
    ModelOptions,
    SamplingOptions,
    System,
    TemplateOptions,
    text_in,
)
from kernweave.cli.option_groups import with_option_groups
from kernweave.reports.display import counted, to_json
from kernweave.support.errors import KernweaveError
from kernweave.support.printable import printable

_ENDINGS = {"max_tokens": "; stopped at --max-tokens", "context": "; the model's context is full"}


def _stream(pieces: Iterable[str]) -> None:
    """Prints a reply as it comes. A terminal gets no control character but line feeds and tabs."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a model writes more than some encodings hold
    for piece in pieces:
        if sys.stdout.isatty():
            piece = "".join(x if x in "\n\t" else printable(x) for x in piece)
        print(piece, end="", flush=True)
    print(flush=True)


def _summary(report: dict[str, Any]) -> str:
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


def _standard_input() -> str:
    data = sys.stdin.buffer.read() if sys.stdin else b""
    if not data:  # This happens when the previous command in a pipe has failed.
        raise KernweaveError("--prompt - found nothing on standard input")
    return text_in(data, "the prompt")


@with_option_groups
def generate(
    *,
    prompt: Annotated[
        str,
        typer.Option("--prompt", "-p", metavar="TEXT", help="The prompt; - reads standard input."),
    ],
    system: System = None,
    chat: Annotated[bool, typer.Option(help="Use the model's chat template, if any.")] = True,
    template: TemplateOptions,
    max_tokens: MaxTokens = 256,
    sampling: SamplingOptions,
    snapshot: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Reuse what this shares with the prompt.")
    ] = None,
    save_snapshot: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Save the state after the prompt.")
    ] = None,
    model: ModelOptions,
    as_json: options.Json = False,
) -> None:
    """Generate text with a language model."""
    from kernweave.generation.sampling import Sampling
    from kernweave.generation.snapshot_file import check_replaceable

    if system is not None and not chat:
        raise typer.BadParameter("it excludes --no-chat", param_hint="--system")
    # A compile can take minutes, so mistakes are looked for first.
    Sampling(**sampling.given())
    if snapshot and not snapshot.is_file():
        raise KernweaveError(f"{snapshot}: there is no such snapshot file")
    if save_snapshot:
        check_destination(save_snapshot, model.model)
        check_replaceable(save_snapshot)
    text = _standard_input() if prompt == "-" else prompt
    messages = [{"role": "system", "content": system or ""}, {"role": "user", "content": text}]
    decoder = model.open()
    reply = decoder.generate(
        decoder._text.encode(text if system is None else messages, chat, template.variables()),
        max_tokens=max_tokens,
        speculate=model.speculate,
        state=decoder.start(snapshot),
        **sampling.given(),
    )
    if save_snapshot:
        reply.state.save(save_snapshot)
    if as_json:
        print(to_json({"text": reply.read(), "tokens": reply.tokens, **reply.report}))
        return
    _stream(reply)
    print(_summary(reply.report), file=sys.stderr)
