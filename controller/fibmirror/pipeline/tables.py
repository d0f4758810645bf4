"""Declares the pipeline's tables, under the names that they have in P4Info, XDP and `status`.

Most tables are many small ones side by side, told apart by their first key field: the *scope*. A
table's entries for one scope are a *section*.

A declaration is complete, and no field of it has a default. The write order, the capacity planner,
adoption, both targets' encodings and the generated P4 and C constants are derived from it.
"""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from enum import Enum, IntEnum, auto
from functools import cached_property
from typing import Any, NamedTuple, get_args

from fibmirror.kernel import prefix as prefixes
from fibmirror.kernel.prefix import Prefix
from fibmirror.kernel.values import Family
from fibmirror.pipeline.actions import (
    Accept,
    Action,
    Bind,
    Connected,
    Decapsulate,
    Encapsulate,
    Endpoint,
    Forward,
    Insert,
    NextSegment,
    Push,
    ReversePath,
    Routed,
    RpFilter,
    Search,
    Segments,
    Shadow,
    ShiftSid,
    Stop,
    Throw,
    UseAdjacency,
    UseNexthop,
    UseSubtree,
    Via,
)

ETHER_TYPES = {Family.IPV4: 0x0800, Family.IPV6: 0x86DD}
HASH_BYTES = 2
MAX_RULES_IN_SET = 256
MAX_PARSED_SEGMENTS = 8
_ID_KEY_BYTES = 2


class Adopted(Enum):
    """How a restart finds the id under which the device already has the same thing."""

    BY_IDENTITY = auto()  # the id stands for a kernel object, whatever its entries are
    BY_CONTENTS = auto()  # the id is no more than its entries


class Pool(Enum):
    """The kinds of id by which entries refer to each other. 0 is never given out.

    Each gives its bits, how it is adopted, and the names of the action fields that hold it. Pools
    are adopted in this order, so one that is adopted by contents follows those that refer to it.
    """

    TABLE = 12, Adopted.BY_IDENTITY, ("main_table", "other_table", "vrf")
    VIEW = 13, Adopted.BY_IDENTITY, ("view",)
    INTERFACE = 13, Adopted.BY_IDENTITY, ("interface",)
    SID = 13, Adopted.BY_IDENTITY, ("sid",)
    RULE_SET = 13, Adopted.BY_CONTENTS, ("rule_set",)
    SUBTREE = 13, Adopted.BY_CONTENTS, ("subtree",)
    NEXTHOP = 16, Adopted.BY_CONTENTS, ("nexthop",)
    TUNNEL = 16, Adopted.BY_CONTENTS, ("tunnel",)
    ADJACENCY = 16, Adopted.BY_CONTENTS, ("adjacency",)

    def __init__(self, bits: int, adopted: Adopted, action_fields: tuple[str, ...]) -> None:
        self.size = 1 << bits
        self.adopted = adopted
        self.action_fields = action_fields
        # A view is also an `id_key`, which has whole bytes.
        self.field_bits = 8 * _ID_KEY_BYTES if self.name == "VIEW" else bits


REFERENCES = {name: pool for pool in Pool for name in pool.action_fields}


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


def enum_bits(kind: type[Enum]) -> int:
    return max(int(member.value).bit_length() for member in kind.__members__.values())


class ActionField(NamedTuple):
    name: str
    type: type[int]
    bits: int
    pool: Pool | None  # if it holds an id, where 0 is none


_FIELDS: dict[type[Action], tuple[ActionField, ...]] = {}


def action_fields(kind: type[Action]) -> tuple[ActionField, ...]:
    """Raises TypeError for a number that is neither an id nor of a stated width."""
    if kind in _FIELDS:
        return _FIELDS[kind]
    found = []
    for field in fields(kind):
        hint: Any = field.type
        pool = REFERENCES.get(field.name)
        if pool:
            bits = pool.field_bits
        elif get_args(hint):
            hint, bits = get_args(hint)
        elif hint is bool or issubclass(hint, Enum):
            bits = 1 if hint is bool else enum_bits(hint)
        else:
            raise TypeError(
                f"{kind.__name__}.{field.name} has no width; make it Annotated[int, BITS], "
                "or name it in its Pool if it holds an id"
            )
        found.append(ActionField(field.name, hint, bits, pool))
    return _FIELDS.setdefault(kind, tuple(found))


