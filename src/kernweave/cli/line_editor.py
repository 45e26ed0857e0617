"""Reads the messages of a chat, from a terminal with line editing or from a pipe."""

from __future__ import annotations

import sys
from collections.abc import Generator, Iterator

from kernweave.cli.language_options import text_in
from kernweave.cli.reply_output import print_note


def piped_lines() -> Iterator[str]:
    for number, line in enumerate(sys.stdin.buffer if sys.stdin else (), 1):
        yield text_in(line, f"line {number} of standard input").rstrip("\r\n")


def typed_messages() -> Generator[str, None, None]:
    """Yields what the user enters, until Ctrl-D. A pasted text of several lines stays whole."""
    from prompt_toolkit import PromptSession
    from prompt_toolkit.application import create_app_session
    from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
    from prompt_toolkit.keys import Keys
    from prompt_toolkit.output import create_output

    keys = KeyBindings()

    @keys.add("enter")
    def send(event: KeyPressEvent) -> None:
        # A terminal marks no paste that is made during a reply, and some mark none at all. Such a
        # paste shows in the keys that are already waiting.
        if any(x.key != Keys.CPRResponse for x in event.app.key_processor.input_queue):
            event.current_buffer.insert_text("\n")
        else:
            event.current_buffer.validate_and_handle()

    @keys.add("escape", "enter")
    def break_line(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\n")

    # If the replies go to a file, the prompt is drawn on standard error.
    with create_app_session(output=create_output(always_prefer_tty=True)):
        session = PromptSession[str]("> ", multiline=True, key_bindings=keys, enable_suspend=True)
        while True:
            try:
                yield session.prompt()
            except KeyboardInterrupt:
                print_note("Ctrl-D or /exit leaves the chat.")
            except EOFError:
                return
