"""Putting a P4 target's device and ports together."""

from fibmirror.options import Options
from fibmirror.targets.p4runtime.device import P4Device
from fibmirror.targets.p4runtime.ports import SwitchPorts


def parts(options: Options) -> tuple[P4Device, SwitchPorts]:
    ports = SwitchPorts(options.switch_ports())
    return P4Device(options.grpc, ports.far_ends), ports
