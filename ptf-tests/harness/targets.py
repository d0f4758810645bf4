"""Sets up each data plane in a namespace, as a router and Linux's side of its ports."""

import sys
from contextlib import closing
from pathlib import Path

from ptf import testutils

from fibmirror.config.options import Options, SwitchPort
from fibmirror.netlink.framing import Netlink
from fibmirror.targets.p4runtime import program
from fibmirror.targets.p4runtime.device import P4Device
from fibmirror.targets.p4runtime.ports import SwitchPorts
from fibmirror.targets.xdp import attach
from fibmirror.targets.xdp.device import XdpDevice
from harness.names import PORTS
from harness.router import RouterUnderTest
from rig import bmv2

MTU = 9216
_TRIE_BYTES = 16 << 20
# The XDP program finds a port by the low 16 bits of its index, which two of these share.
_INDEXES = {1: 101, 2: 102, 3: 103, 4: 101 + (1 << 16)}


def far_end(port):
    return f"wire{port}"


def _near_end(port):
    return f"port{port}"


def lay_cables(namespace):
    """With no address and no IPv6 the namespace's own stack neither sends nor forwards."""
    namespace.sysctl("ipv6/conf/default/disable_ipv6", 1)
    for port in PORTS:
        near, far = _near_end(port), far_end(port)
        peer = f"peer name {far} index {200 + port} mtu {MTU}"
        namespace.ip(f"link add name {near} index {_INDEXES[port]} mtu {MTU} type veth {peer}")
        namespace.act_as_wire(far)
        namespace.ip(f"link set dev {near} up\nlink set dev {far} up")


def _xdp(mode):
    router = RouterUnderTest(XdpDevice(_TRIE_BYTES), _INDEXES)
    with Netlink() as channel:
        for index in _INDEXES.values():
            attach.set_program(channel, index, router.device.program_fd, mode)
    return router, {port: _near_end(port) for port in PORTS}


def bmv2_options():
    """The test parameters `pipeline` and `entries` stand for those flags of `run`."""
    given = testutils.test_params_get()
    pipeline = Path(given.get("pipeline") or program.BMV2)
    entries = Path(given["entries"]) if given.get("entries") else None
    return Options("bmv2", (), bmv2.ADDRESS, pipeline=pipeline, entries=entries)


def _bmv2(namespace):
    """Packet-in and packet-out pass through the controller's punt process and its netdevs."""
    ports = [SwitchPort(f"swp{port}", port, _near_end(port)) for port in PORTS]
    with closing(SwitchPorts(ports)) as netdevs:
        netdevs.check()
        netdevs.open()
    for port in ports:
        namespace.ip(f"link set dev {port.name} mtu {MTU}")
    device = P4Device(bmv2_options(), netdevs)
    bmv2.start(namespace, [port.link for port in ports], sys.stderr.buffer)
    router = RouterUnderTest(device, {port: port for port in PORTS})
    return router, {port.number: port.name for port in ports}


TARGETS = {
    "xdp-native": lambda _: _xdp(attach.NATIVE),
    "xdp-generic": lambda _: _xdp(attach.GENERIC),
    "bmv2": _bmv2,
}
