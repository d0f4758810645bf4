"""Tests the P4Runtime driver against the double: limits, restarts and injected faults."""

import asyncio
import json
import logging
import random
from contextlib import closing

import pytest
from finsy.proto import p4r
from grpc import StatusCode

from double import files
from double.checks import StatusError
from double.server import Double
from double.store import GROUPS, MEMBERS
from fibmirror.compiler.tofino import TofinoBuild
from fibmirror.config.options import Options
from fibmirror.errors import TargetError
from fibmirror.kernel import prefix
from fibmirror.kernel.values import Family
from fibmirror.pipeline import tables
from fibmirror.pipeline.actions import Forward, Group, PortVia, Push, Stop, UseNexthop, Via
from fibmirror.pipeline.reasons import Reason
from fibmirror.targets.p4runtime import program
from fibmirror.targets.p4runtime.device import P4Device

P4INFO = program.BMV2 / program.P4INFO
ROUTES = tables.MAIN_ROUTES[Family.IPV4]
FULL = [("stop", {"reason": Reason.TABLE_FULL})]


def hops(**weights):
    return Group.of({Via(int(name[1:]), 1500): weight for name, weight in weights.items()})


def nexthop(number, group):
    return {(tables.NEXTHOPS, number): {(): group}}


def routes(numbers, through=1):
    keys = (bytes((10, n >> 8, n & 255, 0, 24)) for n in numbers)
    return {(ROUTES, 1): dict.fromkeys(keys, through and UseNexthop(through))}


class Controller:
    """Drives a device as the mirror does, and remembers what it wants."""

    def __init__(self, double, folder):
        self.double, self.folder = double, folder
        self.loop = asyncio.new_event_loop()
        self.call = self.loop.run_until_complete
        self.wanted, self.losses = {}, []
        self.device = self.another()
        self.connect()

    def another(self, **more):
        return P4Device(Options("tofino", (), self.double.address, pipeline=self.folder, **more))

    def connect(self):
        self.call(self.device.connect(self.losses.append))
        self.installed = self.call(self.device.read())

    def restart(self):
        self.call(self.device.close())
        self.device = self.another()
        self.connect()

    def close(self):
        self.call(self.device.close())
        self.loop.close()

    def want(self, changes):
        self.wanted = merged(self.wanted, changes)
        self.catch_up()

    def catch_up(self):
        changes = {}
        for section in {**self.wanted, **self.installed}:
            wanted, installed = self.wanted.get(section, {}), self.installed.get(section, {})
            keys = [key for key in {**wanted, **installed} if wanted.get(key) != installed.get(key)]
            if keys:
                changes[section] = {key: wanted.get(key) for key in keys}
        self.call(self.device.write(changes, self.installed))
        self.installed = merged(self.installed, changes)

    def tidy_until(self, condition):
        async def tidy():
            while not condition():
                self.device.housekeep()
                await asyncio.sleep(0.01)

        self.call(asyncio.wait_for(tidy(), 60))

    def assert_clean(self):
        """Only the member that a full selector's entries point at may be left over."""
        assert self.call(self.device.differences(self.wanted)) == []
        self.tidy_until(lambda: len(self.double.store.orphans()) <= 1)

    def on_switch(self, number):
        return self.double.store.calls("nexthops")[0, (("nexthop", (number,)),)]

    def adjacencies(self, number):
        return sorted(params["adjacency"] for _, params in self.on_switch(number))


def merged(entries, changes):
    result = {section: dict(installed) for section, installed in entries.items()}
    for section, changed in changes.items():
        both = result.get(section, {}) | changed
        result[section] = {key: action for key, action in both.items() if action}
    return {section: installed for section, installed in result.items() if installed}


@pytest.fixture
def double():
    with closing(Double({"1/0": 132})) as running:
        yield running


@pytest.fixture
def folder(tmp_path):
    return files.pipeline(tmp_path / "pipeline", P4INFO)


@pytest.fixture
def controller(double, folder):
    with closing(Controller(double, folder)) as running:
        yield running


def test_a_weight_is_that_many_members_and_a_failover_is_two_requests(controller, double):
    controller.want(nexthop(1, hops(a1=3, a2=1, a3=2)) | nexthop(2, hops(a1=2, a2=1)))
    assert controller.adjacencies(1) == [1, 1, 1, 2, 3, 3]
    assert controller.adjacencies(2) == [1, 1, 2]

    double.writes.clear()
    controller.want(nexthop(1, hops(a1=3, a3=2)) | nexthop(2, hops(a1=1)))
    sent = [[(u.type, u.entity.WhichOneof("entity")) for u in w.updates] for w in double.writes]
    assert sent == [
        [(p4r.Update.INSERT, "action_profile_group")],
        [(p4r.Update.MODIFY, "table_entry")] * 2,
    ]
    assert controller.adjacencies(1) == [1, 1, 1, 3, 3]
    controller.assert_clean()
    assert double.refusals == []


