"""Checks that retired words and records are freed by a thread's grace period, and only after it."""

import mmap
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from fibmirror.kernel import prefix
from fibmirror.mininet.namespace import Namespace
from fibmirror.pipeline import actions as do
from fibmirror.pipeline import tables
from fibmirror.targets.xdp.native import ffi
from fibmirror.targets.xdp.program import XdpProgram
from fibmirror.targets.xdp.reclaiming import Reclaimer
from fibmirror.targets.xdp.records import Records
from rig.waiting import until
from system.xdp_device import BASE, ROUTES, V4, Bench

RECORDS, RECORD_BYTES = 64, ffi.sizeof("union record")


def routes(turn):
    networks = (prefix.make((n << 16 | 1 << 8).to_bytes(4, "big"), 24) for n in range(256, 456))
    return {ROUTES[V4]: dict.fromkeys(networks, do.UseNexthop(1 + turn % 2))}


def segments(turn):
    return {(tables.SEGMENT_LISTS, 1): {(): do.Segments(1, 2, 3, 4, 5, 7 + turn)}}


@pytest.mark.parametrize("changes", [routes, segments])
def test_lasting_churn_never_makes_the_writer_wait(monkeypatch, changes):
    waiters = []
    monkeypatch.setattr(XdpProgram, "grace", lambda _: waiters.append(threading.current_thread()))
    with Namespace() as namespace, namespace.entered(), closing(Bench(records=256)) as bench:
        bench.write(BASE)
        for turn in range(400):
            bench.write(changes(turn))
            if waiting := bench.device._reclaimer._waiting:
                waiting.result()
        bench.assert_holds(BASE | changes(turn))
    assert len(waiters) > 2
    assert threading.current_thread() not in waiters


@pytest.mark.parametrize("runs_short", [False, True])
def test_records_retired_during_a_grace_period_wait_for_the_next(runs_short):
    ends = threading.Semaphore(0)
    records = Records(mmap.mmap(-1, RECORDS * RECORD_BYTES), RECORDS, lambda: None)
    taken = [records.take_one(b"") for _ in range(1, RECORDS)]

    def retire(indexes):
        for each in indexes:
            records.retire(each)

    with ThreadPoolExecutor(1) as thread:
        reclaimer = Reclaimer([records], lambda: ends.acquire(timeout=120), thread)
        retire(taken[:10])
        reclaimer.step()
        if runs_short:
            assert sorted(records.take_one(b"") for _ in range(10)) == taken[:10]
        retire(taken[10:30])
        reclaimer.step()
        assert records.free_count == 0
        ends.release()
        reclaimer._waiting.result()
        reclaimer.step()
        freed = 0 if runs_short else 10
        assert records.free_count == freed
        ends.release()
        until(lambda: reclaimer.step() or records.free_count == freed + 20, "the rest to be freed")
