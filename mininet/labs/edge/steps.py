"""Holds the steps of the edge lab's demo."""

import json
import re
import shlex
import signal
import subprocess
import time
from collections import Counter
from pathlib import Path

from labs import traffic
from labs.edge import site
from labs.edge.site import ADDRESSES
from labs.network import Network
from labs.proof import Disproved, Proof
from rig.waiting import until

LEAST_SHARE = 0.99
_MOST_ERROR = 0.05
_COLLECTOR_SECONDS = 3  # by when a sample has been sent, and written down
_MTU = 1500
_TRANSFER_MIB = {"xdp": 16, "bmv2": 2}


def offloaded(proof: Proof) -> None:
    def punted(router: str, objects: str, key: str) -> set[str]:
        found = proof.network.routers[router].processes.api.every(objects, offloaded=False)
        return {each[key] for each in found if each["reason"] != "local"}

    proof.show("r1", "fibmirror interface list")
    for name, router in proof.network.routers.items():
        status = router.status()
        proof.say(f"{name} on {router.target}: {status['routes']['offloaded']} routes offloaded")
        if warnings := [each for each in status["warnings"] if "vrrp" in each]:
            raise Disproved(f"{name} has a warning: {warnings[0]}")
        if alerts := status["alerts"]:
            raise Disproved(f"{name} has an alert: {alerts[0]['finding']}")
        if chains := punted(name, "firewall", "chain"):
            raise Disproved(f"{name} punts firewall rules in {', '.join(chains)}")
        if routes := punted(name, "routes", "destination") - {site.SHAPED}:
            raise Disproved(f"{name} punts the routes to {', '.join(routes)}")
    if links := punted("r1", "interfaces", "name"):
        raise Disproved(f"r1 punts what comes in on {', '.join(links)}")


def backup(proof: Proof) -> None:
    def taken_in(link: str) -> int:
        links = proof.network.routers["r1"].processes.api.every("interfaces")
        return sum(each["packets"] for each in links if each["name"] == link)

    for address, link in zip(ADDRESSES["client"], ("vrrp4", "vrrp6"), strict=True):
        before = taken_in(link)
        with proof.forwarded(f"5 pings from s3 to {address}", r1=10, isp=10):
            traffic.ping(proof.network.nodes["s3"], address, 5)
        if taken_in(link) - before != 5:
            raise Disproved(f"the requests did not come in on {link}")


def firewall(proof: Proof) -> None:
    def has_dropped_all() -> bool:
        return bool(r1.counters()["dropped"].get("filtered") == goal)

    nodes, r1 = proof.network.nodes, proof.network.routers["r1"].processes.api
    for what, source, address in (
        ("UDP to a closed port", ADDRESSES["client"][1], ADDRESSES["s1"][1]),
        ("from a banned address", site.BANNED, ADDRESSES["s1"][0]),
    ):
        goal = r1.counters()["dropped"].get("filtered", 0) + 20
        with proof.forwarded(f"20 packets, {what}", isp=20), traffic.undisturbed(nodes["s1"], "s1"):
            traffic.send_unanswered(nodes["client"], source, address, 20)
            until(has_dropped_all, "r1 to drop them")
    proof.show("r1", "fibmirror firewall list")


def shaping(proof: Proof) -> None:
    def shaped() -> int:
        (qdisc,) = json.loads(r1.run("tc -j -s qdisc show dev swp4").stdout)
        return int(qdisc["bytes"])

    r1, size = proof.network.nodes["r1"], 1 << 18
    before = shaped()
    _send(proof.network, "client", "customer", 0, size)
    proof.say(f"{shaped() - before:,} bytes passed the shaper, for a transfer of {size:,}")
    if shaped() - before < size:
        raise Disproved("the transfer went round the shaper")
    alerts = proof.network.routers["r1"].status()["alerts"]
    if [(each["port"], each["links"]) for each in alerts] != [("swp1", ["swp4"])]:
        raise Disproved(f"r1 should have one alert, for what goes from swp1 to swp4: {alerts}")
    proof.say(f"r1's alert: {alerts[0]['finding']}")


def through_r1(proof: Proof) -> None:
    _transfers(proof, "r1", "s2")


