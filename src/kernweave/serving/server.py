"""Runs the application on uvicorn, and drains it when a signal arrives."""

from __future__ import annotations

import asyncio
import gc
import os
import socket
import sys
from types import FrameType

import uvicorn
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from kernweave.serving.access import Access
from kernweave.serving.app import App
from kernweave.serving.connections import Connection
from kernweave.serving.errors import log
from kernweave.serving.model import ServedModel
from kernweave.support import limits
from kernweave.support.errors import KernweaveError

_LAST_WRITE_SECONDS = 1  # for the errors of the replies that a drain cuts short
# While another thread runs Python, the model's thread waits this long each time it needs the GIL.
_SWITCH_SECONDS = 0.0005


def _with_cors(app: ASGIApp, origins: list[str]) -> ASGIApp:
    if not origins:
        return app
    return CORSMiddleware(
        app,
        allow_origins=origins,
        allow_methods=("GET", "POST"),
        allow_headers=("*",),
        allow_private_network=True,
        expose_headers=("retry-after",),
    )


class Server(uvicorn.Server):
    """Serves a model on a socket that is listening already, until `should_exit` is set."""

    def __init__(self, model: ServedModel, access: Access, drain_seconds: int) -> None:
        self._app, self._drain_seconds = App(model, access), drain_seconds
        config = uvicorn.Config(
            _with_cors(self._app, access.origins),
            interface="asgi3",
            http=Connection,
            ws="none",
            lifespan="off",
            log_config=None,
            log_level="error",
            access_log=False,  # It would show paths and queries, which are a client's text.
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=limits.REQUEST_SECONDS,
        )
        super().__init__(config)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        self._app.bridge.start()
        await super().startup(sockets)
        for listener in sockets or ():
            host, port = listener.getsockname()[:2]
            log.info("listening on http://%s:%d", f"[{host}]" if ":" in host else host, port)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        if self.should_exit:
            os._exit(128 + sig)
        self.should_exit = True

    def _drop_connections(self) -> None:
        for connection in list(self.server_state.connections):
            connection.transport.abort()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._app.bridge.drain(self._drain_seconds)
        deadline = self._drain_seconds + _LAST_WRITE_SECONDS
        asyncio.get_running_loop().call_later(deadline, self._drop_connections)
        log.info("stopping within %d s; a second signal stops at once", self._drain_seconds)
        await super().shutdown(sockets)
        await asyncio.to_thread(self._app.close)

    def run_alone(self, listener: socket.socket) -> None:
        """Tunes the interpreter for a process that does nothing else, and serves."""
        gc.collect()
        gc.freeze()  # A full collection would walk the model's objects while all streams wait.
        sys.setswitchinterval(_SWITCH_SECONDS)
        self.run([listener])
        if self._app.bridge.state == "failed":
            raise KernweaveError("the model's thread has failed, as the log above shows")
