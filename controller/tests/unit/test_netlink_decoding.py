"""Messages that no `ip` on this machine can make."""

import struct

from fibmirror.kernel.state import KernelState
from fibmirror.kernel.values import ANY_PORT, Family
from fibmirror.netlink import framing, nexthops, routes, rules
from fibmirror.netlink.framing import pack
from fibmirror.netlink.reader import Reader


def rule(*attributes):
    return rules.decode(
        struct.pack("=BBBBBxxBI", Family.IPV4, 0, 0, 0, 7, 1, 0) + b"".join(attributes)
    )


def route(address, length, *attributes, flags=0):
    body = routes.RTMSG.pack(Family.IPV4, length, 0, 0, 252, 3, 0, 1, flags)
    body += pack(routes.TABLE, 1000) + pack(routes.DESTINATION, bytes(address))
    body += b"".join(attributes)
    return framing.HEADER.pack(16 + len(body), routes.NEW_ROUTE, 0, 0, 0) + body


def test_a_selector_newer_than_this_code_is_unsupported():
    assert rule(pack(99, 1)).unsupported == "attribute 99"


def test_dscp_matches_all_six_bits_or_those_of_its_mask():
    assert rule(pack(25, b"\x2e")).tos == (0xB8, 0xFC)
    assert rule(pack(25, b"\x08"), pack(30, b"\x38")).tos == (0x20, 0xE0)


def test_only_a_whole_port_mask_is_judged():
    port = pack(24, struct.pack("=HH", 80, 80))
    whole, partial = (rule(port, pack(29, struct.pack("=H", mask))) for mask in (0xFFFF, 0xFFF0))
    assert (whole.destination_ports, whole.unsupported) == ((80, 80), "")
    assert (partial.destination_ports, partial.unsupported) == (ANY_PORT, "a port mask")


def test_an_object_weight_has_sixteen_bits():
    group = pack(2, struct.pack("=IBBxx", 5, 0xFF, 0x01))
    assert nexthops.decode(bytes(8) + pack(1, 9) + group).members == ((5, 512),)


def test_routes_of_one_shape_keep_their_own_prefixes_and_exceptions_are_skipped():
    state = KernelState()
    Reader(state).apply(
        route([10, 0, 0, 0], 8, pack(4, 1))
        + route([11, 1, 0, 0], 16, pack(4, 1))
        + route([12, 0, 0, 0], 8, pack(4, 2), pack(99, 1))
        + route([13, 0, 0, 1], 32, pack(4, 1), flags=0x200)
    )
    table = state.routes.tables[Family.IPV4, 1000]
    found = {tuple(p): (r.hops[0].link, r.unsupported) for p, s in table.items() for r in s.routes}
    assert found == {
        (10, 0, 0, 0, 8): (1, False),
        (11, 1, 0, 0, 16): (1, False),
        (12, 0, 0, 0, 8): (2, True),
    }
