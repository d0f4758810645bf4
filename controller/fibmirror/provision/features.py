"""Probes the kernel's features by trying each in a temporary namespace."""

import ctypes
import errno
import struct
from concurrent.futures import ThreadPoolExecutor

from fibmirror.kernel.values import LOOPBACK, Family
from fibmirror.netlink import links, nexthops, routes, rules
from fibmirror.netlink.framing import Netlink, nest, pack
from fibmirror.provision import encode, specs
from fibmirror.provision.session import CREATE, SRV6, VLAN, VRF

NEXTHOPS = "nexthop objects"
RULES = "rules (CONFIG_IP_MULTIPLE_TABLES)"
VETH = "veth (CONFIG_VETH)"
_CLONE_NEWNET = 0x40000000


def features() -> dict[str, int]:
    """0 for each that works, else the kernel's errno. Empty without CAP_SYS_ADMIN."""
    # The namespace goes with the thread that enters it.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(_try_each).result()


def _try_each() -> dict[str, int]:
    if ctypes.CDLL(None).unshare(_CLONE_NEWNET):
        return {}
    policy = specs.Policy(destination="192.0.2.0/24", segments=["2001:db8::1"], dev="lo")
    srv6 = encode.route(policy, lambda _: LOOPBACK, encode.PROTOCOL_STATIC)
    blackhole = encode.nexthop(specs.Nexthop(id=1, blackhole=True), len)
    with Netlink() as channel:

        def attempt(kind: int, body: bytes) -> int:
            try:
                channel.request(kind, body, CREATE)
            except OSError as error:
                return error.errno or errno.EIO
            return 0

        links.change(channel, LOOPBACK, on=links.IFF_UP)
        found = {
            NEXTHOPS: attempt(nexthops.NEW_NEXTHOP, blackhole),
            RULES: 0 if rules.dump(channel, Family.IPV4) else errno.EOPNOTSUPP,
            VETH: attempt(links.NEW_LINK, _link("trial", "veth")),
        }
        if not found[VETH]:
            lower = pack(links.IFLA_LINK, links.decode_link(links.existing(channel, "trial")).index)
            vlan = _link("vlan", "vlan", pack(1, struct.pack("=H", 1))) + lower
            found[VLAN] = attempt(links.NEW_LINK, vlan)
        found[VRF] = attempt(links.NEW_LINK, _link("vrf", "vrf", pack(1, 1)))
        found[SRV6] = attempt(routes.NEW_ROUTE, srv6)
    return found


def _link(name: str, kind: str, data: bytes = b"") -> bytes:
    info = pack(links.INFO_KIND, kind), nest(links.INFO_DATA, data) if data else b""
    head = links.IFINFO.pack(0, 0, 0, 0, 0) + pack(links.IFLA_IFNAME, name)
    return head + nest(links.IFLA_LINKINFO, *info)
