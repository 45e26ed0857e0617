"""Clients that leave, faults, and the server's own start and end."""

import json
import re
import shutil
import signal
import socket
import subprocess
import sys
import threading

import pytest

from kernweave.generation.reply import Reply
from kernweave.serving import exchange
from tests import ROOT
from tests.serving.conftest import HI, Client, raw_request, wait_until
from tests.serving.scripted_model import CONTEXT, GREETING

ENDLESS = {"prompt": "a"}


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_work(start, stream):
    server = start(context=CONTEXT, parallel=1)
    running = server.send("/v1/completions", ENDLESS | {"stream": stream})
    wait_until(lambda: server.scheduler.counts.generated_tokens)
    server.gate.clear()
    queued = server.send("/v1/completions", ENDLESS | {"stream": stream, "n": 2})
    wait_until(lambda: server.scheduler.counts.waiting == 2)
    queued.close()
    wait_until(lambda: server.scheduler.counts.waiting == 0)
    running.close()
    wait_until(lambda: server.scheduler.is_idle and not server.metric("replies_admitted"))
    assert server.metric('requests_total{endpoint="/v1/completions",status="499"') == 2


def test_a_client_that_leaves_after_pipelining_frees_its_work(start):
    server = start()
    server.gate.clear()
    with server.connect() as connection:
        for _ in range(2):
            connection.sendall(raw_request(ENDLESS))
            wait_until(lambda: server.metric("replies_waiting"))
    wait_until(lambda: server.scheduler.is_idle)
    assert server.metric('requests_total{endpoint="/v1/completions",status="499"') == 1


def test_a_client_that_leaves_during_preparation_starts_no_work(start):
    server, entered, released = start(), threading.Event(), threading.Event()
    prepare = server.scheduler.prepare
    server.scheduler.prepare = lambda x: (entered.set(), released.wait(30), prepare(x))[-1]
    connection = server.send("/v1/completions", ENDLESS)
    assert entered.wait(30) and server.ask("/health").status == 200
    connection.close()
    wait_until(lambda: not server.metric("replies_admitted"))
    released.set()
    assert server.ask("/v1/completions", ENDLESS | {"max_tokens": 1}).status == 200
    assert server.metric("generated_tokens") == 1


def test_large_requests_do_not_hold_up_a_small_one(start):
    server, released = start(), threading.Event()
    prepare = server.scheduler.prepare
    server.scheduler.prepare = lambda x: (x.max_tokens or released.wait(60), prepare(x))[-1]
    padded = ENDLESS | {"max_tokens": 0, "padding": " " * 2**18}
    large = [server.send("/v1/completions", padded) for _ in range(4)]
    wait_until(lambda: server.metric("replies_admitted") == 4)
    assert server.ask("/v1/completions", ENDLESS | {"max_tokens": 1}).status == 200
    released.set()
    assert [x.getresponse().status for x in large] == [200] * 4


@pytest.mark.parametrize(
    ("path", "sign", "error"),
    [
        ("/v1/chat/completions", b": keep-alive", b'data: {"error":{"message":"the server failed'),
        ("/v1/messages", b"event: ping", b'event: error\ndata: {"type":"error","error":'),
    ],
)
def test_a_stream_is_kept_alive_and_its_fault_harms_no_other(start, monkeypatch, path, sign, error):
    monkeypatch.setattr(exchange, "KEEP_ALIVE_SECONDS", 0.02)
    server, take = start(), Reply.take
    monkeypatch.setattr(Reply, "take", lambda x, *y: 1 / 0 if x.request.stop else take(x, *y))
    server.gate.clear()
    body = {"messages": HI, "max_tokens": 9, "stream": True, "stop": "fails"}
    failing = server.send(path, body).getresponse()
    assert failing.readline().startswith(sign)
    other = server.send("/v1/chat/completions", {"messages": HI})
    wait_until(lambda: server.scheduler.counts.waiting == 2)
    server.gate.set()
    assert failing.read().split(b"\n\n")[-2].strip().startswith(error)
    assert json.load(other.getresponse())["choices"][0]["message"]["content"] == GREETING


