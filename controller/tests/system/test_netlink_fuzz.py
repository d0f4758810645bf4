"""Feeds in truncated and mutated netlink messages, as FUZZ_SEED and FUZZ_MESSAGES choose.

The sound ones are a real kernel's, with made-up ones for what that kernel may lack.
"""

import os
import random
import struct
from contextlib import closing, suppress

import pytest

from fibmirror.kernel.ports import Port
from fibmirror.kernel.state import KernelState
from fibmirror.kernel.values import Family, FamilySettings, TunnelSettings
from fibmirror.mininet.namespace import Namespace
from fibmirror.netlink import framing, links, routes, rules
from fibmirror.netlink.framing import HEADER, Events, nest, pack
from fibmirror.netlink.reader import Reader
from fibmirror.translate.config import Config
from fibmirror.translate.translator import Translator

SEED = int(os.environ.get("FUZZ_SEED", "1"))
MESSAGES = int(os.environ.get("FUZZ_MESSAGES", "4000"))
GROUPS = 1, 3, 5, 7, 8, 9, 11, 19, 24, 25, 32
FIRST, SECOND = 11, 12
SCRIPT = f"""
link add name p index {FIRST} type veth peer name q index {SECOND}
link set dev p up
link set dev q up
address add 10.0.1.1/24 dev p
address add 10.0.2.1 peer 10.0.2.0/24 dev q
address add fc00:1::1/64 dev p
neighbour add 10.0.1.2 lladdr 02:00:00:00:00:02 dev p
neighbour add fc00:1::2 lladdr 02:00:00:00:00:03 dev p
nexthop add id 1 via 10.0.1.2 dev p
nexthop add id 2 via fc00:1::2 dev p
nexthop add id 3 group 1,2/2,5
nexthop add id 4 group 1/2 type resilient buckets 4
nexthop add id 5 blackhole
route add 198.18.0.0/24 via 10.0.1.2 mtu 1400 metric 5
route add 198.18.1.0/24 via 10.0.1.2 mtu 1400 metric 5
route add 198.18.2.0/24 nexthop via 10.0.1.2 weight 3 nexthop via 10.0.2.2
route add 198.18.3.0/24 nhid 3
route add 198.18.4.0/24 via inet6 fc00:1::2 dev p table 7
route add 198.18.5.0/24 nhid 4
route add unreachable default table 7
route add fc00:2::/32 via fc00:1::2
route add 2001:db8::/32 from 2001:db8:1::/48 via fc00:1::2 expires 1000
route add 2001:db8:2::/48 nexthop via fc00:1::2 nexthop via fc00:1::3
rule add iif p table main suppress_prefixlength 0
rule add from 192.0.2.0/24 to 198.18.0.0/16 ipproto tcp dport 80-90 table 7
""".strip()
# The size of each kind's own header, by the first of its four message types.
FIXED = {16: 16, 20: 8, 24: 12, 28: 12, 32: 12, 80: 4, 104: 8, 116: 8}
WIDTHS = {"source_mac": 48, "destination_mac": 48, "vlan": 12, "mtu": 14, "hop_limit": 8}


def message(kind, body):
    return HEADER.pack(HEADER.size + len(body), kind, 0, 0, 0) + body + bytes(-len(body) % 4)


def made_up():
    def link(index, kind, data, *more):
        info = nest(links.IFLA_LINKINFO, pack(1, kind), nest(2, *data))
        common = pack(3, f"x{index}") + pack(1, bytes([2, 0, 0, 0, 0, index])) + pack(4, 1500)
        return 16, links.IFINFO.pack(0, 1, index, 0x10041, 0) + common + info + b"".join(more)

    def route(number, kind, *encapsulation):
        body = routes.RTMSG.pack(Family.IPV6, 128, 0, 0, 254, 3, 0, 1, 0)
        body += pack(15, 254) + pack(1, b"\xfc\x00\x00\x09" + number.to_bytes(12, "big"))
        return 24, body + pack(4, FIRST) + nest(22, *encapsulation) + pack(21, bytes([kind, 0]))

    srh = bytes([0, 4, 4, 1, 1, 0, 0, 0]) + (b"\xfc\x00\x00\x02" + bytes(range(12))) * 2
    flavours = nest(11, pack(1, 16), pack(2, b"\x20"), pack(3, b"\x10"))
    yield link(21, "vrf", [pack(1, 7)])
    yield link(22, "vlan", [pack(1, b"\x05\x00"), pack(5, b"\x81\x00")], pack(5, FIRST))
    yield route(1, 5, pack(1, struct.pack("=i", 1) + srh))
    yield route(2, 7, pack(1, 1), flavours)
    yield route(3, 7, pack(1, 2), pack(5, b"\xfc\x00\x00\x01" + bytes(11) + b"\x02"))
    yield route(4, 7, pack(1, 6), pack(4, bytes([10, 0, 1, 2])))
    yield route(5, 7, pack(1, 16), pack(9, 7))
    yield route(6, 7, pack(1, 10), pack(2, srh))


@pytest.fixture(scope="module")
def corpus():
    with Namespace() as namespace, namespace.entered(), closing(Events(GROUPS)) as events:
        namespace.enable_forwarding()
        namespace.ip(SCRIPT)
        received = [(kind, body) for kind, _, body in framing.messages(events.read(10_000)[0])]
        with framing.Netlink() as channel:
            received += [(links.NEW_LINK, body) for body in links.dump(channel)]
            own_rules = {family: rules.dump(channel, family) for family in Family}
    return [*received, *made_up()], own_rules


