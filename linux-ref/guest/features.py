"""What the running kernel can do, found by trying it in a namespace of our own."""

from functools import cache

from rig.namespace import Namespace

_VETH = "link add near type veth peer name far\n"
_IP_SCRIPTS = {
    "bond": "link add trial type bond",
    "dummy": "link add trial type dummy",
    "srv6": _VETH + "link set near up\n"
    "route add 2001:db8::/32 encap seg6 mode encap segs 2001:db8::1 dev near",
    "vlan": _VETH + "link add trial link near type vlan id 1",
    "vrf": "link add trial type vrf table 1",
}
_SYSCTLS = {"hash-seed": "ipv4/fib_multipath_hash_seed"}

ALL = frozenset({*_IP_SCRIPTS, *_SYSCTLS})


@cache
def present() -> frozenset[str]:
    return frozenset(filter(_works, ALL))


def _works(feature: str) -> bool:
    with Namespace() as namespace:
        try:
            if feature in _SYSCTLS:
                namespace.sysctl(_SYSCTLS[feature], 1)
            else:
                namespace.ip(_IP_SCRIPTS[feature])
        except (RuntimeError, FileNotFoundError):
            return False
    return True