def test_requests_fail_and_health_says_so_if_the_models_thread_dies(start):
    server = start()
    server.scheduler.step = lambda: 1 / 0
    for _ in range(2):
        response = server.ask("/v1/completions", ENDLESS)
        assert (response.status, response.json["error"]["code"]) == (503, "model_failed")
    health = server.ask("/health")
    assert (health.status, health.json) == (503, {"status": "failed"})


@pytest.mark.parametrize(("seconds", "status"), [(30, 200), (0, 503)])
def test_a_drain_finishes_replies_within_its_time(start, seconds, status):
    server = start(drain=seconds)
    server.gate.clear()
    connection = server.send("/v1/chat/completions", {"messages": HI})
    (late := server.connect()).sendall((request := raw_request(ENDLESS))[:-1])
    wait_until(lambda: len(server.server.server_state.tasks) == 2)
    wait_until(lambda: server.scheduler.counts.waiting)
    server.server.should_exit = True
    wait_until(lambda: not server.server.servers[0].is_serving())
    if seconds:
        late.sendall(request[-1:])
        server.gate.set()
    assert connection.getresponse().status == status
    with late:  # New work is refused, and a request that never ends does not hold the server up.
        assert late.recv(12) == (b"HTTP/1.1 503" if seconds else b"")


def test_mistakes_are_found_before_the_model_is_opened(cli, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"cannot listen on port {port}" in cli(f"serve absent --port {port}", 1)
    monkeypatch.delenv("KERNWEAVE_API_KEY", raising=False)
    assert "needs an API key" in cli("serve absent --host 0.0.0.0", 1)
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    assert "needs uvicorn: pip install 'kernweave[serve]'" in cli("serve absent", 1)


def test_the_context_and_the_tokenizer_are_checked_before_the_compile(cli, folder, tmp_path):
    shutil.copy(folder / "config.json", tmp_path)  # There are no weights to compile.
    for command in (f"serve {tmp_path} --port 0", f"chat {tmp_path}"):
        assert "the model's 60,000" in cli(f"{command} --context 60001", 2)
        assert "tokenizer.json is missing" in cli(f"{command} -c 0", 1)


def test_a_default_that_no_request_could_use_is_refused(cli, folder, decoder):
    command = f"serve {folder} --port 0 --threads 1"
    assert "logit_bias" in cli(f"{command} --logit-bias 999=1", 1)
    assert "'misspelt'" in cli(f"{command} --template-option misspelt=1", 1)


@pytest.fixture
def launch(folder, decoder):
    """Starts the command, which finds the model compiled."""
    processes = []

    def launched(*options):
        command = [sys.executable, "-m", "kernweave", "serve", folder, "--port=0", "--threads=1"]
        process = subprocess.Popen(
            [*command, *options], cwd=ROOT, stderr=subprocess.PIPE, text=True
        )
        processes.append(process)
        ready = next(line for line in process.stderr if "listening" in line or "kernweave:" in line)
        return process, Client(int(re.search(r"http://127.0.0.1:(\d+)", ready)[1]))

    yield launched
    for process in processes:
        process.kill()
        process.communicate()


@pytest.mark.slow
def test_sigterm_drains_and_saves_the_cache_and_a_second_signal_stops(launch, tmp_path):
    (tmp_path / "key").write_bytes(b"\xef\xbb\xbfsesame\r\n")
    options = "--cache-folder", tmp_path / "cache", "--api-key-file", tmp_path / "key"
    key, body = {"x-api-key": "sesame"}, {"prompt": "a" * 500, "stream": True}
    process, client = launch(*options, "--no-speculate")
    assert client.ask("/v1/completions", body).status == 401
    response = client.send("/v1/completions", body | {"max_tokens": 1000}, key).getresponse()
    process.terminate()
    assert response.read().endswith(b'"finish_reason":"length"}]}\n\ndata: [DONE]\n\n')
    assert process.wait(30) == 0 and "Traceback" not in process.stderr.read()

    process, client = launch(*options, "--no-speculate")
    again = client.ask("/v1/completions", body | {"max_tokens": 1, "stream": False}, key)
    assert again.json["usage"]["prompt_tokens_details"]["cached_tokens"] >= 499
    response = client.send("/v1/completions", body, key).getresponse()
    process.send_signal(signal.SIGINT)
    assert any("stopping" in line for line in process.stderr)
    process.terminate()
    assert process.wait(30) == 128 + signal.SIGTERM
