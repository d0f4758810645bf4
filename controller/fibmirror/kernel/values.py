"""Defines the kernel's objects, reduced to what decides forwarding. Addresses are packed bytes."""

from dataclasses import dataclass
from enum import Enum, IntEnum, auto

from fibmirror.kernel.encapsulation import Encapsulation, EncapType
from fibmirror.kernel.prefix import Prefix

MAIN_TABLE = 254
LOCAL_TABLE = 255
LOOPBACK = 1  # its index, in every namespace
SCOPE_HOST = 254
PROTOCOL_KERNEL, PROTOCOL_RA = 2, 9


class Family(IntEnum):
    IPV4 = 2
    IPV6 = 10

    @property
    def size(self) -> int:
        """The length of an address in bytes."""
        return 4 if self is Family.IPV4 else 16

    @property
    def label(self) -> str:
        return "IPv4" if self is Family.IPV4 else "IPv6"

    @staticmethod
    def of(address: bytes) -> "Family":
        return Family.IPV4 if len(address) == 4 else Family.IPV6


class MacvlanMode(IntEnum):
    NONE = 0  # it is no macvlan or macvtap, or its parent is in another namespace
    PRIVATE = 1
    VEPA = 2
    BRIDGE = 4
    PASSTHRU = 8
    SOURCE = 16


@dataclass(frozen=True, slots=True)
class Link:
    index: int
    name: str
    mac: bytes = b""  # empty unless the link is Ethernet
    mtu: int = 1500
    up: bool = True
    carrier: bool = True
    dormant: bool = False  # it has carrier, but its operational state is dormant or testing
    arp: bool = True
    kind: str = ""
    master: int = 0
    master_kind: str = ""
    standby: bool = False  # a bond member whose frames the bond discards
    parent: int = 0  # the lower link of a VLAN, if it is in this namespace
    vlan: int = 0  # set only for 802.1Q with no egress priority map
    vrf_table: int = 0
    diverts: int = 0  # the lower link, if this one takes frames that are addressed to that
    altnames: tuple[str, ...] = ()
    group: int = 0
    macvlan_parent: int = 0  # the lower link of a macvlan or macvtap, if it is in this namespace
    macvlan_mode: MacvlanMode = MacvlanMode.NONE
    # The lower link and the id of any 802.1Q VLAN. It takes those frames even while it is down.
    takes_tag: tuple[int, int] | None = None
    unbound: bool = False  # a VLAN that may keep its carrier while its parent has none

    @property
    def lower(self) -> int:
        return self.parent or self.macvlan_parent

    @property
    def bridge(self) -> int:
        return self.master if self.master_kind == "bridge" else 0

    @property
    def bond(self) -> int:
        """The bond that takes this link's frames, if one does."""
        return self.master if self.master_kind == "bond" and not self.standby else 0


@dataclass(frozen=True, slots=True)
class LinkSettings:
    """A link's sysctls for one family. A link without them has that family switched off."""

    forwarding: bool = True  # for IPv6 this is force_forwarding
    ignore_linkdown: bool = False
    rp_filter: int = 0
    mtu: int = 0  # IPv6 keeps one of its own
    hop_limit: int = 64
    requires_hmac: bool = False
    own_sources_only: bool = False  # use_oif_addrs_only
    sends_redirects: bool = True  # IPv6 has no such switch
    shared_media: bool = True
    proxy_ndp: bool = False


@dataclass(frozen=True, slots=True)
class FamilySettings:
    """The namespace's sysctls for one family."""

    forwarding: bool = True  # IPv6 only: IPv4 goes by each link's own
    ignore_linkdown: bool = False
    rp_filter: int = 0
    hash_policy: int = 0
    hash_seed: int = 0
    unknown_hash: str = ""  # with a seed, why the kernel's hash cannot be reproduced
    use_neighbours: bool = False
    # Each of these three holds on a link if it is on here or there.
    sends_redirects: bool = False
    shared_media: bool = False
    proxy_ndp: bool = False
    unsupported: str = ""  # a sysctl that is on and changes forwarding in a way we do not mirror


@dataclass(frozen=True, slots=True)
class Address:
    local: bytes
    length: int
    peer: bytes = b""
    # IPv6 only, for the choice of a source.
    tentative: bool = False
    deprecated: bool = False
    unusual: bool = False  # temporary, optimistic or a home address
    expires: bool = False

    @property
    def key(self) -> tuple[bytes, int, bytes]:
        """What tells it from a link's other addresses, whatever its state."""
        return self.local, self.length, self.peer


