"""Declares the firewall's tables. A packet meets them after its adjacency is known."""

from fibmirror.kernel.firewall import RANGE_FIELDS, SET_BITS, ZONE_BITS, AddressSide, FirewallKey
from fibmirror.kernel.values import Family
from fibmirror.pipeline.actions import (
    Endpoint,
    InSets,
    Intercept,
    InZone,
    Leads,
    Permit,
    Push,
    Routed,
    Stop,
    Track,
    UseNexthop,
)
from fibmirror.pipeline.declaration import (
    ID_KEY_BYTES,
    Dependent,
    KeyField,
    Layer,
    LiveUpdate,
    Match,
    Pool,
    PuntBy,
    Reached,
    Table,
    WhenFull,
    WriteStage,
)
from fibmirror.pipeline.reasons import Reason

MAX_ROWS = 32768
_FIREWALL = KeyField("firewall", Match.EXACT, Pool.FIREWALL.field_bits, Pool.FIREWALL)
_BITS = {
    **dict.fromkeys(("in_zone", "out_zone"), ZONE_BITS),
    **dict.fromkeys(("source_sets", "destination_sets"), SET_BITS),
    **dict.fromkeys(("protocol", "tos", "ttl", "tcp_flags"), 8),
    **dict.fromkeys(RANGE_FIELDS, 16),
    **{"fragment": 4, "opaque": 1, "tunnel": 1, "state": 2, "reverse": 2},
}


def _firewall(family: Family) -> Table:
    return Table(
        name=f"{family.name.lower()}_firewall",
        family=family,
        scope_fields=(_FIREWALL,),
        key_fields=tuple(
            KeyField(
                name,
                Match.RANGE if name in RANGE_FIELDS else Match.TERNARY,
                _BITS.get(name, 8 * family.size),
                None,
            )
            for name in FirewallKey._fields[:-1]
        ),
        actions=(Permit, Intercept, Stop),
        selector=False,
        layer=Layer.RULE,
        stage=None,
        reached=Reached.BY_ID,
        live_update=LiveUpdate.ACTIONS,
        punt_by=PuntBy.STOP,
        miss_punts=False,
        when_full=WhenFull.OMIT_SECTIONS,
        dependents=(Dependent((Routed,), "firewall", family),),
        required=False,
        p4_size=MAX_ROWS // 2,
        xdp_size=MAX_ROWS,
    )


# A new ruleset gets a new id, and takes effect when the interfaces are given that.
FIREWALL = {family: _firewall(family) for family in Family}

# A packet with one of these has no way out. Prerouting still sees it, and may translate or drop it.
UNROUTED = Reason.NO_ROUTE, Reason.UNREACHABLE, Reason.PROHIBIT, Reason.UNRESOLVED, Reason.BLACKHOLE

# The zone of the interface that a packet leaves by, with the interface 0 for none.
ZONES = Table(
    name="firewall_zones",
    family=None,
    scope_fields=(_FIREWALL,),
    key_fields=(KeyField("interface", Match.EXACT, 8 * ID_KEY_BYTES, Pool.INTERFACE),),
    actions=(InZone,),
    selector=False,
    layer=Layer.RULE,
    stage=None,
    reached=Reached.BY_ID,
    live_update=LiveUpdate.ANY,
    punt_by=PuntBy.REMOVAL,
    miss_punts=True,
    when_full=WhenFull.OMIT_ENTRIES,
    dependents=(),
    required=False,
    p4_size=32768,
    xdp_size=None,
)


def _sets(family: Family, side: AddressSide) -> Table:
    return Table(
        name=f"{family.name.lower()}_{side.name.lower()}_sets",
        family=family,
        scope_fields=(),
        key_fields=(KeyField(side.name.lower(), Match.LPM, 8 * family.size, None),),
        actions=(InSets, Stop),
        selector=False,
        layer=Layer.SOURCE,
        stage=WriteStage[f"{side.name}_SETS"],
        reached=Reached.ALWAYS,
        live_update=LiveUpdate.ANY,
        punt_by=PuntBy.STOP,
        miss_punts=False,
        when_full=WhenFull.COVER,
        dependents=(Dependent((Routed,), None, family),),
        required=False,
        p4_size=262144 if family is Family.IPV4 else 65536,
        xdp_size=None,
    )


# They belong to no one ruleset, so a change to a rule does not write a large set again.
SETS = {(family, side): _sets(family, side) for family in Family for side in AddressSide}


def _source_routes(family: Family) -> Table:
    return Table(
        name=f"{family.name.lower()}_source_routes",
        family=family,
        scope_fields=(),
        key_fields=(KeyField("source", Match.LPM, 8 * family.size, None),),
        actions=(UseNexthop, Stop),
        selector=False,
        layer=Layer.SOURCE,
        stage=None,
        reached=Reached.ALWAYS,
        live_update=LiveUpdate.ANY,
        punt_by=PuntBy.STOP,
        miss_punts=False,
        when_full=WhenFull.COVER,
        dependents=(Dependent((Routed,), None, family),),
        required=False,
        p4_size=262144,
        xdp_size=0,
    )


# P4 applies a table only once, so while a rule has `fib saddr`, these hold a copy of main.
SOURCE_ROUTES = {family: _source_routes(family) for family in Family}

# Whether a nexthop leads out of the interface that a packet came in on. The /0 is for any other.
SOURCE_HOPS = Table(
    name="source_hops",
    family=None,
    scope_fields=(KeyField("nexthop", Match.EXACT, Pool.NEXTHOP.field_bits, Pool.NEXTHOP),),
    key_fields=(KeyField("interface", Match.LPM, 8 * ID_KEY_BYTES, Pool.INTERFACE),),
    actions=(Leads, Stop),
    selector=False,
    layer=Layer.NEXTHOP,
    stage=None,
    reached=Reached.BY_NEXTHOP,
    live_update=LiveUpdate.ANY,
    punt_by=PuntBy.STOP,
    miss_punts=False,
    when_full=WhenFull.OMIT_SECTIONS,
    dependents=(Dependent((UseNexthop, Push, Endpoint), "nexthop", None),),
    required=False,
    p4_size=131072,
    xdp_size=None,
)

# Only for a target that can ask the kernel's conntrack.
CONNTRACK = Table(
    name="conntrack",
    family=None,
    scope_fields=(),
    key_fields=(KeyField("protocol", Match.EXACT, 8 * ID_KEY_BYTES, None),),
    actions=(Track,),
    selector=False,
    layer=Layer.RULE,
    stage=None,
    reached=Reached.ALWAYS,
    live_update=LiveUpdate.ANY,
    punt_by=PuntBy.REMOVAL,
    miss_punts=True,
    when_full=WhenFull.OMIT_ENTRIES,
    dependents=(),
    required=False,
    p4_size=None,
    xdp_size=None,
)
