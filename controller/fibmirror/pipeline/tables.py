"""Declares the pipeline's tables, under the names that they have in P4Info, XDP and `status`."""

from enum import Enum

from fibmirror.kernel import prefix as prefixes
from fibmirror.kernel.prefix import Prefix
from fibmirror.kernel.values import Family
from fibmirror.pipeline import firewall_tables
from fibmirror.pipeline.actions import (
    Accept,
    Action,
    Backup,
    Bind,
    Connected,
    Decapsulate,
    Encapsulate,
    Endpoint,
    Forward,
    Heard,
    Insert,
    Modulo,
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
    Watch,
)
from fibmirror.pipeline.declaration import (
    ID_KEY_BYTES,
    Dependent,
    Key,
    KeyField,
    Layer,
    LiveUpdate,
    Match,
    Pool,
    PuntBy,
    Reached,
    Section,
    Table,
    WhenFull,
    WriteStage,
    enum_bits,
)

ETHER_TYPES = {Family.IPV4: 0x0800, Family.IPV6: 0x86DD}
HASH_BYTES = 2
MAX_RULES_IN_SET = 256
MAX_MACS_ON_VLAN = 256  # of one port
MAX_PARSED_SEGMENTS = 8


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


def _exact(name: str, bits: int) -> KeyField:
    return KeyField(name, Match.EXACT, bits, None)


def _id(pool: Pool) -> KeyField:
    return KeyField(pool.name.lower(), Match.EXACT, pool.field_bits, pool)


def _lpm(name: str, size: int) -> KeyField:
    return KeyField(name, Match.LPM, 8 * size, None)


PORT_FIELD = _exact("port", 9)  # on XDP it is an ifindex, and wider
SHAPE_FIELD = _exact("shape", enum_bits(Shape))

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

# The source MACs from which a bridge's member takes a frame without learning anything.
STATIONS = Table(
    name="stations",
    family=None,
    scope_fields=(_id(Pool.BRIDGE_PORT),),
    key_fields=(_lpm("source", 6),),
    actions=(Heard,),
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

_NEXTHOP_USERS = Dependent((UseNexthop, Push, Endpoint, Backup), "nexthop", None)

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

# Only for a target that can hash as Linux does.
BUCKET_COUNTS = Table(
    name="bucket_counts",
    family=None,
    scope_fields=(_id(Pool.NEXTHOP),),
    key_fields=(),
    actions=(Modulo, Stop),
    selector=False,
    layer=Layer.NEXTHOP,
    stage=None,
    reached=Reached.BY_NEXTHOP,
    live_update=LiveUpdate.ANY,
    punt_by=PuntBy.STOP,
    miss_punts=False,
    when_full=WhenFull.OMIT_SECTIONS,
    dependents=(_NEXTHOP_USERS,),
    required=False,
    p4_size=None,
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


def _on_link(family: Family, scope: str | None) -> Table:
    """The sources that may be redirected. Only what leaves by its ingress interface is tested."""
    return Table(
        name=f"{family.name.lower()}_on_link",
        family=family,
        scope_fields=(_id(Pool.INTERFACE),) if scope else (),
        key_fields=(_lpm("source", family.size),),
        actions=(Stop,),
        selector=False,
        layer=Layer.SOURCE,
        stage=None,
        reached=Reached.ALWAYS,
        live_update=LiveUpdate.ANY,
        punt_by=PuntBy.STOP,
        miss_punts=False,
        when_full=WhenFull.COVER,
        dependents=(Dependent((Routed,), scope, family),),
        required=False,
        p4_size=16384,
        xdp_size=None,
    )


ON_LINK = {
    Family.IPV4: _on_link(Family.IPV4, "interface"),
    Family.IPV6: _on_link(Family.IPV6, None),
}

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


def _watches(pool: Pool) -> Table:
    """Stop(LINK_DOWN) says that the hop has failed, whatever its port's carrier."""
    return Table(
        name=f"{pool.name.lower()}_watches",
        family=None,
        scope_fields=(_id(pool),),
        key_fields=(),
        actions=(Watch, Stop),
        selector=False,
        layer=Layer.ADJACENCY,
        stage=None,
        reached=Reached.BY_ID,
        live_update=LiveUpdate.ANY,
        punt_by=PuntBy.STOP,
        miss_punts=True,  # or rather leaves the hop to the controller, which is as safe
        when_full=WhenFull.OMIT_SECTIONS,
        dependents=(),
        required=False,
        p4_size=None,
        xdp_size=None,
    )


# The next three are only for a target that passes over a failed hop by itself.
ADJACENCY_WATCHES = _watches(Pool.ADJACENCY)
TUNNEL_WATCHES = _watches(Pool.TUNNEL)
WATCHES = ADJACENCY_WATCHES, TUNNEL_WATCHES

BACKUPS = Table(
    name="backups",
    family=None,
    scope_fields=(_id(Pool.NEXTHOP),),
    key_fields=(),
    actions=(Backup,),
    selector=False,
    layer=Layer.POLICY,
    stage=None,
    reached=Reached.BY_NEXTHOP,
    live_update=LiveUpdate.ANY,
    punt_by=PuntBy.REMOVAL,
    miss_punts=True,
    when_full=WhenFull.OMIT_SECTIONS,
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

# Every table above, in order, and the firewall's. It is collected, so that none can be forgotten.
TABLES: list[Table] = [
    each
    for value in (*globals().values(), *vars(firewall_tables).values())
    for each in (value.values() if isinstance(value, dict) else (value,))
    if isinstance(each, Table)
]
BOTTOM_UP = sorted(TABLES, key=lambda table: table.layer)
ACTIONS = {kind.name(): kind for table in TABLES for kind in table.actions}


def sid_scope(view: int, shape: Shape) -> int:
    return LOCAL_SIDS.join_scope(view, shape.value)


def id_key(number: int) -> Prefix:
    """An id as the rest of a key: a view in POLICIES, and a nexthop in REVERSE_HOPS."""
    return prefixes.host((number & 0xFFFF).to_bytes(ID_KEY_BYTES, "big"))


def id_in(key: Key) -> int:
    """The reverse of `id_key`."""
    assert isinstance(key, bytes)
    return int.from_bytes(key[:-1], "big")


def describe(section: Section, key: Key) -> str:
    table, scope = section
    shown = prefixes.show(key) if isinstance(key, bytes) else str(key or "")
    return f"{table.name}[{scope}] {shown}".strip()
