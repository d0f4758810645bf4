"""A tunnel's shortcut must do what the entries that it stands for would do."""

import pytest

from fibmirror.pipeline import actions as do
from fibmirror.pipeline import tables
from fibmirror.pipeline.reasons import Reason
from fibmirror.targets.xdp.native import lib
from system.xdp_device import TUNNELLED, frame, only


def one_segment(sid, count=0):
    """Makes the tunnel one that has a shortcut."""
    return {
        (tables.POLICIES, 2): {tables.id_key(1): only(do.Push(1, 1, 40 + 24 * count))},
        (tables.TUNNELS, 1): {(): do.Encapsulate(5, sid, 63, do.Label.ZERO, count, 0)},
        (tables.SEGMENT_LISTS, 1): {(): do.Segments(sid, 0, 0, 0, 0, 0) if count else None},
    }


def outer_destination(bench):
    reason, left = bench.send(frame(TUNNELLED))
    return int.from_bytes(left[38:54], "big") if reason is Reason.FORWARDED else reason


@pytest.mark.parametrize("count", [0, 1])
@pytest.mark.parametrize("sid", [7 << 120, 7 << 120 | 9 << 64, 7 << 120 | 9 << 40, 2**128 - 1])
def test_a_shortcut_sends_what_the_entries_would_and_is_repaired(running_xdp, sid, count):
    running_xdp.write(one_segment(sid, count))
    shortcuts = running_xdp.device._program.control.shortcuts
    sent = running_xdp.send(frame(TUNNELLED))
    assert outer_destination(running_xdp) == sid
    word, shortcuts[2] = shortcuts[2], 0
    assert running_xdp.send(frame(TUNNELLED)) == sent
    shortcuts[2] = word ^ 1 << lib.SHORTCUT_WORD_SHIFT
    assert outer_destination(running_xdp) != sid
    running_xdp.read()
    assert shortcuts[2] == word


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (one_segment(8), 8),
        ({(tables.TUNNELS, 1): one_segment(8)[tables.TUNNELS, 1]}, 8),
        ({(tables.TUNNEL_WATCHES, 1): {(): do.Stop(Reason.LINK_DOWN)}}, Reason.LINK_DOWN),
        ({(tables.POLICIES, 2): {tables.id_key(1): None}}, Reason.ENCAPSULATION),
        ({(tables.NEXTHOPS, 2): {(): only(do.Stop(Reason.BLACKHOLE))}}, Reason.BLACKHOLE),
        ({(tables.NEXTHOPS, 1): {(): only(do.Via(1, 60))}}, Reason.TOO_BIG),
    ],
)
def test_a_shortcut_follows_each_entry_that_it_stands_for_across_a_restart(
    running_xdp, start_xdp, change, expected
):
    running_xdp.write(one_segment(7))
    running_xdp.close()
    successor = start_xdp()
    assert successor.device.adopted
    assert successor.device._program.control.shortcuts[2]
    assert outer_destination(successor) == 7
    successor.write(change)
    assert outer_destination(successor) == expected
