"""Tells the XDP program what each link can do, beside the pipeline's tables."""

import struct
from collections import defaultdict
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any

from fibmirror.netlink.framing import U32
from fibmirror.targets.xdp import libbpf
from fibmirror.targets.xdp.native import lib
from fibmirror.targets.xdp.program import XdpProgram
from fibmirror.targets.xdp.uppers import UpperKey

_UPPER_KEY = struct.Struct("=IH6s")
_CARRIER_FIELDS = "bpf_dtab_netdev.dev", "bpf_dtab_netdev.val", "net_device.state"


class Limits:
    def __init__(self, program: XdpProgram) -> None:
        self._control = program.control
        self._present, self._uppers = program.maps["present"], program.maps["upper_links"]
        present = libbpf.keys(self._uppers, _UPPER_KEY.size)
        self._written_uppers = dict.fromkeys(map(_UPPER_KEY.unpack, present), 0)

    def find_carriers(self) -> None:
        """Lets the program read a port's carrier, if the kernel says where it keeps that."""
        with suppress(OSError):
            device, value, state = libbpf.kernel_offsets(*_CARRIER_FIELDS)
            self._control.carrier_offsets = {"entry_value": value - device, "device_state": state}

    @property
    def reads_carriers(self) -> bool:
        return bool(self._control.carrier_offsets.entry_value)

    def _port(self, index: int) -> Any:
        return self._control.ports[index % lib.PORT_SCOPES]

    def set_traits(self, traits: Mapping[int, int]) -> None:
        """By ifindex. A link that is no longer listed keeps its own, and is no longer present."""
        listed = set(map(U32.pack, traits))
        present = set(libbpf.keys(self._present, U32.size))
        for key in present - listed:
            libbpf.delete(self._present, key)
        for key in listed - present:
            with suppress(OSError):  # it has gone meanwhile
                libbpf.update(self._present, key, key)
            # Another link may have had this index.
            self._control.carriers[U32.unpack(key)[0] % lib.PORT_SCOPES] = 0
        shared: dict[int, int] = defaultdict(int)
        for index, bits in traits.items():
            shared[index % lib.PORT_SCOPES] |= bits
        for slot, bits in shared.items():
            self._port(slot).traits = bits

    def set_refusals(self, refusals: Mapping[int, tuple[int, int]]) -> None:
        """By ifindex, the traits that a way out refuses, and its queues if it has too few."""
        shared: dict[int, tuple[int, int]] = {}
        for index, (bits, queues) in refusals.items():
            other_bits, other_queues = shared.get(index % lib.PORT_SCOPES, (0, 0))
            fewest = min(filter(None, (queues, other_queues)), default=0)
            shared[index % lib.PORT_SCOPES] = bits | other_bits, fewest
        for slot, (bits, queues) in shared.items():
            port = self._port(slot)
            port.queues, port.refuses = queues, bits

    def set_uppers(self, uppers: Mapping[UpperKey, int]) -> None:
        """By a frame's ifindex, VLAN and MAC, the link that Linux routes it on."""
        for key in self._written_uppers.keys() - uppers.keys():
            libbpf.delete(self._uppers, _UPPER_KEY.pack(*key))
        for key, index in uppers.items() - self._written_uppers.items():
            with suppress(OSError):  # the map is full, and the policer then asks about the port
                libbpf.update(self._uppers, _UPPER_KEY.pack(*key), U32.pack(index))
        self._written_uppers = dict(uppers)

    def failed(self, index: int) -> int:
        """The traits that it has lost frames of, and has refused since."""
        return int(self._port(index).failed)

    def met_unfinished(self, index: int) -> bool:
        return bool(self._control.unfinished[index % lib.PORT_SCOPES])

    def forget(self, indexes: Collection[int]) -> None:
        """Clears what packets have shown of these links."""
        for index in indexes:
            self._port(index).failed = self._control.unfinished[index % lib.PORT_SCOPES] = 0
