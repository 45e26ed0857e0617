"""Real servers on loopback ports, which share one compiled model."""

import contextlib
import http.client
import json
import socket
import threading
import time

import pytest

import kernweave
from kernweave.serving.access import Access
from kernweave.serving.model import ServedModel
from kernweave.serving.server import Server
from tests.serving.scripted_model import save_served_model

HI = [{"role": "user", "content": "Hi"}]
CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo"]}}, "required": ["city"]}
CITY["additionalProperties"] = False


def raw_request(body):
    content = json.dumps(body)
    head = f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(content)}"
    return f"{head}\r\n\r\n{content}".encode()


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


class Client:
    """Sends requests as they are given, with none of a client library's checks."""

    def __init__(self, port):
        self.port, self.url = port, f"http://127.0.0.1:{port}"

    def send(self, path, body=None, headers=None, method=None):
        """Returns the connection, on which the response has yet to be read."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=30)
        content = json.dumps(body) if isinstance(body, dict) else body
        connection.request(method or ("POST" if body else "GET"), path, content, headers or {})
        return connection

    def ask(self, *arguments, **options):
        """Returns the response, with its body as `text`, and as `json` if it is that."""
        with contextlib.closing(self.send(*arguments, **options)) as connection:
            response = connection.getresponse()
            response.text = response.read().decode()
        if response.getheader("content-type") == "application/json":
            response.json = json.loads(response.text)
        return response

    def connect(self):
        return socket.create_connection(("127.0.0.1", self.port), timeout=30)

    def metric(self, name):
        lines = self.ask("/metrics").text.splitlines()
        return sum(float(x.split()[-1]) for x in lines if x.startswith(f"kernweave_{name}"))


class Running(Client):
    """A server in this process. While `gate` is clear, its model takes no steps."""

    def __init__(self, decoder, context=2000, capacity=8, parallel=4, drain=0, **access):
        self.scheduler = scheduler = decoder._scheduler(most_running=parallel, context=context)
        self.gate, step = threading.Event(), scheduler.step
        self.gate.set()
        scheduler.step = lambda: step() if self.gate.wait(0.005) else []
        self._requests, prepare = [], scheduler.prepare
        scheduler.prepare = lambda request: self._requests.append(request) or prepare(request)
        text, access = decoder._text, Access("127.0.0.1", 0, **access)
        self.model = ServedModel("owner/scripted", text, scheduler, capacity, text.sampling)
        self.server, listener = Server(self.model, access, drain), access.listen()
        super().__init__(listener.getsockname()[1])
        self._thread = threading.Thread(target=self.server.run, args=([listener],))
        self._thread.start()

    def last_prompt(self):
        return b"".join(map(self.model.text.token_bytes, self._requests[-1].prompt)).decode()

    def stop(self):
        self.server.should_exit = True
        self._thread.join(30)
        assert not self._thread.is_alive()


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    save_served_model(path := tmp_path_factory.mktemp("scripted"))
    return path


@pytest.fixture(scope="session")
def decoder(folder):
    return kernweave.Decoder(folder, threads=1)


@pytest.fixture(scope="module")
def server(decoder):
    yield (running := Running(decoder))
    running.stop()


@pytest.fixture
def start(decoder):
    """Starts a server with options of the test's own."""
    with contextlib.ExitStack() as stack:

        def started(**options):
            stack.callback((running := Running(decoder, **options)).stop)
            return running

        yield started
