"""Serving the API.

Most of it is slow to import, so a controller starts with the calls that scripts poll. The rest is
loaded in a thread when it is first asked for.
"""

import asyncio
import contextlib
from collections.abc import Iterator

import uvicorn
from fastapi import APIRouter, Depends, FastAPI
from starlette.types import ASGIApp, Receive, Scope, Send

from fibmirror.api import control, refusals
from fibmirror.api.connections import Connection
from fibmirror.api.gate import Gate
from fibmirror.api.listening import Listener
from fibmirror.api.parameters import only_declared
from fibmirror.mirror import Mirror

_MAX_CONNECTIONS = 256


def _app(*routers: APIRouter) -> FastAPI:
    app = FastAPI(openapi_url=None, dependencies=[Depends(only_declared)])
    refusals.install(app)
    for router in routers:
        app.include_router(router)
    return app


class _Api:
    def __init__(self, mirror: Mirror) -> None:
        self._mirror = mirror
        self._routers = control.router(mirror), control.monitoring(mirror)
        self._core = _app(*self._routers)
        self._core_paths = {getattr(route, "path", "") for r in self._routers for route in r.routes}
        self._whole: asyncio.Future[ASGIApp] | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app: ASGIApp = self._core
        if scope["path"] not in self._core_paths:
            self._whole = self._whole or asyncio.ensure_future(asyncio.to_thread(self._load))
            app = await asyncio.shield(self._whole)
        await app(scope, receive, send)

    def _load(self) -> ASGIApp:
        from fibmirror.api import whole

        return whole.create(self._mirror, self._routers)


class Server(uvicorn.Server):
    def __init__(self, app: ASGIApp, listener: Listener) -> None:
        config = uvicorn.Config(
            Gate(app, listener.token),
            interface="asgi3",
            lifespan="off",
            http=Connection,
            ws="none",
            limit_concurrency=_MAX_CONNECTIONS,
            proxy_headers=False,
            log_config=None,
            log_level="error",
            access_log=False,
        )
        config.load()
        config.ssl = listener.tls
        super().__init__(config)
        self._listener = listener

    async def answer(self) -> None:
        await self.serve([self._listener.socket])

    def stop(self) -> None:
        self.should_exit = self.force_exit = True

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """The daemon owns the signals."""
        yield


def servers(mirror: Mirror, listeners: list[Listener]) -> list[Server]:
    api = _Api(mirror)
    return [
        Server(_app(control.monitoring(mirror)) if each.metrics_only else api, each)
        for each in listeners
    ]
