"""Tests the search for the highest rate with no loss, between two veths of a sealed testbed."""

import pytest

from bench import gateway, lossless, results
from bench.lossless import TrialResult
from bench.results import OURS
from bench.table import TableFamily
from bench.testbed import ROUTER_MAC, SOURCES, Testbed, WrongAnswer
from fibmirror.errors import FibmirrorError

# Tests that pin a CPU or flood one with packets never run beside each other.
pytestmark = pytest.mark.xdist_group("pinned")

PREFIXES = {TableFamily.IPV4: "198.19.0.0/16", TableFamily.IPV6: "2001:2:0:100::/64"}


@pytest.mark.parametrize("limit", [1000, 1234, 777_777, 9_990_000])
@pytest.mark.parametrize("above", [TrialResult.LOSS, TrialResult.BEHIND])
def test_search_ends_just_under_the_limit_and_says_what_it_was(limit, above):
    rate, cause = lossless.search(lambda n: TrialResult.CLEAN if n <= limit else above, 10**7, 0.01)
    assert 0.99 * limit <= rate <= limit
    assert cause is above


@pytest.fixture(scope="module")
def bed():
    with Testbed() as made:
        made.add_nexthops()
        for family, prefix in PREFIXES.items():
            made.router.ip(f"route add {prefix} {made.via(family, 0)}")
        yield made


@pytest.fixture
def find(bed, tmp_path, monkeypatch):
    # A busy machine may hold the sender up for any time, and no speed is asserted here.
    monkeypatch.setattr(lossless.offered, "_GRACE", 1000)

    def run(*flags, family=TableFamily.IPV4, wire=bed.wire):
        words = [
            *("--send=gen0", "--receive=sink0", f"--router-mac={ROUTER_MAC}", "--flows=50"),
            *(f"--source={SOURCES[family]}", f"--destinations={PREFIXES[family]}", "--runs=1"),
            *("--max-rate=2000", "--seconds=0.05", f"--json={tmp_path}/out", *flags),
        ]
        try:
            with wire.entered():
                lossless.job(lossless.parser().parse_args(words))
        finally:
            assert "xdp" not in bed.wire.ip("link show sink0")
        return results.load(tmp_path / "out").rows

    return run


@pytest.mark.parametrize(("family", "smallest"), [(TableFamily.IPV4, 64), (TableFamily.IPV6, 74)])
def test_router_that_loses_nothing_reaches_the_highest_rate(bed, find, family, smallest):
    before = bed.router.kernel_forwarded()
    rows = find("--frame-sizes=64,1518", "--senders=2", family=family)
    assert [(row.point, row.samples[OURS]) for row in rows] == [(smallest, [2]), (1518, [2])]
    assert "the limit was --max-rate" in rows[0].notes[0]
    assert bed.router.kernel_forwarded() - before == 2 * 100


def test_tenants_packets_are_counted_inside_the_gateways_tunnel(find):
    with gateway.prepared(2) as ours:
        ours.bed.wire.ip("link set fabric-end xdp off")
        links = "--send=access-end", "--receive=fabric-end", "--vlan=2"
        (row,) = find(*links, "--source=10.0.0.2", "--destinations=10.1.0.0/20", wire=ours.bed.wire)
    assert row.samples[OURS] == [2]


def test_loss_of_some_flows_leaves_no_clean_rate(bed, find):
    bed.router.ip("route add blackhole 198.19.0.0/18")
    try:
        with pytest.raises(FibmirrorError, match="no rate was free of loss"):
            find()
    finally:
        bed.router.ip("route del 198.19.0.0/18")


def test_packet_that_was_not_routed_fails_the_run(bed, find):
    bed.wire.ip("link add near up type veth peer name far\nlink set far up")
    with pytest.raises(WrongAnswer, match="wrong TTL"):
        find("--send=near", "--receive=far")


@pytest.mark.parametrize(
    ("flag", "complaint"),
    [
        ("--send=eth9", "eth9 does not exist"),
        ("--receive=lo", "lo is not an Ethernet link"),
        ("--source=2001:2::2", "one family"),
        ("--vlan=5000", "at most 4,094"),
    ],
)
def test_bad_setting_is_named(find, flag, complaint):
    with pytest.raises(FibmirrorError, match=complaint):
        find(flag)
