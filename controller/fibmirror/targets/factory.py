"""Chooses a target by its name, and builds its parts.

A target is imported only when it is asked for, since gRPC is slow to load.
"""

import asyncio

from fibmirror.config.options import Options
from fibmirror.process import resident
from fibmirror.sync.target import Device, Gate, GatePlan, Ports


def create(options: Options) -> tuple[Device, Ports]:
    if options.target == "xdp":
        from fibmirror.targets.xdp.device import XdpDevice
        from fibmirror.targets.xdp.ports import XdpPorts

        xdp = XdpDevice.from_options(options)
        return xdp, XdpPorts(options.ports, options.xdp_mode, xdp)
    from fibmirror.targets.p4runtime import switch

    return switch.parts(options)


def open_gate(plan: GatePlan) -> Gate:
    if plan.kind == "xdp":
        from fibmirror.targets.xdp.gate import XdpGate

        return XdpGate(plan.fd)
    from fibmirror.targets.p4runtime.gate import P4Gate

    return P4Gate(plan.settings)


def detach(options: Options) -> list[str]:
    """Returns what it did."""
    if options.target == "xdp":
        from fibmirror.targets.xdp import attach

        done = attach.detach_all(options.ports)
        # Ports that were not named may still need their guard, which ends with their lease.
        if not options.ports:
            resident.dismiss(resident.GUARD)
        return done
    from fibmirror.targets.p4runtime import detach as p4

    return asyncio.run(p4.detach(options))
