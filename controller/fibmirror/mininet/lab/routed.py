"""Turns a topology into a lab's plan, with routes for IPv4 and IPv6."""

from collections.abc import Callable, Iterator

from fibmirror.mininet.lab import runtime_files
from fibmirror.mininet.lab.layout import Addressing
from fibmirror.mininet.lab.network import Network
from fibmirror.mininet.lab.plan import Plan
from fibmirror.mininet.lab.settings import LabSettings
from fibmirror.mininet.lab.topology import Topology
from fibmirror.process import terminal


class RoutedTopology:
    def __init__(self, topology: Topology) -> None:
        self.topology = topology
        self.families = Addressing(topology, 4), Addressing(topology, 6)

    def plan(self, settings: LabSettings) -> Plan:
        """Its picture also says what became of each part of the file."""
        topology = self.topology
        entries, warnings = runtime_files.usable(topology, settings)
        lines = [line for family in self.families for line in (*family.picture(), "")]
        if topology.ignored:
            lines.append(f"Not used, since routes come from Linux: {', '.join(topology.ignored)}.")
        lines += [f"{name} has the entries of {path}" for name, path in entries.items()]
        lines += [f"Warning: {each}" for each in warnings]
        return Plan(
            picture="".join(f"{terminal.escape(line)}\n" for line in lines),
            hosts={x: self._script(Addressing.host_commands, x) for x in topology.hosts},
            routers={x: self._script(Addressing.switch_commands, x) for x in topology.switches},
            cables=topology.cables,
            entries=entries,
        )

    def _script(self, commands: Callable[[Addressing, str], Iterator[str]], name: str) -> str:
        return "\n".join(line for family in self.families for line in commands(family, name))

    def warm_up(self, network: Network) -> None:
        """Resolves every router's neighbours, since a packet to an unresolved one is punted."""
        for family in self.families:
            for site in family.sites.values():
                network.nodes[site.switch].await_answer(str(site.address.ip))
            for name, hops in family.hops.items():
                for hop in hops:
                    network.nodes[name].await_answer(str(hop.gateway))
        network.wait()
