"""A ruleset costs no more than in proportion to its size. Work is counted, not timed."""

import sys
import tracemalloc

import pytest

from fibmirror.firewall.context import Environment
from fibmirror.kernel.values import Family, Link
from fibmirror.mininet.namespace import Namespace
from fibmirror.mirror.firewall_worker import CompileOrder, FirewallWorker
from system.firewall.walls import fate, forward_chain, nft


def rules(count):
    return forward_chain(
        *(
            f"ip saddr 11.{n >> 8}.{n & 255}.0/24 {('tcp', 'udp')[n % 2]} dport {n + 10} "
            + ("accept", "drop", "drop")[n % 3]
            for n in range(count)
        ),
        "udp dport 9 drop",
    )


def stateful_rules(count):
    return rules(count).replace("accept;", "drop;\nct state established accept")


def blocklist(count):
    listed = (f"{11 + (n >> 15)}.{n >> 7 & 255}.{2 * n & 255}.0/24" for n in range(count))
    elements = ", ".join([*listed, "10.0.1.2"])
    named = f"set s {{ type ipv4_addr; flags interval; elements = {{ {elements} }}; }}"
    return forward_chain("ip saddr @s udp dport 9 drop", before=named)


def cost(text):
    """The lines of Python that reading and compiling it run, and the most memory that they hold."""
    links = {n: Link(n, f"e{n}", bytes([2, 0, 0, 0, 0, n])) for n in (2, 3)}
    around = Environment(links, frozenset(links), dict.fromkeys(Family, 32768), True, True)
    lines, before = 0, sys.gettrace()

    def count(*_):
        nonlocal lines
        lines += 1
        return count

    with Namespace() as namespace:
        namespace.run("nft -f -", stdin=text + "\n")
        with namespace.entered():
            tracemalloc.start()
            sys.settrace(count)
            try:
                made = FirewallWorker().run(CompileOrder([], around, {}, poll=True))
            finally:
                sys.settrace(before)
                memory = tracemalloc.get_traced_memory()[1]
                tracemalloc.stop()
    assert made.compiled.classifiers[Family.IPV4].rows.rows
    return lines, memory


@pytest.mark.parametrize(
    ("ruleset", "size"),
    [
        (rules, 500),
        (blocklist, 5000),
        pytest.param(rules, 10_000, marks=pytest.mark.long),
        pytest.param(stateful_rules, 10_000, marks=pytest.mark.long),
    ],
)
def test_ten_times_the_size_is_about_ten_times_the_work_and_memory(ruleset, size):
    for small, large in zip(cost(ruleset(size // 10)), cost(ruleset(size)), strict=True):
        assert large < 13 * small


@pytest.mark.long
@pytest.mark.parametrize(("ruleset", "size"), [(rules, 10_000), (blocklist, 100_000)])
def test_a_large_ruleset_is_offloaded_whole(xdp_net, ruleset, size):
    nft(xdp_net, ruleset(size))
    assert [fate(xdp_net, port) for port in (9, 8)] == [(False, "filtered"), (True, "forwarded")]
    assert not xdp_net.router.status()["warnings"]
