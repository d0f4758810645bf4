"""Tests table files, the generated table, and the benchmarks' reference answers."""

import gzip
import random
from collections import Counter

import pytest
from scapy.layers.inet import IP, UDP
from scapy.layers.inet6 import IPv6
from scapy.layers.l2 import Ether

from bench import frames, generated, shapes, table
from bench.table import Prefix, PrefixTable, TableFamily
from bench.workload import HOPS, Ranges, Workload
from fibmirror.errors import FibmirrorError

PLAIN = "192.0.2.0/24\n2001:db8:ab::/48\n198.51.100.7/32\n"
PREFIXES = {
    TableFamily.IPV4: [Prefix(0xC0000200, 24), Prefix(0xC6336407, 32)],
    TableFamily.IPV6: [Prefix(0x20010DB800AB << 80, 48)],
}
SPELLINGS = {
    "plain": PLAIN.encode(),
    "gzip": gzip.compress(PLAIN.encode(), mtime=0),
    "crlf": PLAIN.replace("\n", "\r\n").encode(),
    "bom": PLAIN.encode("utf-8-sig"),
    "utf-16": PLAIN.encode("utf-16"),
    "gzip of bom and crlf": gzip.compress(PLAIN.replace("\n", "\r\n").encode("utf-8-sig")),
    "upper case": PLAIN.upper().encode(),
    "no last newline": PLAIN.strip().encode(),
    "comments and blanks": ("# caf\xe9\n\n" + PLAIN.replace("\n", " # x\n \n")).encode("latin-1"),
    "repeats": (PLAIN * 2).encode(),
    "nexthops": b"192.0.2.0/24 64500\n2001:db8:ab::/48\tfe80::1\n198.51.100.7 via 192.0.2.1\n",
    "csv": b'"192.0.2.0/24","64500"\n2001:db8:ab::/48;64501\n198.51.100.7/32,\n',
}


def table_of(*texts):
    parsed = [table.parse_prefix(text) for text in texts]
    return PrefixTable(
        "test", {family: [p for f, p in parsed if f is family] for family in TableFamily}
    )


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_spelling_of_a_table_reads_the_same(tmp_path, spelling):
    (tmp_path / "table").write_bytes(SPELLINGS[spelling])
    assert table.read(tmp_path / "table").prefixes == PREFIXES


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("10.0.0.0 24", "may be a length"),
        ("203.0.113.0 255.255.255.0", "may be a length"),
        ("prefix,nexthop", "'prefix' is not a prefix"),
        ("192.0.2/24", "is not a prefix"),
        ("192.0.2.0\0/24", "is not a prefix"),
        ("192.0.2.0/33", "from 0 to 32"),
        ("2001:db8::/", "from 0 to 128"),
        ("192.0.2.0/-1", "from 0 to 32"),
        ("192.0.2.0/00000000033", "from 0 to 32"),
        ("192.0.2.9/24", "host bits set; write 192.0.2.0/24"),
        ("192.0.2.0/24 198.51.100.0/24", "is not a nexthop"),
        ("192.0.2.0/24 64500 64501", "is not a nexthop"),
    ],
)
def test_bad_line_is_reported_with_its_number(tmp_path, line, complaint):
    (tmp_path / "table").write_text(f"# routes\r\n\r\n203.0.113.0/24\r\n{line}\r\n")
    with pytest.raises(FibmirrorError, match=f"table, line 4: .*{complaint}"):
        table.read(tmp_path / "table")


@pytest.mark.parametrize(
    ("content", "complaint"),
    [(None, "No such file"), (b"# nothing\n", "no prefixes"), (SPELLINGS["gzip"][:-9], "damaged")],
)
def test_unusable_file_is_named_with_the_cause(tmp_path, content, complaint):
    if content is not None:
        (tmp_path / "table").write_bytes(content)
    with pytest.raises(FibmirrorError, match=complaint):
        table.read(tmp_path / "table")


