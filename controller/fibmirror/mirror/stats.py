"""Counts the controller's faults, repairs and failovers since it started."""

from dataclasses import dataclass


@dataclass
class Stats:
    adopted_entries: int = 0  # that the device had when it was last connected
    reconnects: int = 0
    overruns: int = 0  # of the netlink buffer
    internal_errors: int = 0  # after each of which everything was read again
    audits: int = 0
    device_drift_repaired: int = 0  # entries
    kernel_drift_repaired: int = 0  # routes and other objects that our copy had wrong
    failovers: int = 0
    last_failover_seconds: float = 0  # from the event to the device's last answer
    last_failover_writes: int = 0
