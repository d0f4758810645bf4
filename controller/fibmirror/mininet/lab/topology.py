"""Reads a topology.json of the P4 tutorials: hosts, switches, and the links between them.

Both of its forms are read: hosts with addresses and links with port numbers, and the older one with
names alone. Nothing in the file is ever run.
"""

import json
import re
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field, replace
from ipaddress import IPv4Address, IPv4Interface, IPv6Address, IPv6Interface, ip_interface
from pathlib import Path
from typing import Any

from fibmirror.config import documents
from fibmirror.errors import FibmirrorError, unknown
from fibmirror.mininet.lab.plan import Cable

MOST_PORTS = 64
_KEYS = ("hosts", "switches", "links")
_HOST_KEYS = ("ip", "ipv6", "mac", "commands")
# With "-eth64" after it, a name must fit the 15 bytes of a link's.
_NAME = re.compile(r"[A-Za-z]\w{0,8}", re.ASCII)
_END = re.compile(r"(\w+)(?:-p(\d{1,9}))?", re.ASCII)
_MAC = re.compile(r"[0-9a-f][02468ace](:[0-9a-f]{2}){5}")
_DELAY = re.compile(r"(\d{1,6}(?:\.\d+)?) ?(us|ms|s)?", re.ASCII)
_GATEWAY = re.compile(r"(?:ip )?route add default (?:gw|via) ([^\s:]+)( dev \S+)?")
_IPV6_GATEWAY = re.compile(
    r"(?:ip (?:-6 )?route|route -6|route -A inet6) add (?:default|::/0) (?:gw|via) (\S+)( dev \S+)?"
)
_IPV6_ADDRESS = re.compile(r"ip (?:-6 )?a(?:ddr|ddress)? add (\S+) dev \S+( nodad)?")
_EXAMPLES = {"ip": "10.0.1.1/24", "ipv6": "2001:db8:1::1/64"}

IPAddress = IPv4Address | IPv6Address
IPInterface = IPv4Interface | IPv6Interface


@dataclass
class HostSpec:
    """What the file says of a host. Addresses and gateways are listed by their IP version."""

    mac: str | None = None
    addresses: dict[int, IPInterface] = field(default_factory=dict)
    gateways: dict[int, IPAddress] = field(default_factory=dict)


@dataclass
class Topology:
    """In a cable between a host and a switch the host is `near`. Every switch port has a number."""

    folder: Path
    hosts: dict[str, HostSpec] = field(default_factory=dict)
    switches: list[str] = field(default_factory=list)
    cables: list[Cable] = field(default_factory=list)
    runtime_files: dict[str, object] = field(default_factory=dict)  # as each switch gives it
    ignored: list[str] = field(default_factory=list)


def read(path: Path) -> Topology:
    text = documents.read_text(path)
    try:
        return _topology(
            json.loads(text, object_pairs_hook=_without_repeats), path.absolute().parent
        )
    except json.JSONDecodeError as error:
        cause = documents.explain_json(error)
        raise FibmirrorError(f"{path}, line {error.lineno}: not valid JSON: {cause}") from None
    except (ValueError, RecursionError) as error:
        raise FibmirrorError(f"{path}: {error}") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    _once([key for key, _ in pairs], "the key {!r} is given twice")
    return dict(pairs)


def _once(values: list[Any], complaint: str) -> None:
    for value, count in Counter(values).items():
        if count > 1:
            raise ValueError(complaint.format(value))


def _topology(document: Any, folder: Path) -> Topology:
    if not isinstance(document, dict):
        raise ValueError(f"a topology is an object with {', '.join(_KEYS)}")
    for key in _KEYS:
        if not document.get(key):
            raise ValueError(f"it has no {key!r}; a topology needs {', '.join(_KEYS)}")
    hosts, switches = _nodes(document, "hosts"), _nodes(document, "switches")
    _once([*hosts, *switches], "{} is both a host and a switch")
    found = Topology(folder, switches=list(switches))
    for name, given in switches.items():
        if runtime_file := given.pop("runtime_json", None):
            found.runtime_files[name] = runtime_file
    found.ignored += [ascii(key) for key in document if key not in _KEYS]
    found.ignored += sorted({f"a switch's {key!a}" for each in switches.values() for key in each})
    for name, given in hosts.items():
        try:
            found.hosts[name] = _host(given, found.ignored)
        except ValueError as error:
            raise ValueError(f"host {name}: {error}") from None
    addresses = [each.ip for host in found.hosts.values() for each in host.addresses.values()]
    _once(addresses, "two hosts have the address {}")
    for name, host in found.hosts.items():
        for gateway in set(host.gateways.values()) & set(addresses):
            raise ValueError(f"host {name}: its gateway {gateway} is a host's address")
    if not isinstance(document["links"], list):
        raise ValueError('"links" must be a list, such as [["h1", "s1-p1"]]')
    found.cables = _numbered([_cable(link, found) for link in document["links"]], found)
    return found


def _nodes(document: dict[str, Any], key: str) -> dict[str, dict[str, Any]]:
    nodes = document[key]
    if isinstance(nodes, list) and all(isinstance(name, str) for name in nodes):
        _once(nodes, "{} is listed twice")
        nodes = dict.fromkeys(nodes)
    if not isinstance(nodes, dict):
        raise ValueError(f"{key!r} must be a list of names, or an object with one for each key")
    for name, given in nodes.items():
        if not _NAME.fullmatch(name):
            raise ValueError(f"{name!r} is not a name; use a letter and up to 8 letters or digits")
        if not isinstance(given, dict | None):
            raise ValueError(f"the value of {name} must be an object, such as {{}}")
    return {name: given or {} for name, given in nodes.items()}


