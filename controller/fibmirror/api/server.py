"""Serves the API on each listener.

Each listener has a thread and a loop of its own for TLS, HTTP and JSON, so no client of one can
hold up the mirror or another listener. Only `turns.on_mirror` leads to the mirror's loop.

Most of the API is slow to import, so a controller starts with the calls that scripts poll. The rest
is loaded when it is first asked for.
"""

import asyncio
import logging
import random
import selectors
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from email.utils import formatdate

import uvicorn
from fastapi import APIRouter, Depends, FastAPI
from starlette.types import ASGIApp, Receive, Scope, Send
from uvicorn.server import ServerState

from fibmirror.api import budget, connections, control, listening, refusals, turns
from fibmirror.api.admission import Admission
from fibmirror.api.listening import Listener
from fibmirror.api.parameters import only_declared
from fibmirror.errors import FibmirrorError
from fibmirror.mirror.interface import Controller
from fibmirror.process import terminal

log = logging.getLogger(__name__)

_EVENTS_AT_ONCE = 4
_TICK_SECONDS = 1
# What a client does can cause a line in these logs.
_CLIENTS_LOGS = "uvicorn.error", "asyncio", connections.__name__
_FEW_LINES = terminal.Throttle(lines=10, seconds=600)


def _app(*routers: APIRouter) -> FastAPI:
    app = FastAPI(openapi_url=None, dependencies=[Depends(only_declared)])
    refusals.install(app)
    for router in routers:
        app.include_router(router)
    return app


class _Api:
    def __init__(self, controller: Controller, monitoring: APIRouter) -> None:
        self._controller = controller
        self._routers = control.router(controller), monitoring
        self._core = _app(*self._routers)
        self._core_paths = {getattr(route, "path", "") for r in self._routers for route in r.routes}
        self._whole: ASGIApp | None = None
        self._loading = threading.Lock()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app: ASGIApp = self._core
        if scope["path"] not in self._core_paths:
            app = self._whole or await asyncio.to_thread(self._load)
        await app(scope, receive, send)

    def _load(self) -> ASGIApp:
        with self._loading:
            from fibmirror.api import app

            self._whole = self._whole or app.create(self._controller, self._routers)
            return self._whole


class _FrugalSelector(selectors.DefaultSelector):
    """Keeps its thread within a budget, since the threads of a process take turns to run."""

    def __init__(self, share: float) -> None:
        super().__init__()
        self._budget = budget.Budget(share)
        self._spent = time.thread_time()

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        before, self._spent = self._spent, time.thread_time()
        self._budget.spend(self._spent - before)
        if rest := self._budget.rest:
            time.sleep(rest)
        ready = super().select(timeout)
        return random.sample(ready, _EVENTS_AT_ONCE) if len(ready) > _EVENTS_AT_ONCE else ready


class Server:
    def __init__(self, app: ASGIApp, listener: Listener) -> None:
        self._config = uvicorn.Config(
            Admission(app, listener.token, takes_bodies=not listener.metrics_only),
            interface="asgi3",
            lifespan="off",
            http="h11",
            ws="none",
            proxy_headers=False,
            log_config=None,
            log_level="error",
            access_log=False,
        )
        self._config.load()
        self._listener = listener
        self._share = budget.ROOT_SHARE if listener.path else budget.NETWORK_SHARE
        self._stop: Future[None] = Future()

    async def answer(self) -> None:
        """Returns after `stop`. It must be awaited on the mirror's loop."""
        loop, thread = asyncio.get_running_loop(), ThreadPoolExecutor(1, "api")
        try:
            await loop.run_in_executor(thread, self._run, loop)
        finally:
            self.stop()
            thread.shutdown(wait=False)

    def stop(self) -> None:
        if not self._stop.done():
            self._stop.set_result(None)

    def _run(self, mirror: asyncio.AbstractEventLoop) -> None:
        turns.MIRROR.set((mirror, turns.Turns(self._share)))
        loop = asyncio.SelectorEventLoop(_FrugalSelector(self._share))
        loop.set_default_executor(ThreadPoolExecutor(1, "api"))
        try:
            loop.run_until_complete(self._serve())
        finally:
            loop.close()

    async def _serve(self) -> None:
        state, path = ServerState(), self._listener.path
        clients = connections.HttpConnections(self._config, state, self._listener.tls)
        accepting = asyncio.create_task(clients.accept(self._listener.socket))
        stopped, complaint = asyncio.wrap_future(self._stop), ""
        with ExitStack() as sockets:
            while not (stopped.done() or accepting.done()):
                state.default_headers = [(b"date", formatdate(usegmt=True).encode())]
                try:
                    if path and (again := listening.again(path)):
                        log.warning("%s was removed, so it has been made again", path)
                        accepting.cancel()
                        await asyncio.wait([accepting])
                        sockets.close()
                        accepting = asyncio.create_task(
                            clients.accept(sockets.enter_context(again))
                        )
                except FibmirrorError as error:
                    if complaint != (complaint := str(error)):
                        log.warning("%s", complaint)
                await asyncio.wait([stopped], timeout=_TICK_SECONDS)
            clients.drop_all()
            await _cancel_other_tasks()
        if not accepting.cancelled():
            accepting.result()


async def _cancel_other_tasks() -> None:
    others = asyncio.all_tasks() - {asyncio.current_task()}
    for task in others:
        task.cancel()
    await asyncio.gather(*others, return_exceptions=True)


def servers(controller: Controller, listeners: list[Listener]) -> list[Server]:
    for name in _CLIENTS_LOGS:
        logging.getLogger(name).addFilter(_FEW_LINES)
    monitoring = control.monitoring(controller)
    api = _Api(controller, monitoring)
    return [Server(_app(monitoring) if each.metrics_only else api, each) for each in listeners]
