import itertools

import pytest
from finsy.proto import p4r

from fibmirror.kernel import prefix
from fibmirror.kernel.values import ANY_PORT, Family
from fibmirror.pipeline import tables
from fibmirror.pipeline.actions import Stop, UseNexthop
from fibmirror.pipeline.declaration import InterfaceKey, Pool, RuleKey
from fibmirror.pipeline.features import EVERY_FEATURE
from fibmirror.pipeline.reasons import Reason
from fibmirror.pipeline.tables import Shape
from fibmirror.targets.p4runtime.batches import batches
from fibmirror.targets.p4runtime.program import P4Program
from fibmirror.targets.p4runtime.wire import Schema
from fibmirror.targets.xdp.native import lib

V4, V6 = Family
SCHEMA = Schema(P4Program.load().p4info)
RULE = RuleKey(
    prefix.parse("::/0"), prefix.parse("2001:db8::/33"), (0x10, 0xFC), (0, 0), ANY_PORT, (0, 80), 3
)


@pytest.mark.parametrize(
    ("section", "key"),
    [
        ((tables.INTERFACES, 0), InterfaceKey(100, 0x800, 0x020000000001)),
        ((tables.SOURCE_SCREEN[V4], 0), prefix.parse("0.0.0.0/32")),
        ((tables.MAIN_ROUTES[V4], 1), prefix.parse("0.0.0.0/0")),
        ((tables.OTHER_ROUTES[V6], 4095), prefix.parse("::100/120")),
        ((tables.NEIGHBOURS[V6], 7), prefix.parse("fe80::1/128")),
        ((tables.RULES[V6], 2), RULE),
        ((tables.BUCKETS, 9), b"\x40\x00\x02"),
        ((tables.ADJACENCIES, 65535), ()),
        ((tables.LOCAL_SIDS, tables.sid_scope(8191, Shape.IPV6)), prefix.parse("fc00:1::/48")),
        ((tables.POLICIES, 5), tables.id_key(300)),
    ],
)
def test_a_key_reads_back_as_it_was_written(section, key):
    entry = p4r.TableEntry()
    SCHEMA.set_key(entry, section, key)
    assert SCHEMA.key_of(section[0], entry) == (section, key)


def test_a_default_route_leaves_its_prefix_out():
    entry = p4r.TableEntry()
    SCHEMA.set_key(entry, (tables.MAIN_ROUTES[V4], 1), prefix.parse("0.0.0.0/0"))
    assert [match.WhichOneof("field_match_type") for match in entry.match] == ["exact"]


def test_ids_are_as_wide_in_p4_and_in_xdp_as_the_translation_takes_them_to_be():
    scoped = [(table, described) for table, described in SCHEMA.tables.items() if table.scope]
    assert len(scoped) == len([t for t in tables.TABLES if t.scope and t.p4_size]) >= 18
    for table, described in scoped:
        assert 1 << described.match_fields[0].bitwidth >= table.scope.size, table
    sizes = {name[:-4]: getattr(lib, name) for name in dir(lib) if name.endswith("_IDS")}
    assert len(sizes) >= 6
    assert sizes == {name: Pool[name].size for name in sizes}
    assert sizes["NEXTHOP"] <= 1 << lib.ID_BITS
    assert lib.MAX_RULES_IN_SET == tables.MAX_RULES_IN_SET


def test_bmv2_has_every_feature():
    assert SCHEMA.features == EVERY_FEATURE


@pytest.mark.parametrize("table", [*tables.MAIN_ROUTES.values(), tables.BUCKETS])
@pytest.mark.parametrize("scope", [1, 4095])
def test_a_batch_made_from_templates_holds_each_prefix_with_its_own_action(table, scope):
    size, section = table.address_bytes, (table, scope)
    addresses = bytes(size), b"\xff" * size, bytes(range(size))
    keys = sorted({prefix.make(a, length) for a in addresses for length in range(8 * size + 1)})
    stops = Stop(Reason.BLACKHOLE), Stop(Reason.SYNCING), None
    wanted = dict(zip(keys, itertools.cycle(stops), strict=False))
    installed = {key: UseNexthop(1) for n, key in enumerate(keys) if n % 2 or not wanted[key]}

    (batch,) = batches(SCHEMA, {section: wanted}, {section: installed})
    updates = p4r.WriteRequest.FromString(batch).updates
    for update, (key, action) in zip(updates, wanted.items(), strict=True):
        entry = update.entity.table_entry
        assert SCHEMA.key_of(table, entry) == (section, key)
        if action:
            assert update.type == (update.MODIFY if key in installed else update.INSERT)
            assert SCHEMA.action_of(entry.action.action) == action
        else:
            assert (update.type, entry.HasField("action")) == (update.DELETE, False)
