"""Checks that a BGP session through a switch's CPU port outlasts the controller's absence."""

import re
import shutil
import tempfile
import time

import pytest

from rig.waiting import until

HOLD_TIME = 9
CONFIG = """
router id {own};
protocol device {{ }}
protocol kernel {{ ipv4 {{ export where source = RTS_BGP; }}; }}
protocol static {{ ipv4; {static} }}
protocol bgp peer {{
    local {own} as {asn};
    neighbor {other} external;
    hold time {hold};
    connect delay time 1;
    ipv4 {{ import all; export all; }};
}}
"""


def start_bird(namespace, folder, log, **settings):
    config, control = folder / f"{settings['asn']}.conf", folder / f"{settings['asn']}.ctl"
    config.write_text(CONFIG.format(hold=HOLD_TIME, **settings))
    namespace.start(["bird", "-f", "-c", config, "-s", control], log)

    def session():
        """Its hold time, if it is established."""
        shown = namespace.run(["birdc", "-s", control, "show protocols all peer"], check=False)
        timer = re.search(r"Hold timer:\s+[\d.]+/(\d+)", shown.stdout)
        return "Established" in shown.stdout and int(timer[1])

    return session


@pytest.mark.skipif(not shutil.which("bird"), reason="bird is not installed")
def test_a_session_with_a_short_hold_time_survives_a_killed_controller(bmv2_net, tmp_path):
    net, ours, theirs = bmv2_net, "10.0.2.1", "10.0.2.2"
    net.hosts[2].ip("address add 198.18.0.1/32 dev lo")
    with tempfile.TemporaryFile() as log:
        announced = "route 198.18.0.0/16 unreachable;"
        start_bird(net.hosts[2], tmp_path, log, own=theirs, other=ours, asn=64502, static=announced)
        session = start_bird(
            net.namespace, tmp_path, log, own=ours, other=theirs, asn=64501, static=""
        )
    until(lambda: "bird" in net.namespace.ip("route show 198.18.0.0/16"), "the route", 60)
    net.router.wait()
    assert session() == HOLD_TIME
    with tempfile.TemporaryFile() as changes:
        net.namespace.start("ip -4 monitor route", changes)
        net.router.kill_controller()
        assert net.ping("198.18.0.1")
        # A session whose punts needed the controller would have timed out by then.
        time.sleep(HOLD_TIME + 0.5)
        assert session() == HOLD_TIME
        net.router.start()
        assert session() == HOLD_TIME
        changes.seek(0)
        assert changes.read() == b""
    assert net.forwarders("198.18.0.1") == (6, 0)
    assert net.router.status()["writes"] == 0
