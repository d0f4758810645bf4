"""The REST API's routes, and serving them."""

import asyncio
import contextlib
import ipaddress
import socket
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any

import uvicorn
from fastapi import FastAPI, Query, Request
from fastapi.responses import JSONResponse

from fibmirror import lookup, status, verify
from fibmirror.api import address
from fibmirror.errors import FibmirrorError, TargetError
from fibmirror.mirror import Mirror
from fibmirror.pipeline import tables

_DIFFERENCES_SHOWN = 100


def create(mirror: Mirror) -> FastAPI:
    app = FastAPI(title="fibmirror", version=version("fibmirror"), docs_url=None, redoc_url=None)
    one_verify = asyncio.Lock()

    @app.exception_handler(FibmirrorError)
    async def refuse(request: Request, error: FibmirrorError) -> JSONResponse:
        code = 503 if isinstance(error, TargetError) else 400 if request.method == "GET" else 409
        return JSONResponse({"detail": str(error)}, code)

    @app.get("/v1/status")
    async def get_status() -> dict[str, Any]:
        """Whether the device is in sync, and its routes, ports, tables and packet counts."""
        return await status.status(mirror)

    @app.get("/v1/counters")
    async def get_counters() -> dict[str, Any]:
        """Packets forwarded, and those punted and dropped by reason."""
        return await status.counters(mirror)

    @app.get("/v1/lookup")
    async def get_lookup(
        destination: str, source: str | None = None, iif: str | None = None
    ) -> dict[str, Any]:
        """What Linux and the data plane each do with a packet."""
        return lookup.lookup(mirror, destination, source, iif)

    @app.post("/v1/wait")
    async def post_wait(timeout: Annotated[float, Query(ge=0, le=86400)] = 60) -> dict[str, Any]:
        """Answers once all that the kernel holds now is mirrored, or 409 with the reason."""
        await mirror.wait(timeout)
        return {"in_sync": True}

    @app.post("/v1/verify")
    async def post_verify() -> dict[str, Any]:
        """Reads the device back and compares it with a fresh dump of the kernel."""
        async with one_verify:
            verdict = await verify.verify(mirror)
        return {
            "clean": not verdict.differences,
            "entries": verdict.entries,
            "drift": len(verdict.differences),
            "differences": [
                {"entry": tables.describe(section, key), "expected": expected, "found": found}
                for section, key, expected, found in verdict.differences[:_DIFFERENCES_SHOWN]
            ],
        }

    return app


@contextlib.contextmanager
def listen(where: address.Address) -> Iterator[socket.socket]:
    try:
        listener = _listen_unix(where) if isinstance(where, Path) else _listen_tcp(*where)
    except OSError as error:
        raise FibmirrorError(
            f"cannot serve the API at {address.show(where)}: {error.strerror or error}; "
            "choose another --api"
        ) from None
    with listener:
        try:
            yield listener
        finally:
            if isinstance(where, Path):
                where.unlink(missing_ok=True)


def _listen_unix(path: Path) -> socket.socket:
    if path.is_socket():
        with socket.socket(socket.AF_UNIX) as probe:
            if probe.connect_ex(str(path)) != 0:
                path.unlink()
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(str(path))
    path.chmod(0o600)
    listener.listen()
    return listener


def _listen_tcp(host: str, port: int) -> socket.socket:
    try:
        own = ipaddress.ip_address("127.0.0.1" if host == "localhost" else host)
    except ValueError:
        own = None
    if own is None or not own.is_loopback:
        raise FibmirrorError(
            f"the API has no authentication, so it will not listen on {host}; "
            "use 127.0.0.1:PORT or unix:PATH"
        )
    family = socket.AF_INET if own.version == 4 else socket.AF_INET6
    return socket.create_server((str(own), port), family=family)


class Server(uvicorn.Server):
    def __init__(self, mirror: Mirror) -> None:
        quiet: dict[str, Any] = {"log_config": None, "log_level": "error", "access_log": False}
        super().__init__(uvicorn.Config(create(mirror), lifespan="off", ws="none", **quiet))

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """The daemon owns the signals."""
        yield
