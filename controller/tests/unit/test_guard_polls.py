"""Runs the guard on a simulated clock, with polls that take longer than `--stale-after`."""

from types import SimpleNamespace

import pytest

from fibmirror.guard import __main__ as guard
from fibmirror.guard.pending import ChangeKind

STALE_AFTER, POLL_SECONDS, STEP, START = 4, 10, 0.125, 1000


class Simulation:
    """It is the guard's clock, controller, gate and kernel, in which routes keep changing."""

    key, attended, drained = "gate", True, True

    def __init__(self, monkeypatch, has_lease, hangs_at):
        self.now, self.closed_at = START, []
        self._has_lease, self._hangs_at = has_lease, START + hangs_at
        self._is_closed, self._lease = False, START + STALE_AFTER
        self._inbox = [{"gate": ["", ""], "fd": -1}]
        watch = SimpleNamespace(register=lambda *_: None, poll=self._pass_time)
        quiet = dict.fromkeys(("read", "poll", "poll_links", "filenos"), lambda *_: ())
        for name, fake in {
            "time": SimpleNamespace(monotonic=lambda: self.now),
            "select": SimpleNamespace(poll=lambda: watch, POLLIN=1),
            "factory": SimpleNamespace(open_gate=lambda _: self),
            "Restrictions": lambda _: SimpleNamespace(drained=True, **quiet),
            "Churn": lambda: SimpleNamespace(poll=lambda *_: True),
            "Poller": lambda poll: SlowPoller(self, poll),
        }.items():
            monkeypatch.setattr(guard, name, fake)
        guard.Guard(self, has_lease, STALE_AFTER, False).run()

    def _pass_time(self, _timeout):
        self.now += STEP
        if self._is_closed or (self._has_lease and self.now > self._lease):
            self.closed_at.append(self.now - START)

    @property
    def dismissed(self):
        return self.now >= START + 6 * POLL_SECONDS

    def filenos(self):
        return ()

    def receive(self):
        messages, self._inbox = self._inbox, []
        return messages

    def tell(self, state):
        if ChangeKind.ROUTES in state["wanted"] and self.now < self._hangs_at:
            self._inbox.append({"applied": {ChangeKind.ROUTES: self.now}, "deadline": 0})

    def close(self, _interfaces):
        self._is_closed = True

    def open(self, but):
        self._is_closed = bool(but)

    def lease(self, until):
        self._lease = until


class SlowPoller:
    def __init__(self, clock, poll):
        self._clock, self._poll, self.polled = clock, poll, clock.now

    def fileno(self):
        return -1

    def read(self):
        if self._clock.now < self.polled + POLL_SECONDS:
            return []
        before, self.polled = self.polled, self._clock.now
        return [(change, before) for change in self._poll()]


@pytest.mark.parametrize("has_lease", [True, False])
def test_slow_polls_close_nothing_while_the_controller_keeps_up(monkeypatch, has_lease):
    assert Simulation(monkeypatch, has_lease, hangs_at=1e9).closed_at == []


@pytest.mark.parametrize(("has_lease", "due"), [(True, 22 + STALE_AFTER), (False, 30)])
def test_a_hung_controller_is_closed_out_by_the_lease_or_the_next_poll(monkeypatch, has_lease, due):
    closed_at = Simulation(monkeypatch, has_lease, hangs_at=22).closed_at
    assert 22 < closed_at[0] <= due + STEP
    assert len(closed_at) == (closed_at[-1] - closed_at[0]) / STEP + 1
    assert closed_at[-1] == 6 * POLL_SECONDS
