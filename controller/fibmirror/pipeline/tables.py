"""The pipeline's tables, under the names that they have in P4Info, in XDP and in `status`.

Most tables are many small ones side by side, told apart by their first key field: the *scope*. A
table's entries for one scope are a *section*.
"""

from dataclasses import dataclass
from enum import Enum, IntEnum, auto
from typing import NamedTuple

from fibmirror import prefix as prefixes
from fibmirror.kernel.values import Family
from fibmirror.pipeline.actions import Action
from fibmirror.prefix import Prefix

ETHER_TYPES = {Family.IPV4: 0x0800, Family.IPV6: 0x86DD}
HASH_BYTES = 2
MAX_RULES_IN_SET = 256


class Pool(Enum):
    """The kinds of id that entries refer to each other by. 0 is never given out."""

    TABLE = auto()
    INTERFACE = auto()
    RULE_SET = auto()
    SUBTREE = auto()
    NEXTHOP = auto()
    ADJACENCY = auto()

    @property
    def size(self) -> int:
        return 1 << {Pool.TABLE: 12, Pool.NEXTHOP: 16, Pool.ADJACENCY: 16}.get(self, 13)


class Layer(IntEnum):
    """An entry refers only to lower layers, which are therefore written first and removed last."""

    ADJACENCY = auto()
    NEXTHOP = auto()
    SOURCE = auto()
    ROUTE = auto()
    RULE = auto()
    INTERFACE = auto()


@dataclass(frozen=True, eq=False)
class Table:
    name: str
    layer: Layer
    scope: Pool | None  # the interfaces table is scoped by port, and the screens not at all
    address_bytes: int = 0  # nonzero if the rest of the key is a prefix

    def __repr__(self) -> str:
        return self.name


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

# Only for a target that can look a route up twice. The last is keyed by nexthop id, and its
# scope 0 holds the nexthops that lead to any interface at all.
RP_FILTERS = _table("rp_filters", Layer.RULE, Pool.INTERFACE)
REVERSE_PATHS = _table("reverse_paths", Layer.RULE, Pool.INTERFACE)
REVERSE_HOPS = _table("reverse_hops", Layer.NEXTHOP, Pool.INTERFACE, 2)


def describe(section: Section, key: Key) -> str:
    table, scope = section
    shown = prefixes.show(key) if isinstance(key, bytes) else str(key or "")
    return f"{table.name}[{scope}] {shown}".strip()
