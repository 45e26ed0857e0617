"""Reads the bodies of requests, within limits on their size and time."""

from __future__ import annotations

import asyncio

from starlette.requests import Request

from kernweave.serving.errors import Refusal, busy
from kernweave.support import limits


class BodyReader:
    """A body's limit grows with the context, so that no time is spent on text that cannot fit."""

    def __init__(self, context: int) -> None:
        wanted = limits.BODY_BYTES + limits.BODY_BYTES_PER_TOKEN * context
        self._largest = min(wanted, limits.LARGEST_BODY_BYTES)
        self._arriving = 0  # bytes of all the bodies that are not yet whole

    def _check_size(self, size: int) -> None:
        if size > self._largest:
            message = f"the body is larger than the limit of {self._largest:,} bytes"
            raise Refusal(message, 413, "request_too_large")

    async def read(self, request: Request) -> bytes:
        # An old browser sends no Origin with a form, and only this type lets a form write JSON.
        if request.headers.get("content-type", "").lower().startswith("text/plain"):
            raise Refusal(
                "the Content-Type must be application/json", 415, "unsupported_media_type"
            )
        self._check_size(int(request.headers.get("content-length", 0)))
        body = bytearray()
        try:
            async with asyncio.timeout(limits.REQUEST_SECONDS):
                async for chunk in request.stream():
                    body += chunk
                    self._arriving += len(chunk)
                    self._check_size(len(body))
                    if self._arriving > limits.MOST_ARRIVING_BYTES:
                        raise busy("too many large requests are arriving")
        except TimeoutError:
            message = f"the body did not arrive within {limits.REQUEST_SECONDS} seconds"
            raise Refusal(message, 408, "request_timeout") from None
        finally:
            self._arriving -= len(body)
        return bytes(body)