def test_a_server_that_refuses_a_watch_port_gets_the_groups_without(controller, double):
    for number in (1, 2):
        group = Group.of({Via(1, 1500): 1, PortVia(1 + number, 1500, 132): 2})
        controller.want(nexthop(number, group))
        assert controller.adjacencies(number) == [1, 1 + number, 1 + number]
    controller.assert_clean()
    assert len(double.refusals) == 1
    assert "refuses `watch_port`" in "".join(controller.device.health().warnings)


def test_a_restart_adopts_everything_and_collects_what_a_killed_controller_left(controller, double):
    policy = Group.of({Push(1, 1, 64): 2, Push(2, 1, 80): 1})
    controller.want(routes(range(2500)) | {(tables.POLICIES, 2): {tables.id_key(7): policy}})
    controller.want(nexthop(1, hops(a1=1, a2=2)))
    controller.want(nexthop(1, hops(a3=1, a4=2)))
    assert len(double.store.orphans()) == 2

    controller.restart()
    assert controller.installed == controller.wanted
    double.writes.clear()
    controller.want(nexthop(3, hops(a3=1, a4=2)))
    assert [len(request.updates) for request in double.writes] == [1]
    controller.assert_clean()
    assert (len(double.loads), double.refusals) == (1, [])


def test_the_use_of_many_adjacencies_costs_stratum_one_counter_sync(controller, double):
    forward = Forward(132, 1, 0, 2, 3)
    controller.want({(tables.ADJACENCIES, number): {(): forward} for number in range(1, 200)})
    table_id = double.store.table("adjacencies").preamble.id
    for number in (7, 150):
        double.store.packets[table_id, (0, (("adjacency", (number,)),))] += 1

    def used(among):
        return controller.call(controller.device.used_adjacencies(among))

    assert used(range(1, 100)) == {7}
    assert double.store.counter_syncs == 1
    assert used(range(1, 200)) == {150}


def test_another_pipeline_is_reloaded_and_never_read(controller, double, folder, caplog):
    controller.want(routes([1]))
    (folder / "pipe/tofino.bin").write_bytes(b"a newer build")
    with caplog.at_level(logging.INFO):
        controller.restart()
    assert controller.installed == {}
    assert [each.binary for each in double.loads] == [files.BINARY, b"a newer build"]
    assert "another pipeline; reloaded" in caplog.text


@pytest.mark.parametrize("hidden", [{MEMBERS: 6}, {GROUPS: 1}])
def test_a_nexthop_punts_while_the_chip_has_no_room_for_it(controller, double, hidden):
    double.limits.update(hidden)
    controller.want(nexthop(1, hops(a1=1, a2=3)))
    controller.want(nexthop(2, hops(a3=1, a4=3)))
    assert (controller.adjacencies(1), controller.on_switch(2)) == ([1, 2, 2, 2], FULL)
    assert "RESOURCE_EXHAUSTED" in controller.device.health().warnings[0]
    assert controller.call(controller.device.read()) == controller.wanted

    controller.want(nexthop(1, hops(a1=1)))
    assert controller.adjacencies(2) == [3, 4, 4, 4]
    assert controller.device.health().warnings == []
    controller.want(nexthop(2, hops(a5=1, a6=2)))
    assert controller.adjacencies(2) == [5, 6, 6]

    controller.want(nexthop(3, hops(a7=2, a8=3)))
    assert controller.on_switch(3) == FULL
    double.limits.clear()
    controller.tidy_until(lambda: controller.on_switch(3) != FULL)
    controller.assert_clean()


def test_the_selector_of_the_p4info_is_never_overfilled(double, folder):
    p4info = program.P4Program.load(folder, "sde").p4info
    for profile in p4info.action_profiles:
        profile.size = 5
    (folder / program.P4INFO).write_text(str(p4info))
    with closing(Controller(double, folder)) as controller:
        controller.want(nexthop(1, hops(a1=1, a2=2)) | nexthop(2, hops(a3=1, a4=1)))
        assert controller.on_switch(2) == FULL
        assert "4 of 5 members" in controller.device.health().warnings[0]
        big = {
            (tables.POLICIES, 2): {
                tables.id_key(7): Group.of({Push(1, 1, 64): 5, Push(2, 1, 64): 1})
            }
        }
        controller.want(big)
        assert double.store.calls("policies") == {}

        controller.restart()
        assert controller.installed[tables.NEXTHOPS, 2][()] == Group.of(
            {Stop(Reason.TABLE_FULL): 1}
        )
        controller.want(nexthop(1, None))
        assert controller.adjacencies(2) == [3, 4]
        controller.assert_clean()
    assert double.refusals == []


