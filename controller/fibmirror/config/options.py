"""Defines and validates the flags of `run` and `detach`."""

import os
import re
from collections import Counter
from dataclasses import dataclass, fields
from pathlib import Path

from fibmirror.config import address, patterns
from fibmirror.errors import FibmirrorError, unknown

TARGETS = "xdp", "bmv2", "tofino"
XDP_MODES = "auto", "native", "generic"
SERVERS = "stratum", "sde"
DEFAULT_GRPC = "127.0.0.1:9559"
DEFAULT_TRIE_MIB = 48
DEFAULT_EVENT_BUFFER_KIB = 256 << 10
DEFAULT_STALE_AFTER = 30
DEFAULT_SAMPLE_RATE, MAX_SAMPLE_RATE = 1000, 1 << 16
CPU_PORT = 255
_SWITCH_PORTS = range(511)
_LONGEST_ALTNAME = 127
_NAME = r"[^\s/=@:]+"
_P4_PATTERN = "swp*=*@s1-eth*"
_RANGES = {
    "trie_mib": (4, 2048),
    "event_buffer_kib": (4, 1 << 19),
    "punt_rate": (0, 100_000_000),
    "stale_after": (0, 86400),
    "audit_every": (0, 30 * 86400),
    "sample_rate": (1, MAX_SAMPLE_RATE),
    "device_id": (0, (1 << 64) - 1),
    "cpu_port": (0, _SWITCH_PORTS[-1]),
}
_PROXY_TLS = "p4runtime_ca", "p4runtime_cert", "p4runtime_key"
_FILES = (
    "entries",
    "tls_ca",
    "tls_cert",
    "tls_key",
    "api_cert",
    "api_key",
    "token_file",
    *_PROXY_TLS,
)
_P4 = "bmv2", "tofino"
_ONLY_FOR = {
    **dict.fromkeys(("xdp_mode", "xdp_object", "trie_mib"), ("xdp",)),
    **dict.fromkeys(("grpc", "pipeline", "entries", "device_id", "cpu_port", "watch_ports"), _P4),
    **dict.fromkeys(("tls_ca", "tls_cert", "tls_key", "p4runtime_listen", *_PROXY_TLS), _P4),
    **dict.fromkeys(("server", "keep_mtu"), ("tofino",)),
}


@dataclass(frozen=True)
class SwitchPort:
    name: str
    number: int  # -1 if `interface` names the port
    link: str = ""  # the link whose carrier the port has
    namespace: str = ""
    interface: str = ""  # Stratum's name for the port


