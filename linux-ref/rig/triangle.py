"""Builds one router and three hosts with real stacks, for tests of how the controller runs.

Port eN has 10.0.N.1/24 and fc00:N::1/64, and host N is at .2 and ::2.
"""

import os
import socket
import struct
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from fibmirror.mininet.namespace import Namespace
from rig.cables import cable
from rig.router import RigRouter

HOSTS = 1, 2, 3
# Each family's protocol and type of request. Linux fills in the id and the checksum.
_ECHO = {socket.AF_INET: (socket.IPPROTO_ICMP, 8), socket.AF_INET6: (socket.IPPROTO_ICMPV6, 128)}
_INTERVAL, _PATIENCE = 0.02, 2


@dataclass
class Triangle:
    router: RigRouter
    hosts: dict[int, Namespace]

    @property
    def namespace(self) -> Namespace:
        return self.router.namespace

    def ping(self, destination: str, count: int = 3) -> bool:
        """From host 1. True if every request was answered.

        Once ping(8) has one reply, it gives the others only two round trips. That is too little on
        a busy machine.
        """
        self.hosts[1].sysctl("ipv4/ping_group_range", f"{os.getgid()} {os.getgid()}")
        with self.hosts[1].entered():
            (family, *_, address), *_ = socket.getaddrinfo(destination, 0)
            protocol, kind = _ECHO[family]
            echo = socket.socket(family, socket.SOCK_DGRAM, protocol)
        with echo:
            echo.settimeout(_PATIENCE)
            try:
                for number in range(count):
                    time.sleep(_INTERVAL if number else 0)
                    echo.sendto(struct.pack("!B5xH56x", kind, number), address)
                return len({echo.recv(100) for _ in range(count)}) == count
            except OSError:
                return False

    def forwarders(self, destination: str) -> tuple[int, int]:
        """Of the 6 packets of a ping that succeeds, how many the data plane and Linux forwarded."""
        plane, kernel = self.router.forwarded(), self.namespace.kernel_forwarded()
        if not self.ping(destination):
            raise AssertionError(f"{destination} does not answer")
        return self.router.forwarded() - plane, self.namespace.kernel_forwarded() - kernel


@contextmanager
def triangle(target: str, flags: Sequence[str] = ()) -> Iterator[Triangle]:
    """Running, with the hosts' neighbours resolved."""
    with ExitStack() as stack:
        namespace = stack.enter_context(Namespace())
        namespace.enable_forwarding()
        hosts = {n: stack.enter_context(Namespace()) for n in HOSTS}
        ports = {f"e{n}": f"e{n}" if target == "xdp" else f"wire{n}" for n in HOSTS}
        for n, host in hosts.items():
            # A late solicitation would add a neighbour while a test counts writes.
            host.sysctl("ipv6/conf/default/router_solicitations", 0)
            cable(namespace, ports[f"e{n}"], host, "eth0")
            host.ip(f"addr add 10.0.{n}.2/24 dev eth0\nroute add default via 10.0.{n}.1")
            host.ip(f"addr add fc00:{n}::2/64 dev eth0\nroute add default via fc00:{n}::1")
        router = stack.enter_context(RigRouter(namespace, target, ports, flags))
        for n in HOSTS:
            namespace.ip(f"addr add 10.0.{n}.1/24 dev e{n}\naddr add fc00:{n}::1/64 dev e{n}")
        router.wait()
        for n in HOSTS:
            for address in (f"10.0.{n}.2", f"fc00:{n}::2"):
                namespace.run(f"ping -q -n -c 1 -w 20 {address}")
            # Or the host's link-local address becomes a neighbour seconds later, when it probes.
            namespace.run(f"ping -q -n -c 1 -w 20 -L ff02::1%e{n}")
        router.wait()
        yield Triangle(router, hosts)
