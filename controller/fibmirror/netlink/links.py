"""Requests and decodes link and address messages."""

import socket
import struct
import sys

from fibmirror.errors import FibmirrorError
from fibmirror.kernel.values import Address, Family, Link, LinkSettings, MacvlanMode
from fibmirror.netlink import framing
from fibmirror.netlink.framing import Netlink, attributes, number, sized, whole_attributes

NEW_LINK, DEL_LINK, GET_LINK, SET_LINK = 16, 17, 18, 19
NEW_ADDRESS, DEL_ADDRESS, GET_ADDRESS = 20, 21, 22

IFINFO = struct.Struct("=BxHiII")
IFADDR = struct.Struct("=BBBBI")

IFF_UP, IFF_RUNNING, IFF_NOARP, IFF_LOWER_UP = 0x1, 0x40, 0x80, 0x10000

IFLA_ADDRESS, IFLA_IFNAME, IFLA_MTU, IFLA_LINK, IFLA_MASTER = 1, 3, 4, 5, 10
IFLA_LINKINFO, IFLA_IFALIAS, IFLA_AF_SPEC, IFLA_EXT_MASK = 18, 20, 26, 29
IFLA_LINK_NETNSID, IFLA_XDP, IFLA_PROP_LIST = 37, 43, 52
INFO_KIND, INFO_DATA, INFO_SLAVE_KIND, INFO_SLAVE_DATA = 1, 2, 4, 5

_ARPHRD_ETHER = 1
_IFLA_GROUP = 27
_VLAN_ID, _VLAN_FLAGS, _VLAN_EGRESS_QOS, _VLAN_PROTOCOL = 1, 2, 3, 5
_LOOSE_OR_BRIDGE_BINDING = 0x14
_VRF_TABLE = 1
_MACVLAN_MODE, _MACVLAN_FLAGS = 1, 2
DIVERTING_MODES = MacvlanMode.PASSTHRU, MacvlanMode.SOURCE
_BOND_SLAVE_STATE = 1
_IFA_ADDRESS, _IFA_LOCAL = 1, 2
_DEPRECATED, _TENTATIVE, _TEMPORARY_OPTIMISTIC_OR_HOME = 0x20, 0x40, 0x15
_PERMANENT = 0x80
_SKIP_STATISTICS = framing.pack(IFLA_EXT_MASK, 1 << 3)
_INET_CONF, _INET6_CONF = 1, 2
# Positions in the two devconf arrays.
_V4_FORWARDING, _V4_RP_FILTER, _V4_IGNORE_LINKDOWN = 0, 7, 28
_V4_SEND_REDIRECTS, _V4_SHARED_MEDIA = 5, 6
_V6_HOP_LIMIT, _V6_MTU, _V6_PROXY_NDP, _V6_DISABLED = 1, 2, 22, 26
_V6_OWN_SOURCES, _V6_IGNORE_LINKDOWN, _V6_REQUIRE_HMAC = 37, 39, 45


def dump(channel: Netlink) -> list[bytes]:
    return channel.dump(GET_LINK, IFINFO.pack(0, 0, 0, 0, 0) + _SKIP_STATISTICS)


def get(channel: Netlink, link: int | str) -> bytes | None:
    """One link's message, by index or by name."""
    index, name = (link, b"") if isinstance(link, int) else (0, framing.pack(IFLA_IFNAME, link))
    try:
        return channel.request(GET_LINK, IFINFO.pack(0, 0, index, 0, 0) + name + _SKIP_STATISTICS)[
            0
        ]
    except OSError:
        return None


def existing(channel: Netlink, name: str, namespace: str = "") -> bytes:
    if body := get(channel, name):
        return body
    names = [decode_link(each).name for each in dump(channel)]
    others = ", ".join([each for each in names if each != "lo"][:12]) or "only lo"
    where = f"namespace {namespace}" if namespace else "this namespace"
    raise FibmirrorError(f"port {name} does not exist in {where} (it has {others})")


def change(channel: Netlink, index: int, *packed: bytes, on: int = 0, off: int = 0) -> None:
    channel.request(SET_LINK, IFINFO.pack(0, 0, index, on, on | off) + b"".join(packed))


def link_attributes(body: bytes) -> framing.Attributes:
    return whole_attributes(body, IFINFO.size)


@framing.decoder
def is_about_link(body: bytes) -> bool:
    """A bridge announces its ports with the same message types, under its own family."""
    return body[0] == socket.AF_UNSPEC


