"""Refuses a query parameter that a call does not declare, which FastAPI would ignore."""

from collections import Counter
from typing import Any, get_origin

from fastapi import HTTPException, Request
from pydantic import BaseModel

from fibmirror.errors import unknown


async def only_declared(request: Request) -> None:
    """Also refuses a second value for a parameter that takes one."""
    declared: dict[str, Any] = {}
    for field in request.scope["route"].dependant.query_params:
        kind = field.field_info.annotation
        if isinstance(kind, type) and issubclass(kind, BaseModel):
            declared |= {name: each.annotation for name, each in kind.model_fields.items()}
        else:
            declared[field.alias] = kind
    for name, count in Counter(name for name, _ in request.query_params.multi_items()).items():
        if not declared:
            advice = "leave it out" if request.method in ("GET", "DELETE") else "see /docs"
            raise HTTPException(422, f"this call takes no parameters, so not {name!r}; {advice}")
        if name not in declared:
            raise HTTPException(422, unknown("parameter of this call", name, declared))
        if count > 1 and get_origin(declared[name]) is not list:
            raise HTTPException(422, f"parameter {name} is given {count} times; give it once")
