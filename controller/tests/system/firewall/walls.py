"""Loads rulesets into a triangle's router, and sends traffic through it from host 1 to host 2."""

import socket
import time
from contextlib import contextmanager, suppress
from pathlib import Path

FOLDER = Path(__file__).with_name("rulesets")
LIBERAL = "nf_conntrack_tcp_be_liberal", "nf_conntrack_tcp_ignore_invalid_rst"


def nft(net, text, wait=True):
    net.namespace.run("nft -f -", stdin=text + "\n")
    if wait:
        net.router.wait()


def forward_chain(*rules, policy="accept", before=""):
    head = f"type filter hook forward priority 0; policy {policy};"
    return "flush ruleset\ntable inet t {{\n{}\nchain c {{\n{}\n}}\n}}".format(
        before, "\n".join((head, *rules))
    )


def load(net, name):
    (path,) = FOLDER.glob(f"{name}.*")
    program = "nft -f -" if path.suffix == ".nft" else "iptables-nft-restore"
    net.namespace.run(program, stdin=path.read_text())


def be_liberal(net):
    for name in LIBERAL:
        net.namespace.sysctl(f"netfilter/{name}", 1)
    net.router.wait()


def rules(net):
    return list(net.router.api.every("firewall"))


def family_of(address):
    return socket.AF_INET6 if ":" in address else socket.AF_INET


@contextmanager
def connection(net, address):
    with net.hosts[2].entered():
        server = socket.create_server((address, 0), family=family_of(address))
    with net.hosts[1].entered():
        client = socket.create_connection(server.getsockname()[:2], timeout=60)
    with server, client, server.accept()[0] as accepted:
        accepted.settimeout(60)
        yield client, accepted


def carry(client, accepted, size):
    """In pieces that BMv2's queues can hold."""
    piece = bytes(range(256)) * 100
    for _ in range(size // len(piece)):
        client.sendall(piece)
        received = b""
        while len(received) < len(piece):
            received += accepted.recv(len(piece)) or b"the end"
        assert received == piece


@contextmanager
def counted(net):
    """Gives what the data plane and Linux forwarded during the block."""
    before, found = (net.router.forwarded(), net.namespace.kernel_forwarded()), []
    yield found
    found += net.router.forwarded() - before[0], net.namespace.kernel_forwarded() - before[1]


def fate(net, port=9, address="10.0.2.2"):
    """Of one datagram: whether it arrived, and which counter of the data plane it moved."""
    with net.hosts[2].entered():
        receiver = socket.socket(family_of(address), socket.SOCK_DGRAM)
    with net.hosts[1].entered():
        sender = socket.socket(family_of(address), socket.SOCK_DGRAM)
    with receiver, sender:
        receiver.bind((address, port))
        before, deadline = _transit(net), time.monotonic() + 20
        sender.sendto(b"x", (address, port))
        while not (moved := [why for why, n in _transit(net).items() if n != before.get(why, 0)]):
            assert time.monotonic() < deadline, "the data plane never counted the datagram"
        receiver.settimeout(0.2 if moved == ["filtered"] else 1)
        with suppress(TimeoutError):
            return bool(receiver.recv(1)), *moved
        return False, *moved


def _transit(net):
    counts = net.router.api.counters()
    found = {"forwarded": counts["forwarded"], **counts["punted"], **counts["dropped"]}
    own = "not_ip", "not_routed", "local", "link_local", "multicast"
    return {why: count for why, count in found.items() if why not in own}
