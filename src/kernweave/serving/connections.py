"""Adds to uvicorn's HTTP connections the limits that it lacks."""

from __future__ import annotations

import asyncio
import json

from uvicorn.protocols.http.h11_impl import H11Protocol

from kernweave.serving.errors import busy
from kernweave.support import limits


def _too_many_connections() -> bytes:
    """No request has been read yet, so the error has the fields of both APIs."""
    refusal = busy("the server has too many connections")
    body = json.dumps(refusal.body(is_anthropic=True) | refusal.body(is_anthropic=False))
    head = "HTTP/1.1 429 Too Many Requests", "content-type: application/json", "connection: close"
    fields = (
        f"{name}: {x}" for name, x in {**refusal.headers, "content-length": len(body)}.items()
    )
    return "\r\n".join((*head, *fields, "", body)).encode()


class Connection(H11Protocol):
    """Drops a client that is slow to send a request's head, or that has stopped reading."""

    _unasked: asyncio.TimerHandle | None = None
    _unread: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        transport.set_write_buffer_limits(0)  # Then any unsent byte starts the timer below.
        if len(self.connections) > limits.MOST_CONNECTIONS:
            transport.write(_too_many_connections())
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
