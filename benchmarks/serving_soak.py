"""Starts a server on loopback, treats it badly, and checks that nothing leaks or gets stuck."""

from __future__ import annotations

import argparse
import http.client
import json
import random
import re
import socket
import string
import struct
import sys
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.arguments import positive
from benchmarks.servers import KERNWEAVE, Server, running
from kernweave.reports.display import table

PARTS = 6
WARM_PARTS = 3  # The cache and the allocator fill up during these.
MOST_GROWTH_MB = 8  # after those parts
PATIENCE = 60  # seconds of silence after which a request counts as stuck
PARALLEL, QUEUE, CONTEXT = 4, 4, 512

_PATHS = "/v1/chat/completions", "/v1/completions", "/v1/messages"
_SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
_ODD_VALUES: list[Any] = [-7, 1e300, 10**30, "", "x", [], [[]], [None], {}, {"type": 1}, True]
_FIELDS = ["messages", "prompt", "max_tokens", "n", "stop", "tools", "tool_choice", "logit_bias"]
_FIELDS += ["temperature", "top_k", "seed", "system", "response_format", "chat_template_kwargs"]


class Visit:
    """One client's connection, on which it does one thing. Each method returns what came of it."""

    def __init__(self, server: Server, seed: int) -> None:
        self._random = rng = random.Random(seed)
        self.connection = server.connect(PATIENCE)
        self._path = rng.choice(_PATHS)
        text = "Count on. " * rng.randrange(4) + " ".join(rng.sample(string.ascii_lowercase, 6))
        self._body: dict[str, Any] = {
            "prompt": text,
            "messages": [{"role": "user", "content": text}],
            "max_tokens": rng.randrange(6),
            "stream": rng.random() < 0.5,
            "temperature": rng.choice((0, 1)),
        }

    def _send(self, content: bytes | None = None, **fields: Any) -> None:
        self.connection.request("POST", self._path, content or json.dumps(self._body | fields))

    def _outcome(self, *expected: int) -> str:
        response = self.connection.getresponse()
        content = response.read()
        if response.status not in (*expected, 429):
            return f"wrong: status {response.status}, {content[:200]!r}"
        if response.getheader("content-type", "").startswith("text/event-stream"):
            is_whole = content.endswith((b"[DONE]\n\n", b'"message_stop"}\n\n'))
        else:
            is_whole = ("usage" if response.status == 200 else "error") in json.loads(content)
        return str(response.status) if is_whole else f"wrong: it ends in {content[-200:]!r}"

    def _leave(self) -> str:
        if self._random.random() < 0.5 and self.connection.sock:  # with a reset
            linger = struct.pack("ii", 1, 0)
            self.connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger)
        return "left"

    def ask(self) -> str:
        self._send()
        return self._outcome(200)

    def ask_for_more(self) -> str:
        scores = {"logprobs": 1, "top_logprobs": 3, "echo": self._path == "/v1/completions"}
        self._send(None, n=2, json_schema=_SCHEMA | {"title": self._body["prompt"]}, **scores)
        return self._outcome(200)

    def send_odd_field(self) -> str:
        self._send(None, **{self._random.choice(_FIELDS): self._random.choice(_ODD_VALUES)})
        return self._outcome(200, 400)

    def send_broken_body(self) -> str:
        whole, rng = json.dumps(self._body).encode(), self._random
        self._send(
            rng.choice((whole[: rng.randrange(1, len(whole))], b"[" * 9999, b"\xff" + whole))
        )
        return self._outcome(400)

    def send_too_much(self) -> str:
        text = "a b " * self._random.choice((CONTEXT, 1 << 16, 1 << 18))
        self._send(prompt=text, messages=[{"role": "user", "content": text}])
        return self._outcome(400, 413)

    def leave_while_sending(self) -> str:
        head = f"POST {self._path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: 99\r\n\r\n{{"
        self.connection.send((head + " " * 50)[: self._random.randrange(len(head) + 50)].encode())
        return self._leave()

    def leave_while_waiting(self) -> str:
        """It leaves while its request is being prepared, queued, read or answered."""
        self._send(max_tokens=CONTEXT, ignore_eos=True)
        time.sleep(self._random.choice((0, 0.001, 0.01, 0.1)))
        return self._leave()

    def leave_while_reading(self) -> str:
        self._send(max_tokens=CONTEXT, ignore_eos=True, stream=True)
        with closing(self.connection.getresponse()) as response:
            response.read(self._random.randrange(300))
            return self._leave()


