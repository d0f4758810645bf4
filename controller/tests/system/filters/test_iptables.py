"""Checks which iptables-legacy rules count as filters of transit traffic."""

from pathlib import Path

import pytest

from system.filters.cases import V4, V6, on, reassembly

HARMLESS = {
    "legacy input": ["iptables-legacy -A INPUT -j DROP", "ip6tables-legacy -P INPUT DROP"],
    "legacy empty tables": ["iptables-legacy -t nat -S", "ip6tables-legacy -t mangle -S"],
    "legacy unused chain": ["iptables-legacy -N spare", "iptables-legacy -A spare -j DROP"],
}


@pytest.mark.parametrize(("tool", "families"), [("iptables", V4), ("ip6tables", V6)])
@pytest.mark.parametrize(
    ("table", "name"), [("raw", "PREROUTING"), ("filter", "FORWARD"), ("mangle", "POSTROUTING")]
)
def test_legacy_rules_and_policies_are_polled(box, tool, families, table, name):
    found = on([0], families, f"{tool}-legacy chain {table} {name}")
    box.run(f"{tool}-legacy -t {table} -A OUTPUT -j ACCEPT")
    for change, expected in [
        (f"-A {name} -j ACCEPT", found),
        (f"-F {name}", {}),
        (f"-P {name} DROP", found),
        (f"-P {name} ACCEPT", {}),
    ]:
        box.run(f"{tool}-legacy -t {table} {change}")
        assert box.scan() == expected, change


def test_scanning_creates_no_legacy_table(box):
    with box.namespace.entered():
        listings = list(Path("/proc/thread-self/net").glob("ip*_tables_names"))
        assert not any(listing.read_text() for listing in listings)


@pytest.mark.parametrize(("tool", "families"), [("iptables", V4), ("ip6tables", V6)])
def test_legacy_rule_that_tracks_turns_on_reassembly(box, tool, families):
    box.run(f"{tool}-legacy -A INPUT -m state --state NEW")
    assert box.scan() == reassembly(families, f"{tool}-legacy table filter")
