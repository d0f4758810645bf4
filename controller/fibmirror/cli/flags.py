"""The flags that many commands share."""

from typing import Annotated

import typer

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
