from fibmirror.kernel.values import Family, Nexthop, RouteType, Rule
from fibmirror.pipeline import tables

V4 = Family.IPV4


def fates_during(model, action, destination):
    """Every fate that the destination has between two writes, in order."""
    seen = []
    model.device.after_write = lambda: seen.append(model.fate(destination))
    action()
    seen.append(model.fate(destination))
    return [fate for i, fate in enumerate(seen) if i == 0 or fate != seen[i - 1]]


def test_a_replaced_route_goes_straight_from_its_old_hop_to_its_new_one(model):
    old = model.add("198.18.0.0/16", 1)
    model.step()
    model.state.routes.remove(*old)
    model.state.set_nexthop(1, Nexthop(model.hop(2)))
    model.add("198.18.0.0/16", nexthop=1)
    assert fates_during(model, model.step, "198.18.0.1") == [{1: 1}, {2: 1}]


def test_nothing_is_forwarded_until_the_first_table_is_whole(model):
    model.add("0.0.0.0/0", 1)
    model.add("198.18.0.0/16", type=RouteType.BLACKHOLE)
    fates = fates_during(model, lambda: [model.step(limit=1) for _ in range(2)], "198.18.0.1")
    assert fates == [{"not_routed": 1}, {"blackhole": 1}]


def test_new_rules_wait_for_the_routes_that_came_with_them(model):
    model.add("0.0.0.0/0", 1)
    model.step()
    model.add("0.0.0.0/0", 2, table=7)
    model.add("198.18.0.0/16", 3, table=7)
    model.set_rules(V4, Rule(5, table=7))
    fates = fates_during(model, lambda: [model.step(limit=1) for _ in range(2)], "198.18.0.1")
    assert fates == [{1: 1}, {"syncing": 1}, {3: 1}]


def test_a_route_that_does_not_fit_never_falls_to_a_shorter_one(model):
    model.device.capacities[tables.MAIN_ROUTES[V4]] = 2
    model.add("0.0.0.0/0", 1)
    spare = model.add("198.19.0.0/16", 3)
    model.step()
    model.add("198.18.0.0/16", 2)
    assert fates_during(model, model.step, "198.18.0.1") == [{1: 1}, {"table_full": 1}]
    assert "main.ipv4_routes holds 2 entries, and 3 are needed" in model.sync.overflow

    model.state.routes.remove(*spare)
    assert fates_during(model, model.step, "198.18.0.1") == [{"table_full": 1}, {2: 1}]
    assert not model.sync.overflow


def test_a_change_that_undoes_itself_writes_nothing(model):
    model.add("0.0.0.0/0", 1)
    model.step()
    model.state.routes.remove(*model.add("198.18.0.0/16", 2))
    assert model.step() == 0


def test_running_out_of_ids_punts_until_the_rest_would_fit(model):
    model.add("0.0.0.0/0", 1)
    model.step()
    added = [model.add("198.18.0.0/16", 2, table=1000 + n) for n in range(4200)]
    model.set_rules(V4, Rule(5, table=5199))
    model.step()
    assert model.fate("198.18.0.1") == {"table_full": 1}
    assert model.sync.overflow == "all 4095 table ids are in use"

    for route in added[:4000]:
        model.state.routes.remove(*route)
    fates = fates_during(model, lambda: [model.step() for _ in range(2)], "198.18.0.1")
    assert fates == [{"table_full": 1}, {2: 1}]
    assert model.sync.installed == {s: e for s, e in model.fib.entries().items() if e}


def test_adopting_a_device_writes_only_the_difference(model):
    model.add("0.0.0.0/0", 1)
    gone = model.add("198.18.0.0/16", 1)
    model.step()
    held = {section: dict(entries) for section, entries in model.sync.installed.items()}
    model.state.routes.remove(*gone)
    model.add("198.19.0.0/16", 1)
    model.fib.update()
    model.sync.adopt(held, model.fib.entries())
    assert model.step() == 2
    assert model.sync.installed == {s: e for s, e in model.fib.entries().items() if e}
