"""The `fibmirror` command."""

import os
import sys
from typing import Annotated

import typer

from fibmirror.api.client import Client
from fibmirror.cli import apply, controller, display
from fibmirror.cli.flags import Api, Json
from fibmirror.errors import FibmirrorError

app = typer.Typer(
    help="Mirror Linux's routes into a P4 switch or an XDP router.",
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


@app.callback()
def _before_any_command(api: Api = None) -> None:
    if api:
        os.environ["FIBMIRROR_API"] = api


app.command()(controller.run)
app.command()(controller.detach)
app.command()(apply.apply)


@app.command()
def wait(
    timeout: Annotated[float, typer.Option(min=0, max=86400, help="In seconds.")] = 60,
    api: Api = None,
) -> None:
    """Exit 0 once all that the kernel holds now is mirrored."""
    Client(api).wait(timeout)


@app.command()
def status(as_json: Json = False, api: Api = None) -> None:
    """Show what is offloaded, what is punted and why."""
    display.show(Client(api).status(), as_json, display.status)


@app.command()
def verify(as_json: Json = False, api: Api = None) -> None:
    """Read the device back and compare it with the kernel. Exit 1 on drift."""
    answer = Client(api).verify()
    display.show(answer, as_json, display.verify)
    raise typer.Exit(0 if answer["clean"] else 1)


@app.command()
def lookup(
    destination: Annotated[str, typer.Argument(metavar="DST")],
    source: Annotated[str | None, typer.Option("--from", metavar="SRC")] = None,
    iif: Annotated[str | None, typer.Option(metavar="DEV", help="The way in.")] = None,
    as_json: Json = False,
    api: Api = None,
) -> None:
    """Show what Linux and the data plane each do with a packet."""
    display.show(Client(api).lookup(destination, source, iif), as_json, display.lookup)


def main() -> None:
    try:
        sys.exit(app(args=sys.argv[1:] or ["--help"], standalone_mode=False))
    except FibmirrorError as error:
        print(f"fibmirror: {error}", file=sys.stderr)
        sys.exit(1)
    except typer.Abort:
        sys.exit(130)
    except Exception as error:
        # Typer does not export the class of its usage errors.
        if not hasattr(error, "format_message"):
            raise
        cause = error.format_message().rstrip(".")
        print(f"fibmirror: {cause}; see `fibmirror COMMAND --help`", file=sys.stderr)
        sys.exit(2)
