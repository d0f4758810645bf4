"""What the guard closes, and when."""

from fibmirror.guard.pending import EVERYTHING, ChangeKind, Coverage, KernelChange, Pending

RULE = KernelChange(ChangeKind.OBJECTS, "a rule")
ORDINARY = KernelChange(ChangeKind.ROUTES, "a route", restrictive=False)


def pending(*changes):
    made = Pending(30)
    made.coverage = Coverage({7: [1, 2], 8: [2]}, [254])
    for change in changes:
        made.note(change, 100, 100)
    return made


def test_a_restrictive_change_closes_within_50_ms_and_any_other_after_stale_after():
    assert pending(RULE).closed(100.01) == {}
    assert pending(RULE).closed(100.03) == {EVERYTHING: "a rule"}
    assert pending(ORDINARY).closed(129.9) == {}
    assert pending(ORDINARY).closed(130) == {EVERYTHING: "a route"}


def test_a_change_closes_only_what_depends_on_it():
    def reach(**subject):
        return set(pending(RULE._replace(**subject)).closed(101))

    assert (reach(link=7), reach(link=8), reach(link=9)) == ({1, 2}, {2}, set())
    assert (reach(table=254), reach(table=100)) == ({EVERYTHING}, set())


def test_a_change_is_judged_by_what_the_device_comes_to_depend_on_later():
    held = pending(RULE._replace(link=9))
    held.coverage = Coverage({9: [3]}, [])
    assert set(held.closed(101)) == {3}
    held.coverage = None
    assert set(held.closed(101)) == {EVERYTHING}


def test_only_a_report_of_the_same_stage_and_a_later_time_opens():
    held = pending(RULE)
    held.applied(ChangeKind.ROUTES, 101)
    held.applied(ChangeKind.OBJECTS, 99.9)
    assert held.closed(101)
    held.applied(ChangeKind.OBJECTS, 100)
    assert (held.closed(200), held.stages) == ({}, set())


def test_changes_that_keep_coming_close_nothing_while_the_controller_keeps_up():
    held = pending(ORDINARY)
    for now in range(110, 200, 10):
        held.note(ORDINARY, now, now)
        held.applied(ChangeKind.ROUTES, now - 5)
        assert held.closed(now) == {}
    assert held.next_due(190) == 215
    assert held.closed(215)
