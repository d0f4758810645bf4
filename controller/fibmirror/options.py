"""The flags of `run` and `detach`, checked."""

import re
from dataclasses import dataclass
from pathlib import Path

from fibmirror.api import address
from fibmirror.errors import FibmirrorError

TARGETS = "xdp", "bmv2", "tofino"
XDP_MODES = "auto", "native", "generic"
DEFAULT_GRPC = "127.0.0.1:9559"
DEFAULT_TRIE_MIB = 48
DEFAULT_EVENT_BUFFER_KIB = 256 << 10
CPU_PORT = 255
_TRIE_MIB = range(4, 2049)
_SWITCH_PORTS = range(511)
_NAME = r"[^\s/=@:]+"


@dataclass(frozen=True)
class SwitchPort:
    name: str
    number: int
    link: str = ""  # the link whose carrier the port has
    namespace: str = ""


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
    punt_rate: int | None = None  # packets a second for a policed class; 0 for no limit
    stale_after: float = 0  # XDP: seconds without a controller before all is punted; 0 for never
    audit_every: float | None = None  # seconds; 0 for never
    pipeline: Path | None = None  # a folder that p4c wrote
    entries: Path | None = None  # for the tables of that pipeline which the controller leaves alone
    device_id: int | None = None
    cpu_port: int | None = None
    server: str = "stratum"  # Tofino's P4Runtime server: stratum or sde
    tls_ca: Path | None = None
    tls_cert: Path | None = None
    tls_key: Path | None = None

    def __post_init__(self) -> None:
        _one_of("--target", self.target, TARGETS)
        _one_of("--xdp-mode", self.xdp_mode, XDP_MODES)
        if self.trie_mib not in _TRIE_MIB:
            raise FibmirrorError(f"--trie-mib must be from {_TRIE_MIB[0]} to {_TRIE_MIB[-1]}")
        if self.target == "xdp":
            self._check_xdp()
        else:
            self._check_switch()

    def _check_xdp(self) -> None:
        if self.grpc:
            raise FibmirrorError("--grpc is for P4 targets; leave it out, or use --target bmv2")
        for port in self.ports:
            if not re.fullmatch(_NAME, port):
                raise FibmirrorError(f"--port {port} is not a link's name; write --port eth0")
        _no_repeats("link", list(self.ports))

    def _check_switch(self) -> None:
        if (self.xdp_mode, self.xdp_object, self.trie_mib) != ("auto", None, DEFAULT_TRIE_MIB):
            raise FibmirrorError("--xdp-mode, --xdp-object and --trie-mib are for --target xdp")
        if self.grpc and not address.host_and_port(self.grpc):
            raise FibmirrorError(f"--grpc {self.grpc} is not an address; write {DEFAULT_GRPC}")
        ports = self.switch_ports()
        _no_repeats("name", [port.name for port in ports])
        _no_repeats("number", [str(port.number) for port in ports])

    def switch_ports(self) -> list[SwitchPort]:
        return [_switch_port(text) for text in self.ports]


def _switch_port(text: str) -> SwitchPort:
    match = re.fullmatch(rf"({_NAME})=([0-9]+)(?:@(?:([^\s/]+)/)?({_NAME}))?", text)
    if not match:
        raise FibmirrorError(
            f"--port {text} is not NAME=NUMBER[@[NETNS/]IFACE]; write --port swp1=1@s1-eth1"
        )
    port = SwitchPort(match[1], int(match[2]), match[4] or "", match[3] or "")
    if len(port.name.encode()) > 15:
        raise FibmirrorError(f"--port {text}: a link's name has at most 15 bytes; shorten it")
    if port.number not in _SWITCH_PORTS or port.number == CPU_PORT:
        raise FibmirrorError(
            f"--port {text}: use a number up to {_SWITCH_PORTS[-1]} other than {CPU_PORT}, "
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
    for value in values:
        if values.count(value) > 1:
            raise FibmirrorError(f"two --port flags have the {what} {value}; give each port once")
