"""Keeps a bridge from ageing out the stations whose frames the data plane takes."""

from functools import partial

from fibmirror.kernel.bridges import FdbKey
from fibmirror.kernel.state import KernelState
from fibmirror.mirror.poller import PollStep
from fibmirror.netlink import asking, bridges
from fibmirror.netlink.framing import Netlink
from fibmirror.pipeline.actions import Heard
from fibmirror.process.pacing import portions
from fibmirror.sync.target import Device
from fibmirror.translate.bridging import Station
from fibmirror.translate.translator import Translator

_REFRESHES_IN_HOLD_TIME = 4
_AT_ONCE, _IN_A_STEP = 500, 50


class StationRefresher:
    def __init__(self, state: KernelState, device: Device) -> None:
        self._state = state
        self._device = device
        self._refreshed: dict[FdbKey, float] = {}
        self._heard: dict[FdbKey, None] = {}  # since then, with the earliest first

    async def due(self, fib: Translator, now: float) -> list[PollStep]:
        marks = {
            station.key: action.mark
            for station, node in fib.graph.instances(Station)
            for action in node.built.entries.values()
            if isinstance(action, Heard) and action.mark
        }
        self._refreshed = {
            key: at for key, at in self._refreshed.items() if now < at + self._pause(key)
        }
        asked = {number for key, number in marks.items() if key not in self._refreshed}
        # Asking clears a mark, so it counts for all the stations that share it.
        heard = await self._device.heard_stations(asked) if asked else set()
        waiting = (*self._heard, *(key for key, number in marks.items() if number in heard))
        self._heard = dict.fromkeys(key for key in waiting if key in marks)
        chosen = [key for key in self._heard if key not in self._refreshed][:_AT_ONCE]
        for key in chosen:
            del self._heard[key]
            self._refreshed[key] = now
        return [partial(self._refresh, some) for some in portions(chosen, _IN_A_STEP)]

    def _pause(self, key: FdbKey) -> float:
        settings = self._state.bridge_settings.get(key.bridge)
        return settings.hold_seconds / _REFRESHES_IN_HOLD_TIME if settings else 0

    async def _refresh(self, keys: list[FdbKey]) -> None:
        members = {key: entry.member for key in keys if (entry := self._state.fdb.get(key))}

        def refresh(channel: Netlink) -> None:
            for key, member in members.items():
                bridges.refresh(channel, key, member)

        await asking.in_thread(refresh)
