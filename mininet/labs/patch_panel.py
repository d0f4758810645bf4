"""Mininet with cables that can really be pulled.

Mininet's own `link a b down` sets both interfaces down. Linux then forgets their routes, and BMv2
stops reading *all* of its ports until that one is up again. So each cable here is two veth pairs,
bridged in a namespace apart. Pulling it there leaves both ends up, and without carrier.
"""

from typing import Any

from mininet.link import Link
from mininet.log import error
from mininet.net import Mininet

from rig.namespace import Namespace


class Cable(Link):  # type: ignore[misc]
    def __init__(self, *nodes: Any, panel: Namespace, number: int, **options: Any) -> None:
        self._panel = panel
        self._bridge = f"cable{number}"
        self._plugs = f"cable{number}a", f"cable{number}b"
        super().__init__(*nodes, **options)

    def __str__(self) -> str:
        # Mininet's own leaves the nodes out, as its usual link names hold them.
        return " <-> ".join(f"{end.node} {end}" for end in (self.intf1, self.intf2))

    def makeIntfPair(
        self, link1: str, link2: str, _mac1: str, _mac2: str, node1: Any, node2: Any, **_: Any
    ) -> None:
        # Without ageing or snooping, a bridge repeats every frame.
        self._panel.ip(f"link add {self._bridge} up type bridge ageing_time 0 mcast_snooping 0")
        for plug, link, node in zip(self._plugs, (link1, link2), (node1, node2), strict=True):
            self._panel.ip(
                f"link add {plug} master {self._bridge} type veth peer name {link} netns {node.pid}"
            )
            self._panel.act_as_wire(plug)
        self.set("up")

    def set(self, state: str) -> None:
        self._panel.ip("\n".join(f"link set {plug} {state}" for plug in self._plugs))


class PatchedMininet(Mininet):  # type: ignore[misc]
    def __init__(self, panel: Namespace) -> None:
        # Mininet's one-time set-up raises a dozen sysctls of the whole machine, and never restores
        # them. It is called on the base class, so overriding it would not stop it.
        Mininet.inited = True
        super().__init__(controller=None, build=False)
        self._panel = panel
        panel.sysctl("ipv6/conf/default/disable_ipv6", 1)

    def add_cable(self, links: dict[str, str]) -> None:
        """Joins two nodes, given with the name that each one's link is to have."""
        (near, near_link), (far, far_link) = links.items()
        names = {"intfName1": near_link, "intfName2": far_link}
        self.addLink(near, far, cls=Cable, panel=self._panel, number=len(self.links), **names)

    def configLinkStatus(self, near: str, far: str, state: str) -> None:
        """What `link NEAR FAR up|down` does at the prompt."""
        cables = self.linksBetween(self[near], self[far]) if near in self and far in self else []
        if not cables:
            error(f"there is no cable between {near} and {far}; `links` lists them\n")
        for cable in cables:
            cable.set(state)
