"""`kernweave chat` on a pipe and on a real terminal, and the options that `generate` shares."""

import io
import json
import os
import pty
import re
import select
import subprocess
import sys
import termios
from pathlib import Path

import pytest

from tests.helpers.scripted_model import save_scripted_model

# The prompt's last character decides the reply. It is the message's own, except after these signs:
# "#" counts the messages, "%" counts the lines, and "@" looks for earlier reasoning. The counts
# from 1 get the replies A, B and so on.
TEMPLATE = """{% for m in messages %}
{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}<end>
{% endfor %}
{% set last = messages[-1].content %}
{% if level is defined %}{{ level + 1 }}
{%- elif enable_thinking is false %}a
{%- elif last[-1] == "#" %}{{ messages | length }}
{%- elif last[-1] == "%" %}{{ last.split("\\n") | length }}
{%- elif last[-1] == "@" %}{{ 2 if messages[-2].reasoning_content == "hm" else 1 }}
{%- else %}{{ last[-1] }}{% endif %}"""
CHAINS = ["abcd", "xx", "e\x1b[J", "t<think>hm</think>ok", "1A", "2B", "3C", "4D", "5E", "7G"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_scripted_model(tmp_path_factory.mktemp("scripted"), CHAINS, TEMPLATE, 1 << 18)


@pytest.fixture
def piped(model, cli, monkeypatch):
    """Returns what a chat on these lines prints: the replies, and then standard error."""

    def run(*lines, options="", status=0):
        data = "".join(f"{line}\r\n" for line in lines).encode("utf-8-sig", "surrogateescape")
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(data)))
        return cli(f"chat {model} {options}", status)

    return run


@pytest.mark.parametrize(
    ("lines", "replies"),
    [
        (["#", "", "#", "#"], "A C E"),
        (["#", "#", "/undo", "#", "/clear", "#"], "A C C A"),
        (["#", "#", "/retry", "#", "/exit", "#"], "A C C E"),
        (["/usr/lib has a", "/clear means a", "/no_think a", "#"], "bcd bcd bcd G"),
        (["t", "@", "@"], "ok B A"),
    ],
)
def test_the_history_follows_messages_and_commands(piped, lines, replies):
    assert piped(*lines).split()[: len(replies.split())] == replies.split()


def test_reasoning_goes_to_standard_error(piped):
    assert piped("t") == "ok\nThinking: hm\n\n"


def test_a_file_goes_before_the_next_message_only(piped):
    Path("my notes").write_bytes(b"\xef\xbb\xbfone\r\ntwo\r\n")
    shown = piped(
        "/read my notes", "%", "%", "/read 'my notes'", "%", "/read my\\ notes", "/undo", "%"
    )
    assert shown.startswith("E\nA\nE\nA\nmy notes (8 characters)")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("/raed", "did you mean /read?"),
        ("/retry", "there is no reply"),
        ("/read absent", "absent: No such file"),
        ("\udce9", "line 1 of standard input is not UTF-8"),
        ("a" * 99, "no room for a reply in the context of 100"),
    ],
)
def test_a_mistake_ends_a_piped_chat(piped, line, message):
    assert message in piped(line, options="--context 100", status=1)


def test_a_full_context_loses_the_oldest_exchanges_and_says_so(piped):
    shown = piped(*["-" * 14 + "#"] * 5, "/undo", "/undo", "#", options="--context 100")
    assert shown.startswith("A\nC\nE\nC\nE\nG\n")
    assert shown.count("no longer sees") == 1 and "first 2 exchanges of 3" in shown
    shown = piped("x", "#", options="--context 100")
    assert re.match("x{90,}\nA\n.*context is full\n.*first 1 exchange of 1", shown)


def test_sampling_starts_from_the_models_own_defaults(piped, model):
    settings = model / "generation_config.json"
    settings.write_text(json.dumps({"do_sample": True, "temperature": 50.0}))
    try:
        sampled = [piped("a", "/retry", options="-n 9 --seed 1") for _ in range(2)]
        assert piped("a", options="--temp 0") == "bcd\n"
    finally:
        settings.unlink()
    first, second = (x.partition("prompt: ")[0] for x in sampled)
    assert first == second and "bcd" not in first and len(set(first.splitlines())) > 1