ACTS: list[Callable[[Visit], str]] = [
    *[Visit.ask] * 3,
    Visit.ask_for_more,
    Visit.send_odd_field,
    Visit.send_broken_body,
    Visit.send_too_much,
    Visit.leave_while_sending,
    Visit.leave_while_waiting,
    Visit.leave_while_reading,
]


def _visit(server: Server, seed: int) -> str:
    visit = Visit(server, seed)
    try:
        with closing(visit.connection):
            outcome = ACTS[seed % len(ACTS)](visit)
    except (OSError, ValueError, http.client.HTTPException) as error:
        return f"wrong: {error!r}"
    if outcome == "429":
        time.sleep(0.05)  # or refusals would use up the requests before the model did any work
    return outcome


class Holdings(NamedTuple):
    megabytes: float
    descriptors: int
    threads: int


def _unfinished(server: Server) -> float:
    with closing(server.connect(PATIENCE)) as connection:
        connection.request("GET", "/metrics")
        text = connection.getresponse().read().decode()
    admitted, started, waiting = re.findall(r"^kernweave_replies_\w+ (.+)", text, re.MULTILINE)
    return float(admitted) + float(started) + float(waiting)


def _holdings_at_rest(server: Server) -> Holdings:
    deadline = time.monotonic() + PATIENCE
    while count := _unfinished(server):
        if time.monotonic() > deadline:
            sys.exit(f"the server counts {count:g} replies whose clients have gone")
        time.sleep(0.1)
    time.sleep(0.2)  # for the last connections to close
    home = Path(f"/proc/{server.process.pid}")
    status = dict(line.split(":", 1) for line in (home / "status").read_text().splitlines())
    kilobytes = int(status["VmRSS"].split()[0])
    return Holdings(kilobytes / 1000, len([*(home / "fd").iterdir()]), int(status["Threads"]))


def _faults_at_the_end(server: Server) -> list[str]:
    """Stops the server, which has to drain cleanly and have logged no fault."""
    server.process.terminate()
    faults = re.findall(r"(?:Traceback|a request failed).*(?:\n .*)*", server.log())[:3]
    status = server.process.wait(PATIENCE)
    return faults + [f"the server ended with the status {status}"] * bool(status)


def faults_in(outcomes: Counter[str], held: list[Holdings]) -> list[str]:
    faults = [f"{count} times {x}" for x, count in outcomes.items() if x.startswith("wrong")]
    faults += [f"no request got {x}" for x in ("200", "400", "413", "429") if not outcomes[x]]
    warm, last = Holdings(*map(max, *held[:WARM_PARTS])), held[-1]
    for name, slack in zip(Holdings._fields, (MOST_GROWTH_MB, 0, 0), strict=True):
        if getattr(last, name) > getattr(warm, name) + slack:
            faults.append(f"the {name} grew from {getattr(warm, name)} to {getattr(last, name)}")
    return faults


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options go to the server.")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--requests", type=positive, default=6000)
    parser.add_argument("--clients", type=positive, default=12)
    parser.add_argument("--cache-memory", type=float, default=0.05, metavar="GIB")
    options, for_the_server = parser.parse_known_args()
    outcomes: Counter[str] = Counter()
    held, share = [], -(-options.requests // PARTS)
    sizes = "--parallel", PARALLEL, "--queue", QUEUE, "--context", CONTEXT
    memory = "--cache-memory", options.cache_memory
    with running(*KERNWEAVE, options.model, *sizes, *memory, *for_the_server) as server:
        with ThreadPoolExecutor(options.clients) as clients:
            for part in range(PARTS):
                seeds = range(part * share, (part + 1) * share)
                outcomes.update(clients.map(_visit, [server] * share, seeds))
                held.append(_holdings_at_rest(server))
        faults = _faults_at_the_end(server) + faults_in(outcomes, held)
    rows = [[f"{share * (n + 1)}", f"{x[0]:.1f}", *map(str, x[1:])] for n, x in enumerate(held)]
    print(table([["requests", "resident MB", "descriptors", "threads"], *rows], ">>>>"))
    print(", ".join(f"{outcome}: {count}" for outcome, count in sorted(outcomes.items())))
    if faults:
        sys.exit("\n".join(faults))


if __name__ == "__main__":
    main()
