"""Measures how long the data plane goes on forwarding what Linux has been told to drop.

The time runs from the kernel's event to the arrival of the last packet of a steady stream.
"""

import argparse
import select
import signal
import socket
import statistics
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager

from fibmirror.netlink import framing
from fibmirror.netlink.framing import Events
from rig import bmv2
from rig.triangle import Triangle, triangle

_FAR = "198.18.0.1", 9
_GAP_SECONDS = 0.001
_QUIET_SECONDS = 0.5
_LONGEST_SECONDS = 10
_CHAIN = "add table ip t; add chain ip t c { type filter hook forward priority 0; policy drop; }"
_FORWARDING = "sysctl net.ipv4.conf.e1.forwarding"
# A command, its undoing, and the protocol and group of its event.
_CHANGES = {
    "drop policy": (f"nft '{_CHAIN}'", "nft delete table ip t", framing.NETLINK_NETFILTER, 7),
    "blackhole": (f"ip route add blackhole {_FAR[0]}", f"ip route del {_FAR[0]}", 0, 7),
    "forwarding off on a link": (f"{_FORWARDING}=0", f"{_FORWARDING}=1", 0, 24),
}


@contextmanager
def _controller(net: Triangle, state: str) -> Iterator[None]:
    router = net.router
    assert router.controller
    if state == "hung":
        router.controller.send_signal(signal.SIGSTOP)
    elif state != "running":
        router.kill_controller()
    if state == "restarting":
        router.launch()
    yield
    router.controller.send_signal(signal.SIGCONT)


def _leak(net: Triangle, command: str, protocol: int, group: int) -> float:
    with ExitStack() as stack:
        with net.hosts[1].entered():
            sender = stack.enter_context(socket.socket(type=socket.SOCK_DGRAM))
        with net.hosts[2].entered():
            receiver = stack.enter_context(socket.socket(type=socket.SOCK_DGRAM))
        with net.namespace.entered():
            events = stack.enter_context(closing(Events((group,), protocol)))
        receiver.bind(_FAR)
        sender.sendto(b"first", _FAR)
        if not select.select([receiver], [], [], _LONGEST_SECONDS)[0]:
            raise RuntimeError("no packet arrives before the change")
        change = net.namespace.start(command, stack.enter_context(open("/dev/null", "wb")))
        began = last = due = time.monotonic()
        changed = 0.0
        while (now := time.monotonic()) < began + _LONGEST_SECONDS:
            if changed and now > max(last, changed) + _QUIET_SECONDS:
                break
            if now >= due:
                sender.sendto(b"probe", _FAR)
                due = now + _GAP_SECONDS
            sources: list[socket.socket | Events] = [receiver] if changed else [receiver, events]
            ready = select.select(sources, [], [], max(due - time.monotonic(), 0))[0]
            if events in ready:
                changed = time.monotonic()
            if receiver in ready:
                receiver.recv(100)
                last = time.monotonic()
        if change.wait() or not changed:
            raise RuntimeError(f"`{command}` changed nothing")
    return max(last - changed, 0)


def _measure(net: Triangle, state: str, change: str) -> float:
    command, undo, protocol, group = _CHANGES[change]
    net.ping(_FAR[0])
    net.router.wait()
    if net.forwarders(_FAR[0]) != (6, 0):
        raise RuntimeError("the stream is not offloaded before the change")
    with _controller(net, state):
        seconds = _leak(net, command, protocol, group)
    net.namespace.run(undo)
    net.router.start()
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m chaos.urgency", description=__doc__)
    parser.add_argument("--target", choices=["xdp", "bmv2"])
    parser.add_argument("--runs", type=int, default=5)
    options = parser.parse_args()
    targets = [options.target] if options.target else ["xdp", *["bmv2"] * bmv2.installed()]
    print("Milliseconds, median (greatest)\n\n| Target | Controller |", " | ".join(_CHANGES), "|")
    for target in targets:
        with triangle(target) as net:
            net.hosts[2].ip(f"addr add {_FAR[0]}/32 dev lo")
            net.namespace.ip("route add default via 10.0.2.2")
            for state in ("running", "hung", "dead", "restarting"):
                cells = []
                for change in _CHANGES:
                    times = [1000 * _measure(net, state, change) for _ in range(options.runs)]
                    cells.append(f"{statistics.median(times):.0f} ({max(times):.0f})")
                print(f"| {target} | {state} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
