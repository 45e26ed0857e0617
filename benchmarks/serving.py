"""`kernweave serve` against llama-server, on the same Q8_0 files and through the same requests.

llama.cpp is built as for `benchmarks.generation`. It runs with flash attention and without, and its
better setting counts in each row. The clients run on the same machine, and stream their replies.
"""

from __future__ import annotations

import argparse
import json
import sys
import time
from bisect import bisect_left
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from benchmarks import llama_cpp
from benchmarks.arguments import positive
from benchmarks.delta_net_model import delta_net_model
from benchmarks.gguf_files import MODELS, gguf_file
from benchmarks.prose import prose
from benchmarks.servers import KERNWEAVE, Server, running
from kernweave import KernweaveError
from kernweave.reports.display import table
from kernweave.timing.race import Estimate

HEADS = ["model", "measure", "Kernweave", "llama-server", "flash", "ratio", "spread"]
DELTA_NET = "delta-net"  # It has no GGUF file, so it runs in int8 and without the peer.
SAMPLING = {"temperature": 0.7, "top_k": 40, "top_p": 0.95, "min_p": 0.05, "ignore_eos": True}
_FOLLOW_UP = "Thank you. Which people and places does the text name, and what does it say of them?"
_FIRST_REPLY = 48  # tokens
_REST = 0.2  # seconds between turns, in which the last server's threads go to sleep

Messages = list[dict[str, str]]


class Answer(NamedTuple):
    first_seconds: float
    text: str
    usage: dict[str, Any]


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.serving", description=__doc__)
    add = parser.add_argument
    models = [*(name for name, source in MODELS.items() if isinstance(source, str)), DELTA_NET]
    add("--models", nargs="+", choices=models, default=["smollm2-135m", "granite-350m", DELTA_NET])
    add("--stages", nargs="+", choices=["clients", "chat"], default=["clients", "chat"])
    add("--clients", type=positive, default=8, help="that ask at once (default: 8)")
    add("--generate", type=positive, default=128, help="tokens for each client (default: 128)")
    add("--prompt", type=positive, default=4000, help="tokens of the first turn (default: 4000)")
    add("--threads", type=positive, default=2, help="for both servers (default: 2)")
    add("--rounds", type=positive, default=5, help="alternating rounds of clients (default: 5)")
    add("--chats", type=positive, default=3, help="alternating rounds of chats (default: 3)")
    return parser.parse_args()


def _user(text: str) -> Messages:
    return [{"role": "user", "content": text}]


def _post(connection: Any, path: str, **body: Any) -> Any:
    headers = {"Content-Type": "application/json"}
    connection.request("POST", path, json.dumps({"model": "any", **body}), headers)
    if (response := connection.getresponse()).status != 200:
        raise KernweaveError(f"{path} answered {response.status}: {response.read()[:300]!r}")
    return response


def _ask(server: Server, most: int, messages: Messages) -> Answer:
    options = {"stream": True, "stream_options": {"include_usage": True}, "seed": 1, **SAMPLING}
    start, first, text = time.perf_counter(), 0.0, ""
    usage: dict[str, Any] = {}
    with closing(server.connect()) as connection:
        path = "/v1/chat/completions"
        for line in _post(connection, path, messages=messages, max_tokens=most, **options):
            if line.startswith(b"data: {"):
                chunk = json.loads(line[len(b"data: ") :])
                usage = chunk.get("usage") or usage
                text += "".join(x["delta"].get("content") or "" for x in chunk["choices"])
                if text and not first:
                    first = time.perf_counter() - start
    if usage.get("completion_tokens") != most or not text:
        raise KernweaveError(f"a reply has {usage} and {len(text)} characters, not {most} tokens")
    return Answer(first, text, usage)


def _tokens_per_second(server: Server, questions: Sequence[str], most: int) -> float:
    """All the replies' tokens, over the time from the first request to the end of the last."""
    with ThreadPoolExecutor(len(questions)) as clients:
        start = time.perf_counter()
        list(clients.map(partial(_ask, server, most), map(_user, questions)))
        return len(questions) * most / (time.perf_counter() - start)


def _two_turns(server: Server, text: str) -> list[float]:
    """The seconds to the first token of each turn."""
    first = _ask(server, _FIRST_REPLY, messages := _user(text))
    if first.usage["prompt_tokens_details"]["cached_tokens"] > 64:
        raise KernweaveError(f"a first turn was cached: {first.usage}")
    messages += [{"role": "assistant", "content": first.text}, *_user(_FOLLOW_UP)]
    return [first.first_seconds, _ask(server, 8, messages).first_seconds]


