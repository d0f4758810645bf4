"""Checks that IPVS and ILA punt only the addresses that they rewrite."""

import pytest

from fibmirror.kernel.filters import Reach
from system.filters.cases import V4, V6, on


@pytest.mark.long
@pytest.mark.guest("ipvs")
def test_ipvs_is_narrowed_to_its_masqueraded_servers(box):
    box.ip("link set dev a up\naddress add 10.0.0.1/24 dev a\naddress add fc00::1/64 dev a nodad")
    box.run(
        "ipvsadm -A -u 10.0.0.1:9 -s rr -p 60",
        "ipvsadm -a -u 10.0.0.1:9 -r 10.0.0.2 -m",
        "ipvsadm -a -u 10.0.0.1:9 -r 10.0.0.3 -g",
    )
    assert box.scan() == on([0], V4, "IPVS", [Reach.FRAGMENTS, Reach.ICMP, Reach.SOURCES])
    assert box.prefixes(Reach.SOURCES, *V4) == {"10.0.0.2/32"}
    box.run("ipvsadm -A -t [fc00::1]:80 -s rr", "ipvsadm -a -t [fc00::1]:80 -r [fc00::2]:81 -m")
    assert box.prefixes(Reach.SOURCES, *V6) == {"fc00::2/128"}
    box.run("ipvsadm -C")
    assert box.scan() == on([0], V6, "IPVS", [Reach.FRAGMENTS])


@pytest.mark.long
@pytest.mark.guest("ipvs")
def test_ila_is_narrowed_to_its_locators(box):
    box.run(
        "modprobe ila", "ip ila add loc_match 2001:db8:1:2 loc 2001:db8:3:4 csum-mode no-action"
    )
    assert box.prefixes(Reach.DESTINATIONS, *V6) == {"2001:db8:1:2::/64"}