class Match(Enum):
    EXACT = auto()
    LPM = auto()
    TERNARY = auto()
    RANGE = auto()


class KeyField(NamedTuple):
    name: str
    match: Match
    bits: int
    pool: Pool | None  # if it holds an id


def _exact(name: str, bits: int) -> KeyField:
    return KeyField(name, Match.EXACT, bits, None)


def _id(pool: Pool) -> KeyField:
    return KeyField(pool.name.lower(), Match.EXACT, pool.field_bits, pool)


def _lpm(name: str, size: int) -> KeyField:
    return KeyField(name, Match.LPM, 8 * size, None)


PORT_FIELD = _exact("port", 9)  # on XDP it is an ifindex, and wider
SHAPE_FIELD = _exact("shape", enum_bits(Shape))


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


class WriteStage(IntEnum):
    """Tables of which a packet uses one entry at most.

    In each update one stage goes straight from old to new, and other changed entries punt
    meanwhile. The stages that carry the most traffic come first, and are preferred for that.
    """

    HOPS = auto()
    ADJACENCIES = auto()
    POLICIES = auto()
    MAIN_ROUTES = auto()
    OTHER_ROUTES = auto()
    MAIN_SOURCES = auto()
    OTHER_SOURCES = auto()
    INTERFACES = auto()
    LOCAL_SIDS = auto()
    RULES = auto()


class Reached(Enum):
    """When packets can reach a section. One that they cannot reach is written without a punt."""

    ALWAYS = auto()
    BY_ID = auto()  # only through an id, which is in use while the section has entries
    BY_NEXTHOP = auto()  # only through an id, which is in use while WriteStage.HOPS has it


class LiveUpdate(Enum):
    """What may change in a section that packets reach. Any other change closes the interfaces."""

    ANY = auto()
    ACTIONS = auto()  # no key may be added
    NONE = auto()
    ADD_FIRST = auto()  # entries only permit, so new ones are written first and old ones go last


class PuntBy(Enum):
    """What takes an entry's place when its packets must go to Linux."""

    STOP = auto()
    EMPTY_SEARCH = auto()  # a Search of no table, which falls back to the reason
    REMOVAL = auto()


class WhenFull(Enum):
    """What is left out of a table that cannot hold all its entries."""

    OMIT_ENTRIES = auto()  # the latest ones
    OMIT_SECTIONS = auto()  # the latest ones, each of them whole
    ALL_OR_NONE = auto()  # as OMIT_SECTIONS, and a section punts whole if one of its entries must
    COVER = auto()  # one prefix with a Stop replaces many
    SHADOW = auto()  # one prefix with a Shadow replaces many


class Dependent(NamedTuple):
    """Actions whose entries must punt while a section is left out."""

    actions: tuple[type[Action], ...]  # with their subclasses
    field: str | None  # the one that holds the section's scope, if the table has scopes
    only: Family | WriteStage | None  # only if they route this family, or are in this stage


