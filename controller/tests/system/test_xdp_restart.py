"""Tests what becomes of the XDP program and its traffic as controllers come and go."""

import json

import pytest

from bench import generated
from bench.testbed import Testbed, batch_of
from bench.workload import Workload
from chaos.probes import ProbeSender
from fibmirror.targets.xdp import native
from rig.waiting import until

# Tests that pin a CPU or flood one with packets never run beside each other.
pytestmark = pytest.mark.xdist_group("pinned")

WORKLOAD = Workload(generated.table(2000))
HOPS = {
    (family, address): hop
    for family in WORKLOAD.routes
    for address, hop in WORKLOAD.destinations(family, 100)
}


@pytest.fixture
def bed():
    with Testbed() as made:
        made.add_nexthops()
        made.load(batch_of(WORKLOAD.routes))
        yield made


def programs(bed):
    links = json.loads(bed.router.run("ip -j link show").stdout)
    return {link["xdp"]["prog"]["id"] for link in links if "xdp" in link}


def kill(router):
    router.controller.kill()
    router.controller.wait()


def more(traffic):
    sent = len(traffic.probes)
    until(lambda: len(traffic.probes) > sent + len(HOPS), "more traffic", 60)


def assert_delivered(traffic):
    assert [str(p) for p in traffic.probes if p.gateways != [HOPS[p.family, p.address]]] == []


def test_a_restart_adopts_the_program_and_an_upgrade_replaces_it(bed, tmp_path):
    upgrade = tmp_path / "fibmirror.bpf.o"
    upgrade.write_bytes(native.OBJECT.read_bytes() + b"\0")
    router = bed.start_controller()
    first = programs(bed)
    with ProbeSender(bed, list(HOPS), 1000) as traffic:
        more(traffic)
        kill(router)
        more(traffic)
        router.start()
        more(traffic)
    assert_delivered(traffic)
    assert (programs(bed), router.forwarded()) == (first, len(traffic.probes))
    assert "took 0 writes" in router.log()

    with ProbeSender(bed, list(HOPS), 1000) as traffic:
        router.stop_controller()
        router.flags.append(f"--xdp-object={upgrade}")
        router.start()
        more(traffic)
    assert_delivered(traffic)
    assert len(programs(bed) - first) == len(programs(bed)) == 1
    assert "of another version" in router.log()
    assert bed.router.kernel_forwarded() == 0
    assert router.api.verify()["clean"]


def test_linux_takes_over_from_a_controller_that_stays_away(bed):
    router = bed.start_controller(["--stale-after=2"])
    with ProbeSender(bed, list(HOPS), 1000) as traffic:
        more(traffic)
        assert bed.router.kernel_forwarded() == 0
        kill(router)
        until(bed.router.kernel_forwarded, "the program to go stale", 60)
        more(traffic)
        router.start()
        resumed = len(traffic.probes) + 1
        more(traffic)
    assert_delivered(traffic)
    punted = [number for number, probe in enumerate(traffic.probes) if probe.punted]
    assert punted == list(range(punted[0], punted[-1] + 1))
    assert punted[-1] < resumed
    assert router.api.counters()["punted"]["stale"] == len(punted) == bed.router.kernel_forwarded()
