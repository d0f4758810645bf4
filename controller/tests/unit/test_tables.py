"""Checks that the tables' declarations are complete, consistent, and true of the P4Info."""

import subprocess
import sys
from dataclasses import MISSING, dataclass, fields, replace
from pathlib import Path
from typing import Annotated

import pytest
from finsy.proto import p4i
from google.protobuf import text_format

from fibmirror.kernel.values import Family
from fibmirror.pipeline import actions, tables
from fibmirror.pipeline.actions import Action, Push, Stop, Throw, UseNexthop, UseSubtree, Via
from fibmirror.pipeline.declaration import (
    Adopted,
    Dependent,
    KeyField,
    LiveUpdate,
    PuntBy,
    Table,
    WhenFull,
    action_fields,
)
from fibmirror.pipeline.long_routes import LONG_ROUTES, SHORT_ROUTES
from fibmirror.pipeline.reasons import Reason
from fibmirror.pipeline.tables import TABLES
from fibmirror.sync.capacity import needs
from fibmirror.sync.ordering.punts import punt, punts
from fibmirror.targets.p4runtime import program, tap
from fibmirror.targets.p4runtime.wire import Schema, last_word
from fibmirror.targets.xdp import encoding, packing

FIELDS = [field.name for field in fields(Table)]
ROUTES = tables.MAIN_ROUTES[Family.IPV6]
P4INFOS = sorted(program.BMV2.parent.rglob(program.P4INFO))
every_table = pytest.mark.parametrize("table", TABLES, ids=repr)


def schema_of(path):
    return Schema(text_format.Parse(path.read_text(), p4i.P4Info()))


@pytest.fixture(scope="module", params=P4INFOS, ids=lambda path: path.parent.name)
def schema(request):
    return schema_of(request.param)


def offered(schema, table):
    """The actions that an entry can have."""
    usable = (ref for ref in schema.tables[table].action_refs if ref.scope != ref.DEFAULT_ONLY)
    found = {last_word(schema.actions[ref.id]): schema.actions[ref.id] for ref in usable}
    found.pop("NoAction", None)
    return found


def test_no_field_of_a_declaration_has_a_default():
    assert {(each.default, each.default_factory) for each in fields(Table)} == {(MISSING, MISSING)}
    assert KeyField._field_defaults == Dependent._field_defaults == {}


def test_the_type_check_names_each_field_that_a_declaration_omits(tmp_path):
    lines = [
        "from fibmirror.pipeline.declaration import Table; "
        "from fibmirror.pipeline.tables import VRF_SCREEN as whole"
    ]
    for omitted in (None, *FIELDS):
        given = (f"{name}=whole.{name}" for name in FIELDS if name != omitted)
        lines.append(f"Table({', '.join(given)})")
    (tmp_path / "new.py").write_text("\n".join(lines))
    done = subprocess.run(
        [sys.executable, "-m", "mypy", "--no-error-summary", "--follow-imports=silent", "new.py"],
        cwd=tmp_path,
        env={"MYPYPATH": str(Path(tables.__file__).parents[2])},
        capture_output=True,
        text=True,
    )
    assert done.stdout.splitlines() == [
        f'new.py:{line}: error: Missing named argument "{name}" for "Table"  [call-arg]'
        for line, name in enumerate(FIELDS, 3)
    ]


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"dependents": ()}, "needs dependents"),
        ({"when_full": WhenFull.OMIT_ENTRIES}, "cannot omit single entries"),
        ({"punt_by": PuntBy.REMOVAL}, "cannot punt by removal"),
        ({"actions": (Throw,)}, "needs the action stop"),
        ({"when_full": WhenFull.SHADOW}, "needs the action shadow"),
        ({"key_fields": ()}, "has no prefixes to cover"),
    ],
)
def test_a_declaration_that_would_let_a_packet_go_astray_is_refused(change, complaint):
    with pytest.raises(ValueError, match=f"table main.ipv6_routes {complaint}"):
        replace(ROUTES, **change)


def test_an_action_field_that_is_neither_an_id_nor_of_a_stated_width_is_refused():
    @dataclass(frozen=True)
    class Mirror(Action):
        peer_interface: int

    with pytest.raises(TypeError, match=r"Mirror\.peer_interface has no width"):
        replace(ROUTES, actions=(Stop, Mirror))


def test_every_action_belongs_to_a_table():
    kinds = {x for x in vars(actions).values() if isinstance(x, type) and issubclass(x, Action)}
    assert kinds - set(tables.ACTIONS.values()) == {
        Action,
        actions.Endpoint,
        actions.Group,
        actions.OrderedGroup,
        actions.PortVia,
        actions.WatchedVia,
    }