@dataclass(frozen=True, eq=False, kw_only=True)
class Table:
    name: str
    family: Family | None  # of the packets that it sees, if they are of only one
    scope_fields: tuple[KeyField, ...]
    key_fields: tuple[KeyField, ...]
    actions: tuple[type[Action], ...]
    selector: bool  # whether each entry is a Group of those actions
    layer: Layer
    stage: WriteStage | None  # with None, a changed entry always punts first
    reached: Reached
    live_update: LiveUpdate
    punt_by: PuntBy
    miss_punts: bool  # if not, a packet may go on to a shorter prefix or another table
    when_full: WhenFull
    dependents: tuple[Dependent, ...]
    required: bool  # whether a P4 pipeline that lacks it is refused
    p4_size: int | None  # unless a profile gives another; None if the shipped P4 lacks the table
    xdp_size: int | None  # keeps it from taking all the records; None for no limit of its own

    def __post_init__(self) -> None:
        for kind in self.actions:
            action_fields(kind)
        if problem := self._contradiction():
            raise ValueError(f"table {self.name} {problem}")

    def _contradiction(self) -> str | None:
        cover = self.when_full in (WhenFull.COVER, WhenFull.SHADOW)
        wanted: dict[type[Action], bool] = {
            Stop: self.punt_by is PuntBy.STOP or self.when_full is WhenFull.COVER,
            Search: self.punt_by is PuntBy.EMPTY_SEARCH,
            Shadow: self.when_full is WhenFull.SHADOW,
        }
        for kind, needed in wanted.items():
            if needed and kind not in self.actions:
                return f"needs the action {kind.name()}"
        if cover and [each.match for each in self.key_fields] != [Match.LPM]:
            return "has no prefixes to cover"
        if self.miss_punts:
            return None
        if self.when_full is WhenFull.OMIT_ENTRIES:
            return "cannot omit single entries, since a miss does not punt"
        if self.punt_by is PuntBy.REMOVAL and self.live_update is not LiveUpdate.NONE:
            return "cannot punt by removal, since a miss does not punt"
        if not self.dependents and self.when_full is not WhenFull.SHADOW:
            return "needs dependents, since a miss does not punt"
        return None

    @cached_property
    def scope(self) -> Pool | None:
        """The kind of id in its scope. The interfaces are scoped by port, which is none."""
        return self.scope_fields[0].pool if self.scope_fields else None

    @cached_property
    def address_bytes(self) -> int:
        """Nonzero if the key is a prefix, as every key of one field is."""
        return self.key_fields[0].bits // 8 if len(self.key_fields) == 1 else 0

    @cached_property
    def key_pool(self) -> Pool | None:
        """The kind of id in its key, if that is an `id_key`."""
        return self.key_fields[0].pool if self.address_bytes else None

    def split_scope(self, scope: int) -> tuple[int, ...]:
        """The values of the scope's fields. A second field counts in multiples of the pool."""
        if self.scope and len(self.scope_fields) > 1:
            return divmod(scope, self.scope.size)[::-1]
        return (scope,) if self.scope_fields else ()

    def join_scope(self, first: int = 0, second: int = 0) -> int:
        return first + second * (self.scope.size if self.scope else 0)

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
Place = tuple[Section, Key]
Entries = dict[Section, dict[Key, Action]]
EntriesView = Mapping[Section, Mapping[Key, Action]]
Changes = dict[Section, dict[Key, Action | None]]

INTERFACES = Table(
    name="interfaces",
    family=None,
    scope_fields=(PORT_FIELD,),
    key_fields=(_exact("vlan", 12), _exact("ether_type", 16), _exact("mac", 48)),
    actions=(Routed, Stop),
    selector=False,
    layer=Layer.INTERFACE,
    stage=WriteStage.INTERFACES,
    reached=Reached.ALWAYS,
    live_update=LiveUpdate.ANY,
    punt_by=PuntBy.STOP,
    miss_punts=True,
    when_full=WhenFull.OMIT_ENTRIES,
    dependents=(),
    required=True,
    p4_size=16384,
    xdp_size=32768,
)


def _screen(family: Family, address: str, p4_size: int) -> Table:
    return Table(
        name=f"{family.name.lower()}_{address}_screen",
        family=family,
        scope_fields=(),
        key_fields=(_lpm(address, family.size),),
        actions=(Stop,),
        selector=False,
        layer=Layer.SOURCE,
        stage=None,
        reached=Reached.ALWAYS,
        live_update=LiveUpdate.ANY,
        punt_by=PuntBy.STOP,
        miss_punts=False,
        when_full=WhenFull.COVER,
        dependents=(Dependent((Routed, Decapsulate), None, family),),
        required=False,
        p4_size=p4_size,
        xdp_size=None,
    )


DESTINATION_SCREEN = {family: _screen(family, "destination", 16384) for family in Family}
SOURCE_SCREEN = {
    Family.IPV4: _screen(Family.IPV4, "source", 16384),
    Family.IPV6: _screen(Family.IPV6, "source", 16),
}

VRF_SCREEN = Table(
    name="ipv4_vrf_screen",
    family=Family.IPV4,
    scope_fields=(_id(Pool.TABLE),),
    key_fields=(_lpm("source", Family.IPV4.size),),
    actions=(Stop,),
    selector=False,
    layer=Layer.SOURCE,
    stage=None,
    reached=Reached.ALWAYS,
    live_update=LiveUpdate.ANY,
    punt_by=PuntBy.STOP,
    miss_punts=False,
    when_full=WhenFull.COVER,
    dependents=(Dependent((Routed, Decapsulate), "vrf", Family.IPV4),),
    required=False,
    p4_size=16384,
    xdp_size=None,
)


