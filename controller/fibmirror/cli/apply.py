"""Implements `apply`, which sets up the tenants of a file."""

from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from fibmirror.api.client import Client, NoController
from fibmirror.cli import display
from fibmirror.cli.flags import Api, Json
from fibmirror.config import address

_WOULD_CHANGE = 3
_PATIENCE = 300


def apply(
    file: Annotated[Path, typer.Argument(help="The tenants, in TOML.")],
    check: Annotated[
        bool,
        typer.Option("--check", help=f"Change nothing; exit {_WOULD_CHANGE} if anything would."),
    ] = False,
    prune: Annotated[
        bool, typer.Option("--prune", help="Remove the tenants that are not in the file.")
    ] = False,
    as_json: Json = False,
    api: Api = None,
) -> None:
    """Set up the tenants of a file. With no --api it needs no controller."""
    from fibmirror.provision.tenants import gateway, specs

    wanted, client = specs.read(file), Client(api)
    if client.address == address.namespace_file(".sock"):
        changes = gateway.apply(wanted, prune=prune, check=check)
        answer = {"changed": bool(changes), "changes": changes}
        with suppress(NoController):
            if not check:
                client.call("POST", "wait", socket_timeout=_PATIENCE + 10, timeout=_PATIENCE)
    else:
        body = wanted.model_dump(exclude_defaults=True)
        answer = client.call("PUT", "tenants", body, check=check, prune=prune)
    display.show(answer, as_json, display.would_change if check else display.changes)
    raise typer.Exit(_WOULD_CHANGE if check and answer["changed"] else 0)
