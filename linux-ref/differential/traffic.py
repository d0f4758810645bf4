"""Keeps sending packets while the router changes.

Linux and the data plane change at different moments, so these are not compared one to one. Each
must be one of the outcomes that the script allows.
"""

import threading
from dataclasses import replace

from differential.divergence import Divergence
from differential.outcome import RATIONED, Outcome
from differential.pair import Pair
from differential.probe import Probe
from differential.script import TrafficStep
from guest import machine

_MOST_PACKETS = 4000
# Slow enough for BMv2 on a busy machine, whose queues would otherwise lose packets.
_GAP_SECONDS = {"xdp": 0.002, "bmv2": 0.01, None: 0.002}
_GUEST_SLOWNESS = 10


class PacketStream:
    def __init__(self, pair: Pair, step: TrafficStep) -> None:
        self._pair, self._step = pair, step
        self._sent: dict[int, Probe] = {}
        self._stopping = threading.Event()
        pair.synchronise()
        self._thread = threading.Thread(target=self._send)
        self._thread.start()

    def end(self) -> None:
        self._stopping.set()
        self._thread.join()

    def check(self) -> None:
        """Once every stream has ended."""
        pair, expected = self._pair, self._step.expected
        pair.mirrored.cables.flush()
        pair.forget_counters()
        outcomes = pair.mirrored.cables.collect(self._sent).values()

        def rationed(outcome: Outcome) -> bool:
            return outcome.who == "kernel" and bool(RATIONED.intersection(expected.outputs))

        seen = {outcome.words() for outcome in outcomes if outcome.frames or not rationed(outcome)}
        if strays := seen - set(expected.outputs):
            raise Divergence("traffic", f"{self._step}\n  some packets gave {sorted(strays)}")
        for outcome in outcomes:
            if wrong := outcome.contradicts(expected.details):
                raise Divergence("traffic", f"{self._step}\n  a packet gave {wrong}")
        who = expected.handler(pair.target) if pair.target else "either"
        if who != "either" and not any(outcome.who == who for outcome in outcomes):
            raise Divergence("traffic", f"{self._step}\n  the {who} handled none")

    def _send(self) -> None:
        probe = self._step.probe
        gap = _GAP_SECONDS[self._pair.target] * (_GUEST_SLOWNESS if machine.inside() else 1)
        for number in range(_MOST_PACKETS):
            serial = next(self._pair.serials)
            self._sent[serial] = replace(probe, sport=probe.sport + number)
            self._pair.mirrored.cables.inject(serial, self._sent[serial])
            if self._stopping.wait(gap):
                return
