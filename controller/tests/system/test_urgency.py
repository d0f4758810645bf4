"""Checks that, with the default settings, a drop rule does not wait behind other work.

The allowance is ten times the promise, for a busy machine. `make urgency` measures the time.
"""

import time

import pytest

FAR = "198.18.0.1"
ALLOWANCE_SECONDS = 0.5
DROP_POLICY = (
    "add table ip t; add chain ip t c { type filter hook forward priority 0; policy drop; }"
)


def add_addresses(net):
    net.namespace.ip("\n".join(f"addr add 100.64.{n >> 8}.{n & 255} dev lo" for n in range(4000)))


def add_a_source_route_to_many(net):
    routes = [f"2001:db8:{n:x}::/48 from fd00::/16 via fc00:2::2" for n in range(1000)]
    routes += [f"::/0 from fd01:0:{n:x}::/48 via fc00:3::2" for n in range(100)]
    net.namespace.ip("\n".join(f"route add {route}" for route in routes))
    net.router.wait()
    net.namespace.ip("route add ::/0 from fd02::/48 via fc00:3::2")


def add_metrics(net):
    route = "route add 198.19.0.0/16 via 10.0.3.2"
    net.namespace.ip("\n".join(f"{route} metric {n}" for n in range(1000)))


def restart(net):
    net.router.stop_controller()
    net.router.launch()


@pytest.mark.parametrize("work", [add_addresses, add_a_source_route_to_many, add_metrics, restart])
def test_a_drop_policy_does_not_wait_behind_other_work(xdp_net, work):
    net = xdp_net
    net.hosts[2].ip(f"addr add {FAR}/32 dev lo")
    net.namespace.ip("route add default via 10.0.2.2")
    net.router.wait()
    assert net.forwarders(FAR) == (6, 0)
    work(net)
    net.namespace.run(["nft", DROP_POLICY])
    time.sleep(ALLOWANCE_SECONDS)
    assert not net.hosts[1].answers(FAR)
