"""Checks each request's token and size before it is parsed."""

import asyncio
import hmac
from contextlib import AsyncExitStack, suppress
from typing import Any

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from fibmirror.api.refusals import refusal

MAX_BODY = 1 << 20
DOCS_FILES = "/docs-files"
# They tell nothing of the network, and neither a browser nor a health probe sends a token.
_OPEN = "/", "/docs", "/openapi.json", "/healthz", "/readyz"
_CHANGE_NOTHING = "/v1/wait", "/v1/verify"
# A body takes up to a hundred times its size once it is parsed.
LARGE, _LARGE_AT_ONCE = 16 << 10, 2


class Admission:
    def __init__(self, app: ASGIApp, token: str | None, *, takes_bodies: bool = True) -> None:
        self._app = app
        self._token = token
        self._takes_bodies = takes_bodies
        self._large = asyncio.Semaphore(_LARGE_AT_ONCE)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # A request is cancelled when its client has left or the controller stops.
        with suppress(asyncio.CancelledError):
            await self._pass(scope, receive, send)

    async def _pass(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers, path = Headers(scope=scope), scope["path"]
        if not self._admits(path, headers.get("authorization", "")):
            advice = "send the token, as `Authorization: Bearer TOKEN` or in FIBMIRROR_TOKEN"
            denial = refusal(401, f"the token is missing or wrong; {advice}")
            denial.headers["WWW-Authenticate"] = "Bearer"
            return await denial(scope, receive, send)
        body: bytes | None = b""
        if self._takes_bodies and path.startswith("/v1/"):
            announced = int(headers.get("content-length", 0))
            body = None if announced > MAX_BODY else await _read(receive)
        if body is None:
            too_large = refusal(413, f"a body holds up to {MAX_BODY} bytes; send it in parts")
            return await too_large(scope, receive, send)
        unread: list[Message] = [{"type": "http.request", "body": body}]

        async def again() -> Message:
            return unread.pop() if unread else await receive()

        # Every body is JSON, whatever `curl -d` calls it.
        kept = [header for header in scope["headers"] if header[0] != b"content-type"]
        scope = {**scope, "headers": [*kept, (b"content-type", b"application/json")]}
        async with AsyncExitStack() as stack:
            if scope["method"] in ("GET", "HEAD") or path in _CHANGE_NOTHING:
                watch = asyncio.create_task(_cancel_if_left(asyncio.current_task(), receive))
                stack.callback(watch.cancel)
            if len(body) > LARGE:
                await stack.enter_async_context(self._large)
            await self._app(scope, again, send)

    def _admits(self, path: str, authorization: str) -> bool:
        if self._token is None or path in _OPEN or path.startswith(f"{DOCS_FILES}/"):
            return True
        scheme, _, given = authorization.partition(" ")
        right = hmac.compare_digest(given.strip().encode(), self._token.encode())
        return right and scheme.lower() == "bearer"


async def _cancel_if_left(request: asyncio.Task[Any] | None, receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    if request:
        request.cancel()


async def _read(receive: Receive) -> bytes | None:
    """None if it is too large, or the client left before it had sent all."""
    body = bytearray()
    while len(body) <= MAX_BODY:
        message = await receive()
        if message["type"] != "http.request":
            return None
        body += message.get("body", b"")
        if not message.get("more_body") and len(body) <= MAX_BODY:
            return bytes(body)
    return None