def test_generated_table_is_repeatable_and_has_the_internets_mix():
    made = generated.table(20_000, seed=1)
    assert made == generated.table(20_000, seed=1) != generated.table(20_000, seed=2)
    assert made.name == "generated"
    assert sum(len(set(prefixes)) for prefixes in made.prefixes.values()) == 20_000
    for family, commonest, share in ((TableFamily.IPV4, 24, 0.63), (TableFamily.IPV6, 48, 0.45)):
        prefixes = made.prefixes[family]
        lengths = Counter(length for _, length in prefixes)
        assert lengths[commonest] / len(prefixes) == pytest.approx(share, abs=0.03)
        assert all(network % (1 << family.bits - length) == 0 for network, length in prefixes)


@pytest.mark.parametrize("seed", range(20))
def test_ranges_agree_with_a_search_of_every_prefix(seed):
    chance = random.Random(seed)
    lengths = chance.choices(range(9), range(1, 10), k=40)
    routes = {Prefix(chance.getrandbits(n) << 32 - n, n): hop for hop, n in enumerate(lengths)}
    ranges = Ranges(TableFamily.IPV4, routes)
    for address in (octet << 24 | rest for octet in range(256) for rest in (0, 0xFFFFFF)):
        matches = [p for p in routes if (address ^ p.network) >> 32 - p.length == 0]
        longest = max(matches, key=lambda prefix: prefix.length, default=None)
        assert ranges.hop(address) == routes.get(longest)


def test_routes_are_spread_over_every_hop():
    for routes in Workload(generated.table(5000)).routes.values():
        assert set(routes.values()) == set(range(HOPS))


def test_own_nexthops_are_kept_and_a_prefix_without_one_is_named(tmp_path):
    (tmp_path / "table").write_text("1.0.0.0/8 7\n2.0.0.0/8 via 192.0.2.1\n3.0.0.0/8 7\n")
    workload = Workload(table.read(tmp_path / "table"), own_hops=True)
    assert (list(workload.routes[TableFamily.IPV4].values()), workload.hops) == ([0, 1, 0], 2)
    (tmp_path / "table").write_text("1.0.0.0/8 7\n2.0.0.0/8\n")
    with pytest.raises(FibmirrorError, match=r"no nexthop for 2\.0\.0\.0/8"):
        Workload(table.read(tmp_path / "table"), own_hops=True)


def test_shapes_have_their_lengths_and_densities():
    found = []
    for shape in shapes.tables(5000):
        ((family, routes),) = Workload(shape).routes.items()
        (length,) = {prefix.length for prefix in routes}
        span = (max(routes).network - min(routes).network >> family.bits - length) + 1
        found.append((length, len(routes), pytest.approx(span / len(routes), rel=0.02)))
    sites = [(48, 1000, density) for density in (1, 16, 4096)]
    assert found == [(32, 5000, 1), *sites, (128, 5000, 2**20 / 5000)]


def test_reserved_ranges_get_neither_routes_nor_destinations():
    workload = Workload(table_of("0.0.0.0/0", "198.18.1.0/24", "224.0.0.0/4", "fe80::/64"))
    assert (workload.size, workload.left_out) == (1, 3)
    octets = {address >> 24 for address, _ in workload.destinations(TableFamily.IPV4, 10_000)}
    assert octets == set(range(1, 224)) - {127}
    with pytest.raises(FibmirrorError, match="reserved"):
        Workload(table_of("127.0.0.0/8"))


def test_frames_are_those_that_scapy_builds():
    ethernet = Ether(dst="02:00:00:00:00:01", src="02:00:00:00:00:02")
    datagram = UDP(sport=9, dport=9, chksum=0) / (b"x" * 18)
    for family, header in (
        (TableFamily.IPV4, IP(src="198.18.0.2", dst="192.0.2.1", id=0)),
        (TableFamily.IPV6, IPv6(src="2001:2::2", dst="2001:db8::1")),
    ):
        built = frames.udp(family, family.parse(header.dst), b"x" * 18)
        assert built == bytes(ethernet / header / datagram)
