"""Runs the full-table check on a small generated table, with the faults that it must notice."""

import subprocess
import sys

import pytest

from bench import fulltable, generated
from bench.table import TableFamily
from bench.testbed import Testbed, WrongAnswer, batch_of
from bench.workload import Workload
from rig import bmv2

NEEDS_BMV2 = pytest.mark.skipif(not bmv2.installed(), reason=f"{bmv2.PROGRAM} is not installed")


@pytest.mark.long("bmv2")
@pytest.mark.parametrize("target", ["xdp", pytest.param("bmv2", marks=NEEDS_BMV2)])
def test_table_is_forwarded_as_the_kernel_says_and_replacing_a_hop_stays_cheap(target):
    command = [sys.executable, "-m", "bench.fulltable", f"--target={target}", "--routes=20000"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count("verify is clean") == 2
    assert done.stdout.count("by the data plane: 10,000, by the kernel: 0") == 2
    assert done.stdout.count("with 20,000 routes") == 4


@pytest.fixture
def loaded():
    workload = Workload(generated.table(500))
    with Testbed(exits=2) as bed:
        router = bed.start_controller()
        bed.add_nexthops()
        bed.load(batch_of(workload.routes))
        router.wait()
        yield bed, router, fulltable.choose_probes(workload, 400)


def test_frame_for_the_wrong_gateway_is_noticed(loaded):
    bed, router, probes = loaded
    gateway, other = bed.gateway(TableFamily.IPV6, 0), bed.gateway(TableFamily.IPV6, 2)
    bed.router.ip(f"neigh replace {gateway.address} lladdr {other.mac} dev {gateway.port}")
    router.wait()
    with pytest.raises(WrongAnswer, match="a wrong frame came out"):
        fulltable.check_forwarding(bed, router, probes)


def test_right_frames_from_the_kernel_do_not_pass(loaded):
    bed, router, probes = loaded
    # No data plane knows a packet's mark, so this rule has everything IPv4 punted.
    bed.router.ip("rule add fwmark 1 blackhole")
    router.wait()
    with pytest.raises(WrongAnswer, match="by the data plane: 200, by the kernel: 200"):
        fulltable.check_forwarding(bed, router, probes)