@dataclass(frozen=True)
class Options:
    target: str
    ports: tuple[str, ...]
    grpc: str | None = None
    api: str | None = None
    xdp_mode: str = "auto"
    xdp_object: Path | None = None
    trie_mib: int = DEFAULT_TRIE_MIB
    event_buffer_kib: int = DEFAULT_EVENT_BUFFER_KIB
    bypass_netfilter: bool = False
    no_offload: tuple[str, ...] = ()
    capacities: tuple[tuple[str, int], ...] = ()  # table names, and the entries that each may hold
    compress: bool = False
    punt_rate: int | None = None  # packets a second for a policed class; 0 for no limit
    stale_after: float = DEFAULT_STALE_AFTER  # seconds behind before all is punted; 0 for never
    audit_every: float | None = None  # seconds; 0 for never
    pipeline: Path | None = None  # a folder that p4c wrote
    entries: Path | None = None  # for the tables of that pipeline which the controller leaves alone
    device_id: int | None = None
    cpu_port: int | None = None
    server: str = "stratum"  # Tofino's P4Runtime server: stratum or sde
    keep_mtu: bool = False  # even one whose frames that server cannot carry
    watch_ports: bool = False
    tls_ca: Path | None = None
    tls_cert: Path | None = None
    tls_key: Path | None = None
    token_file: Path | None = None
    api_cert: Path | None = None
    api_key: Path | None = None
    metrics: str | None = None  # where the metrics and health checks are served alone
    sflow: str | None = None  # the collector
    sample_rate: int | None = None  # one frame in so many
    fpm: str | None = None  # where FRR's zebra connects
    p4runtime_listen: str | None = None  # where a user's own P4Runtime client connects
    p4runtime_ca: Path | None = None
    p4runtime_cert: Path | None = None
    p4runtime_key: Path | None = None

    def __post_init__(self) -> None:
        _one_of("--target", self.target, TARGETS)
        _one_of("--xdp-mode", self.xdp_mode, XDP_MODES)
        _one_of("--server", self.server, SERVERS)
        self._check_text()
        self._check_targets()
        self._check_ranges()
        self._check_files()
        self._check_capacities()
        if self.metrics and not address.host_and_port(self.metrics):
            raise FibmirrorError(f"--metrics {self.metrics} is not HOST:PORT; write 127.0.0.1:9750")
        if self.sflow is not None:
            address.for_collector(self.sflow)
        if self.fpm is not None:
            address.for_fpm(self.fpm)
        if self.target == "xdp":
            self._check_xdp()
        else:
            self._check_switch()

    def _check_text(self) -> None:
        """A path may be any bytes. Names and addresses go to Linux and to the switch as UTF-8."""
        given = {"port": self.ports, "no_offload": self.no_offload, "grpc": (self.grpc or "",)}
        for name, values in given.items():
            for value in values:
                if re.search(r"[\0\ud800-\udfff]", value):
                    raise FibmirrorError(
                        f"{flag(name)} {value} is not UTF-8 text; give it a name that is"
                    )
        if self.api:
            address.parse(self.api)

    def _check_targets(self) -> None:
        for field in fields(self):
            targets = _ONLY_FOR.get(field.name, TARGETS)
            if self.target not in targets and getattr(self, field.name) != field.default:
                kind = "P4 targets" if targets == _P4 else targets[0]
                raise FibmirrorError(
                    f"{flag(field.name)} is for {kind}; leave it out, or use --target {targets[0]}"
                )

    def _check_ranges(self) -> None:
        for name, (least, most) in _RANGES.items():
            value = getattr(self, name)
            if value is not None and not least <= value <= most:
                raise FibmirrorError(f"{flag(name)} must be from {least} to {most}")
        if self.target == "bmv2" and self.cpu_port == 0:
            raise FibmirrorError(f"BMv2 cannot have --cpu-port 0; use {CPU_PORT}")

    def _check_files(self) -> None:
        for name in _FILES:
            if (path := getattr(self, name)) and not os.path.isfile(path):
                raise FibmirrorError(f"{flag(name)} {path} is not a file; check the path")
        if self.pipeline and not os.path.isdir(self.pipeline):
            raise FibmirrorError(
                f"--pipeline {self.pipeline} is not a folder; give the one that p4c wrote"
            )
        needs = (
            ("tls_cert", "tls_key"),
            ("tls_key", "tls_cert"),
            ("tls_cert", "tls_ca"),
            ("api_cert", "api_key"),
            ("api_key", "api_cert"),
        )
        for given, needed in needs:
            if getattr(self, given) and not getattr(self, needed):
                raise FibmirrorError(f"{flag(given)} needs {flag(needed)}; give both")

    def _check_capacities(self) -> None:
        if not self.capacities:
            return
        from fibmirror.pipeline.tables import TABLES

        known = [table.name for table in TABLES]
        names = [name for name, _ in self.capacities]
        for name in names:
            if name not in known:
                raise FibmirrorError("--capacity: " + unknown("table", name, known))
            if names.count(name) > 1:
                raise FibmirrorError(f"two --capacity flags name {name}; give each table once")

    def _check_xdp(self) -> None:
        for port in self.ports:
            if not re.fullmatch(_NAME, port):
                raise FibmirrorError(f"--port {port} is not a link's name; write --port eth0")
            if len(port.encode()) > _LONGEST_ALTNAME:
                raise FibmirrorError(f"--port {port} is too long for a link's name; check it")
        _no_repeats("link", list(self.ports))

    def _check_switch(self) -> None:
        if self.grpc and not address.host_and_port(self.grpc):
            raise FibmirrorError(f"--grpc {self.grpc} is not an address; write {DEFAULT_GRPC}")
        ports = self.switch_ports()
        for pattern in filter(patterns.is_pattern, self.ports):
            self._check_switch_pattern(pattern)
        _no_repeats("name", list(map(patterns.name_of, self.ports)))
        _no_repeats("number", [port.interface or str(port.number) for port in ports])
        if self.entries and not self.pipeline:
            raise FibmirrorError("--entries is for the tables of your own build; give --pipeline")
        self._check_proxy()

    def _check_switch_pattern(self, pattern: str) -> None:
        if self.target != "bmv2":
            raise FibmirrorError(f"--port {pattern}: Tofino takes no pattern; give each port")
        parts = patterns.name_of(pattern), *patterns.wires_of(pattern)
        if [part.count("*") for part in parts] != [1, 0, 1]:
            raise FibmirrorError(
                f"--port {pattern} needs one * for the number in each part; write {_P4_PATTERN}"
            )
        self.switch_port(patterns.filled(pattern, 2 if self.cpu_port == 1 else 1))

    def _check_proxy(self) -> None:
        listen = self.p4runtime_listen
        given = [name for name in _PROXY_TLS if getattr(self, name)]
        if listen and not isinstance(address.for_p4runtime(listen), Path):
            if len(given) < len(_PROXY_TLS):
                raise FibmirrorError(
                    f"--p4runtime-listen {listen} needs mutual TLS; give --p4runtime-ca, "
                    "--p4runtime-cert and --p4runtime-key, or use unix:PATH"
                )
        elif given:
            raise FibmirrorError(
                f"{flag(given[0])} is for TCP; give --p4runtime-listen IP:PORT, or leave it out"
            )

    def switch_ports(self) -> list[SwitchPort]:
        """Without those of the patterns."""
        return [self.switch_port(text) for text in self.ports if not patterns.is_pattern(text)]

    def switch_port(self, text: str) -> SwitchPort:
        usual = CPU_PORT if self.target == "bmv2" else None
        cpu_port = usual if self.cpu_port is None else self.cpu_port
        named = (self.target, self.server) == ("tofino", "stratum")
        return _switch_port(text, cpu_port, named)


