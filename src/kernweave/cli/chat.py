"""The command `kernweave chat`, which holds a conversation with a language model."""

from __future__ import annotations

import sys
from contextlib import closing
from dataclasses import replace
from typing import TYPE_CHECKING

from kernweave.cli.language_options import (
    Context,
    MaxTokens,
    ModelOptions,
    SamplingOptions,
    Stops,
    System,
    TemplateOptions,
)
from kernweave.cli.line_editor import piped_lines, typed_messages
from kernweave.cli.option_groups import with_option_groups
from kernweave.cli.reply_output import print_note
from kernweave.reports.display import say
from kernweave.support.errors import InputError, KernweaveError

if TYPE_CHECKING:
    from kernweave.cli.chat_session import ChatSession


def _converse(session: ChatSession) -> None:
    """Answers a person, for whom a mistake must not end the conversation."""
    print_note("Type a message, or /help. Ctrl-C ends a reply, and Ctrl-D leaves.")
    with closing(typed_messages()) as messages:
        for message in messages:
            try:
                if not session.take(message):
                    return
            except KernweaveError as error:
                say("kernweave: " + str(error), file=sys.stderr)
            except KeyboardInterrupt:
                print_note("Interrupted.")


@with_option_groups
def chat(
    *,
    system: System = None,
    template: TemplateOptions,
    max_tokens: MaxTokens = -1,
    stop: Stops = None,
    sampling: SamplingOptions,
    context: Context = 0,
    model: ModelOptions,
) -> None:
    """Talk with a language model in the terminal."""
    from kernweave.cli.chat_session import ChatSession
    from kernweave.generation.conversation import Prompter
    from kernweave.generation.reply import Request

    # A compile can take minutes, so mistakes are looked for first.
    prompter = Prompter(text := model.text(context), system, template.variables())
    if not text.has_template:
        text.encode("?", chat=False)  # If the tokenizer is missing too, that is the error.
        raise InputError(
            f"{model.model} has no chat template, so it cannot hold a conversation; use an "
            "instruction-tuned model, or `kernweave generate` to continue a text"
        )
    prompter.turn([], "?")
    settings = Request([], replace(text.sampling, **sampling.given()), max_tokens, stop)
    scheduler = model.open()._scheduler(
        most_running=1, context=context or None, speculate=model.speculate
    )
    is_interactive = bool(sys.stdin and sys.stdin.isatty())
    session = ChatSession(scheduler, prompter, settings, is_interactive)
    if is_interactive:
        _converse(session)
        return
    for line in piped_lines():
        if not session.take(line):
            return
