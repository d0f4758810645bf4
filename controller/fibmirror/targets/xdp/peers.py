"""The far end of a veth, whose offload settings decide what XDP at the near end can see and do."""

from collections.abc import Iterator
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path

from fibmirror.linux import ethtool, links, netlink, netns
from fibmirror.linux.netlink import Netlink
from fibmirror.targets.xdp import attach

_GET_NAMESPACE_ID = 90
_NAMESPACE_ID, _NAMESPACE_FD = 1, 3
TAG_OFFLOADS = frozenset({"tx-vlan-hw-insert", "tx-vlan-stag-hw-insert"})


@dataclass(frozen=True)
class Peer:
    name: str
    takes_redirects: bool  # veth_xdp_xmit drops them unless it has GRO or an XDP program
    defers_checksums: bool  # a redirect loses the note that the checksum is still to be made
    defers_tags: bool  # the tag then travels beside the frame, where XDP does not look

    @property
    def forces_generic(self) -> bool:
        return self.defers_checksums or not self.takes_redirects


class Peers:
    def __init__(self, channel: Netlink) -> None:
        self._channel = channel
        # Paths and not descriptors, which would keep a deleted namespace alive.
        self._namespaces: dict[int, Path | None] = {}

    def of(self, index: int, *, show_tags: bool = False) -> Peer | None:
        """None if the veth has gone, or this process cannot see its peer's namespace.

        With `show_tags` the peer is first made to put tags in its frames, which resets nothing.
        """
        if (veth := links.get(self._channel, index)) is None:
            return None
        found = links.link_attributes(veth)
        elsewhere = links.IFLA_LINK_NETNSID in found
        path = self._find(netlink.number(found, links.IFLA_LINK_NETNSID)) if elsewhere else None
        if elsewhere and path is None:
            return None
        with suppress(OSError), netns.entered(path) if path else nullcontext(), Netlink() as there:
            if body := links.get(there, netlink.number(found, links.IFLA_LINK)):
                name = links.decode_link(body).name
                active = ethtool.features(name).active
                if show_tags and active & TAG_OFFLOADS:
                    with suppress(PermissionError):
                        ethtool.turn_features_off(name, TAG_OFFLOADS)
                    active = ethtool.features(name).active
                return Peer(
                    name,
                    "rx-gro" in active or attach.attached(body) is not None,
                    any(each.startswith("tx-checksum-") for each in active),
                    bool(active & TAG_OFFLOADS),
                )
        return None

    def _find(self, wanted: int) -> Path | None:
        known = self._namespaces.get(wanted)
        if not (known and self._id_of(known) == wanted):
            matching = (path for path in _visible_namespaces() if self._id_of(path) == wanted)
            self._namespaces[wanted] = next(matching, None)
        return self._namespaces[wanted]

    def _id_of(self, path: Path) -> int | None:
        with suppress(OSError), path.open("rb") as handle:
            request = bytes(4) + netlink.pack(_NAMESPACE_FD, handle.fileno())
            reply = self._channel.request(_GET_NAMESPACE_ID, request)[0]
            return netlink.number(netlink.attributes(reply, 4), _NAMESPACE_ID)
        return None


def _visible_namespaces() -> Iterator[Path]:
    seen = set()
    processes = (each / "ns/net" for each in Path("/proc").iterdir() if each.name.isdigit())
    for path in (*netns.NAMED.glob("*"), *processes):
        with suppress(OSError):
            if (inode := path.stat().st_ino) not in seen:
                seen.add(inode)
                yield path
