"""Imitates real senders, which leave work to offloads and send short, padded or jumbo frames."""

from dataclasses import replace

from differential.plan import ETHERNET_MTU, LINKS, far_end
from differential.probe import Probe
from differential.world import World

_SHORTEST_FRAME = 60
# Around what fits in one page beside XDP's headroom, and in two.
_EDGES = (1500, 3500, 4096, 8192)


class Senders:
    def __init__(self, world: World) -> None:
        self._world, self._rng = world, world.rng

    def opening(self) -> list[str]:
        world = self._world
        lines = []
        for link in LINKS:
            if world.setup.cable(link).kind == "veth" and world.chance(0.4):
                offloads = self._rng.choice(("tx on", "txvlan on", "tx on txvlan on"))
                lines.append(f"wire ethtool -K {far_end(link)} {offloads}")
        for vlan in (interface for interface in world.interfaces if interface.vlan):
            name, parent = far_end(vlan.name), far_end(vlan.link)
            lines.append(f"wire ip link add {name} up link {parent} type vlan id {vlan.vlan}")
        return lines

    def vary(self, probe: Probe) -> Probe:
        world, rng = self._world, self._rng
        if probe.into in world.vlans and not probe.priority and world.chance(0.5):
            probe = replace(probe, via=far_end(probe.into))
        if probe.inner or probe.segs or probe.extra or probe.fragment or probe.damage:
            return probe
        if probe.proto not in ("tcp", "udp") or probe.pad:
            return probe
        mtu = world.mtus[probe.interface.link]
        if mtu > ETHERNET_MTU and world.chance(0.3):
            size = rng.choice((mtu, rng.randint(ETHERNET_MTU, mtu), rng.choice(_EDGES)))
            probe = replace(probe, size=min(size + rng.randint(-8, 8), mtu))
        elif probe.family == 4 and probe.proto == "udp" and not probe.size and world.chance(0.3):
            # Such a frame is short already. Some senders pad it, and some go too far.
            missing = max(_SHORTEST_FRAME - len(probe.frame(0)), 1)
            return replace(probe, pad=rng.choice((missing, missing, missing + 4)))
        if world.chance(0.15):
            probe = replace(probe, offload="checksum")
            # Other far ends would cut the segments themselves, and one probe would become many.
            merges = world.setup.cable(probe.interface.link).kind == "tap" and not probe.via
            if merges and probe.proto == "tcp":
                size = max(probe.size, 1000)
                probe = replace(probe, size=size, mss=rng.choice((400, 800)))
        return probe