@every_table
def test_what_stands_in_for_an_entry_punts(table):
    stand_in = punt(table, Reason.SYNCING)
    assert punts(table, stand_in) != (table.live_update is LiveUpdate.NONE)


@every_table
def test_a_table_is_fitted_after_all_that_it_depends_on(table):
    earlier = tables.BOTTOM_UP[: tables.BOTTOM_UP.index(table)]
    for kind in table.actions:
        pools = {field.name: field.pool for field in action_fields(kind)}
        for needed, dependent in needs.DEPENDENCIES[table, kind]:
            assert needed in earlier
            assert (dependent.field and pools[dependent.field]) is needed.scope


@every_table
def test_an_action_that_refers_to_entries_by_id_depends_on_them(table):
    for kind in table.actions:
        declared = {dependent.field for _, dependent in needs.DEPENDENCIES[table, kind]}
        for field in action_fields(kind):
            if field.pool and field.pool.adopted is Adopted.BY_CONTENTS:
                assert field.name in declared, kind


def test_bmv2_has_exactly_the_declared_tables_sizes_and_actions():
    bmv2 = schema_of(program.BMV2 / program.P4INFO)
    written = [each for each in bmv2.p4info.tables if not each.is_const_table]
    assert len(written) == len(bmv2.tables) + len(tap.TABLES)
    assert {
        table: (described.size, set(offered(bmv2, table)))
        for table, described in bmv2.tables.items()
    } == {
        table: (table.p4_size, {kind.name() for kind in table.actions})
        for table in TABLES
        if table.p4_size
    }


def test_every_p4info_has_the_declared_keys(schema):
    assert len(P4INFOS) == 8
    for table, described in schema.tables.items():
        halved = table is SHORT_ROUTES and LONG_ROUTES in schema.tables
        assert [(f.name, f.match_type, f.bitwidth) for f in described.match_fields] == [
            (
                f.name,
                p4i.MatchField.MatchType.Value(f.match.name),
                min(f.bits, 64 if halved else 128),
            )
            for f in (*table.scope_fields, *table.key_fields)
        ], table
        assert (table in schema.selectors) == table.selector


def test_every_p4info_has_only_declared_actions_with_parameters_wide_enough(schema):
    for table in schema.tables:
        declared = {kind.name(): action_fields(kind) for kind in table.actions}
        for name, action in offered(schema, table).items():
            bits = {field.name: field.bits for field in declared[name]}
            # A switch has fewer ports than Linux has ifindexes.
            bits["port"] = tables.PORT_FIELD.bits
            assert all(param.bitwidth >= bits[param.name] for param in action.params), name


@pytest.mark.parametrize("table", sorted(encoding.PLAIN, key=repr), ids=repr)
@pytest.mark.parametrize("extreme", [min, max])
def test_a_packed_action_reads_back_from_xdp_as_it_was_written(table, extreme):
    def number(field):
        return extreme((0, (1 << field.bits) - 1) if field.type in (int, bool) else field.type)

    for kind in table.actions:
        action = kind(*(field.type(number(field)) for field in action_fields(kind)))
        assert 0 < encoding.value(action) < 1 << 32
        assert encoding.action_of(table, encoding.value(action)) == action


@pytest.mark.parametrize(
    ("action", "value"),
    [
        (UseNexthop(0xABCD, is_short=True), 0x4001ABCD),
        (UseSubtree(7), 0x80000007),
        (Throw(), 1),
        (Via(2, 1500), 0x45DC0002),
        (Stop(Reason.BLACKHOLE), 0xC0000040),
        (Push(tunnel=3, nexthop=0x4002, overhead=0), 0x80020003),
    ],
)
def test_xdp_packs_fields_from_the_lowest_bit_up_under_a_tag(action, value):
    assert encoding.value(action) == value


def test_a_field_that_would_spill_into_the_tag_is_refused():
    with pytest.raises(ValueError, match=r"mtu .* over 14 bits"):
        encoding.value(Via(1, actions.MAX_MTU + 1))


def test_a_new_action_gets_a_free_tag_or_is_refused():
    @dataclass(frozen=True)
    class Mark(Action):
        mark: Annotated[int, 30]

    roomy = replace(ROUTES, actions=(Stop, UseNexthop, Mark))
    found = packing.packings([*TABLES, roomy])
    assert len({found[kind].tag for kind in roomy.actions}) == 3
    assert found[Mark].unpack(found[Mark].pack(Mark((1 << 30) - 1))) == [(1 << 30) - 1]
    with pytest.raises(ValueError, match="no tag left for mark"):
        packing.packings([*TABLES, replace(ROUTES, actions=(*ROUTES.actions, Mark))])