def _rules(family: Family) -> Table:
    return Table(
        name=f"{family.name.lower()}_rules",
        family=family,
        scope_fields=(_id(Pool.RULE_SET),),
        key_fields=(
            KeyField("source", Match.TERNARY, 8 * family.size, None),
            KeyField("destination", Match.TERNARY, 8 * family.size, None),
            KeyField("tos", Match.TERNARY, 8, None),
            KeyField("protocol", Match.TERNARY, 8, None),
            KeyField("source_ports", Match.RANGE, 16, None),
            KeyField("destination_ports", Match.RANGE, 16, None),
        ),
        actions=(Search,),
        selector=False,
        layer=Layer.RULE,
        stage=WriteStage.RULES,
        reached=Reached.BY_ID,
        live_update=LiveUpdate.ACTIONS,
        punt_by=PuntBy.EMPTY_SEARCH,
        miss_punts=False,
        when_full=WhenFull.OMIT_SECTIONS,
        dependents=(Dependent((Routed, Endpoint, ReversePath), "rule_set", family),),
        required=False,
        p4_size=8192,
        xdp_size=8192,
    )


RULES = {family: _rules(family) for family in Family}


def _routes(side: str, family: Family, stage: WriteStage, p4_size: int) -> Table:
    subtrees = (UseSubtree,) if family is Family.IPV6 else ()
    return Table(
        name=f"{side}.{family.name.lower()}_routes",
        family=family,
        scope_fields=(_id(Pool.TABLE),),
        key_fields=(_lpm("destination", family.size),),
        actions=(UseNexthop, Stop, Throw, *subtrees),
        selector=False,
        layer=Layer.ROUTE,
        stage=stage,
        reached=Reached.ALWAYS,
        live_update=LiveUpdate.ANY,
        punt_by=PuntBy.STOP,
        miss_punts=False,
        when_full=WhenFull.COVER,
        dependents=(Dependent((Search,), f"{side}_table", family),),
        required=stage is WriteStage.MAIN_ROUTES and family is Family.IPV4,
        p4_size=p4_size,
        xdp_size=None,
    )


MAIN_ROUTES = {
    Family.IPV4: _routes("main", Family.IPV4, WriteStage.MAIN_ROUTES, 1_500_000),
    Family.IPV6: _routes("main", Family.IPV6, WriteStage.MAIN_ROUTES, 500_000),
}
OTHER_ROUTES = {f: _routes("other", f, WriteStage.OTHER_ROUTES, 262144) for f in Family}


def _sources(side: str, stage: WriteStage, routes: WriteStage) -> Table:
    return Table(
        name=f"{side}.ipv6_sources",
        family=Family.IPV6,
        scope_fields=(_id(Pool.SUBTREE),),
        key_fields=(_lpm("source", Family.IPV6.size),),
        actions=(UseNexthop, Stop, Throw),
        selector=False,
        layer=Layer.SOURCE,
        stage=stage,
        reached=Reached.BY_ID,
        live_update=LiveUpdate.ANY,
        punt_by=PuntBy.STOP,
        miss_punts=False,
        when_full=WhenFull.COVER,
        dependents=(Dependent((UseSubtree,), "subtree", routes),),
        required=False,
        p4_size=32768,
        xdp_size=None,
    )


MAIN_SOURCES = _sources("main", WriteStage.MAIN_SOURCES, WriteStage.MAIN_ROUTES)
OTHER_SOURCES = _sources("other", WriteStage.OTHER_SOURCES, WriteStage.OTHER_ROUTES)

_NEXTHOP_USERS = Dependent((UseNexthop, Push, Endpoint), "nexthop", None)

NEXTHOPS = Table(
    name="nexthops",
    family=None,
    scope_fields=(_id(Pool.NEXTHOP),),
    key_fields=(),
    actions=(Via, Connected, Stop),
    selector=True,
    layer=Layer.NEXTHOP,
    stage=WriteStage.HOPS,
    reached=Reached.BY_NEXTHOP,
    live_update=LiveUpdate.ANY,
    punt_by=PuntBy.STOP,
    miss_punts=False,
    when_full=WhenFull.OMIT_SECTIONS,
    dependents=(_NEXTHOP_USERS,),
    required=True,
    p4_size=65535,
    xdp_size=None,
)

