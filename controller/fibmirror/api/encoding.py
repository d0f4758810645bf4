"""Answers as JSON. One call into C for a whole page would keep the interpreter from the mirror."""

import json
from collections.abc import Callable, Mapping
from functools import wraps
from typing import Any, ParamSpec

from fastapi import Response

from fibmirror.api.turns import Work

P = ParamSpec("P")
_dumps = json.JSONEncoder(separators=(",", ":")).encode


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