def test_queued_ipv6_routes_are_divided_by_length_too(double, tmp_path):
    p4info = TofinoBuild("tofino1", "internet").folder / program.P4INFO
    keys = (prefix.parse(f"2001:db8::/{length}") for length in (48, 64, 96))
    wanted = {(tables.MAIN_ROUTES[Family.IPV6], 1): dict.fromkeys(keys, UseNexthop(1))}
    with closing(Controller(double, files.pipeline(tmp_path / "internet", p4info))) as controller:
        controller.call(controller.device.queue(wanted, {}))
        controller.call(controller.device.write({}, wanted))
        assert controller.call(controller.device.read()) == wanted
    assert [len(double.store.calls(f"ipv6_{x}")) for x in ("routes", "long_routes")] == [2, 1]


def test_a_table_that_fills_early_has_a_twentieth_less_capacity_from_then_on(controller, double):
    double.limits[ROUTES.name] = 30
    with pytest.raises(TargetError, match="RESOURCE_EXHAUSTED"):
        controller.want(routes(range(50)))
    controller.connect()
    assert controller.device.capacity(ROUTES) == 29
    assert "full at 30 entries" in controller.device.health().warnings[0]


@pytest.mark.long
def test_failed_updates_and_lost_replies_end_in_agreement_on_one_stream(controller, double):
    chance = random.Random(6)

    def sometimes(rate, code):
        def fail(_):
            if chance.random() < rate:
                raise StatusError(code, "injected")

        return fail

    failures, bids = 0, double.elections.bids
    for _ in range(60):
        double.before_update = sometimes(0.03, StatusCode.INTERNAL)
        double.before_reply = sometimes(0.1, StatusCode.DEADLINE_EXCEEDED)
        weights = {f"a{n}": chance.randint(1, 3) for n in chance.sample(range(1, 6), 2)}
        changes = nexthop(chance.randint(1, 4), chance.choice([hops(**weights), hops(a9=1), None]))
        try:
            controller.want(
                changes | routes(chance.sample(range(30), 8), chance.choice([None, 1, 2]))
            )
        except TargetError:
            failures += 1
            double.before_update = double.before_reply = lambda _: None
            controller.connect()
            controller.catch_up()
        assert controller.call(controller.device.differences(controller.wanted)) == []
    double.before_update = double.before_reply = lambda _: None
    controller.tidy_until(lambda: not controller.device.health().warnings)
    controller.assert_clean()
    assert failures > 10
    assert set(double.refusals) == {"injected"}
    assert (double.elections.bids, len(double.loads)) == (bids, 1)


def test_what_someone_else_changed_is_read_and_can_be_put_right(controller, double):
    controller.want(nexthop(1, hops(a1=1, a2=1)) | routes([1, 2]))
    store = double.store
    member = store.members[store.table("nexthops").implementation_id][2]
    member.action.params[0].value = b"\x09"
    rules = store.table("ipv4_rules")
    update = p4r.Update(type=p4r.Update.INSERT)
    entry = update.entity.table_entry
    entry.table_id, entry.priority = rules.preamble.id, 5
    entry.match.add(field_id=1).exact.value = b"\x01"
    comb = entry.match.add(field_id=2).ternary
    comb.value = comb.mask = b"\x55"
    (search,) = (a for a in store.p4info.actions if a.preamble.id == rules.action_refs[0].id)
    entry.action.action.action_id = search.preamble.id
    for param in search.params:
        entry.action.action.params.add(
            param_id=param.id, value=b"\x7f" if param.name == "fallback" else b"\0"
        )
    store.write(update)

    found = controller.call(controller.device.differences(controller.wanted))
    assert {each.section[0].name: each.found for each in found} == {
        "nexthops": "1 x via(adjacency=2, mtu=1500) + 1 x via(adjacency=9, mtu=1500)",
        "ipv4_rules": "search(main_table=0, other_table=0, order=0, fallback=127)",
    }
    controller.installed = controller.call(controller.device.read())
    controller.catch_up()
    assert controller.adjacencies(1) == [1, 2]
    controller.assert_clean()


