"""The ASGI application, which guards each request and takes it to its endpoint."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TypeVar

from pydantic_core import to_json
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from kernweave.serving import metrics
from kernweave.serving.access import Access
from kernweave.serving.bodies import BodyReader
from kernweave.serving.bridge import Bridge
from kernweave.serving.errors import Refusal, server_fault
from kernweave.serving.exchange import Exchange
from kernweave.serving.model import ServedModel
from kernweave.serving.protocols import anthropic, openai
from kernweave.serving.protocols.answer import Answer
from kernweave.serving.protocols.chat import answer_chat
from kernweave.serving.protocols.completions import answer_completion
from kernweave.support.errors import KernweaveError

T = TypeVar("T")

_HELPERS = 2  # threads that parse, render templates, tokenise and compile grammars
_LARGE_BODY = 1 << 17  # bytes. Larger requests can take seconds, and go to another thread.
_MANY_LOGPROBS = 1 << 12  # So does a response with more than these.
_CLIENT_LEFT = 499  # nginx's status for this
_ONE_MODEL = "/v1/models/"


class App:
    """Serves one model.

    It is a plain ASGI application, so a stream's events reach the socket through no middleware.
    """

    def __init__(self, model: ServedModel, access: Access) -> None:
        self._model, self._access = model, access
        self.bridge = Bridge(model.scheduler, model.capacity)
        self._bodies = BodyReader(model.scheduler.context)
        self._metrics = metrics.Metrics(model, self.bridge)
        self._helpers = ThreadPoolExecutor(_HELPERS, "kernweave request")
        self._slow_helper = ThreadPoolExecutor(1, "kernweave large request")
        self._routes: dict[str, tuple[str, Callable[[Exchange], Awaitable[None]]]] = {
            "/v1/chat/completions": ("POST", partial(self._generate, answer_chat)),
            "/v1/completions": ("POST", partial(self._generate, answer_completion)),
            "/v1/messages": ("POST", partial(self._generate, anthropic.answer_message)),
            "/v1/messages/count_tokens": ("POST", self._count_tokens),
            "/v1/models": ("GET", self._describe_model),
            "/health": ("GET", self._health),
            "/metrics": ("GET", lambda x: x.send(self._metrics.text(), metrics.CONTENT_TYPE)),
        }

    def close(self) -> None:
        for helpers in (self._helpers, self._slow_helper):
            helpers.shutdown(wait=False, cancel_futures=True)
        self.bridge.close()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = Exchange(scope, receive, send)
        path = "/v1/models" if scope["path"].startswith(_ONE_MODEL) else scope["path"].rstrip("/")
        endpoint = path if path in self._routes else "other"
        try:
            await self._dispatch(endpoint, exchange)
        except ClientDisconnect:
            exchange.status, exchange.code = _CLIENT_LEFT, "client_left"
        except Refusal as refusal:
            await exchange.refuse(refusal)
            # The traceback would keep the request alive, in a cycle with its job.
            refusal.__traceback__ = None
        except Exception as error:
            await exchange.refuse(server_fault(error))
        finally:
            self._metrics.record(endpoint, exchange)

    async def _dispatch(self, endpoint: str, exchange: Exchange) -> None:
        request = exchange.request
        self._access.check_sender(request.headers)
        if endpoint != "/health":
            self._access.check_key(request.headers)
        if endpoint not in self._routes:
            raise Refusal(f"the endpoints are {', '.join(self._routes)}", 404, "unknown_url")
        method, handler = self._routes[endpoint]
        if method == ("GET" if request.method == "HEAD" else request.method):
            await handler(exchange)
        else:
            refusal = Refusal(f"{endpoint} takes only {method}", 405, "method_not_allowed")
            await exchange.refuse(refusal, {"allow": method})

    async def _health(self, exchange: Exchange) -> None:
        state = self.bridge.state
        await exchange.send(to_json({"status": state}), status=200 if state == "ok" else 503)

    async def _describe_model(self, exchange: Exchange) -> None:
        api = anthropic if exchange.is_anthropic else openai
        name = exchange.request.scope["path"][len(_ONE_MODEL) :]
        if name not in ("", self._model.name):
            raise Refusal(f"the only model is {self._model.name}", 404, "model_not_found")
        await exchange.send(to_json((api.model_entry if name else api.model_list)(self._model)))

    async def _prepared(self, prepare: Callable[[ServedModel, bytes], T], body: bytes) -> T:
        """Prepares a request on a helper thread."""

        def guarded() -> T:
            try:
                return prepare(self._model, body)
            except KernweaveError as error:  # A template, too, fails because of its messages.
                raise Refusal(self._model.without_paths(str(error))) from None
            except Exception:
                raise
            except BaseException as panic:  # from an extension that is written in Rust
                raise server_fault(panic) from None

        helpers = self._slow_helper if len(body) > _LARGE_BODY else self._helpers
        return await asyncio.wrap_future(helpers.submit(guarded))

    async def _count_tokens(self, exchange: Exchange) -> None:
        async def count(body: bytes) -> None:
            with self.bridge.job():
                await exchange.send(to_json(await self._prepared(anthropic.count_tokens, body)))

        await exchange.while_connected(count(await self._bodies.read(exchange.request)))

    async def _generate(
        self, prepare: Callable[[ServedModel, bytes], Answer], exchange: Exchange
    ) -> None:
        body = await self._bodies.read(exchange.request)
        await exchange.while_connected(self._answer(prepare, body, exchange))

    async def _answer(
        self, prepare: Callable[[ServedModel, bytes], Answer], body: bytes, exchange: Exchange
    ) -> None:
        with self.bridge.job() as job:
            answer = await self._prepared(prepare, body)
            self.bridge.submit(job, answer.replies, answer.is_streamed)
            exchange.job, exchange.answer = job, answer
            if answer.is_streamed:
                return await exchange.stream(job, answer)
            while not job.is_done:
                await job.wait()
            outputs = [(choice.parts, choice.scores) for choice in job.choices]
            if job.logprobs > _MANY_LOGPROBS:
                written = self._slow_helper.submit(answer.whole, outputs)
                content = await asyncio.wrap_future(written)
            else:
                content = answer.whole(outputs)
            await exchange.send(to_json(content, inf_nan_mode="null"))
