"""Who may use the server, and its limits."""

import json
import logging
import re
import select
import socket

import pytest

from kernweave import KernweaveError
from kernweave.serving.access import Access
from kernweave.serving.errors import Refusal
from kernweave.support import limits
from tests.serving.conftest import HI, raw_request, wait_until

SHORT = {"prompt": "a", "max_tokens": 1}


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:1"}, 200),
        ({"Host": "LOCALHOST."}, 200),
        ({"Host": "[::1]:8000"}, 200),
        ({"Host": "host.docker.internal:8000"}, 200),
        ({"Host": "printer.local"}, 403),
        ({"Host": "rebound.example"}, 403),
        ({"Host": "127.0.0.1.rebound.example"}, 403),
        ({"Host": "localhost@rebound.example"}, 403),
        ({"Host": "0.0.0.0"}, 403),
        ({"Host": ""}, 403),
        ({"Origin": "https://page.example"}, 403),
        ({"Origin": "http://localhost:3000"}, 403),
        ({"Origin": "null"}, 403),
        ({"Sec-Fetch-Site": "cross-site"}, 403),
        ({"Content-Type": "text/plain"}, 415),
        ({"Content-Type": "application/x-www-form-urlencoded"}, 200),  # as `curl -d` sends
    ],
)
def test_web_pages_are_kept_out(server, headers, status):
    response = server.ask("/v1/completions", SHORT, headers)
    assert (response.status, response.getheader("access-control-allow-origin")) == (status, None)


def test_a_key_and_named_origins_and_hosts_let_clients_in(start):
    server = start(key="sesame", origins=["https://App.example:443/"], hosts=["models.example"])
    page = {"Origin": "https://app.example"}
    for headers, status in [
        ({"Authorization": "bearer sesame", "Host": "models.example:80"}, 200),
        ({"x-api-key": "sesame", "Authorization": "Bearer other", **page}, 200),
        ({"x-api-key": "sesame", "Origin": "https://app.example:1"}, 403),
        ({"Authorization": "Bearer sesam\xe9"}, 401),
        ({"Authorization": "Basic sesame"}, 401),
    ]:
        assert server.ask("/v1/completions", SHORT, headers).status == status
    assert [server.ask(x).status for x in ("/health", "/metrics", "/v1/models")] == [200, 401, 401]
    asking = {
        "Access-Control-Request-Method": "POST",
        "Access-Control-Request-Headers": "x-api-key",
    }
    for response in (
        server.ask("/v1/messages", None, page | asking, "OPTIONS"),
        server.ask("/v1/messages", SHORT, page),
    ):
        assert response.getheader("access-control-allow-origin") == page["Origin"]
    assert response.json["error"]["type"] == "authentication_error"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"host": "0.0.0.0"}, "needs an API key"),
        ({"host": "::"}, "needs an API key"),
        ({"key": ""}, "one word"),
        ({"origins": ["*"]}, "needs an API key"),
        ({"origins": ["null"]}, "should look like"),
        ({"hosts": ["*"]}, "should look like"),
    ],
)
def test_an_unsafe_set_up_is_refused(options, message):
    with pytest.raises(KernweaveError, match=message):
        Access(**{"host": "127.0.0.1", "port": 0, **options})


def test_a_server_for_other_machines_takes_addresses_but_no_strange_names():
    access = Access("0.0.0.0", 0, "key")  # It never listens.
    for host in ("192.0.2.1:8000", "service:8000", "models.team.svc.cluster.local"):
        access.check_sender({"host": host})
    for host in ("rebound.example", "a.local.example", "a.notlocal", ""):
        with pytest.raises(Refusal):
            access.check_sender({"host": host})


def test_the_log_names_the_origin_that_was_refused(server, caplog):
    caplog.set_level(logging.INFO)
    server.ask("/v1/models", None, {"Origin": "app://editor\x9b"})
    wait_until(lambda: r"403 origin_not_allowed: 'app://editor\x9b'" in caplog.text)


