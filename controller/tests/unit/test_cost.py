"""Work grows in proportion to what is added. Calls are counted, so load does not matter."""

import sys

import pytest

from fibmirror.kernel import prefix
from fibmirror.kernel.values import (
    LOCAL_TABLE,
    MAIN_TABLE,
    PROTOCOL_KERNEL,
    Address,
    Family,
    Hop,
    LinkSettings,
    Route,
    RouteType,
)
from fibmirror.mirror import forwarding
from fibmirror.report.routes import RouteFilter, _indexed

V4, V6 = Family
MAIN = V4, MAIN_TABLE


def calls_made(work):
    count = 0

    def profile(*_):
        nonlocal count
        count += 1

    sys.setprofile(profile)
    try:
        work()
    finally:
        sys.setprofile(None)
    return count


def addresses(model, count, after_each):
    def parts(n):
        local = bytes([198, 18, n >> 8, n & 255])
        route = Route(RouteType.LOCAL, (Hop(1),), protocol=PROTOCOL_KERNEL, preferred_source=local)
        return Address(local, 32), ((V4, LOCAL_TABLE), prefix.host(local), route)

    for address, route in map(parts, range(count)):
        model.state.add_address(1, address)
        model.state.routes.add(*route)
        after_each()
    for address, route in map(parts, range(count)):
        model.state.remove_address(1, address)
        model.state.routes.remove(*route)
        after_each()


def metrics(family):
    def change(model, count, after_each):
        place = (family, MAIN_TABLE), prefix.everything(family.size)
        routes = [Route(hops=(model.hop(2, family),), metric=n * 37 % 1009) for n in range(count)]
        for step in (model.state.routes.add, model.state.routes.remove):
            for route in routes:
                step(*place, route)
                after_each()

    return change


@pytest.mark.parametrize("translated", [False, True])
@pytest.mark.parametrize(
    "change", [addresses, metrics(V4), metrics(V6)], ids=["addresses", "metrics4", "metrics6"]
)
def test_ten_times_as_many_take_about_ten_times_the_work(model, change, translated):
    model.add("198.19.0.0/16", 1)
    model.step()
    after_each = model.fib.update if translated else lambda: None
    small, large = (calls_made(lambda n=n: change(model, n, after_each)) for n in (40, 400))
    assert large < 13 * small


@pytest.mark.parametrize(
    "step",
    [
        lambda state: forwarding.stalled(state, V4),
        lambda state: _indexed(state, state.routes.table(MAIN), RouteFilter(protocol="bgp"), None),
        lambda state: _indexed(state, state.routes.table(MAIN), RouteFilter(dev="e1"), None),
    ],
    ids=["forwarding warning", "page by protocol", "page by link"],
)
def test_one_step_of_the_loop_does_not_visit_every_distinct_route(model, step):
    for link in model.state.links:
        model.state.set_link_settings(link, V4, LinkSettings(forwarding=False))
    costs = []
    for numbers in (range(2500), range(2500, 5000)):
        for n in numbers:
            model.add(f"198.18.{n >> 8}.{n & 255}/32", 1, metric=n)
        costs.append(calls_made(lambda: step(model.state)))
    assert costs[1] < 1.2 * costs[0]
