"""Implements `run`, `detach` and `doctor`. Each parameter is named as its field of Options."""

import os
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

from fibmirror.cli import display
from fibmirror.cli.flags import Api, Json
from fibmirror.config import options
from fibmirror.config.options import (
    DEFAULT_EVENT_BUFFER_KIB,
    DEFAULT_GRPC,
    DEFAULT_TRIE_MIB,
    Options,
)
from fibmirror.errors import BadSettings, as_bad_settings
from fibmirror.process import terminal


def _read_settings(context: typer.Context, path: Path | None) -> Path | None:
    if path and not context.resilient_parsing:
        from fibmirror.config import settings

        with as_bad_settings():
            context.default_map = settings.read(path)
    return path


def _file(text: str) -> Any:
    return Option(metavar="FILE", help=text)


Config = Annotated[
    Path | None,
    Option(
        metavar="FILE",
        is_eager=True,
        callback=_read_settings,
        help="Settings in TOML, named as these flags. A flag overrides the file.",
    ),
]
Target = Annotated[str, Option(metavar="xdp|bmv2|tofino", help="The data plane.")]
Ports = Annotated[
    list[str] | None,
    Option(
        "--port",
        metavar="PORT",
        help="Once for each port. XDP: a link, or a pattern such as 'eth*'. "
        "P4: NAME=NUMBER[@[NETNS/]IFACE].",
    ),
]
Bypass = Annotated[
    bool,
    Option("--bypass-netfilter", help="Offload although netfilter, IPsec or tc would be bypassed."),
]
Grpc = Annotated[
    str | None, Option(metavar="HOST:PORT", help=f"P4: the switch. Default: {DEFAULT_GRPC}.")
]
Pipeline = Annotated[
    Path | None, Option(metavar="DIR", help="P4: the folder that p4c wrote for your own build.")
]
DeviceId = Annotated[int | None, Option(metavar="N", help="P4: the switch's device id.")]
CpuPort = Annotated[int | None, Option(metavar="N", help="P4: the port that leads to the CPU.")]
Server = Annotated[str, Option(metavar="stratum|sde", help="Tofino: the P4Runtime server.")]
TlsCa = Annotated[Path | None, _file("P4: the CA that signed the switch's certificate.")]
TlsCert = Annotated[Path | None, _file("P4: the certificate to show the switch.")]
TlsKey = Annotated[Path | None, _file("P4: that certificate's key.")]
TokenFile = Annotated[Path | None, _file("The API's token, which TCP needs.")]
ApiCert = Annotated[Path | None, _file("The API's certificate, needed off loopback.")]
ApiKey = Annotated[Path | None, _file("That certificate's key.")]


def run(
    context: typer.Context,
    config: Config = None,
    target: Target = "xdp",
    ports: Ports = None,
    no_offload: Annotated[
        list[str] | None, Option(metavar="DEV", help="Keep a VLAN or a VRF in the kernel.")
    ] = None,
    bypass_netfilter: Bypass = False,
    capacities: Annotated[
        list[str] | None,
        Option("--capacity", metavar="TABLE=N", help="Use at most N entries of a table."),
    ] = None,
    compress: Annotated[
        bool, Option("--compress", help="Write fewer route entries, which forward the same.")
    ] = False,
    punt_rate: Annotated[
        int | None,
        Option(metavar="PPS", help="The limit for each policed class of punts; 0 for none."),
    ] = None,
    stale_after: Annotated[
        float,
        Option(
            metavar="SECONDS",
            help="Punt everything once the data plane has been behind the kernel for this long; "
            "a restrictive change waits 50 ms at most. 0 turns this off.",
        ),
    ] = options.DEFAULT_STALE_AFTER,
    audit_every: Annotated[
        float | None, Option(metavar="SECONDS", help="How often to repair drift; 0 for never.")
    ] = None,
    event_buffer_kib: Annotated[
        int, Option(metavar="N", help="The buffer for netlink events that wait to be read.")
    ] = DEFAULT_EVENT_BUFFER_KIB,
    api: Api = None,
    token_file: TokenFile = None,
    api_cert: ApiCert = None,
    api_key: ApiKey = None,
    metrics: Annotated[
        str | None,
        Option(metavar="HOST:PORT", help="Serve /metrics, /healthz and /readyz here, alone."),
    ] = None,
    sflow: Annotated[
        str | None,
        Option(metavar="HOST:PORT", help="Send sFlow to this collector, usually at port 6343."),
    ] = None,
    sample_rate: Annotated[
        int | None,
        Option(
            metavar="N",
            help=f"Sample one frame in N. Default with --sflow: {options.DEFAULT_SAMPLE_RATE}.",
        ),
    ] = None,
    fpm: Annotated[
        str | None,
        Option(metavar="HOST:PORT", help="Listen here, and tell FRR which routes the device has."),
    ] = None,
    xdp_mode: Annotated[
        str, Option(metavar="auto|native|generic", help="XDP: only auto falls back.")
    ] = "auto",
    trie_mib: Annotated[
        int, Option(metavar="N", help="XDP: memory for the tables.")
    ] = DEFAULT_TRIE_MIB,
    xdp_object: Annotated[Path | None, _file("XDP: your own build of the program.")] = None,
    grpc: Grpc = None,
    pipeline: Pipeline = None,
    entries: Annotated[Path | None, _file("P4: entries for the tables that you added.")] = None,
    device_id: DeviceId = None,
    cpu_port: CpuPort = None,
    server: Server = "stratum",
    keep_mtu: Annotated[
        bool, Option("--keep-mtu", help="Tofino: allow jumbo frames, and lose those that punt.")
    ] = False,
    watch_ports: Annotated[
        bool, Option("--watch-ports", help="P4: let the switch skip a group's hop on a dead port.")
    ] = False,
    tls_ca: TlsCa = None,
    tls_cert: TlsCert = None,
    tls_key: TlsKey = None,
    p4runtime_listen: Annotated[
        str | None,
        Option(
            metavar="ADDRESS",
            help="P4: serve your own P4Runtime client at unix:PATH, or at IP:PORT with mutual TLS.",
        ),
    ] = None,
    p4runtime_ca: Annotated[Path | None, _file("P4: the CA that signs those clients.")] = None,
    p4runtime_cert: Annotated[Path | None, _file("P4: the certificate to show them.")] = None,
    p4runtime_key: Annotated[Path | None, _file("P4: that certificate's key.")] = None,
) -> None:
    """Mirror this network namespace until stopped. The data plane then keeps forwarding."""
    flags = dict(locals())
    checked = _to_run(flags)
    typed = {
        name: value for name, value in flags.items() if _source(context, name) == "COMMANDLINE"
    }
    from fibmirror import daemon  # slow to import, and the other commands must start fast

    terminal.start_logging()
    daemon.run(checked, partial(_read_again, config, typed) if config else None)