def test_the_options_reach_the_chat(piped):
    assert piped("#", options="--system brief") == "B\n"
    assert piped("t", options="--no-thinking --stop d") == "bc\n"
    assert piped("x", options="--frequency-penalty 3 --logit-bias 256=1") == "xxx\n"


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ("-p a --stop zz --stop cd", "b"),
        ("-p a -n -1 --top-k 0 --seed -1 --temp 0.01", "bcd"),
        ("-p a --temperature 9 --min-p 0.9", "bcd"),
        ("-p x -n 300", "x" * 300),
        ("-p x --frequency-penalty 3 --logit-bias 256+1", "xxx"),
        ("-p x --presence-penalty 9 --logit-bias 256=1", "x"),
        ("-p x --repeat-penalty 9 --logit-bias 65=1", "bcd"),
        ("-p a --logit-bias 66-inf --logit-bias 256=1", "b"),
        ("-p x --no-thinking", "bcd"),
        ("-p x --template-option enable_thinking=False", "bcd"),
        ("-p x --template-option level=2", "C"),
        ('-p x --chat-template-kwargs {"level":3}', "D"),
    ],
    ids=lambda x: x[:40],
)
def test_the_options_reach_generate(model, cli, options, text):
    assert cli(f"generate {model} {options} --json")["text"] == text


@pytest.mark.parametrize("command", ["chat", "generate -p a"])
@pytest.mark.parametrize(
    ("options", "status", "message"),
    [
        ("--min-p 2", 1, "min_p must be"),
        ("--logit-bias a=1", 2, "should be a token's number and its bias"),
        ("--template-option level", 2, "should look like"),
        ("--template-option lvel=1", 1, "'lvel' is neither an option nor a variable"),
    ],
)
def test_mistakes_cost_no_compile(model, cli, monkeypatch, command, options, status, message):
    monkeypatch.setattr("kernweave.generation.decoder.compile_file", None)
    assert message in cli(f"{command} {model} {options}", status)


def test_a_model_without_a_template_is_refused_before_its_compile(cli, monkeypatch):
    monkeypatch.setattr("kernweave.generation.decoder.compile_file", None)
    save_scripted_model(Path("base"), CHAINS, None)
    assert "base has no chat template" in cli("chat base", 1)


class Terminal:
    """A chat in a process of its own, which has a pseudo-terminal."""

    PROMPT = "\x1b[?2004h"  # The line editor turns on the marking of pastes when it is ready.

    def __init__(self, model, home):
        self._ours, theirs = pty.openpty()
        termios.tcsetwinsize(theirs, (24, 100))
        script = "import os; os.login_tty(0); from kernweave.cli import main; main()"
        settings = {"TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1", "HOME": str(home)}
        command = [sys.executable, "-c", script, "chat", model]
        streams = dict.fromkeys(["stdin", "stdout", "stderr"], theirs)
        self.process = subprocess.Popen(command, **streams, cwd=home, env=os.environ | settings)
        os.close(theirs)
        self._unread = b""

    def enter(self, keys, until=PROMPT):
        """Presses keys, and returns what is shown up to the text `until`."""
        os.write(self._ours, keys.encode())
        while until.encode() not in self._unread:
            assert select.select([self._ours], [], [], 120)[0], self._unread
            self._unread += os.read(self._ours, 1 << 16)
        shown, _, self._unread = self._unread.partition(until.encode())
        return shown.decode()

    def close(self):
        self.process.kill()
        self.process.wait()
        os.close(self._ours)


@pytest.fixture
def terminal(model, tmp_path):
    yield (terminal := Terminal(model, tmp_path))
    terminal.close()


def test_a_conversation_on_a_terminal(terminal, tmp_path):
    def reply(keys):
        return re.search(r"([A-Z]+)\r\n\x1b\[2mprompt: ", terminal.enter(keys))[1]

    assert "Ctrl-D leaves" in terminal.enter("")
    assert "/retry" in terminal.enter("/help\r")
    assert "prompt: " not in terminal.enter("abc\x03")
    assert reply("#xy\x7f\x7f\r") == "A"
    assert reply("\x1b[A\r") == "C"  # the arrow recalls the last line
    assert reply("\x1b[200~/exit\rtwo\r%\x1b[201~\r") == "C"
    assert reply("a paste\rthat\ris not marked\r%\r") == "D"
    assert reply("one\x1b\r%\r") == "B"
    assert "\\x1b[J\r\n" in terminal.enter("e\r")
    shown = terminal.enter("t\r")
    assert "".join(re.findall(r"\x1b\[2m(.*?)\x1b\[22m", shown)).startswith("Thinking: hm")
    assert re.search(r"prompt: \d+ tokens \(\d+ reused\)", shown)
    assert "absent: No such file" in terminal.enter("/read absent\r")

    terminal.enter("/clear\r")
    terminal.enter("x\r", until="xxxx")
    assert "Interrupted." in terminal.enter("\x03")
    assert reply("#\r") == "C"  # the cut reply was kept

    (tmp_path / "long").write_text("-" * 150_000)
    terminal.enter("/read long\r")
    terminal.enter("a\r", until="Reading the prompt")
    assert "Interrupted before the answer" in terminal.enter("\x03")
    assert reply("#\r") == "E"

    terminal.enter("\x04", until="\x1b[?2004l")
    assert terminal.process.wait(60) == 0
    assert os.listdir(tmp_path) == ["long"]
