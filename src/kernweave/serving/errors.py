"""The errors that a client is told of, in the form of either API."""

from __future__ import annotations

import logging
import traceback
from typing import Any

from kernweave.support.errors import InputError, KernweaveError

log = logging.getLogger("kernweave.serving")

_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}
_OPENAI_TYPES = {429: "rate_limit_error", 500: "server_error", 503: "server_error"}


class Refusal(Exception):
    """Ends a request with an HTTP status.

    The message may quote the request, so only the client gets it. The log gets the `code`.
    `details` go into Anthropic's form, where they tell its client how to go on.
    """

    def __init__(
        self,
        message: str,
        status: int = 400,
        code: str = "invalid_request",
        param: str | None = None,
        details: dict[str, Any] | None = None,
    ) -> None:
        super().__init__(message)
        self.status, self.code, self.param, self.details = status, code, param, details

    @property
    def headers(self) -> dict[str, str]:
        if self.status == 401:
            return {"www-authenticate": "Bearer"}
        return {"retry-after": "1"} if self.status in (429, 503) else {}

    def body(self, is_anthropic: bool) -> dict[str, Any]:
        types = _ANTHROPIC_TYPES if is_anthropic else _OPENAI_TYPES
        error = {"message": str(self), "type": types.get(self.status, "invalid_request_error")}
        if is_anthropic:
            details = {"details": self.details} if self.details else {}
            return {"type": "error", "error": {**error, **details}}
        return {"error": {**error, "param": self.param, "code": self.code}}


def unsupported(what: str, param: str | None = None) -> Refusal:
    return Refusal(f"{what} is not supported by this server", 400, "unsupported_parameter", param)


def busy(cause: str) -> Refusal:
    return Refusal(f"{cause}; try again shortly", 429, "rate_limit_exceeded")


def server_fault(error: BaseException) -> Refusal:
    """Logs where a fault happened. Its message is left out, since that could quote a prompt."""
    frames = "".join(traceback.format_tb(error.__traceback__)).rstrip()
    log.error("a request failed with %s, at:\n%s", type(error).__name__, frames)
    detail = error if isinstance(error, KernweaveError) else type(error).__name__
    return Refusal(f"the server failed: {detail}", 500, "server_error")


def failed_reply(error: Exception) -> Refusal:
    """A reply can fail on its own schema or biases. Clients would retry that after a 500."""
    return Refusal(str(error)) if isinstance(error, InputError) else server_fault(error)
