"""The pauses between attempts to reach a device, on a clock that only the pauses move."""

import asyncio
from itertools import pairwise
from types import SimpleNamespace

import pytest

from fibmirror.errors import TargetError
from fibmirror.mirror import connection
from fibmirror.mirror.stats import Stats


def test_the_pauses_double_up_to_a_limit_and_start_again_once_the_device_took_a_write(monkeypatch):
    now, attempts = 0.0, []

    async def sleep(seconds):
        nonlocal now
        now += max(seconds, 0)

    async def connect(_):
        attempts.append(now)
        if len(attempts) == 8:
            link.reset_backoff()
        if len(attempts) == 11:
            raise EOFError
        raise TargetError("no answer")

    link = connection.DeviceConnection(SimpleNamespace(connect=connect), Stats(), lambda: None)
    monkeypatch.setattr(connection, "time", SimpleNamespace(monotonic=lambda: now))
    monkeypatch.setattr(connection, "asyncio", SimpleNamespace(sleep=sleep))
    link.mark_lost("gone")
    with pytest.raises(EOFError):
        asyncio.run(link.run())
    pauses = [later - earlier for earlier, later in pairwise(attempts)]
    assert pauses == pytest.approx([0.2, 0.4, 0.8, 1.6, 3.2, 5, 5, 5, 0.2, 0.4])
