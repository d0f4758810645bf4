"""Compares with Linux the P4 that only Tofino's builds have, by compiling it for BMv2.

That is its hash, its way to a quoted IPv6 header, and the `internet` profile's lookup.
"""

import re
import shutil

import pytest

from differential import casebook, script
from differential.pair import Subject
from differential.player import Player
from fibmirror.compiler import bmv2 as compiler
from fibmirror.compiler import sources
from rig import bmv2

pytestmark = [
    pytest.mark.long,
    pytest.mark.skipif(not bmv2.installed(), reason=f"{bmv2.PROGRAM} is not on PATH"),
    pytest.mark.skipif(not shutil.which("p4c"), reason="p4c is not on PATH"),
]

SRV6 = "HEADEND|INLINE|ENDPOINTS|PSP|NEXT_CSID|BINDING_SIDS"
LEFT_OUT = f"RULES|OTHER_TABLES|SOURCE_ROUTES|RESILIENT_GROUPS|{SRV6}"
ADDED = """
#define WITH_SHORT_LOOKAHEAD 1
#define WITH_ONE_QUOTE 1
#define WITH_MAIN_ONLY 1
#define WITH_LONG_ROUTES 1
#define MAIN_IPV6_LONG_ROUTES_SIZE 4
"""
HASHES = """
#define DECLARE_HASH(name, algorithm)
#define HASH(name, result, ...) hash(result, HashAlgorithm.crc16, 16w0, __VA_ARGS__, 32w1 << 16)
#include "../tofino/hashes.p4"
"""
SHARED = (
    "paths/icmp_errors_follow_their_flow",
    "paths/under_policy_1_an_icmp_error_is_hashed_by_its_own_header",
    "multipath/policy_0_ignores_ports_and_reads_the_flow_label",
    "multipath/policy_1_reads_ports_and_ignores_the_flow_label",
    "routes/longest_prefix_wins_up_to_its_edges",
    "routes/reject_routes_answer_as_linux_does",
)
OWN = """
case ends_that_count_up_together_are_spread
ip route add 198.18.0.0/16 nexthop via 10.0.1.2 nexthop via 10.0.2.2 nexthop via 10.0.4.2
ip -6 route add 2001:db8::/32 nexthop via fc00:1::2 nexthop via fc00:2::2 nexthop via fc00:4::2
spread e3 to=198.18.0.1 from=172.16.0.1 vary=ends => dataplane followed
spread e3 to=2001:db8::1 from=fd00::1 vary=ends => dataplane followed

case the_longest_prefix_wins_on_both_sides_of_64
ip -6 route add default via fc00:4::2
ip -6 route add 2001:db8::/63 via fc00:1::2
ip -6 route add 2001:db8::/64 via fc00:1::3
ip -6 route add 2001:db8::/65 via fc00:2::2
ip -6 route add 2001:db8::1/128 via fc00:2::3
ip -6 route add throw 2001:db8::2/128
send e3 to=2001:db8::1 => dataplane e2 02:00:00:00:02:03
send e3 to=2001:db8::2 => kernel icmp:1/0
send e3 to=2001:db8::7fff:ffff:ffff:ffff => dataplane e2 02:00:00:00:02:02
send e3 to=2001:db8:0:0:8000:: => dataplane e1 02:00:00:00:01:03
send e3 to=2001:db8:0:1::1 => dataplane e1 02:00:00:00:01:02
send e3 to=2001:db8:0:2::1 => dataplane e4
verify
ip -6 route del 2001:db8::/65
ip -6 route replace 2001:db8::1/128 via fc00:4::2
send e3 to=2001:db8::3 => dataplane e1 02:00:00:00:01:03
send e3 to=2001:db8::1 => dataplane e4
verify

case long_routes_without_room_punt_only_their_64
ip -6 route add 2001:db8::/32 via fc00:1::2
ip -6 route add 2001:db8::1/128 via fc00:2::2
ip -6 route add 2001:db8::2/128 via fc00:2::2
ip -6 route add 2001:db8::3/128 via fc00:2::2
send e3 to=2001:db8::3 => dataplane e2
ip -6 route add 2001:db8:0:1::1/128 via fc00:4::2
ip -6 route add 2001:db8:0:1::2/128 via fc00:4::2
send e3 to=2001:db8:0:1::1 => kernel e4
send e3 to=2001:db8:0:1::2 => kernel e4
send e3 to=2001:db8:0:2::1 => dataplane e1
send e3 to=2001:db8::3 => dataplane e2
status ~ main.ipv6_long_routes holds 4 entries
verify
ip -6 route del 2001:db8::3/128
eventually e3 to=2001:db8:0:1::2 => dataplane e4
verify

case a_suppressed_route_counts_only_if_main_is_searched_again
fresh
ip route add default via 10.0.1.2
ip route add 198.18.0.0/16 via 10.0.2.2
ip rule add pref 10 lookup main suppress_prefixlength 0
send e3 to=198.19.0.1 => dataplane e1
ip rule add pref 20 blackhole
send e3 to=198.18.0.1 => dataplane e2
send e3 to=198.19.0.1 => dataplane nothing
"""
CASES = {name: casebook.load()[name] for name in SHARED} | {
    name: script.parse(text) for name, text in casebook.split(OWN)
}


@pytest.fixture(scope="module")
def player(tmp_path_factory):
    out = tmp_path_factory.mktemp("pipeline")
    with sources.overlaid(None) as tree:
        profile, externs = tree / "bmv2/profile.p4", tree / "bmv2/externs.p4"
        profile.write_text(re.sub(f"#define WITH_({LEFT_OUT}) 1", "", profile.read_text()) + ADDED)
        macros, _ = externs.read_text().split("control Hashes")
        externs.write_text(macros + HASHES)
        compiler.build("p4c", out, tree)
    # With a capacity, the tester allows punts for lack of room.
    flags = f"--pipeline={out}", "--capacity=main.ipv6_routes=1000"
    with Player(Subject("bmv2", flags)) as kept:
        yield kept


@pytest.mark.parametrize("name", CASES)
def test_tofinos_own_p4_forwards_as_linux_does(player, name):
    player.play(CASES[name], strict=True)
