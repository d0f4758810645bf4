"""Warns of a way out that loses frames, and decides when to give it another chance."""

from collections.abc import Mapping
from dataclasses import dataclass

from fibmirror.targets.xdp import advice
from fibmirror.targets.xdp.limits import Limits
from fibmirror.targets.xdp.survey import Facts

# A driver may fail only while it is being reconfigured. But a try at one that still fails loses
# the first frames, so tries grow rarer.
_FIRST_PAUSE, _GROWTH = 60, 8
_SECONDS_TO_WARN_OF_OVERRUN = 60


@dataclass
class _LossRecord:
    overruns: int
    warn_until: float = 0
    pause: float = _FIRST_PAUSE
    retry_at: float = 0


class Losses:
    def __init__(self) -> None:
        self._ports: dict[int, _LossRecord] = {}

    def review(self, port: Facts, limits: Limits, lost: Mapping[str, int], now: float) -> list[str]:
        """Returns the port's warnings."""
        index, overruns = port.link.index, lost.get("queue_full", 0)
        past = self._ports.setdefault(index, _LossRecord(overruns))
        if overruns > past.overruns:
            past.warn_until = now + _SECONDS_TO_WARN_OF_OVERRUN
        past.overruns = overruns
        warnings = [advice.overrun(port)] if now < past.warn_until else []

        if past.retry_at and now >= past.retry_at:
            limits.forget([index])
            past.pause *= _GROWTH
        if traits := limits.failed(index):
            past.retry_at = past.retry_at or now + past.pause
            return [*warnings, advice.failed(port, traits)]
        past.retry_at = 0
        return warnings