# Linux would spread one bucket's packets over all the hops, so the buckets punt all together.
BUCKETS = Table(
    name="buckets",
    family=None,
    scope_fields=(_id(Pool.NEXTHOP),),
    key_fields=(_lpm("hash", HASH_BYTES),),
    actions=(Via, Connected, Stop),
    selector=False,
    layer=Layer.NEXTHOP,
    stage=WriteStage.HOPS,
    reached=Reached.BY_NEXTHOP,
    live_update=LiveUpdate.ANY,
    punt_by=PuntBy.STOP,
    miss_punts=False,
    when_full=WhenFull.ALL_OR_NONE,
    dependents=(_NEXTHOP_USERS,),
    required=False,
    p4_size=65536,
    xdp_size=None,
)


def _neighbours(family: Family) -> Table:
    return Table(
        name=f"{family.name.lower()}_neighbours",
        family=family,
        scope_fields=(_id(Pool.INTERFACE),),
        key_fields=(_exact("address", 8 * family.size),),
        actions=(UseAdjacency,),
        selector=False,
        layer=Layer.NEXTHOP,
        stage=None,
        reached=Reached.ALWAYS,
        live_update=LiveUpdate.ANY,
        punt_by=PuntBy.REMOVAL,
        miss_punts=True,
        when_full=WhenFull.OMIT_ENTRIES,
        dependents=(),
        required=False,
        p4_size=32768,
        xdp_size=None,
    )


NEIGHBOURS = {family: _neighbours(family) for family in Family}

ADJACENCIES = Table(
    name="adjacencies",
    family=None,
    scope_fields=(_id(Pool.ADJACENCY),),
    key_fields=(),
    actions=(Forward, Stop),
    selector=False,
    layer=Layer.ADJACENCY,
    stage=WriteStage.ADJACENCIES,
    reached=Reached.BY_ID,
    live_update=LiveUpdate.ANY,
    punt_by=PuntBy.STOP,
    miss_punts=True,
    when_full=WhenFull.OMIT_SECTIONS,
    dependents=(Dependent((Via, UseAdjacency), "adjacency", None),),
    required=True,
    p4_size=65535,
    xdp_size=65535,
)

# Searched before the rules, by the destination that the packet came with. A SID's own route punts,
# so a miss is safe, and a Shadow spares the other traffic between SIDs.
LOCAL_SIDS = Table(
    name="local_sids",
    family=Family.IPV6,
    scope_fields=(_id(Pool.VIEW), SHAPE_FIELD),
    key_fields=(_lpm("destination", Family.IPV6.size),),
    actions=(Shadow, Stop, NextSegment, Decapsulate, Bind, ShiftSid),
    selector=False,
    layer=Layer.SID,
    stage=WriteStage.LOCAL_SIDS,
    reached=Reached.ALWAYS,
    live_update=LiveUpdate.ANY,
    punt_by=PuntBy.STOP,
    miss_punts=False,
    when_full=WhenFull.SHADOW,
    dependents=(),
    required=False,
    p4_size=65536,
    xdp_size=None,
)

# A miss leads on to the same id's entry in NEXTHOPS, which punts.
POLICIES = Table(
    name="policies",
    family=None,
    scope_fields=(_id(Pool.NEXTHOP),),
    key_fields=(_id(Pool.VIEW),),
    actions=(Push, Stop),
    selector=True,
    layer=Layer.POLICY,
    stage=WriteStage.POLICIES,
    reached=Reached.BY_NEXTHOP,
    live_update=LiveUpdate.ANY,
    punt_by=PuntBy.STOP,
    miss_punts=True,
    when_full=WhenFull.OMIT_ENTRIES,
    dependents=(),
    required=False,
    p4_size=131072,
    xdp_size=None,
)


def _tunnel_part(name: str, *actions: type[Action]) -> Table:
    """Tofino reads these in egress, where it is too late to punt."""
    return Table(
        name=name,
        family=None,
        scope_fields=(_id(Pool.TUNNEL),),
        key_fields=(),
        actions=actions,
        selector=False,
        layer=Layer.ADJACENCY,
        stage=None,
        reached=Reached.BY_ID,
        live_update=LiveUpdate.NONE,
        punt_by=PuntBy.REMOVAL,
        miss_punts=False,
        when_full=WhenFull.OMIT_SECTIONS,
        dependents=(Dependent((Push, Bind), "tunnel", None),),
        required=False,
        p4_size=65535,
        xdp_size=None,
    )


