"""Runs `fibmirror`, and notes each time that its event loop is held up.

    python -m bench.hold_meter FILE run --target xdp ...

A *hold* is one callback of the mirror's loop, or one stretch in which another thread keeps the
interpreter's lock. Both are in that thread's CPU time, which other processes do not add to.
Time that a callback spends asleep in the kernel is noted apart, since it is by the clock.
"""

import asyncio
import ctypes
import gc
import json
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

CALLBACK, LOCK, ASLEEP = "callback", "lock", "asleep"
LEAST_NOTED = 0.003
_SAMPLE_SECONDS = 0.002
_FRAMES = 5
_LEAST_USER_SHARE = 0.1
_ALL_TIME, _USER_TIME = 6, 5  # the low bits of the ids of a thread's clocks
_SCHEDSTAT = b"/proc/thread-self/schedstat"
_libc = ctypes.PyDLL(None)


class Hold(NamedTuple):
    ended: float  # on the monotonic clock
    kind: str
    seconds: float
    where: str


def read(path: Path) -> list[Hold]:
    return [Hold(*json.loads(line)) for line in path.read_text().split("\n")[:-1]]


class HoldMeter:
    """Make it on the thread that runs the loop."""

    def __init__(self, note: Callable[[Hold], None]) -> None:
        self._note = note
        self._loop_thread = threading.get_ident()
        self._stat = Path(f"/proc/self/task/{threading.get_native_id()}/stat")
        self._began: float | None = None  # the loop's CPU time when the present callback did
        self._asleep = self._slowest = 0.0
        self._where = ""
        self.stopped = False

    def timed(self, run: Callable[[asyncio.Handle], None]) -> Callable[[asyncio.Handle], None]:
        """Wraps the function that runs a callback."""

        def run_timed(handle: asyncio.Handle) -> None:
            if threading.get_ident() != self._loop_thread:
                return run(handle)
            self._asleep, self._slowest, self._where = 0, 0, ""
            self._began = began = time.thread_time()
            run(handle)
            self._began = None
            self._report(CALLBACK, time.thread_time() - began, self._where)
            self._report(ASLEEP, self._asleep, self._where)

        return run_timed

    def _report(self, kind: str, seconds: float, where: str) -> None:
        if seconds > LEAST_NOTED:
            self._note(Hold(time.monotonic(), kind, seconds, where))

    def watch(self) -> None:
        """For a thread. What another thread used between two of its turns, it used with the lock.

        That holds only while this one has a core, so it asks for real-time priority. A long system
        call can keep it from one even so, and that wait is taken off.
        """
        with suppress(PermissionError):
            os.sched_setscheduler(0, os.SCHED_FIFO, os.sched_param(1))
        before: dict[threading.Thread, tuple[float, float]] = {}
        last, last_queued = time.monotonic(), _queued_for_a_core()
        while not self.stopped:
            time.sleep(_SAMPLE_SECONDS)
            now = _cpu_times()
            waited, last = time.monotonic() - last, time.monotonic()
            queued = _queued_for_a_core()
            away, last_queued = queued - last_queued, queued
            for thread, (total, in_user) in now.items():
                old_total, old_in_user = before.get(thread, (total, in_user))
                used = total - old_total
                # A long system call runs without the lock, which another thread may be sitting on.
                is_own_work = in_user - old_in_user > used * _LEAST_USER_SHARE
                if thread.ident == self._loop_thread:
                    self._sample_callback(total, used, waited)
                elif is_own_work and used - away > LEAST_NOTED + _SAMPLE_SECONDS:
                    self._report(LOCK, used - away, _place(thread.ident or 0))
            before = now

    def _sample_callback(self, total: float, used: float, waited: float) -> None:
        """Finds where a long callback spends its time, and whether it sleeps."""
        if (began := self._began) is None:
            return
        if used < waited / 10 and self._stat.read_text().rpartition(") ")[2][0] == "D":
            self._asleep += min(waited, 2 * _SAMPLE_SECONDS)
            self._where = _place(self._loop_thread)
        elif total - began > LEAST_NOTED and used > self._slowest:
            self._slowest, self._where = used, _place(self._loop_thread)


def _queued_for_a_core() -> float:
    """The seconds that this thread has waited so far. The call keeps the interpreter's lock.

    A kernel without CONFIG_SCHED_INFO does not say, and then the wait counts as part of a hold.
    """
    text = ctypes.create_string_buffer(64)
    if (fd := _libc.open(_SCHEDSTAT, os.O_RDONLY)) < 0:
        return 0
    _libc.read(fd, text, len(text) - 1)
    _libc.close(fd)
    return int(text.value.split()[1]) / 1e9


def _cpu_times() -> dict[threading.Thread, tuple[float, float]]:
    found = {}
    for thread in threading.enumerate():
        # The clock's id is made from the thread's, since pthread_getcpuclockid may crash on one
        # that has just ended.
        with suppress(OSError):
            if thread.native_id and thread is not threading.current_thread():
                clock = ~thread.native_id << 3
                found[thread] = (
                    time.clock_gettime(clock | _ALL_TIME),
                    time.clock_gettime(clock | _USER_TIME),
                )
    return found


def _place(thread: int) -> str:
    # Python 3.11 may collect while it makes an object for a frame. The controller's callback then
    # lets the frame's thread run on, and the object is written over whatever has taken its place.
    gc.disable()
    try:
        frame = sys._current_frames().get(thread)
        frames = list(traceback.walk_stack(frame))[:_FRAMES] if frame else []
    finally:
        gc.enable()
    return " < ".join(f"{Path(each.f_code.co_filename).name}:{line}" for each, line in frames)


def main() -> None:
    from fibmirror import cli
    from fibmirror.mirror.loop import Mirror
    from fibmirror.mirror.supervisor import Job

    with Path(sys.argv.pop(1)).open("a", buffering=1) as log:
        meter = HoldMeter(lambda hold: print(json.dumps(hold), file=log))
        run = Mirror.run

        async def run_metered(mirror: Mirror, *background: Job) -> None:
            """Until the mirror runs, nothing can be waiting for the loop."""
            asyncio.Handle._run = meter.timed(asyncio.Handle._run)  # type: ignore[method-assign,assignment]
            threading.Thread(target=meter.watch, daemon=True).start()
            await asyncio.sleep(0)
            await run(mirror, *background)

        Mirror.run = run_metered  # type: ignore[method-assign,assignment]
        try:
            cli.main()
        finally:
            meter.stopped = True


if __name__ == "__main__":
    main()