class Mirrored:
    """The sound messages, read and translated."""

    def __init__(self, corpus):
        self.state, (messages, own_rules) = KernelState(), corpus
        self.reader = Reader(self.state)
        self.fib = Translator(self.state, Config(checks_reverse_path=True))
        for family in Family:
            self.state.settings.put(family, FamilySettings())
            self.state.rules.put(family, own_rules[family])
        self.state.tunnel_settings.put(Family.IPV6, TunnelSettings(b"\xfc" + bytes(15)))
        for index in (FIRST, SECOND):
            self.state.ports.put(index, Port(index))
        for kind, body in messages:
            self.receive(kind, body)
        self.state.resync_reason = ""
        self.fib.update()

    def receive(self, kind, body):
        """As an event, and then as the answer to the request that the event would lead to."""
        self.reader.apply(message(kind, body))
        with suppress(framing.MalformedError):
            if kind == rules.NEW_RULE and body[:1] in (b"\x02", b"\x0a"):
                known = self.state.rules[Family(body[0])]
                self.state.rules.put(Family(body[0]), (known[0], rules.decode(body), known[-1]))
            elif kind == links.NEW_LINK and not self.state.resync_reason:
                for family, settings in links.decode_settings(body).items():
                    self.state.link_settings.put((links.decode_link(body).index, family), settings)


def attribute_offsets(body, offset):
    """Where attributes start, in nests too, as far as they look like attributes."""
    while offset + 4 <= len(body):
        (length,) = struct.unpack_from("=H", body, offset)
        if not 4 <= length <= len(body) - offset:
            return
        yield offset
        yield from attribute_offsets(body[: offset + length], offset + 4)
        offset += length + 3 & ~3


def is_whole(kind, body):
    offset = FIXED[kind & ~3]
    while offset + 4 <= len(body) and (length := struct.unpack_from("=H", body, offset)[0]) >= 4:
        offset += length + 3 & ~3
        if offset - -length % 4 > len(body):
            return False
    return offset >= len(body) >= FIXED[kind & ~3]


def mutated(rng, kind, body):
    body, fixed = bytearray(body), FIXED[kind & ~3]
    for _ in range(rng.choice((1, 1, 2, 3))):
        at = rng.choice([*attribute_offsets(bytes(body), fixed), 0])
        length = struct.unpack_from("=H", body, at)[0] if at else 0
        end = at + length + 3 & ~3
        match rng.randrange(7) if at else 0:
            case 0 if body:
                body[rng.randrange(min(fixed, len(body)))] = rng.choice((0, 2, 10, 33, 129, 255))
            case 1:
                body[at + rng.randrange(length)] ^= 1 << rng.randrange(8)
            case 2:
                body[at + 2] = rng.randrange(32)
            case 3:
                del body[at:end]
            case 4:
                value = (bytes(body[at + 4 : end]) * 2)[: rng.choice((0, 1, 3, 4, 5, 8, 16, 17))]
                body[at:end] = pack(body[at + 2], value)
            case 5:
                body[at + 4 : at + length] = bytes([rng.choice((0, 1, 3, 255))]) * (length - 4)
            case 6:
                del body[rng.randrange(len(body)) :]
    return kind + (rng.random() < 0.1 and not kind & 1), bytes(body)


def check_entries(changes):
    """All that a device relies on in order to encode them."""
    for (table, _), entries in changes.items():
        for key, action in entries.items():
            if table.address_bytes:
                assert len(key) == table.address_bytes + 1, (table, key)
                spare = 8 * table.address_bytes - key[-1]
                assert spare >= 0 and not int.from_bytes(key[:-1], "big") % (1 << spare), key
            for part in (key, *(each for each, _ in getattr(action, "members", [(action, 1)]))):
                for name, bits in WIDTHS.items():
                    assert 0 <= getattr(part, name, 0) < 1 << bits, part
            for side in (getattr(key, name, None) for name in ("source", "destination")):
                assert side is None or len(side) == (5 if "ipv4" in table.name else 17), key


def test_the_sound_messages_are_all_understood(corpus):
    mirrored = Mirrored(corpus)
    used = {table.name for (table, _), entries in mirrored.fib.entries().items() if entries}
    assert {"main.ipv6_sources", "ipv4_rules", "local_sids", "policies", "adjacencies"} <= used
    assert {kind for kind, _ in corpus[0]} >= {16, 20, 24, 28, 32, 104}
    assert all(is_whole(*each) for each in corpus[0])


@pytest.mark.timeout(60 + MESSAGES // 50)
def test_a_damaged_message_crashes_nothing_and_a_broken_one_only_asks_for_a_dump(corpus):
    rng, broken = random.Random(SEED), 0
    by_kind = {}
    for kind, body in corpus[0]:
        by_kind.setdefault(kind, []).append(body)
    kinds = [*sorted(by_kind), *[routes.NEW_ROUTE] * 4]
    for count in range(MESSAGES):
        if count % 100 == 0:
            mirrored = Mirrored(corpus)
        kind = rng.choice(kinds)
        kind, body = mutated(rng, kind, rng.choice(by_kind[kind]))
        state, state.resync_reason = mirrored.state, ""
        try:
            mirrored.receive(kind, body)
            if not is_whole(kind, body):
                broken += 1
                assert not (state.changed or any(state.routes.changed.values()))
            check_entries(mirrored.fib.update())
        except Exception as error:
            raise AssertionError(f"message {count}, of type {kind}: {body.hex()}") from error
    assert broken > MESSAGES // 10


def test_a_datagram_that_is_cut_short_asks_for_a_dump():
    whole = b"".join(message(*each) for each in list(made_up())[2:4])
    first = HEADER.unpack_from(whole)[0]
    for size in range(1, len(whole)):
        state = KernelState()
        Reader(state).apply(whole[:size])
        assert bool(state.resync_reason) == (size != first)
        assert sum(map(len, state.routes.tables.values())) == (size >= first)
