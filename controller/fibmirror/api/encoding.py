"""Encodes and decodes JSON in pieces, since one long call into C would stop the mirror's thread."""

import asyncio
import json
import json.scanner
from collections.abc import Callable, Mapping
from dataclasses import asdict
from functools import wraps
from typing import Any, ParamSpec

from fastapi import Request, Response
from fastapi.routing import APIRoute

from fibmirror.api.admission import LARGE
from fibmirror.api.turns import Work

P = ParamSpec("P")
_dumps = json.JSONEncoder(separators=(",", ":"), default=asdict).encode


class _Request(Request):
    async def json(self) -> Any:
        body = await self.body()
        if len(body) <= LARGE:
            return json.loads(body)
        return await asyncio.to_thread(json.loads, body, cls=_Interruptible)


class _Interruptible(json.JSONDecoder):
    def __init__(self) -> None:
        super().__init__()
        self.scan_once = json.scanner.py_make_scanner(self)  # type: ignore[attr-defined]


class TakesBody(APIRoute):
    def get_route_handler(self) -> Callable[[Request], Work[Response]]:
        handle = super().get_route_handler()

        async def call(request: Request) -> Response:
            return await handle(_Request(request.scope, request.receive))

        return call


def in_pieces(endpoint: Callable[P, Work[Mapping[str, Any]]]) -> Callable[P, Work[Response]]:
    """The endpoint's own signature still describes it in OpenAPI."""

    @wraps(endpoint)
    async def call(*args: P.args, **kwargs: P.kwargs) -> Response:
        answer = await endpoint(*args, **kwargs)
        fields = (f"{_dumps(name)}:{_encode(value)}" for name, value in answer.items())
        return Response("{" + ",".join(fields) + "}", media_type="application/json")

    return call


def _encode(value: object) -> str:
    if isinstance(value, list):
        return "[" + ",".join(_dumps(item) for item in value) + "]"
    return _dumps(value)
