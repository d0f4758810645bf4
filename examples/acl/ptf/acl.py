"""Tests the ACL in both styles. Run it with `make ptf P4=examples/acl`."""

from ptf import testutils
from ptf.base_tests import BaseTest

from fibmirror.pipeline.reasons import Reason
from harness.case import Case
from harness.entries import write_entries
from harness.names import V4
from harness.packets import TCP, Packet
from harness.steps import Send, WriteEntries

RULE = {"table": "acl", "priority": 1, "match": {"destination_port": 23}, "action_name": "deny"}
NO_TELNET = {"table_entries": [RULE]}


class EntryStopsTelnet(BaseTest):
    def runTest(self):
        telnet = {"ip_dst": "198.18.2.9", "tcp_dport": 23}
        sent = testutils.simple_tcp_packet(eth_dst="02:f1:01:01:00:00", ip_ttl=64, **telnet)
        routed = testutils.simple_tcp_packet(
            eth_src="02:f1:01:02:00:00", eth_dst="02:f1:02:02:00:00", ip_ttl=63, **telnet
        )
        testutils.send_packet(self, 1, sent)
        testutils.verify_packet(self, routed, 2)

        write_entries(NO_TELNET)
        testutils.send_packet(self, 1, sent)
        testutils.verify_no_other_packets(self, timeout=1)


class DeniedPacketDoesNotReachLinuxEither(Case):
    families = (V4,)
    steps = (
        Send(Packet("10.0.1.1", protocol=TCP, ports=(1024, 23)), Reason.LOCAL),
        WriteEntries(NO_TELNET),
        Send(Packet("10.0.1.1", protocol=TCP, ports=(1024, 23)), Reason.BLACKHOLE),
        Send(Packet("10.0.1.1", protocol=TCP, ports=(1024, 22)), Reason.LOCAL),
        Send(Packet("10.0.2.2", protocol=TCP, ports=(1024, 22)), "eth2"),
    )
