"""The command `kernweave generate`, which runs a language model."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Annotated

import typer

from kernweave.cli import options
from kernweave.cli.destination import check_destination
from kernweave.cli.language_options import (
    MaxTokens,
    ModelOptions,
    SamplingOptions,
    Stops,
    System,
    TemplateOptions,
    text_in,
)
from kernweave.cli.option_groups import with_option_groups
from kernweave.cli.reply_output import print_reply, summary
from kernweave.generation.parts import Part
from kernweave.reports.display import say, to_json
from kernweave.support.errors import KernweaveError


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
    stop: Stops = None,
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
    from kernweave.generation.snapshot_file import check_replaceable
    from kernweave.generation.stop_strings import checked_stops

    if system is not None and not chat:
        raise typer.BadParameter("it excludes --no-chat", param_hint="--system")
    # A compile can take minutes, so mistakes are looked for first.
    checked_stops(stop)
    if snapshot and not snapshot.is_file():
        raise KernweaveError(f"{snapshot}: there is no such snapshot file")
    if save_snapshot:
        check_destination(save_snapshot, model.model)
        check_replaceable(save_snapshot)
    text = _standard_input() if prompt == "-" else prompt
    messages = [{"role": "system", "content": system or ""}, {"role": "user", "content": text}]
    asked, variables = text if system is None else messages, template.variables()
    if variables:
        model.text().encode(asked, chat, variables)
    decoder = model.open()
    reply = decoder.generate(
        decoder._text.encode(asked, chat, variables),
        max_tokens=max_tokens,
        stop=stop,
        speculate=model.speculate,
        state=decoder.start(snapshot),
        **sampling.given(),
    )
    if save_snapshot:
        reply.state.save(save_snapshot)
    if as_json:
        say(to_json({"text": reply.read(), "tokens": reply.tokens, **reply.report}))
        return
    print_reply(Part("answer", piece) for piece in reply)
    say(summary(reply.report), file=sys.stderr)
