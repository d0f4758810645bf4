"""The kernel's features, found by trying each in a namespace that is thrown away."""

import ctypes
import os
import re
import struct
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from fibmirror.doctor.finding import ERROR, NOTE, OK, Finding
from fibmirror.kernel.values import LOOPBACK, Family
from fibmirror.linux import links, nexthops, routes, rules
from fibmirror.linux.netlink import Netlink, nest, pack
from fibmirror.writes import encode, specs
from fibmirror.writes.session import CREATE, SRV6, VLAN, VRF

OLDEST = 5, 15
_CLONE_NEWNET = 0x40000000
_ELSEWHERE = "boot a distribution's usual kernel, with its extra modules, if you need"


def check() -> Iterator[Finding]:
    release = os.uname().release
    if tuple(map(int, re.findall("[0-9]+", release)[:2])) < OLDEST:
        yield Finding(ERROR, f"Linux {release} is too old", "use {}.{} or later".format(*OLDEST))
    else:
        yield Finding(OK, f"Linux {release}")
    # The namespace goes with the thread that enters it.
    with ThreadPoolExecutor(1) as thread:
        yield from thread.submit(_try_features).result()


def _try_features() -> list[Finding]:
    if ctypes.CDLL(None).unshare(_CLONE_NEWNET):
        return [Finding(NOTE, "the kernel's features were not tried", "run as root")]
    policy = specs.Policy(destination="192.0.2.0/24", segments=["2001:db8::1"], dev="lo")
    blackhole = specs.Nexthop(id=1, blackhole=True)
    with Netlink() as channel:

        def takes(kind: int, body: bytes) -> bool:
            try:
                channel.request(kind, body, CREATE)
            except OSError:
                return False
            return True

        links.change(channel, LOOPBACK, on=links.IFF_UP)
        veth = takes(links.NEW_LINK, _link("trial", "veth"))
        lower = links.decode_link(links.existing(channel, "trial")).index if veth else LOOPBACK
        vlan = _link("vlan", "vlan", pack(1, struct.pack("=H", 1))) + pack(links.IFLA_LINK, lower)
        srv6 = encode.route(policy, lambda _: LOOPBACK, encode.PROTOCOL_STATIC)
        found = (
            (
                "nexthop objects",
                "FRR's groups",
                takes(nexthops.NEW_NEXTHOP, encode.nexthop(blackhole, len)),
            ),
            (
                "rules (CONFIG_IP_MULTIPLE_TABLES)",
                "ip rule",
                bool(rules.dump(channel, Family.IPV4)),
            ),
            ("veth (CONFIG_VETH)", "a P4 target", veth),
            (VLAN, "tenants", takes(links.NEW_LINK, vlan)),
            (VRF, "tenants", takes(links.NEW_LINK, _link("vrf", "vrf", pack(1, 1)))),
            (SRV6, "policies, SIDs or tenants", takes(routes.NEW_ROUTE, srv6)),
        )
    return [
        Finding(OK, f"the kernel has {feature}")
        if present
        else Finding(NOTE, f"the kernel has no {feature}", f"{_ELSEWHERE} {use}")
        for feature, use, present in found
    ]


def _link(name: str, kind: str, data: bytes = b"") -> bytes:
    info = pack(links.INFO_KIND, kind), nest(links.INFO_DATA, data) if data else b""
    head = links.IFINFO.pack(0, 0, 0, 0, 0) + pack(links.IFLA_IFNAME, name)
    return head + nest(links.IFLA_LINKINFO, *info)
