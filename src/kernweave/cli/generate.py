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
from kernweave.reports.display import counted, progress_bar, to_json
from kernweave.support.errors import InputError, KernweaveError
from kernweave.support.input_files import read_input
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


def _text_in(data: bytes, what: str) -> str:
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise KernweaveError(f"{what} is not UTF-8 text at byte {error.start}") from None


def _standard_input() -> str:
    data = sys.stdin.buffer.read() if sys.stdin else b""
    if not data:  # This happens when the previous command in a pipe has failed.
        raise KernweaveError("--prompt - found nothing on standard input")
    return _text_in(data, "the prompt")


def generate(
    model: Annotated[
        str, typer.Argument(metavar="MODEL", help="A hub name, a folder or a GGUF file.")
    ],
    prompt: Annotated[
        str, typer.Option(metavar="TEXT", help="The prompt; - reads standard input.")
    ],
    system: Annotated[str | None, typer.Option(metavar="TEXT", help="A system message.")] = None,
    chat: Annotated[bool, typer.Option(help="Use the model's chat template, if any.")] = True,
    max_tokens: Annotated[int, typer.Option(min=0, help="The most tokens to generate.")] = 256,
    temperature: Annotated[float, typer.Option(min=0, help="0 is greedy.")] = 0.0,
    top_k: Annotated[int | None, typer.Option(min=1, help="Sample among so many tokens.")] = None,
    top_p: Annotated[float, typer.Option(help="Sample within this share of the odds.")] = 1.0,
    seed: Annotated[int | None, typer.Option(min=0, help="Makes sampling repeatable.")] = None,
    speculate: Annotated[bool, typer.Option(help="Guess tokens ahead while that pays.")] = True,
    draft: Annotated[
        str | None, typer.Option(metavar="MODEL", help="A smaller model that makes the guesses.")
    ] = None,
    draft_precision: Annotated[
        str | None, typer.Option(metavar="FORMAT", help="The draft's --precision, by default int4.")
    ] = None,
    snapshot: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Reuse what this shares with the prompt.")
    ] = None,
    save_snapshot: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Save the state after the prompt.")
    ] = None,
    precision: options.PrecisionName = None,
    samples: Annotated[
        list[Path] | None, typer.Option(metavar="FILE", help="A text that guides int8 or int4.")
    ] = None,
    cache_dtype: Annotated[
        str, typer.Option(metavar="TYPE", help="float32, float16, bfloat16 or int8.")
    ] = "float32",
    chunk: Annotated[int, typer.Option(min=1, help="Prompt tokens to read in one step.")] = 512,
    threads: options.Threads = None,
    target: options.Target = "cpu",
    as_json: options.Json = False,
) -> None:
    """Generate text with a language model."""
    from kernweave.generation.decoder import Decoder
    from kernweave.generation.sampling import Sampler
    from kernweave.generation.snapshot_file import check_replaceable

    if system is not None and not chat:
        raise typer.BadParameter("it excludes --no-chat", param_hint="--system")
    if draft is not None and not speculate:
        raise typer.BadParameter("it excludes --no-speculate", param_hint="--draft")
    # A compile can take minutes, so mistakes are looked for first.
    Sampler(temperature, top_k, top_p, seed)
    if snapshot and not snapshot.is_file():
        raise KernweaveError(f"{snapshot}: there is no such snapshot file")
    if save_snapshot:
        check_destination(save_snapshot, model)
        check_replaceable(save_snapshot)
    text = _standard_input() if prompt == "-" else prompt
    messages = [{"role": "system", "content": system or ""}, {"role": "user", "content": text}]
    with progress_bar() as progress:
        decoder = Decoder(
            model,
            precision=precision,
            samples=[_text_in(read_input(x, InputError), str(x)) for x in samples or ()] or None,
            cache_dtype=cache_dtype,
            threads=threads,
            target=target,
            chunk=chunk,
            draft=draft,
            draft_precision=draft_precision,
            progress=progress,
        )
    reply = decoder.generate(
        text if system is None else messages,
        max_tokens=max_tokens,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        seed=seed,
        chat=chat,
        speculate=speculate,
        state=decoder.start(snapshot),
    )
    if save_snapshot:
        reply.state.save(save_snapshot)
    if as_json:
        print(to_json({"text": reply.read(), "tokens": reply.tokens, **reply.report}))
        return
    _stream(reply)
    print(_summary(reply.report), file=sys.stderr)
