"""The pipeline's tables, under the names that they have in P4Info, in XDP and in `status`.

Most tables are many small ones side by side, told apart by their first key field: the *scope*. A
table's entries for one scope are a *section*.
"""

from dataclasses import dataclass
from enum import Enum, IntEnum, auto
from typing import NamedTuple

from fibmirror.kernel import prefix as prefixes
from fibmirror.kernel.prefix import Prefix
from fibmirror.kernel.values import Family
from fibmirror.pipeline.actions import Action

ETHER_TYPES = {Family.IPV4: 0x0800, Family.IPV6: 0x86DD}
HASH_BYTES = 2
MAX_RULES_IN_SET = 256
MAX_PARSED_SEGMENTS = 8


class Pool(Enum):
    """The kinds of id that entries refer to each other by. 0 is never given out."""

    TABLE = auto()
    INTERFACE = auto()
    RULE_SET = auto()
    SUBTREE = auto()
    NEXTHOP = auto()
    ADJACENCY = auto()
    VIEW = auto()
    TUNNEL = auto()
    SID = auto()

    @property
    def size(self) -> int:
        wide = self in (Pool.NEXTHOP, Pool.ADJACENCY, Pool.TUNNEL)
        return 1 << (16 if wide else 12 if self is Pool.TABLE else 13)


# The fields of actions that hold ids, where 0 is none.
REFERENCES = {
    "main_table": Pool.TABLE,
    "other_table": Pool.TABLE,
    "vrf": Pool.TABLE,
    "interface": Pool.INTERFACE,
    "rule_set": Pool.RULE_SET,
    "subtree": Pool.SUBTREE,
    "nexthop": Pool.NEXTHOP,
    "adjacency": Pool.ADJACENCY,
    "view": Pool.VIEW,
    "tunnel": Pool.TUNNEL,
    "sid": Pool.SID,
}


class Layer(IntEnum):
    """An entry refers only to lower layers, which are therefore written first and removed last."""

    ADJACENCY = auto()
    NEXTHOP = auto()
    POLICY = auto()
    SOURCE = auto()
    ROUTE = auto()
    RULE = auto()
    SID = auto()
    INTERFACE = auto()


@dataclass(frozen=True, eq=False)
class Table:
    name: str
    layer: Layer
    scope: Pool | None  # the interfaces table is scoped by port, and the screens not at all
    address_bytes: int = 0  # nonzero if the rest of the key is a prefix

    def __repr__(self) -> str:
        return self.name


class Shape(Enum):
    """What follows an IPv6 header, as far as an SRv6 endpoint cares.

    An SRH counts only if it comes first, has no TLV and holds up to MAX_PARSED_SEGMENTS. One that
    is truncated or contradicts itself makes the packet MALFORMED, wherever it is going.
    """

    OTHER = 0
    MORE_SEGMENTS = 1  # two or more are left
    LAST_SEGMENT = 2
    IPV4 = 3  # at once, or after an SRH with no segment left
    IPV6 = 4


def sid_scope(view: int, shape: Shape) -> int:
    return shape.value * Pool.VIEW.size + view


class InterfaceKey(NamedTuple):
    vlan: int
    ether_type: int
    mac: int


class RuleKey(NamedTuple):
    source: Prefix
    destination: Prefix
    tos: tuple[int, int]  # value and mask
    protocol: tuple[int, int]
    source_ports: tuple[int, int]  # first and last
    destination_ports: tuple[int, int]
    priority: int = 0  # the highest wins


Key = Prefix | InterfaceKey | RuleKey | tuple[()]
Section = tuple[Table, int]
Place = tuple[Section, Key]
Entries = dict[Section, dict[Key, Action]]
Changes = dict[Section, dict[Key, Action | None]]

TABLES: list[Table] = []


def _table(name: str, layer: Layer, scope: Pool | None, address_bytes: int = 0) -> Table:
    TABLES.append(Table(name, layer, scope, address_bytes))
    return TABLES[-1]


def _by_family(name: str, layer: Layer, scope: Pool | None) -> dict[Family, Table]:
    return {
        family: _table(name.format(family.name.lower()), layer, scope, family.size)
        for family in Family
    }


INTERFACES = _table("interfaces", Layer.INTERFACE, None)
DESTINATION_SCREEN = _by_family("{}_destination_screen", Layer.SOURCE, None)
SOURCE_SCREEN = _by_family("{}_source_screen", Layer.SOURCE, None)
VRF_SCREEN = _table("ipv4_vrf_screen", Layer.SOURCE, Pool.TABLE, 4)
RULES = {f: _table(f"{f.name.lower()}_rules", Layer.RULE, Pool.RULE_SET) for f in Family}
MAIN_ROUTES = _by_family("main.{}_routes", Layer.ROUTE, Pool.TABLE)
OTHER_ROUTES = _by_family("other.{}_routes", Layer.ROUTE, Pool.TABLE)
MAIN_SOURCES = _table("main.ipv6_sources", Layer.SOURCE, Pool.SUBTREE, 16)
OTHER_SOURCES = _table("other.ipv6_sources", Layer.SOURCE, Pool.SUBTREE, 16)
NEXTHOPS = _table("nexthops", Layer.NEXTHOP, Pool.NEXTHOP)
BUCKETS = _table("buckets", Layer.NEXTHOP, Pool.NEXTHOP, HASH_BYTES)
NEIGHBOURS = _by_family("{}_neighbours", Layer.NEXTHOP, Pool.INTERFACE)
ADJACENCIES = _table("adjacencies", Layer.ADJACENCY, Pool.ADJACENCY)

# Searched before the rules, by the destination that the packet came with. A SID's own route punts,
# so a packet that misses here is safe. Its scope is a `sid_scope`.
LOCAL_SIDS = _table("local_sids", Layer.SID, Pool.VIEW, 16)
# A Group of Push for a route's nexthop id, keyed by the view. The entry of that id in NEXTHOPS
# punts, so here too a miss is safe.
POLICIES = _table("policies", Layer.POLICY, Pool.NEXTHOP, 2)
# These two never change while their id is in use. A tunnel with no SRH has no segment list.
TUNNELS = _table("tunnels", Layer.ADJACENCY, Pool.TUNNEL)
SEGMENT_LISTS = _table("segment_lists", Layer.ADJACENCY, Pool.TUNNEL)

# Only for a target that can look a route up twice. The last is keyed by nexthop id, and its
# scope 0 holds the nexthops that lead to any interface at all.
RP_FILTERS = _table("rp_filters", Layer.RULE, Pool.INTERFACE)
REVERSE_PATHS = _table("reverse_paths", Layer.RULE, Pool.INTERFACE)
REVERSE_HOPS = _table("reverse_hops", Layer.NEXTHOP, Pool.INTERFACE, 2)


def id_key(number: int) -> Prefix:
    """An id as the rest of a key: a view in POLICIES, and a nexthop in REVERSE_HOPS."""
    return prefixes.host((number & 0xFFFF).to_bytes(2, "big"))


def describe(section: Section, key: Key) -> str:
    table, scope = section
    shown = prefixes.show(key) if isinstance(key, bytes) else str(key or "")
    return f"{table.name}[{scope}] {shown}".strip()