def capture(proof: Proof) -> None:
    network, size = proof.network, 1 << 16
    path = site.folder(network) / "transfer.pcap"
    path.unlink(missing_ok=True)
    words = "capture", "-w", path.name, f"tcp port {traffic.PORT}"
    proof.say(f"r1# fibmirror {shlex.join(words)}")
    running = site.start(
        network, "r1", *map(str, network.routers["r1"].processes.program), *words, name="capture"
    )
    until(lambda: path.exists() and path.stat().st_size, "the capture to begin")
    _send(network, "client", "s1", 0, size)

    def shows_all() -> bool:
        return all(len(_captured(path, ttl)) == size for ttl in (63, 62))

    until(shows_all, "the capture to show every byte, both as it came in and as it left")
    running.send_signal(signal.SIGINT)
    running.wait()
    proof.show("r1", f"tcpdump -n -t -q -c 6 -r {path}")
    proof.say(path.with_name("r1-capture.log").read_text().splitlines()[-1])
    proof.say(f"it has each of the {size:,} bytes as it came in, and as it left")


def _captured(path: Path, ttl: int) -> set[int]:
    """The sequence numbers of the client's bytes that tcpdump finds with this TTL."""
    wanted = f"src host {ADDRESSES['client'][0]} and ip[8] = {ttl}"
    shown = subprocess.run(["tcpdump", "-Snr", path, wanted], capture_output=True, text=True).stdout
    ranges = re.findall(r"seq (\d+):.* length (\d+)", shown)
    return {(int(first) + n) % 2**32 for first, length in ranges for n in range(int(length))}


def sflow(proof: Proof) -> None:
    def estimate() -> int:
        """Samples include punted frames, and the counters do not. So it omits the shaped ones,
        and those of VRRP and BGP, which never stop."""
        return sum(
            each.estimate("bytes", ip_dst=address)
            for each in site.collectors.values()
            for host in ADDRESSES.keys() - {"customer"}
            for address in ADDRESSES[host]
        )

    def has_settled() -> bool:
        earlier = estimate()
        time.sleep(_COLLECTOR_SECONDS)
        return estimate() == earlier

    until(has_settled, "the collectors to write what they have")
    apis = (router.processes.api for router in proof.network.routers.values())
    counted = sum(link["bytes"] for api in apis for link in api.every("interfaces"))
    error = estimate() / counted - 1
    proof.say(f"the counters have {counted:,} bytes, and sfacctd {estimate():,}: {error:+.1%}")
    if abs(error) > _MOST_ERROR:
        raise Disproved(f"they differ by more than {_MOST_ERROR:.0%}")


def failover(proof: Proof) -> None:
    proof.say("the cable between isp and r1 is pulled")
    proof.network.pull_cable("isp", "r1")
    site.await_master(proof.network, "r2")
    proof.show("r2", "ip -brief address show dev vrrp4")


def through_r2(proof: Proof) -> None:
    _transfers(proof, "r2", "s3")


def failback(proof: Proof) -> None:
    proof.network.plug_cable("isp", "r1")
    site.await_master(proof.network, "r1")
    for ends in (("client", "s1"), ("s1", "client")):
        _transfer(proof, "r1", *ends, 0)


def _transfers(proof: Proof, master: str, own_server: str) -> None:
    """Both families to the server on the switch, and IPv4 by the bridge's other member."""
    for server, family in (("s1", 0), ("s1", 1), (own_server, 0)):
        _transfer(proof, master, "client", server, family)
        _transfer(proof, master, server, "client", family)


def _send(network: Network, sender: str, receiver: str, family: int, size: int) -> None:
    source, address = ADDRESSES[sender][family], ADDRESSES[receiver][family]
    traffic.transfer(network.nodes[sender], source, network.nodes[receiver], address, size)


def _carried(network: Network) -> Counter[str]:
    """The packets of each data plane, and under "" all that the routers left to Linux."""
    counts = Counter[str]()
    for name, router in network.routers.items():
        packets = router.processes.api.counters()
        counts[name] = packets["forwarded"]
        counts[""] += network.nodes[name].kernel_forwarded() + packets["dropped"].get("policed", 0)
    return counts


def _transfer(proof: Proof, master: str, sender: str, receiver: str, family: int) -> None:
    network = proof.network
    mib = _TRANSFER_MIB[network.settings.target]
    before = _carried(network)
    _send(network, sender, receiver, family, mib << 20)
    counts = _carried(network) - before
    share = counts[master] / max(counts.total(), 1)
    what = f"{mib} MiB from {sender} to {ADDRESSES[receiver][family]}"
    proof.say(f"{what:<38} data plane of {master}: {counts[master]:,} packets, {share:.2%}")
    if share < LEAST_SHARE or counts[master] < (mib << 20) // _MTU:
        raise Disproved(f"Linux had {counts['']:,} of the {counts.total():,} packets")
