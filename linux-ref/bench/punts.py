"""Measures what the punt path of a P4 target carries, on BMv2.

Each ping to the router is one packet-in and one packet-out.
"""

import os
import re
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from fibmirror.process import resident
from rig.triangle import Triangle, triangle

ROUTER = "10.0.1.1"
PING_SECONDS, IN_FLIGHT = 10, 24
FLOOD_SECONDS, PROBES_A_SECOND = 5, 100
FLOOD_RATES = 2000, 8000


def _ping(net: Triangle, flags: str) -> tuple[int, float, float]:
    """The replies, the seconds that they took, and the slowest of them in ms."""
    said = net.hosts[1].run(f"ping -q -n {flags} {ROUTER}", check=False).stdout
    totals = re.search(r"(\d+) received.*time (\d+)ms", said)
    assert totals, said
    slowest = re.search(r"= [\d.]+/[\d.]+/([\d.]+)/", said)
    return int(totals[1]), int(totals[2]) / 1000, float(slowest[1]) if slowest else float("nan")


def _cpu_seconds(pid: int) -> float:
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def _round_trips(net: Triangle, size: int) -> None:
    assert net.router.controller and net.router.switch
    (punt,) = net.router.residents(resident.PUNT)
    pids = punt, net.router.switch.pid
    before = [_cpu_seconds(pid) for pid in pids]
    replies, seconds, _ = _ping(
        net, f"-f -l {IN_FLIGHT} -c 1000000 -w {PING_SECONDS} -s {size - 42}"
    )
    ours, switch = (
        1e6 * (_cpu_seconds(p) - t) / replies for p, t in zip(pids, before, strict=True)
    )
    print(
        f"{size}-byte frames: {replies / seconds:.0f} a second each way; "
        f"CPU for each pair: punt process {ours:.0f} us, BMv2 {switch:.0f} us"
    )


def _flood(net: Triangle, rate: int) -> None:
    with net.hosts[1].entered():
        sender = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
    with sender:
        sender.setsockopt(socket.IPPROTO_IP, socket.IP_TTL, 1)
        began = time.monotonic()
        for sent in range(rate * FLOOD_SECONDS):
            sender.sendto(bytes(18), ("10.0.2.2", 9))
            if sent % 20 == 0:
                time.sleep(max(began + sent / rate - time.monotonic(), 0))


def _under_flood(net: Triangle, label: str) -> None:
    probes = FLOOD_SECONDS * PROBES_A_SECOND
    for rate in FLOOD_RATES:
        with ThreadPoolExecutor() as pool:
            flooding = pool.submit(_flood, net, rate)
            replies, _, slowest = _ping(net, f"-i {1 / PROBES_A_SECOND} -c {probes} -W 5")
            flooding.result()
        print(
            f"{label}, {rate} expiring packets a second: "
            f"{probes - replies} of {probes} pings lost, the slowest took {slowest:.0f} ms"
        )
        _ping(net, "-c 1 -w 60")


def main() -> None:
    print(f"load average {os.getloadavg()[0]:.1f} on {os.cpu_count()} cores")
    with triangle("bmv2") as net:
        for size in (64, 1514):
            _round_trips(net, size)
        _under_flood(net, "policed")
    with triangle("bmv2", ["--punt-rate=0"]) as net:
        _under_flood(net, "not policed")


if __name__ == "__main__":
    main()