def test_reads_that_race_with_writes_leave_the_selector_true(controller, double):
    async def churn():
        for turn in range(1, 30):
            changes = nexthop(turn % 3 + 1, hops(**{f"a{turn}": 1, f"a{turn + 1}": 2}))
            await controller.device.write(changes, controller.wanted)
            controller.wanted = merged(controller.wanted, changes)
            controller.device.housekeep()

    async def race():
        writing = asyncio.create_task(churn())
        while not writing.done():
            await controller.device.read()
        await writing

    controller.call(race())
    controller.assert_clean()
    assert (double.refusals, controller.losses) == ([], [])


def test_mastership_is_won_back_from_a_client_that_has_left(controller, double):
    controller.want(routes([1]))
    double.elections.join(1 << 70)
    with pytest.raises(TargetError, match="not the primary"):
        controller.want(routes([2]))
    controller.tidy_until(lambda: controller.losses)
    assert "higher election id" in controller.losses[0]

    double.elections.leave(1 << 70)
    controller.connect()
    assert list(controller.installed[ROUTES, 1]) == [prefix.parse("10.0.1.0/24")]
    controller.catch_up()
    controller.assert_clean()


def test_a_second_controller_is_refused_but_a_lingering_stream_is_waited_for(controller, double):
    with pytest.raises(TargetError, match="another fibmirror controls the switch"):
        controller.call(controller.another().check_reachable())
    with pytest.raises(TargetError, match="has no device 7; correct --device-id"):
        controller.call(controller.another(device_id=7).check_reachable())
    controller.want(routes([1]))
    assert controller.losses == []

    old = double.elections.primary
    controller.call(controller.device.close())
    controller.tidy_until(lambda: double.elections.primary is None)
    double.elections.join(old)
    controller.loop.call_later(0.3, double.elections.leave, old)
    controller.call(controller.device.check_reachable())


def test_a_users_tables_are_filled_from_the_file_and_otherwise_left_alone(double, folder):
    with (folder / program.P4INFO).open("a") as file:
        file.write('actions { preamble { id: 9 name: "my.deny" } }')
        for number, name in ((1, "acl"), (2, "notes")):
            file.write(f'tables {{ preamble {{ id: {number} name: "my.{name}" }} size: 2 ')
            file.write('match_fields { id: 1 name: "port" bitwidth: 16 match_type: EXACT } ')
            file.write("action_refs { id: 9 } }")

    def start_with(*entries):
        path = folder / "entries"
        path.write_text(
            json.dumps({"table_entries": [e | {"action_name": "deny"} for e in entries]})
        )
        device = P4Device(Options("tofino", (), double.address, pipeline=folder, entries=path))

        async def run():
            await device.connect(print)
            found = await device.differences({})
            await device.close()
            return found

        assert asyncio.run(run()) == []
        calls = double.store.calls
        return [sorted(key[0][1][0] for _, key in calls(name)) for name in ("acl", "notes")]

    def port(table, number):
        return {"table": table, "match": {"port": number}}

    default = {"table": "acl", "default_action": True}
    assert start_with(port("acl", 22), port("acl", 23), port("notes", 1), default) == [
        [22, 23],
        [1],
    ]
    assert double.store.defaults[1] == ("deny", {})
    assert start_with(port("acl", 23), port("acl", 25)) == [[23, 25], [1]]
    assert 1 not in double.store.defaults
    assert double.refusals == []


def test_queued_routes_are_in_before_the_next_write_changes_them(controller):
    first, second = routes(range(2500)), routes([2499], through=2)
    controller.call(controller.device.queue(first, {}))
    controller.call(controller.device.queue(second, first))
    assert controller.call(controller.device.differences(merged(first, second))) == []


def test_a_queued_round_that_is_refused_almost_whole_still_names_the_cause(controller, double):
    double.limits[ROUTES.name] = 30
    controller.call(controller.device.queue(routes(range(2500)), {}))
    with pytest.raises(TargetError, match="RESOURCE_EXHAUSTED"):
        controller.call(controller.device.write({}, {}))
    assert len(double.store.calls(ROUTES.name)) == 30


def test_the_next_write_raises_what_a_queued_one_would_have(controller, double):
    def refuse(_):
        raise StatusError(StatusCode.INTERNAL, "injected")

    double.before_update = refuse
    controller.call(controller.device.queue(routes([1]), {}))
    with pytest.raises(TargetError, match="injected"):
        controller.call(controller.device.write({}, {}))
