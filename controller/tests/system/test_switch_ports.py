"""Tests the netdevs of a P4 target, which need no switch."""

import asyncio
import os
import threading
from contextlib import closing

from fibmirror.config.options import SwitchPort
from fibmirror.kernel.state import KernelState
from fibmirror.mininet.namespace import Namespace
from fibmirror.netlink import sysctls
from fibmirror.netlink.framing import Netlink
from fibmirror.targets.p4runtime.ports import SwitchPorts

PORTS = [SwitchPort("swp1", 1, "wire1"), SwitchPort("swp2", 2, "wire2")]


def add_wire(namespace, n):
    namespace.ip(f"link add wire{n} up type veth peer name far{n}\nlink set far{n} up")


def test_a_wire_may_be_absent_at_the_start_and_is_taken_when_it_appears():
    with Namespace() as namespace, namespace.entered(), closing(SwitchPorts(PORTS)) as ports:
        add_wire(namespace, 1)
        ports.check()
        ports.open()
        assert [each.partition(",")[0] for each in ports.warnings()] == ["wire2 does not exist"]
        assert "LOWER_UP" in namespace.ip("link show swp1")
        assert "LOWER_UP" not in namespace.ip("link show swp2")
        add_wire(namespace, 2)
        asyncio.run(ports.reconcile(KernelState(), True))
        assert not any("wire2" in each for each in ports.warnings())
        assert "LOWER_UP" in namespace.ip("link show swp2")


def test_the_ports_are_followed_without_a_request_on_the_loop(monkeypatch):
    send, threads = Netlink._send, set()

    def noted(*args):
        threads.add(threading.current_thread())
        send(*args)

    with Namespace() as namespace, namespace.entered(), closing(SwitchPorts(PORTS)) as ports:
        ports.open()
        add_wire(namespace, 1)
        monkeypatch.setattr(Netlink, "_send", noted)
        asyncio.run(ports.reconcile(KernelState(), True))
        monkeypatch.undo()
        assert "LOWER_UP" in namespace.ip("link show swp1")
    assert threads and threading.current_thread() not in threads


def test_the_rp_filter_that_udev_gives_a_new_netdev_is_undone_and_a_later_one_is_kept(
    tmp_path, monkeypatch
):
    setting = "ipv4/conf/swp1/rp_filter"
    udevadm = tmp_path / "udevadm"
    udevadm.write_text(f'#!/bin/sh\necho 2 > /proc/sys/net/{setting} && touch "$0.$1"')
    udevadm.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    with Namespace() as namespace, namespace.entered(), closing(SwitchPorts(PORTS[:1])) as ports:
        namespace.sysctl("ipv4/conf/default/rp_filter", 2)
        add_wire(namespace, 1)
        ports.open()
        assert (sysctls.read(setting), (tmp_path / "udevadm.settle").exists()) == (0, True)
        asyncio.run(ports.reconcile(KernelState(), True))
        namespace.sysctl(setting, 2)
        asyncio.run(ports.reconcile(KernelState(), True))
        assert sysctls.read(setting) == 2


def test_a_host_on_a_wire_is_made_to_finish_its_checksums():
    with Namespace() as namespace, Namespace() as host:
        namespace.ip(f"link add wire1 type veth peer name eth0 netns {host.path}")
        with namespace.entered(), closing(SwitchPorts(PORTS[:1])) as ports:
            ports.open()
        assert "tx-checksumming: off" in host.run("ethtool -k eth0").stdout
