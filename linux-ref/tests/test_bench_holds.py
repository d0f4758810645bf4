"""The meter sees both kinds of hold and no others, and the parts that use it run to their end."""

import asyncio
import gc
import hashlib
import os
import sys
import threading
import time
import traceback
from unittest import mock

import pytest

from bench import bare_writer, generated, holds, names, neighbours
from bench.hold_meter import CALLBACK, LOCK, HoldMeter, _place
from bench.plan import BenchPlan
from bench.results import OURS
from bench.workload import Workload
from rig import bmv2

LONG = 0.06

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="it needs root")


def spin():
    """Python code, which gives up the lock when it is asked to."""
    until = time.thread_time() + LONG
    while time.thread_time() < until:
        pass


def one_long_call():
    sum(range(20_000_000))


def long_call_without_the_lock():
    hashlib.pbkdf2_hmac("sha256", b"", b"", 400_000)


@needs_root
@pytest.mark.parametrize(
    ("work", "in_a_thread", "kinds"),
    [
        (spin, False, {CALLBACK}),
        (spin, True, set()),
        (one_long_call, True, {LOCK}),
        (long_call_without_the_lock, True, set()),
    ],
)
def test_the_meter_notes_what_holds_the_loop(work, in_a_thread, kinds):
    # Linux may charge a burst of someone else's interrupts to whichever thread is running.
    assert kinds in (long_holds(work, in_a_thread) for _ in range(4))


@needs_root
def test_the_meter_works_on_a_kernel_that_does_not_count_waits(monkeypatch, tmp_path):
    monkeypatch.setattr("bench.hold_meter._SCHEDSTAT", bytes(tmp_path / "absent"))
    assert {LOCK} in (long_holds(one_long_call, in_a_thread=True) for _ in range(4))


def test_no_collection_can_start_while_the_meter_walks_another_thread_s_frames(monkeypatch):
    """On Python 3.11, one that does can corrupt that thread's stack."""
    allowed = []

    def spy(function):
        return lambda *given: allowed.append(gc.isenabled()) or function(*given)

    monkeypatch.setattr(sys, "_current_frames", spy(sys._current_frames))
    monkeypatch.setattr(traceback, "walk_stack", spy(traceback.walk_stack))
    assert "test_bench_holds.py:" in _place(threading.get_ident())
    assert allowed == [False, False]
    assert gc.isenabled()


def long_holds(work, in_a_thread):
    noted = []
    meter = HoldMeter(noted.append)
    watcher = threading.Thread(target=meter.watch)

    async def play():
        await asyncio.to_thread(watcher.start)
        await asyncio.sleep(0.02)
        await asyncio.to_thread(work) if in_a_thread else work()
        await asyncio.sleep(0.02)
        meter.stopped = True
        await asyncio.to_thread(watcher.join)

    with mock.patch.object(asyncio.Handle, "_run", meter.timed(asyncio.Handle._run)):
        asyncio.run(play())
    return {each.kind for each in noted if each.seconds > 0.8 * LONG}


@needs_root
@pytest.mark.long
def test_every_kind_of_work_gets_a_row():
    workload = Workload(generated.table(20_000, 0))
    rows = list(holds.rows(workload, BenchPlan(runs=1, blocked=5000), ()))
    assert len({row.point for row in rows if row.key == names.HOLD and row.samples[OURS]}) == 22


@needs_root
@pytest.mark.long
def test_neighbours_are_reached_after_each_way_of_loading_them():
    rows = {row.key: row for row in neighbours.rows(BenchPlan(runs=1, neighbours=1000))}
    assert rows[names.NEIGHBOUR_RESTART].advantage(names.FIRST_LOAD)
    assert rows.keys() >= {names.NEIGHBOUR_MEMORY, names.NEIGHBOUR_IDLE, names.NEIGHBOUR_HOLD}


@needs_root
@pytest.mark.long
@pytest.mark.skipif(not bmv2.installed(), reason=f"{bmv2.PROGRAM} is not on PATH")
def test_the_switch_takes_all_that_the_bare_writer_sends():
    seconds, setting = bare_writer.measure(Workload(generated.table(3000, 0)))
    assert seconds > 0
    assert "requests in flight" in setting
