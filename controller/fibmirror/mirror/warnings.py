"""Gathers the warnings that `status` shows, and logs each one when it first appears."""

import logging

from fibmirror.mirror import forwarding
from fibmirror.mirror.firewall import FirewallFollower
from fibmirror.mirror.guarding import GuardReporter
from fibmirror.mirror.writer import FibWriter
from fibmirror.sync.target import Ports

log = logging.getLogger(__name__)


class Warnings:
    def __init__(
        self, writer: FibWriter, ports: Ports, guard: GuardReporter, firewall: FirewallFollower
    ) -> None:
        self._writer = writer
        self._ports = ports
        self._guard = guard
        self._firewall = firewall
        self._logged: set[str] = set()

    def current(self) -> list[str]:
        sync, graph, state = self._writer.sync, self._writer.fib.graph, self._writer.fib.state
        absent = (name for name in graph.config.no_offload if not state.link_named(name))
        return [
            *sync.planner.warnings(),
            *(f"--no-offload {name} names no link yet" for name in sorted(absent)),
            *sorted(graph.warnings),
            *self._firewall.warnings(),
            *forwarding.warnings(state),
            *self._ports.warnings(),
            *sync.device.health().warnings,
            *self._guard.warnings(),
        ]

    def log_new(self) -> None:
        current = self.current()
        for warning in current:
            if warning not in self._logged:
                log.warning("%s", warning)
        self._logged = set(current)