@pytest.mark.parametrize(
    ("path", "body", "status", "kind"),
    [
        ("/v1/messages/batches", None, 404, "not_found_error"),
        ("/v1/messages", None, 405, "invalid_request_error"),
        ("/v1/messages", b" " * 2**21, 413, "request_too_large"),
        ("/v1/embeddings", b"{}", 404, "unknown_url"),
        ("/v1/models", b"{}", 405, "method_not_allowed"),
        ("/v1/completions", [b" " * 2**16] * 32, 413, "request_too_large"),  # in chunks
        ("/v1/completions", b'{"prompt": "a', 400, "invalid_json"),
        ("/v1/completions", b'{"prompt": "\xff"}', 400, "invalid_json"),
        ("/v1/completions", rb'{"prompt": "\ud800"}', 400, "invalid_json"),
        ("/v1/completions", b'{"prompt": "a", "top_p": NaN}', 400, "invalid_json"),
        ("/v1/completions", b"[]", 400, "invalid_json"),
        ("/v1/completions", b"[" * 100_000, 400, "invalid_json"),
        ("/v1/completions", b'{"a":' * 65 + b"1" + b"}" * 65, 400, "invalid_request"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_errors_have_their_protocols_form(server, path, body, status, kind):
    response = server.ask(path, body)
    field = "type" if path.startswith("/v1/messages") else "code"
    assert (response.status, response.json["error"][field]) == (status, kind)


@pytest.mark.parametrize("path", ["/v1/completions", "/v1/chat/completions", "/v1/messages"])
def test_a_prompt_that_is_far_too_long_is_refused_before_it_is_tokenised(server, path):
    text = "é " * 50_000  # three tokens each
    body = {"prompt": text, "messages": [{"role": "user", "content": text}], "max_tokens": 1}
    message = server.ask(path, body).json["error"]["message"]
    estimate = re.fullmatch(r"prompt is too long: (\d+) tokens > 2000 max.* an estimate.", message)
    assert int(estimate[1]) == pytest.approx(150_000, rel=0.01)


def test_a_long_text_of_few_tokens_is_not_refused(server):
    body = {"prompt": "</tool_call>" * 1999, "max_tokens": 1}
    assert server.ask("/v1/completions", body).json["usage"]["total_tokens"] == 2000


def test_a_full_queue_refuses_at_once(start):
    server = start(capacity=3, parallel=1)
    server.gate.clear()
    waiting = server.send("/v1/completions", SHORT | {"n": 2})
    wait_until(lambda: server.metric("replies_admitted") == 2)
    response = server.ask("/v1/completions", SHORT | {"n": 2})
    assert (response.status, response.getheader("retry-after")) == (429, "1")
    last = server.send("/v1/completions", SHORT)
    wait_until(lambda: server.metric("replies_admitted") == 3)
    assert server.ask("/v1/messages", SHORT).json["error"]["type"] == "rate_limit_error"
    server.gate.set()
    assert [x.getresponse().status for x in (waiting, last)] == [200, 200]


HEAD = b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: 99\r\n\r\n"


def test_what_is_not_http_is_refused(server):
    with server.connect() as connection:
        connection.sendall(b"Hello\r\n\r\n")
        head, _, body = connection.makefile("rb").read().partition(b"\r\n\r\n")
    assert b" 400 " in head and json.loads(body)["error"]["type"] == "invalid_request_error"


def test_a_slow_sender_is_dropped(start, monkeypatch):
    monkeypatch.setattr(limits, "REQUEST_SECONDS", 0.2)
    server = start()
    for sent, answer in [(b"", b""), (HEAD[:30], b""), (HEAD + b"{", b"HTTP/1.1 408")]:
        with server.connect() as connection:
            connection.sendall(sent)
            assert connection.makefile("rb").read()[:12] == answer


def test_connections_and_arriving_bodies_are_limited(start, monkeypatch):
    monkeypatch.setattr(limits, "MOST_CONNECTIONS", 2)
    monkeypatch.setattr(limits, "MOST_ARRIVING_BYTES", 60)
    server = start()
    with server.connect() as first, server.connect() as second, server.connect() as third:
        head, _, body = third.makefile("rb").read().partition(b"\r\n\r\n")
        assert b" 429 " in head and json.loads(body)["error"]["type"] == "rate_limit_error"
        for connection in (first, second):
            connection.sendall(HEAD + b" " * 40)
        (refused,) = select.select([first, second], [], [], 30)[0]
        assert refused.recv(12) == b"HTTP/1.1 429"
    wait_until(lambda: not server.server.server_state.connections)
    assert server.ask("/v1/completions", SHORT).status == 200


def test_a_client_that_stops_reading_is_dropped(start, monkeypatch):
    monkeypatch.setattr(limits, "UNREAD_SECONDS", 0.2)
    server = start(context=50_000)
    with server.connect() as connection:
        wait_until(lambda: server.server.server_state.connections)
        (accepted,) = server.server.server_state.connections
        accepted.transport.get_extra_info("socket").setsockopt(
            socket.SOL_SOCKET, socket.SO_SNDBUF, 1
        )
        connection.sendall(raw_request({"prompt": "a", "stream": True, "logprobs": 20}))
        wait_until(lambda: server.metric('requests_total{endpoint="/v1/completions",status="499"'))
        wait_until(lambda: server.scheduler.is_idle)
    assert server.metric("generated_tokens") < 40_000


def test_unsent_log_probabilities_are_limited(server, monkeypatch):
    monkeypatch.setattr(limits, "MOST_UNSENT_LOGPROBS", 100)
    response = server.ask("/v1/completions", {"prompt": "a", "logprobs": 20})
    assert response.status == 400 and "over 100 log-probabilities" in response.text


def test_no_text_of_a_request_reaches_the_log_or_the_metrics(start, caplog, monkeypatch):
    caplog.set_level(logging.INFO)
    server, private = start(), "".join(reversed("terces"))
    chat = {"model": private, "messages": [{"role": "user", "content": private}]}
    server.ask(f"/v1/chat/completions?{private}", chat)
    server.ask("/v1/chat/completions", {"messages": HI, "tool_choice": private})
    server.ask(f"/{private}")
    with server.connect() as connection:  # The body turns out to be bad after a refusal.
        connection.sendall(
            b"PUT / HTTP/1.1\r\nHost: localhost\r\nTransfer-Encoding: chunked\r\n\r\n"
        )
        assert connection.recv(12) == b"HTTP/1.1 404"
        connection.sendall(f"{private}\r\n".encode())
        connection.makefile("rb").read()
    monkeypatch.setattr(server.scheduler, "prepare", lambda request: {}[private])
    assert server.ask("/v1/chat/completions", chat).status == 500
    wait_until(lambda: "/v1/chat/completions 500" in caplog.text)
    assert "KeyError" in caplog.text and "5 generated" in caplog.text
    assert private not in caplog.text + server.ask("/metrics").text
