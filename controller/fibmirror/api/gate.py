"""What every request passes before it is parsed: the token, and the limit on its size."""

import hmac

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from fibmirror.api.refusals import refusal

MAX_BODY = 1 << 20
DOCS_FILES = "/docs-files"
# They tell nothing of the network, and neither a browser nor a health probe sends a token.
_OPEN = "/", "/docs", "/openapi.json", "/healthz", "/readyz"


class Gate:
    def __init__(self, app: ASGIApp, token: str | None) -> None:
        self._app = app
        self._token = token

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        if not self._admits(scope["path"], headers.get("authorization", "")):
            advice = "send the token, as `Authorization: Bearer TOKEN` or in FIBMIRROR_TOKEN"
            denial = refusal(401, f"the token is missing or wrong; {advice}")
            denial.headers["WWW-Authenticate"] = "Bearer"
            return await denial(scope, receive, send)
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
        await self._app(
            {**scope, "headers": [*kept, (b"content-type", b"application/json")]}, again, send
        )

    def _admits(self, path: str, authorization: str) -> bool:
        if self._token is None or path in _OPEN or path.startswith(f"{DOCS_FILES}/"):
            return True
        scheme, _, given = authorization.partition(" ")
        right = hmac.compare_digest(given.strip().encode(), self._token.encode())
        return right and scheme.lower() == "bearer"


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