def flag(field: str) -> str:
    return "--" + field.replace("_", "-")


def capacity(text: str) -> tuple[str, int]:
    match = re.fullmatch(r"([^=\s]+)=([0-9]{1,10})", text)
    if not match:
        raise FibmirrorError(
            f"--capacity {text} is not TABLE=N; write --capacity main.ipv4_routes=1000"
        )
    return match[1], int(match[2])


def _switch_port(text: str, cpu_port: int | None, named: bool) -> SwitchPort:
    number = r"[^\s@]{1,64}" if named else "[0-9]{1,9}"
    match = re.fullmatch(rf"({_NAME})=({number})(?:@(?:([^\s/]+)/)?({_NAME}))?", text)
    if not match:
        raise FibmirrorError(
            f"--port {text} is not NAME=NUMBER[@[NETNS/]IFACE]; write --port swp1=1@s1-eth1"
        )
    interface = "" if re.fullmatch("[0-9]+", match[2]) else match[2]
    link = match[4] or "", match[3] or ""
    port = SwitchPort(match[1], -1 if interface else int(match[2]), *link, interface)
    if len(port.name.encode()) > 15:
        raise FibmirrorError(f"--port {text}: a link's name has at most 15 bytes; shorten it")
    if not interface and port.number not in _SWITCH_PORTS:
        raise FibmirrorError(f"--port {text}: use a number up to {_SWITCH_PORTS[-1]}")
    if port.number == cpu_port:
        raise FibmirrorError(
            f"--port {text}: use a number up to {_SWITCH_PORTS[-1]} other than {cpu_port}, "
            "which is the CPU port"
        )
    if port.name == port.link and not port.namespace:
        raise FibmirrorError(
            f"--port {text}: NAME is a new link; write swp1={match[2]}@{port.link}"
        )
    return port


def _one_of(flag: str, value: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise FibmirrorError(f"{flag} {value} is not known; use one of {', '.join(choices)}")


def _no_repeats(what: str, values: list[str]) -> None:
    for value, count in Counter(values).items():
        if count > 1:
            raise FibmirrorError(f"two --port flags have the {what} {value}; give each port once")
