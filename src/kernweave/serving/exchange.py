"""One request's traffic with its client: its body, its response and its record."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Coroutine, Mapping
from typing import Any

from pydantic_core import to_json
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from kernweave.serving.bridge import Job
from kernweave.serving.errors import Refusal
from kernweave.serving.protocols.answer import Answer

KEEP_ALIVE_SECONDS = 5.0

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold the events back
]


class Exchange:
    """Sends the response to one request, and keeps what the log and the metrics need of it."""

    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.request, self._send = Request(scope, receive), send
        self.is_anthropic = "anthropic-version" in self.request.headers
        if scope["path"].endswith("/completions") or scope["path"].startswith("/v1/messages"):
            self.is_anthropic = scope["path"].startswith("/v1/messages")
        self.started_at = time.monotonic()
        self.job: Job | None = None
        self.answer: Answer | None = None
        self.status, self.code = 200, ""
        self._is_streaming = False

    async def send(
        self,
        content: bytes,
        kind: str = "application/json",
        status: int = 200,
        headers: Mapping[str, str] = {},
    ) -> None:
        self.status = status
        response = Response(content, status, {"x-content-type-options": "nosniff", **headers}, kind)
        await response(self.request.scope, self.request.receive, self._send)

    async def refuse(self, refusal: Refusal, headers: Mapping[str, str] = {}) -> None:
        self.status, self.code = refusal.status, refusal.code
        if self._is_streaming and self.answer:
            await self._write(self.answer.failure(refusal), is_last=True)
        else:
            content = to_json(refusal.body(self.is_anthropic))
            await self.send(content, status=refusal.status, headers={**refusal.headers, **headers})

    async def while_connected(self, work: Coroutine[Any, Any, None]) -> None:
        """Does the work, and cancels it as soon as the client leaves. The body has been read."""
        # What a request receives after its body is always the news of a disconnect.
        worker, watcher = asyncio.create_task(work), asyncio.ensure_future(self.request.receive())
        try:
            await asyncio.wait((worker, watcher), return_when=asyncio.FIRST_COMPLETED)
        finally:
            watcher.cancel()
            worker.cancel()
            await asyncio.wait((worker, watcher))
        if worker.cancelled():
            raise ClientDisconnect
        worker.result()

    async def _write(self, events: bytes, is_last: bool = False) -> None:
        if not self._is_streaming:
            self._is_streaming = True
            start = {"type": "http.response.start", "status": 200, "headers": [*_STREAM_HEADERS]}
            await self._send(start)
        await self._send({"type": "http.response.body", "body": events, "more_body": not is_last})

    async def stream(self, job: Job, answer: Answer) -> None:
        """Sends events until the job is done. All that came during a write goes out in the next.

        The status is sent with the first event, so an error before that gets a status of its own.
        """
        loop, is_due = asyncio.get_running_loop(), False
        timer: asyncio.TimerHandle

        def tick() -> None:
            nonlocal timer, is_due
            timer, is_due = loop.call_later(KEEP_ALIVE_SECONDS, tick), True
            job.changed.set()

        timer = loop.call_later(KEEP_ALIVE_SECONDS, tick)
        try:
            while True:
                await job.wait()
                written = b"".join([answer.events(*news) for news in job.news()])
                if job.is_done:
                    return await self._write(written + answer.closing(), is_last=True)
                if written or is_due:
                    is_due = False
                    await self._write(written or answer.keep_alive)
        finally:
            timer.cancel()