@dataclass(frozen=True, slots=True)
class AddressLabel:
    prefix: Prefix
    link: int  # 0 for any
    label: int


@dataclass(frozen=True, slots=True)
class TunnelSettings:
    source: bytes = b""  # `ip sr tunsrc`
    flow_label: int = 0  # seg6_flowlabel
    hooks: bool = False  # nf_hooks_lwtunnel
    labels: tuple[AddressLabel, ...] = ()  # `ip addrlabel`, which matters only with no source


class Reachability(Enum):
    CONFIRMED = auto()  # valid, and the kernel needs no help to keep it so
    STALE = auto()
    RESOLVING = auto()
    FAILED = auto()


@dataclass(frozen=True, slots=True)
class Neighbour:
    mac: bytes  # empty unless the entry is valid
    reachability: Reachability = Reachability.CONFIRMED
    external: bool = False  # managed or externally learned: flags that a probe request would clear


@dataclass(frozen=True, slots=True)
class Hop:
    link: int
    gateway: bytes = b""
    encapsulation: Encapsulation | None = None
    weight: int = 1
    onlink: bool = False

    @property
    def encap_type(self) -> EncapType | None:
        return self.encapsulation.type if self.encapsulation else None


@dataclass(frozen=True, slots=True)
class Nexthop:
    """A nexthop object: one hop, a group of (id, weight), or with neither a blackhole."""

    hop: Hop | None = None
    members: tuple[tuple[int, int], ...] = ()
    resilient: bool = False
    unsupported: bool = False
    idle_timer: float = 0  # in seconds
    unbalanced_timer: float = 0

    @property
    def blackhole(self) -> bool:
        return not (self.hop or self.members or self.unsupported)

    def with_members(self, members: tuple[tuple[int, int], ...]) -> "Nexthop":
        """Much quicker than `replace`, which a failover would wait for in each of its groups."""
        timers = self.idle_timer, self.unbalanced_timer
        return Nexthop(self.hop, members, self.resilient, self.unsupported, *timers)


class RouteType(IntEnum):
    OTHER = 0
    UNICAST = 1
    LOCAL = 2
    BROADCAST = 3
    ANYCAST = 4
    MULTICAST = 5
    BLACKHOLE = 6
    UNREACHABLE = 7
    PROHIBIT = 8
    THROW = 9

    @property
    def for_this_host(self) -> bool:
        return RouteType.LOCAL <= self <= RouteType.MULTICAST


@dataclass(frozen=True, slots=True)
class Route:
    """All of a route but its table and destination, so that many prefixes can share one value."""

    type: RouteType = RouteType.UNICAST
    hops: tuple[Hop, ...] = ()
    nexthop: int = 0  # an object's id; `hops` is then empty whatever nexthop_compat_mode says
    metric: int = 0
    source: Prefix = b""
    tos: int = 0
    mtu: int = 0
    hop_limit: int = 0
    preference: int = 0
    deadline: float = 0  # on the monotonic clock
    overdue: bool = False  # our clock passed the deadline, which the kernel may have moved silently
    expired: bool = False  # the kernel itself says so
    uneven: bool = False  # its IPv6 hops differ in these, and the route has what holds for them all
    unsupported: bool = False
    # IPv4 routes that differ only in these are distinct, so a deletion must match them.
    protocol: int = 0
    scope: int = 0
    preferred_source: bytes = b""
    identity: bytes = b""

    @property
    def is_mutable(self) -> bool:
        """Whether Linux may change this IPv6 route in place, without an event."""
        return bool(self.deadline or self.expired or self.overdue) or self.protocol == PROTOCOL_RA


class RuleAction(IntEnum):
    OTHER = 0
    LOOKUP = 1
    GOTO = 2
    NOP = 3
    BLACKHOLE = 6
    UNREACHABLE = 7
    PROHIBIT = 8


ANY_PORT = (0, 65535)


@dataclass(frozen=True, slots=True)
class Rule:
    priority: int
    action: RuleAction = RuleAction.LOOKUP
    table: int = 0
    goto: int = 0
    l3mdev: bool = False
    suppress_length: int = -1
    invert: bool = False
    iif: str = ""
    source: Prefix = b""
    destination: Prefix = b""
    tos: tuple[int, int] = (0, 0)  # value and mask over the whole ToS or traffic class byte
    protocol: int = 0
    source_ports: tuple[int, int] = ANY_PORT
    destination_ports: tuple[int, int] = ANY_PORT
    oif: str = ""
    unsupported: str = ""  # names what the rule tests that a data plane cannot see
