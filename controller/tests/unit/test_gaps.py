"""Tests the correction of the live state by dumps that may lack routes which are there."""

import sys
from functools import partial
from itertools import count

import pytest

from fibmirror.kernel import prefix
from fibmirror.kernel.state import KernelState
from fibmirror.kernel.table import RouteSelector
from fibmirror.kernel.values import MAIN_TABLE, Family, Route
from fibmirror.netlink.gaps import Gaps
from fibmirror.netlink.reader import Reader
from fibmirror.netlink.snapshot import DumpedState


def state(family, *numbers, metrics=(0,)):
    made = KernelState()
    for n in numbers:
        text = f"2001:db8:{n}::/48" if family is Family.IPV6 else f"198.18.{n}.0/24"
        for metric in metrics:
            made.routes.add((family, MAIN_TABLE), prefix.parse(text), Route(metric=metric))
    made.routes.consume_changes()
    return made


def correct(live, dumped, gaps, *, inconsistency="", shifted=()):
    snapshot = DumpedState(Reader(dumped), inconsistency)
    snapshot.reader.shifted = set(shifted)
    snapshot.compare(live.routes)
    return snapshot.correct(live, gaps)


@pytest.mark.parametrize(
    ("family", "cause"),
    [
        (Family.IPV6, {"shifted": [Family.IPV6]}),
        (Family.IPV4, {"shifted": [Family.IPV4]}),
        (Family.IPV6, {"inconsistency": "events were lost"}),
        (Family.IPV4, {"inconsistency": "events were lost"}),
    ],
)
def test_only_a_route_that_three_inconsistent_dumps_in_a_row_lack_is_deleted(family, cause):
    gaps, live = Gaps(), state(family, 1, 2, 3, 4)
    for dumped, stored in (((3,), (1, 2, 3, 4)), ((2, 5), (1, 2, 3, 4, 5)), ((1,), (1, 2, 3, 5))):
        correct(live, state(family, *dumped), gaps, **cause)
        assert live.routes.tables == state(family, *stored).routes.tables


@pytest.mark.parametrize(("stored", "dumped"), [((1, 2), (2,)), ((1,), (2,)), ((1, 2), (2, 3, 4))])
@pytest.mark.parametrize("family", Family)
def test_a_inconsistent_dump_does_not_take_one_of_the_routes_of_a_prefix(family, stored, dumped):
    live = state(family, 1, metrics=stored)
    assert correct(live, state(family, 1, metrics=dumped), Gaps(), inconsistency="raced") == (
        0,
        True,
    )
    assert live.routes.tables == state(family, 1, metrics=stored).routes.tables


def test_a_inconsistent_dump_replaces_a_route_at_once():
    family = Family.IPV4
    key, live, dumped = (family, MAIN_TABLE), state(family, 1), KernelState()
    (place,) = live.routes.tables[key]
    dumped.routes.add(key, place, Route(mtu=1400))
    assert correct(live, dumped, Gaps(), inconsistency="raced") == (1, False)
    assert live.routes.get(key, place) == (Route(mtu=1400),)


@pytest.mark.parametrize("family", Family)
def test_an_exact_dump_is_believed_at_once_and_only_the_difference_is_translated(family):
    live = state(family, 1, 2, 3)
    assert correct(live, state(family, 2, 3, 4), Gaps()) == (2, False)
    assert live.routes.tables == state(family, 2, 3, 4).routes.tables
    assert len(live.routes.changed[family, MAIN_TABLE]) == 2


@pytest.mark.parametrize("cause", ["", "events were lost"])
@pytest.mark.parametrize("family", Family)
def test_a_table_with_many_new_routes_is_exchanged_to_the_same_end(family, cause):
    key, ends = (family, MAIN_TABLE), []
    for many in (100, 3):
        live = state(family, 1, 2, 3, metrics=(1, 2))
        dumped = state(family, 2, *range(4, 9), metrics=(1,))
        (third,) = state(family, 3, metrics=(1, 2, 3)).routes.tables[key].items()
        dumped.routes.assign(key, *third)
        dumped.routes.consume_changes()
        before, theirs = dict(live.routes.tables[key]), dumped.routes.tables[key]
        snapshot = DumpedState(Reader(dumped), cause)
        snapshot.compare(live.routes)
        _, kept = snapshot.correct(live, Gaps(), many)
        snapshot.discard()
        after = live.routes.tables[key]
        assert (after is theirs) == (many == 3)
        assert (kept, len(after)) == ((True, 8) if cause else (False, 7))
        differing = {p for p in {*before, *after} if before.get(p) is not after.get(p)}
        assert differing <= set(live.routes.changed[key])
        assert len(live.routes.changed[key]) <= 8
        ends.append(after)
    assert ends[0] == ends[1]


def test_an_exchange_keeps_a_route_beside_which_a_late_event_put_the_dumps():
    family = Family.IPV6
    key, live = (family, MAIN_TABLE), state(family, 1, metrics=(1,))
    snapshot = DumpedState(Reader(state(family, 1, 2, 3, metrics=(2,))), "events were lost")
    snapshot.compare(live.routes)
    (place,) = live.routes.tables[key]
    live.routes.add(key, place, Route(metric=2))
    snapshot.correct(live, Gaps(), many=1)
    assert [route.metric for route in live.routes.get(key, place)] == [1, 2]


def test_an_exchange_has_just_the_additions_translated_and_what_it_undoes():
    family = Family.IPV4
    key, live = (family, MAIN_TABLE), state(family, *range(50))
    snapshot = DumpedState(Reader(state(family, *range(53))))
    with live.routes.recording(snapshot.translated):
        snapshot.compare(live.routes)
        live.routes.put(key, prefix.parse("198.18.7.0/24"), ())
        live.routes.consume_changes()
    snapshot.correct(live, Gaps(), many=1)
    assert sorted(each[2] for each in live.routes.changed[key]) == [7, 50, 51, 52]


def interrupted(job, interruption, position):
    """Interrupts a job at one call or return, as another thread could. False if it has too few."""
    positions = count()

    def profile(*_):
        if next(positions) == position:
            interruption()

    sys.setprofile(profile)
    try:
        job()
    finally:
        sys.setprofile(None)
    return next(positions) > position


def test_a_route_may_come_at_any_moment_of_the_comparison():
    key = Family.IPV4, MAIN_TABLE
    for position in count():
        live, snapshot = state(key[0], 1, 2), DumpedState(Reader(state(key[0], 2)))
        add = partial(live.routes.add, key, prefix.parse("198.18.3.0/24"), Route())
        if not interrupted(partial(snapshot.compare, live.routes), add, position):
            break
        assert prefix.parse("198.18.1.0/24") in snapshot.differing[key]


def test_the_comparison_may_run_at_any_moment_of_a_flush():
    key = Family.IPV4, MAIN_TABLE
    for position in count():
        live, snapshot = state(key[0], 1), DumpedState(Reader(KernelState()))
        for n in range(8):
            live.routes.add(key, prefix.parse(f"198.19.{n}.0/24"), Route(nexthop=5))
        flush = partial(live.routes.rewrite, key[0], lambda _: None, RouteSelector(nexthops={5}))
        if not interrupted(flush, partial(snapshot.compare, live.routes), position):
            break
        assert prefix.parse("198.18.1.0/24") in snapshot.differing[key]