def _source(context: typer.Context, parameter: str) -> str:
    source = context.get_parameter_source(parameter)
    return source.name if source else ""


def _read_again(path: Path, typed: dict[str, Any]) -> Options:
    from fibmirror.config import settings

    return _to_run(settings.with_flags(path, typed))


def _to_run(flags: dict[str, Any]) -> Options:
    checked = _options(flags)
    if not checked.ports:
        example = "eth0" if checked.target == "xdp" else "swp1=1@s1-eth1"
        raise BadSettings(f"no ports were given; add --port {example} for each")
    if checked.xdp_object and not os.path.isfile(checked.xdp_object):
        raise BadSettings(f"--xdp-object {checked.xdp_object} is not a file; check the path")
    return checked


def detach(
    context: typer.Context,
    config: Config = None,
    target: Target = "xdp",
    ports: Ports = None,
    api: Api = None,
    grpc: Grpc = None,
    pipeline: Pipeline = None,
    device_id: DeviceId = None,
    cpu_port: CpuPort = None,
    server: Server = "stratum",
    tls_ca: TlsCa = None,
    tls_cert: TlsCert = None,
    tls_key: TlsKey = None,
    as_json: Json = False,
) -> None:
    """Take the data plane away from the given ports, or from all, and restore their links."""
    checked = _options(locals())
    from fibmirror import daemon

    done = daemon.detach(checked, as_edited=_source(context, "ports") == "DEFAULT_MAP")
    answer = {"changed": bool(done), "changes": done}
    display.show(answer, as_json, lambda _: iter(done or ["nothing was attached"]))


def doctor(
    config: Config = None,
    target: Target = "xdp",
    ports: Ports = None,
    api: Api = None,
    grpc: Grpc = None,
    pipeline: Pipeline = None,
    device_id: DeviceId = None,
    cpu_port: CpuPort = None,
    server: Server = "stratum",
    tls_ca: TlsCa = None,
    tls_cert: TlsCert = None,
    tls_key: TlsKey = None,
    token_file: TokenFile = None,
    api_cert: ApiCert = None,
    api_key: ApiKey = None,
    bypass_netfilter: Bypass = False,
    as_json: Json = False,
) -> None:
    """Check the kernel, its settings, the ports, the tools and the switch. Exit 1 on an error."""
    checked = _options(locals())
    from fibmirror.doctor import examine
    from fibmirror.doctor.finding import ERROR

    found = examine(checked)
    display.show({"findings": [each._asdict() for each in found]}, as_json, display.findings)
    raise typer.Exit(int(any(each.level == ERROR for each in found)))


def _options(flags: dict[str, Any]) -> Options:
    others = "context", "config", "as_json"
    given = {name: value for name, value in flags.items() if name not in others}
    for name in ("ports", "no_offload"):
        given[name] = tuple(given.get(name) or ())
    with as_bad_settings():
        given["capacities"] = tuple(map(options.capacity, given.get("capacities") or ()))
        return Options(**given)
