"""Defines the flags that many commands share."""

from typing import Annotated
from urllib.parse import quote

import typer

from fibmirror.errors import FibmirrorError

_TABLES = {"default": 253, "main": 254, "local": 255}


def _table(text: str) -> int:
    try:
        return _TABLES.get(text) or int(text)
    except ValueError:
        raise typer.BadParameter(f"{text!r} is not a number, main, local or default") from None


Table = Annotated[int | None, typer.Option(metavar="N|main", parser=_table)]
Api = Annotated[
    str | None,
    typer.Option(
        metavar="ADDRESS",
        help="unix:PATH or HOST:PORT. Default: FIBMIRROR_API, or this namespace's own socket.",
    ),
]
Json = Annotated[bool, typer.Option("--json", help="Print the API's answer as JSON.")]


def segment_list(text: str | None) -> list[str] | None:
    return [segment.strip() for segment in text.split(",")] if text else None


def in_path(noun: str, name: str) -> str:
    """A name as one step of a URL's path."""
    if not name or "/" in name:
        raise FibmirrorError(f"{name!r} cannot name a {noun}; see `fibmirror {noun} list`")
    return quote(name, "", errors="replace")
