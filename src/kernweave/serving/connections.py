"""Adds to uvicorn's HTTP connections the limits that it lacks."""

from __future__ import annotations

import asyncio
import json
from http import HTTPStatus

from uvicorn.protocols.http.h11_impl import H11Protocol

from kernweave.serving.errors import Refusal, busy
from kernweave.support import limits

_MOST_PIPELINED_BYTES = 1 << 16


def _response(refusal: Refusal) -> bytes:
    """No request has been understood, so the error has the fields of both APIs."""
    body = json.dumps(refusal.body(is_anthropic=True) | refusal.body(is_anthropic=False))
    headers = {"content-type": "application/json", "content-length": len(body), **refusal.headers}
    lines = [f"HTTP/1.1 {refusal.status} {HTTPStatus(refusal.status).phrase}", "connection: close"]
    lines += [f"{name}: {value}" for name, value in headers.items()]
    return "\r\n".join((*lines, "", body)).encode()


class Connection(H11Protocol):
    """Drops a client that is slow to send a request's head, or that has stopped reading."""

    _unasked: asyncio.TimerHandle | None = None
    _unread: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        transport.set_write_buffer_limits(0)  # Then any unsent byte starts the timer below.
        if len(self.connections) > limits.MOST_CONNECTIONS:
            transport.write(_response(busy("the server has too many connections")))
            transport.close()
        else:
            self._time_the_request()

    def _time_the_request(self) -> None:
        """Runs a timer while no request is being answered. A trickle of bytes does not reset it."""
        if self.cycle is None or self.cycle.response_complete:
            if self._unasked is None:
                self._unasked = self.loop.call_later(limits.REQUEST_SECONDS, self.transport.close)
        elif self._unasked is not None:
            self._unasked.cancel()
            self._unasked = None

    def handle_events(self) -> None:
        super().handle_events()
        self._time_the_request()
        if self.flow.read_paused and not self.cycle.more_body:
            # Another request follows this one. Only by reading on is a disconnect noticed.
            if len(self.conn.trailing_data[0]) > _MOST_PIPELINED_BYTES:
                self.transport.close()
            else:
                self.flow.resume_reading()

    def send_400_response(self, msg: str) -> None:
        """uvicorn's own method fails once a response has begun, and logs the client's bytes."""
        if self.cycle is None or not self.cycle.response_started:
            self.transport.write(_response(Refusal("the request is not valid HTTP")))
        self.transport.close()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._unread = self.loop.call_later(limits.UNREAD_SECONDS, self.transport.abort)

    def resume_writing(self) -> None:
        super().resume_writing()
        if self._unread is not None:
            self._unread.cancel()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        for timer in filter(None, (self._unasked, self._unread, self.timeout_keep_alive_task)):
            timer.cancel()
