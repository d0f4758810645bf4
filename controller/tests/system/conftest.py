from contextlib import ExitStack

import pytest

from fibmirror.mininet.namespace import Namespace
from rig import bmv2
from rig.triangle import triangle
from system.xdp_device import BASE, Bench

NEEDS_BMV2 = pytest.mark.skipif(not bmv2.installed(), reason=f"{bmv2.PROGRAM} is not on PATH")


@pytest.fixture(params=["xdp", pytest.param("bmv2", marks=NEEDS_BMV2)])
def each_target(request):
    return request.param


@pytest.fixture
def net(each_target):
    with triangle(each_target) as running:
        yield running


@pytest.fixture
def xdp_net():
    with triangle("xdp") as running:
        yield running


@pytest.fixture
def bmv2_net():
    if not bmv2.installed():
        pytest.skip(f"{bmv2.PROGRAM} is not on PATH")
    with triangle("bmv2") as running:
        yield running


@pytest.fixture
def start_xdp():
    with Namespace() as namespace, namespace.entered(), ExitStack() as stack:

        def started(*arguments, **settings):
            bench = Bench(*arguments, **settings)
            stack.callback(bench.close)
            return bench

        yield started


@pytest.fixture
def running_xdp(start_xdp):
    bench = start_xdp()
    bench.write(BASE)
    bench.attach()
    return bench
