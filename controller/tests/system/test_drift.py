"""Checks that `verify` fails when someone else changes the device."""

import mmap

from finsy.proto import p4r

from bench.bpf import map_of
from fibmirror.kernel import prefix
from fibmirror.kernel.values import Family
from fibmirror.pipeline import tables
from fibmirror.pipeline.actions import Stop
from fibmirror.pipeline.reasons import Reason
from fibmirror.targets.p4runtime.program import P4Program
from fibmirror.targets.p4runtime.wire import Schema
from fibmirror.targets.xdp import encoding
from rig import bmv2


def assert_drift(net, *words):
    done = net.router.cli("verify")
    assert done.returncode == 1
    for word in words:
        assert word in done.stdout


def test_verify_finds_an_entry_that_was_added_to_the_switch_or_taken_from_it(bmv2_net):
    schema = Schema(P4Program.load().p4info)
    screen = tables.DESTINATION_SCREEN[Family.IPV4]
    request = p4r.WriteRequest()
    for kind, text in ((p4r.Update.INSERT, "198.18.0.0/15"), (p4r.Update.DELETE, "10.0.1.1/32")):
        entry = request.updates.add(type=kind).entity.table_entry
        schema.set_key(entry, (screen, 0), prefix.parse(text))
        entry.action.action.CopyFrom(schema.action(screen, Stop(Reason.BLACKHOLE)))

    bmv2.tamper(bmv2_net.namespace, request.SerializeToString())
    assert_drift(
        bmv2_net,
        "198.18.0.0/15: expected nothing, found stop(reason=64)",
        "10.0.1.1/32: expected stop(reason=11), found nothing",
    )


def test_verify_finds_a_word_that_was_changed_in_the_trie(xdp_net):
    root = encoding.root((tables.DESTINATION_SCREEN[Family.IPV6], 0))
    with map_of(xdp_net.router.controller.pid, "trie") as fd, mmap.mmap(fd, 4096) as words:
        words[8 * root : 8 * root + 8] = bytes(8)
    assert_drift(xdp_net, "ipv6_destination_screen[0] fe80::/10: expected value")
