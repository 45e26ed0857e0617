"""Runs a server as a process of its own, on a free port of the loopback address."""

from __future__ import annotations

import http.client
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import IO, NamedTuple

from kernweave.support.errors import KernweaveError

HOST = "127.0.0.1"
KERNWEAVE = (sys.executable, "-m", "kernweave", "serve")


class Server(NamedTuple):
    port: int
    process: subprocess.Popen[bytes]
    output: IO[bytes]

    def log(self) -> str:
        self.output.seek(0)
        return self.output.read().decode(errors="replace")

    def connect(self, patience: float | None = None) -> http.client.HTTPConnection:
        return http.client.HTTPConnection(HOST, self.port, timeout=patience)

    def is_healthy(self) -> bool:
        with suppress(OSError), closing(self.connect(5)) as connection:
            connection.request("GET", "/health")
            return connection.getresponse().status == 200
        return False


@contextmanager
def running(*command: str | int | float | Path) -> Iterator[Server]:
    """Starts a server that takes `--host` and `--port`, and waits until it is healthy."""
    with socket.create_server((HOST, 0)) as probe:
        port = probe.getsockname()[1]
    words = [*map(str, command), "--host", HOST, "--port", str(port)]
    with tempfile.TemporaryFile("a+b") as output:
        with subprocess.Popen(words, stdout=output, stderr=output) as process:
            try:
                server = Server(port, process, output)
                while not server.is_healthy():
                    if process.poll() is not None:
                        raise KernweaveError(f"{' '.join(words)} failed: {server.log()[-500:]}")
                    time.sleep(0.2)
                yield server
            finally:
                process.kill()
