"""The `fibmirror` command."""

import json
import logging
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated

import typer

from fibmirror import display
from fibmirror.api.client import Client
from fibmirror.errors import FibmirrorError
from fibmirror.options import DEFAULT_EVENT_BUFFER_KIB, DEFAULT_GRPC, DEFAULT_TRIE_MIB, Options

app = typer.Typer(
    help="Mirror Linux's routes into a P4 switch or an XDP router.",
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

Api = Annotated[
    str | None,
    typer.Option(
        metavar="ADDRESS",
        help="unix:PATH or HOST:PORT. Default: FIBMIRROR_API, or this namespace's own socket.",
    ),
]
Json = Annotated[bool, typer.Option("--json", help="Print the API's answer as JSON.")]
Target = Annotated[str, typer.Option(metavar="xdp|bmv2", help="The data plane.")]
Ports = Annotated[
    list[str] | None,
    typer.Option(
        "--port",
        metavar="PORT",
        help="Once for each port. xdp: a link. bmv2: NAME=NUMBER[@[NETNS/]IFACE].",
    ),
]
Grpc = Annotated[
    str | None, typer.Option(metavar="HOST:PORT", help=f"The switch. Default: {DEFAULT_GRPC}.")
]

_shared_api: str | None = None


@app.callback()
def _before_any_command(api: Api = None) -> None:
    global _shared_api
    _shared_api = api


@app.command()
def run(
    target: Target = "xdp",
    ports: Ports = None,
    grpc: Grpc = None,
    api: Api = None,
    xdp_mode: Annotated[
        str, typer.Option(metavar="auto|native|generic", help="Only auto falls back.")
    ] = "auto",
    trie_mib: Annotated[int, typer.Option(help="Memory for XDP's tables.")] = DEFAULT_TRIE_MIB,
    xdp_object: Annotated[
        Path | None, typer.Option(help="Your own build of the XDP program.")
    ] = None,
    event_buffer_kib: Annotated[
        int, typer.Option(min=4, max=1 << 19, help="Room for netlink events that wait to be read.")
    ] = DEFAULT_EVENT_BUFFER_KIB,
    bypass_netfilter: Annotated[
        bool,
        typer.Option(
            "--bypass-netfilter", help="Offload although netfilter, IPsec or tc would be bypassed."
        ),
    ] = False,
    no_offload: Annotated[
        list[str] | None, typer.Option(metavar="DEV", help="Keep a VLAN or a VRF in the kernel.")
    ] = None,
) -> None:
    """Mirror this network namespace until stopped. The data plane then keeps forwarding."""
    options = Options(
        target=target,
        ports=tuple(ports or ()),
        grpc=grpc,
        api=api or _shared_api,
        xdp_mode=xdp_mode,
        xdp_object=xdp_object,
        trie_mib=trie_mib,
        event_buffer_kib=event_buffer_kib,
        bypass_netfilter=bypass_netfilter,
        no_offload=tuple(no_offload or ()),
    )
    from fibmirror import daemon  # slow to import, and the other commands must start fast

    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    daemon.run(options)


@app.command()
def detach(target: Target = "xdp", ports: Ports = None, grpc: Grpc = None, api: Api = None) -> None:
    """Take the data plane away: from the given ports, or with no --port from all."""
    options = Options(target=target, ports=tuple(ports or ()), grpc=grpc, api=api)
    from fibmirror import daemon

    print("\n".join(daemon.detach(options)) or "nothing was attached")


@app.command()
def wait(
    timeout: Annotated[float, typer.Option(min=0, max=86400, help="In seconds.")] = 60,
    api: Api = None,
) -> None:
    """Exit 0 once all that the kernel holds now is mirrored."""
    Client(api or _shared_api).wait(timeout)


@app.command()
def status(as_json: Json = False, api: Api = None) -> None:
    """Show what is offloaded, what is punted and why."""
    _show(Client(api or _shared_api).status(), as_json, display.status)


@app.command()
def verify(as_json: Json = False, api: Api = None) -> None:
    """Read the device back and compare it with the kernel. Exit 1 on drift."""
    answer = Client(api or _shared_api).verify()
    _show(answer, as_json, display.verify)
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
    _show(Client(api or _shared_api).lookup(destination, source, iif), as_json, display.lookup)


def _show(
    answer: display.Answer, as_json: bool, lines: Callable[[display.Answer], Iterator[str]]
) -> None:
    print(json.dumps(answer, indent=2) if as_json else "\n".join(lines(answer)))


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
