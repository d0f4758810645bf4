"""Turns errors into answers of the form `{"detail": "the cause; the remedy"}`."""

import json

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError

from fibmirror.errors import FibmirrorError, TargetError


def refusal(code: int, detail: str) -> Response:
    # The detail may quote input that is not valid Unicode, which `dumps` escapes.
    return Response(json.dumps({"detail": detail}), code, media_type="application/json")


def install(app: FastAPI) -> None:
    @app.exception_handler(FibmirrorError)
    async def refuse(request: Request, error: FibmirrorError) -> Response:
        code = 503 if isinstance(error, TargetError) else 400 if request.method == "GET" else 409
        return refusal(code, str(error))

    @app.exception_handler(RequestValidationError)
    async def refuse_invalid(request: Request, error: RequestValidationError) -> Response:
        from fibmirror.provision.fields import explain

        return refusal(422, explain(error.errors()))