TUNNELS = _tunnel_part("tunnels", Encapsulate, Insert)
SEGMENT_LISTS = _tunnel_part("segment_lists", Segments)  # none for a tunnel with no SRH

# The next three are only for a target that can look a route up twice.
RP_FILTERS = Table(
    name="rp_filters",
    family=Family.IPV4,
    scope_fields=(_id(Pool.INTERFACE),),
    key_fields=(),
    actions=(RpFilter, Stop),
    selector=False,
    layer=Layer.RULE,
    stage=None,
    reached=Reached.ALWAYS,
    live_update=LiveUpdate.ANY,
    punt_by=PuntBy.STOP,
    miss_punts=False,
    when_full=WhenFull.OMIT_SECTIONS,
    dependents=(Dependent((Routed,), "interface", Family.IPV4),),
    required=False,
    p4_size=None,
    xdp_size=None,
)

REVERSE_PATHS = Table(
    name="reverse_paths",
    family=Family.IPV4,
    scope_fields=(_id(Pool.INTERFACE),),
    key_fields=(),
    actions=(ReversePath,),
    selector=False,
    layer=Layer.RULE,
    stage=None,
    reached=Reached.ALWAYS,
    live_update=LiveUpdate.ANY,
    punt_by=PuntBy.REMOVAL,
    miss_punts=True,
    when_full=WhenFull.OMIT_SECTIONS,
    dependents=(),
    required=False,
    p4_size=None,
    xdp_size=None,
)

# Scope 0 has the nexthops that lead to any interface at all.
REVERSE_HOPS = Table(
    name="reverse_hops",
    family=Family.IPV4,
    scope_fields=(_id(Pool.INTERFACE),),
    key_fields=(_id(Pool.NEXTHOP),),
    actions=(Accept,),
    selector=False,
    layer=Layer.NEXTHOP,
    stage=None,
    reached=Reached.ALWAYS,
    live_update=LiveUpdate.ADD_FIRST,
    punt_by=PuntBy.REMOVAL,
    miss_punts=True,
    when_full=WhenFull.OMIT_ENTRIES,
    dependents=(),
    required=False,
    p4_size=None,
    xdp_size=None,
)


def _nexthop_objects(family: Family) -> Table:
    """Only a pipeline with a user's steering hook has it. A miss leaves the packet to its route."""
    return Table(
        name=f"{family.name.lower()}_nexthop_objects",
        family=family,
        scope_fields=(),
        key_fields=(_exact("id", 32),),
        actions=(UseNexthop,),
        selector=False,
        layer=Layer.SOURCE,
        stage=None,
        reached=Reached.ALWAYS,
        live_update=LiveUpdate.ANY,
        punt_by=PuntBy.REMOVAL,
        miss_punts=True,
        when_full=WhenFull.OMIT_ENTRIES,
        dependents=(),
        required=False,
        p4_size=None,
        xdp_size=0,
    )


NEXTHOP_OBJECTS = {family: _nexthop_objects(family) for family in Family}

# Every table above, in order. It is collected, so that none can be forgotten.
TABLES: list[Table] = [
    each
    for value in list(globals().values())
    for each in (value.values() if isinstance(value, dict) else (value,))
    if isinstance(each, Table)
]
BOTTOM_UP = sorted(TABLES, key=lambda table: table.layer)
ACTIONS = {kind.name(): kind for table in TABLES for kind in table.actions}


def sid_scope(view: int, shape: Shape) -> int:
    return LOCAL_SIDS.join_scope(view, shape.value)


def id_key(number: int) -> Prefix:
    """An id as the rest of a key: a view in POLICIES, and a nexthop in REVERSE_HOPS."""
    return prefixes.host((number & 0xFFFF).to_bytes(_ID_KEY_BYTES, "big"))


def id_in(key: Key) -> int:
    """The reverse of `id_key`."""
    assert isinstance(key, bytes)
    return int.from_bytes(key[:-1], "big")


def describe(section: Section, key: Key) -> str:
    table, scope = section
    shown = prefixes.show(key) if isinstance(key, bytes) else str(key or "")
    return f"{table.name}[{scope}] {shown}".strip()