@framing.decoder
def decode_link(body: bytes) -> Link:
    _, hardware, index, flags, _ = IFINFO.unpack_from(body)
    found = link_attributes(body)
    info = attributes(found.get(IFLA_LINKINFO, b""))
    kind = framing.text(info.get(INFO_KIND, b""))
    data = attributes(info.get(INFO_DATA, b""))
    master = number(found, IFLA_MASTER)
    master_kind = framing.text(info.get(INFO_SLAVE_KIND, b"other")) if master else ""
    member = attributes(info.get(INFO_SLAVE_DATA, b"")) if master_kind == "bond" else {}
    lower = 0 if IFLA_LINK_NETNSID in found else number(found, IFLA_LINK)
    dot1q = bool(lower) and kind == "vlan" and data.get(_VLAN_PROTOCOL) == b"\x81\x00"
    plain_vlan = dot1q and not data.get(_VLAN_EGRESS_QOS) and number(data, _VLAN_ID) < 4096
    mode = macvlan_mode(data) if lower and kind in ("macvlan", "macvtap") else MacvlanMode.NONE
    # While it is down it takes nothing, and a change of its mode sends no event.
    idle = mode is MacvlanMode.SOURCE and not (flags & IFF_UP or number(data, _MACVLAN_FLAGS))
    diverting = kind in ("ipvlan", "ipvtap") or (mode in DIVERTING_MODES and not idle)
    altnames = framing.attribute_list(found.get(IFLA_PROP_LIST, b""))
    return Link(
        index=index,
        name=framing.text(found.get(IFLA_IFNAME, b"")),
        mac=sized(found.get(IFLA_ADDRESS, b""), 0, 6) if hardware == _ARPHRD_ETHER else b"",
        mtu=number(found, IFLA_MTU),
        up=bool(flags & IFF_UP),
        # The test by which the kernel flushes nexthops.
        carrier=bool(flags & (IFF_RUNNING | IFF_LOWER_UP)),
        dormant=flags & (IFF_RUNNING | IFF_LOWER_UP) == IFF_LOWER_UP,
        arp=not flags & IFF_NOARP,
        kind=kind,
        master=master,
        master_kind=master_kind,
        standby=bool(number(member, _BOND_SLAVE_STATE)),
        parent=lower if plain_vlan else 0,
        vlan=number(data, _VLAN_ID) if plain_vlan else 0,
        vrf_table=number(data, _VRF_TABLE) if kind == "vrf" else 0,
        diverts=lower if diverting else 0,
        altnames=tuple(framing.text(name) for _, name in altnames),
        group=number(found, _IFLA_GROUP),
        macvlan_parent=lower if mode else 0,
        macvlan_mode=mode,
        takes_tag=(lower, number(data, _VLAN_ID)) if dot1q else None,
        unbound=dot1q and bool(_vlan_flags(data) & _LOOSE_OR_BRIDGE_BINDING),
    )


def _vlan_flags(data: framing.Attributes) -> int:
    """A mask follows them."""
    return int.from_bytes(data.get(_VLAN_FLAGS, b"")[:4], sys.byteorder)


def macvlan_mode(data: framing.Attributes) -> MacvlanMode:
    """A mode that we do not know may take any frame, as SOURCE does."""
    try:
        return MacvlanMode(number(data, _MACVLAN_MODE)) or MacvlanMode.SOURCE
    except ValueError:
        return MacvlanMode.SOURCE


@framing.decoder
def decode_settings(body: bytes) -> dict[Family, LinkSettings]:
    """The link's sysctls, for the families that are switched on."""
    families = attributes(link_attributes(body).get(IFLA_AF_SPEC, b""))
    settings = {}
    if raw := attributes(families.get(Family.IPV4, b"")).get(_INET_CONF):
        values = memoryview(raw).cast("i")
        settings[Family.IPV4] = LinkSettings(
            forwarding=bool(values[_V4_FORWARDING]),
            ignore_linkdown=bool(values[_V4_IGNORE_LINKDOWN]),
            rp_filter=values[_V4_RP_FILTER],
            sends_redirects=bool(values[_V4_SEND_REDIRECTS]),
            shared_media=bool(values[_V4_SHARED_MEDIA]),
        )
    if raw := attributes(families.get(Family.IPV6, b"")).get(_INET6_CONF):
        values = memoryview(raw).cast("i")
        if not values[_V6_DISABLED]:
            settings[Family.IPV6] = LinkSettings(
                forwarding=False,
                ignore_linkdown=bool(values[_V6_IGNORE_LINKDOWN]),
                mtu=values[_V6_MTU],
                hop_limit=values[_V6_HOP_LIMIT],
                requires_hmac=values[_V6_REQUIRE_HMAC] > 0,
                own_sources_only=bool(values[_V6_OWN_SOURCES]),
                proxy_ndp=bool(values[_V6_PROXY_NDP]),
            )
    return settings


@framing.decoder
def decode_address(body: bytes) -> tuple[int, Address] | None:
    family, length, flags, _, index = IFADDR.unpack_from(body)
    if family not in (Family.IPV4, Family.IPV6):
        return None
    found = whole_attributes(body, IFADDR.size)
    size = Family(family).size
    peer = sized(found.get(_IFA_ADDRESS, b""), 0, size)
    masks = _TENTATIVE, _DEPRECATED, _TEMPORARY_OPTIMISTIC_OR_HOME, _PERMANENT
    marks = (bool((flags ^ _PERMANENT) & mask) and family == Family.IPV6 for mask in masks)
    return index, Address(sized(found.get(_IFA_LOCAL, peer), size), length, peer, *marks)
