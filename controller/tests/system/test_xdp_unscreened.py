"""The flags that spare an IPv4 packet its screens must never let a screened address pass."""

from dataclasses import replace
from ipaddress import ip_network

import pytest

from bench import frames
from bench.table import TableFamily
from fibmirror.kernel import prefix
from fibmirror.kernel.values import LOOPBACK
from fibmirror.pipeline import actions as do
from fibmirror.pipeline import tables
from fibmirror.pipeline.reasons import Reason
from fibmirror.targets.xdp.trie import Tries
from system.xdp_device import BASE, ROUTED, ROUTES, V4

VRF, OTHER = 3, "198.18.0.2"
DESTINATIONS, SOURCES = (tables.DESTINATION_SCREEN[V4], 0), (tables.SOURCE_SCREEN[V4], 0)
OF_THE_VRF = tables.VRF_SCREEN, VRF
SCREENS = pytest.mark.parametrize(
    "screen", [DESTINATIONS, SOURCES, OF_THE_VRF], ids=["destination", "source", "vrf"]
)
STOP = do.Stop(Reason.MARTIAN)


@pytest.fixture
def router(running_xdp):
    ways_in = tables.INTERFACES, LOOPBACK
    running_xdp.write(
        {
            ways_in: dict.fromkeys(BASE[ways_in], replace(ROUTED, vrf=VRF)),
            ROUTES[V4]: {prefix.parse("0.0.0.0/0"): do.UseNexthop(1)},
        }
    )
    return running_xdp


def is_stopped(router, screen, address):
    source, destination = (OTHER, address) if screen == DESTINATIONS else (address, OTHER)
    sent = frames.udp(
        TableFamily.IPV4, TableFamily.IPV4.parse(str(destination)), b"", source=str(source)
    )
    return {Reason.FORWARDED: False, STOP.reason: True}[router.send(sent)[0]]


def listed(screen, text, action=STOP):
    return {screen: {prefix.parse(text): action}}


def flags_of(router, screen):
    control = router.device._program.control
    held = control.unscreened_destinations if screen == DESTINATIONS else control.unscreened_sources
    return held.flags


@SCREENS
def test_a_prefix_of_any_length_stops_its_addresses_and_no_others(router, screen):
    for length in range(3, 33):
        network = ip_network(("91.173.215.109", length), strict=False)
        edges = network[0] - 1, network[0], network[-1], network[-1] + 1
        router.write(listed(screen, str(network)))
        assert [is_stopped(router, screen, each) for each in edges] == [False, True, True, False]
        router.write(listed(screen, str(network), None))
        assert not any(is_stopped(router, screen, each) for each in edges)
        assert all(flags_of(router, screen))


@pytest.mark.parametrize("other", [(SOURCES, "10.1.0.1"), (OF_THE_VRF, "10.0.0.1")])
def test_a_flag_stays_clear_until_its_last_prefix_has_gone_even_across_a_restart(
    router, start_xdp, other
):
    router.write(listed(SOURCES, "10.0.0.1"))
    router.write(listed(*other))
    router.write(listed(*other, do.Stop(Reason.OWN_SOURCE)))
    router.close()
    successor = start_xdp()
    assert successor.device.adopted
    successor.write(listed(*other, None))
    assert is_stopped(successor, SOURCES, "10.0.0.1")
    successor.write(listed(SOURCES, "10.0.0.1", None))
    assert all(flags_of(successor, SOURCES))


@SCREENS
def test_a_flag_is_clear_all_the_while_that_its_prefix_is_written(router, screen, monkeypatch):
    all_set, write = [], Tries.write

    def watched(*given):
        all_set.append(all(flags_of(router, screen)))
        write(*given)
        all_set.append(all(flags_of(router, screen)))

    monkeypatch.setattr(Tries, "write", watched)
    router.write(listed(screen, "10.0.0.1"))
    router.write(listed(screen, "10.0.0.1", None))
    assert all_set == [False] * 4


@SCREENS
def test_a_flag_that_someone_else_has_set_is_repaired(router, screen):
    router.write(listed(screen, "10.0.0.1"))
    flags = flags_of(router, screen)
    flags[list(flags).index(0)] = 1
    assert not is_stopped(router, screen, "10.0.0.1")
    router.read()
    assert is_stopped(router, screen, "10.0.0.1")