def _host(given: dict[str, Any], ignored: list[str]) -> HostSpec:
    for key in given:
        if key not in _HOST_KEYS:
            raise ValueError(unknown("key of a host", key, _HOST_KEYS))
    host = HostSpec()
    for key, example in _EXAMPLES.items():
        if given.get(key) is not None:
            address = _address(given[key], example)
            if host.addresses.setdefault(address.version, address) is not address:
                raise ValueError(f'"ip" and "ipv6" are both IPv{address.version}; keep one')
    if given.get("mac") is not None:
        mac = host.mac = str(given["mac"]).strip().lower().replace("-", ":")
        if not _MAC.fullmatch(mac) or mac == "00:00:00:00:00:00":
            raise ValueError(f"{given['mac']!r} is not a unicast MAC like 08:00:00:00:01:11")
    commands = given.get("commands") or []
    if not (isinstance(commands, list) and all(isinstance(each, str) for each in commands)):
        raise ValueError('"commands" must be a list of strings')
    for command in (" ".join(each.split()) for each in commands):
        if match := _GATEWAY.fullmatch(command):
            host.gateways[4] = IPv4Address(match[1])
            _check_unicast(host.gateways[4])
        # The routers answer ARP themselves.
        elif not (command.startswith("arp ") or _takes_ipv6(command, host)):
            ignored.append(f"the command {command!a}")
    return host


def _takes_ipv6(command: str, host: HostSpec) -> bool:
    """The tutorials have no key for IPv6, so their files set it up by commands."""
    with suppress(ValueError):
        if match := _IPV6_GATEWAY.fullmatch(command):
            if not (gateway := IPv6Address(match[1])).is_link_local or gateway.scope_id:
                _check_unicast(gateway)
            host.gateways[6] = gateway
            return True
        if match := _IPV6_ADDRESS.fullmatch(command):
            address = _address(match[1], "")
            return address.version == 6 and host.addresses.setdefault(6, address) == address
    return False


def _address(given: object, example: str) -> IPInterface:
    try:
        address = ip_interface(str(given).strip())
    except ValueError:
        raise ValueError(f"{given!r} is not an address like {example}") from None
    if "%" in str(given):
        raise ValueError(f"{given!r} has a zone; write an address like {example}")
    _check_unicast(address.ip)
    return address


def _check_unicast(address: IPAddress) -> None:
    unroutable = address.is_multicast or address.is_loopback or not address.packed[0]
    if unroutable or (address.is_reserved if address.version == 4 else address.is_link_local):
        example = _EXAMPLES["ip" if address.version == 4 else "ipv6"].partition("/")[0]
        raise ValueError(f"{address} cannot be routed; use an address such as {example}")


def _cable(link: Any, found: Topology) -> Cable:
    try:
        if not (isinstance(link, list) and 2 <= len(link) <= 4):
            raise ValueError('write ["h1", "s1-p1"], and then if you like a delay and Mbit/s')
        ends = sorted((_end(end, found) for end in link[:2]), key=lambda x: x[0] not in found.hosts)
        (near, near_port), (far, far_port) = ends
        if near == far or far in found.hosts:
            raise ValueError("a link joins a switch to a host or to another switch")
        return Cable(near, far, near_port=near_port, far_port=far_port, netem=_netem(*link[2:]))
    except ValueError as error:
        raise ValueError(f"link {json.dumps(link)}: {error}") from None


def _end(end: Any, found: Topology) -> tuple[str, int | None]:
    match = _END.fullmatch(end.strip()) if isinstance(end, str) else None
    if not match:
        raise ValueError(f"{end!r} is neither a name nor a port like s1-p2")
    name, port = match[1], None if match[2] is None else int(match[2])
    if name not in found.hosts and name not in found.switches:
        raise ValueError(unknown("host or switch", name, [*found.hosts, *found.switches]))
    if name in found.hosts and port is not None:
        raise ValueError(f"a host has no port numbers; write {name}")
    if port is not None and not 1 <= port <= MOST_PORTS:
        raise ValueError(f"ports are numbered from 1 to {MOST_PORTS}")
    return name, port


def _netem(delay: Any = None, rate: Any = None) -> str:
    words = []
    if delay is not None:
        if not (match := _DELAY.fullmatch(str(delay).strip())):
            raise ValueError(f'{delay!r} is not a delay; write milliseconds, or "5ms"')
        if float(match[1]):
            words.append(f"delay {match[1]}{match[2] or 'ms'}")
    if rate is not None:
        if type(rate) not in (int, float) or not 0.001 <= rate <= 100_000:
            raise ValueError(f"{rate!r} is not a bandwidth; write a number of Mbit/s")
        words.append(f"rate {round(rate * 1e6)}bit")
    return " ".join(words)


def _numbered(cables: list[Cable], found: Topology) -> list[Cable]:
    """Gives each switch port that has no number the lowest free one, hosts' links first."""
    ends = [end for each in cables for end in each.ends]
    taken = [f"{name}-p{port}" for name, port in ends if port]
    _once(taken, "two links use the port {}")
    _once([name for name, _ in ends if name in found.hosts], "host {} has more than one link")
    for name in {*found.hosts, *found.switches} - {name for name, _ in ends}:
        raise ValueError(f"{name} has no link")

    def number(name: str, port: int | None) -> int | None:
        if port or name in found.hosts:
            return port
        for free in range(1, MOST_PORTS + 1):
            if f"{name}-p{free}" not in taken:
                taken.append(f"{name}-p{free}")
                return free
        raise ValueError(f"{name} has more than {MOST_PORTS} links")

    return [
        replace(each, near_port=number(*each.ends[0]), far_port=number(*each.ends[1]))
        for each in sorted(cables, key=lambda each: each.near not in found.hosts)
    ]