def _long_text(server: Server, words: list[str], tokens: int) -> str:
    """The shortest start of these words that makes a prompt of so many tokens."""

    def text(count: int) -> str:
        return " ".join(words[:count]) + "\n\nSummarise this text."

    def length(count: int) -> int:
        with closing(server.connect()) as connection:
            counted = _post(connection, "/v1/messages/count_tokens", messages=_user(text(count)))
            return int(json.load(counted)["input_tokens"])

    return text(bisect_left(range(min(tokens, len(words))), tokens, key=length))


def _in_turns(servers: Sequence[Server], measure: Callable[[Server], Any]) -> list[Any]:
    figures = []
    for server in servers:
        time.sleep(_REST)
        figures.append(measure(server))
    return figures


def _row(measure: str, figures: np.ndarray, is_time: bool) -> list[str]:
    """`figures` has a row for each round, with ours and then those of the peer's settings."""
    rates = 1 / figures if is_time else figures
    shown = [f"{1000 * x:,.0f} ms" if is_time else f"{x:.0f}" for x in np.median(figures, 0)]
    if len(shown) == 1:
        return [measure, shown[0], "", "", "", ""]
    best = 1 + int(np.median(rates[:, 1:], 0).argmax())
    ratio = Estimate.of(list(rates[:, 0] / rates[:, best]))
    flash = "on" if best == 2 else "off"
    return [measure, shown[0], shown[best], flash, f"{ratio.median:.2f}x", f"{ratio.spread:.0%}"]


def _gain_row(measure: str, gains: np.ndarray) -> list[str]:
    """Compares each server with itself. The spread is ours."""
    own, peer = Estimate.of(list(gains[:, 0])), np.median(gains[:, 1:], 0)
    shown = f"{peer.max():.2f}x" if peer.size else ""
    return [measure, f"{own.median:.2f}x", shown, "", "", f"{own.spread:.0%}"]


def _client_rows(servers: list[Server], words: list[str], given: Any) -> list[list[str]]:
    rng, rounds = np.random.default_rng(0), []

    def rates(clients: int, most: int) -> list[float]:
        starts = rng.integers(len(words), size=clients)
        questions = [" ".join(words[x : x + 12]) + "... Say more about this." for x in starts]
        return _in_turns(servers, partial(_tokens_per_second, questions=questions, most=most))

    for _ in range(given.rounds):
        rounds.append([rates(1, given.generate), rates(given.clients, given.generate)])
    one, many = np.transpose(rounds, (1, 0, 2))
    return [
        _row("tokens/s, 1 client", one, False),
        _row(f"tokens/s, {given.clients} clients", many, False),
        _gain_row(f"{given.clients} clients over 1", many / one),
    ]


def _chat_rows(servers: list[Server], words: list[str], given: Any) -> list[list[str]]:
    texts = [_long_text(servers[0], words[500 * n :], given.prompt) for n in range(given.chats)]
    rounds = [_in_turns(servers, partial(_two_turns, text=text)) for text in texts]
    first, second = np.transpose(rounds, (2, 0, 1))
    return [
        _row(f"first token after {given.prompt:,}", first, True),
        _row("first token of the second turn", second, True),
        _gain_row("first turn over second", first / second),
    ]


def _commands(model: str, given: Any) -> list[list[Any]]:
    shared = ["--threads", given.threads, "--parallel", given.clients]
    if model == DELTA_NET:
        return [[*KERNWEAVE, delta_net_model(), "--precision", "int8", *shared]]
    path, context = gguf_file(model, "Q8_0"), (given.prompt + 512) * given.clients
    peer = [llama_cpp.program("llama-server"), "--model", path, *shared, "--ctx-size", context]
    return [[*KERNWEAVE, path, *shared], *([*peer, "--flash-attn", x] for x in ("off", "on"))]


def _rows(model: str, given: Any) -> list[list[str]]:
    words, rows = prose().read_text("utf-8").split(), []
    with ExitStack() as stack:
        servers = [stack.enter_context(running(*x)) for x in _commands(model, given)]
        warm = [f"{n}. {_FOLLOW_UP}" for n in range(given.clients)]
        _in_turns(servers, partial(_tokens_per_second, questions=warm, most=16))
        for stage in given.stages:
            for row in (_client_rows if stage == "clients" else _chat_rows)(servers, words, given):
                print(model, *row, sep="  ", file=sys.stderr)
                rows.append([model, *row])
    return rows


def main() -> None:
    given = _parse()
    rows = [row for model in given.models for row in _rows(model, given)]
    print(table([HEADS, *rows], "<<" + ">" * (len(HEADS) - 2)))


if __name__ == "__main__":
    try:
        main()
    except KernweaveError as error:
        sys.exit(f"benchmarks.serving: {error}")
