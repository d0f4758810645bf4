"""Tests what each kind of link hides from XDP on the way in, or loses on the way out.

Port number N has the MAC 02:00:00:00:N:01 and 10.0.N.1/24, and a neighbour at :02 and .2.
"""

import os
import signal
import socket
import struct
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field

import pytest

from differential.probe import checksum
from fibmirror.mininet.namespace import Namespace
from rig import frames
from rig.cables import cable
from rig.router import RigRouter
from rig.waiting import until

TAGS = b"\x81\x00\x00\x1e", b"\x88\xa8\x00\x1e"
UDP_SEGMENT = 103
OUT = 2


def own(n):
    return f"02:00:00:00:{n:02}:01"


def far(n):
    return f"02:00:00:00:{n:02}:02"


def arriving(n, to=OUT, payload=b"probe", tag=b""):
    packet = frames.udp(f"10.0.{n}.2", f"10.0.{to}.2", payload)
    return frames.ethernet(own(n), far(n), packet, tag)


def leaving(n, to=OUT, payload=b"probe"):
    packet = frames.udp(f"10.0.{n}.2", f"10.0.{to}.2", payload, ttl=63)
    return frames.ethernet(far(to), own(to), packet)


@dataclass
class Lab:
    """`ends` has, by port number, the descriptor at the far end of its cable."""

    stack: ExitStack
    here: Namespace
    there: Namespace
    ports: dict = field(default_factory=dict)
    ends: dict = field(default_factory=dict)

    def veth(self, n, *, port=True):
        cable(self.here, f"e{n}", self.there, f"w{n}")
        self.there.ip(f"link set w{n} address {far(n)}")
        self.ends[n] = self.stack.enter_context(frames.raw(self.there, f"w{n}"))
        if port:
            self.port(n, f"e{n}")

    def tap(self, n, **options):
        self.ends[n] = self.stack.enter_context(frames.tap(self.here, f"tap{n}", **options))
        self.port(n, f"tap{n}")

    def port(self, n, name):
        self.ports[name] = name
        self.here.ip(f"""
            link set {name} address {own(n)} up
            addr add 10.0.{n}.1/24 dev {name}
            neigh add 10.0.{n}.2 lladdr {far(n)} dev {name}
        """)

    def start(self, *flags):
        self.router = self.stack.enter_context(RigRouter(self.here, "xdp", self.ports, flags))

    def shown(self, name):
        return next(port for port in self.router.status()["ports"] if port["name"] == name)

    def warns(self, *words):
        self.router.wait()
        return any(all(x in each for x in words) for each in self.router.status()["warnings"])

    @contextmanager
    def expecting(self, data_plane, linux):
        """How many packets each must forward in the block."""
        before = self.router.forwarded(), self.here.kernel_forwarded()
        yield
        after = self.router.forwarded(), self.here.kernel_forwarded()
        assert (after[0] - before[0], after[1] - before[1]) == (data_plane, linux)

    def cross(self, n, to=OUT, payload=b"probe"):
        os.write(self.ends[n], arriving(n, to, payload))
        assert frames.catch(self.ends[to], far(to)) == leaving(n, to, payload)


@contextmanager
def new_lab():
    with ExitStack() as stack:
        here, there = (stack.enter_context(Namespace()) for _ in range(2))
        for namespace in (here, there):
            namespace.sysctl("ipv6/conf/default/disable_ipv6", 1)
        here.enable_forwarding()
        lab = Lab(stack, here, there)
        lab.veth(1)
        lab.veth(OUT)
        yield lab


@pytest.fixture
def lab():
    with new_lab() as made:
        yield made


BRIDGED_PEER, BRIDGE, MACVLAN, TUNNEL, TAP, SENDER, GUEST = range(3, 10)


@pytest.fixture(scope="module", params=["auto", "generic", "native"])
def kinds(request):
    """A port of each kind. Those that have no native mode are left out of that."""
    with new_lab() as lab:
        lab.veth(BRIDGED_PEER)
        lab.there.run(f"ethtool -K w{BRIDGED_PEER} txvlan on")
        lab.there.ip(f"""
            link add switch up type bridge mcast_snooping 0
            link add near up master switch type veth peer name beyond
            link set beyond up
            link set w{BRIDGED_PEER} address 02:00:00:00:ff:ff master switch
        """)
        lab.ends[BRIDGED_PEER] = lab.stack.enter_context(frames.raw(lab.there, "beyond"))
        lab.tap(TAP)
        lab.tap(GUEST, virtio_header=True)
        lab.veth(SENDER)
        lab.there.run(f"ethtool -K w{SENDER} tx on tso on")
        lab.there.ip(f"""
            addr add 10.0.{SENDER}.2/24 dev w{SENDER}
            neigh add 10.0.{SENDER}.1 lladdr {own(SENDER)} dev w{SENDER}
            route add default via 10.0.{SENDER}.1
        """)
        lab.here.run(f"ethtool -K e{OUT} tx on tso on")
        if request.param != "native":
            add_stacked_ports(lab)
        for n in (1, OUT):
            lab.here.ip(f"link set e{n} mtu 9000")
            lab.there.ip(f"link set w{n} mtu 9000")
        lab.here.ip(f"link set tap{TAP} mtu 9000")
        lab.mode = request.param
        lab.start(f"--xdp-mode={request.param}", "--stale-after=0")
        yield lab


def add_stacked_ports(lab):
    for n in (BRIDGE, MACVLAN):
        lab.veth(n, port=False)
    lab.here.ip(f"""
        link add br0 type bridge mcast_snooping 0
        link set e{BRIDGE} master br0
        link add mv0 link e{MACVLAN} type macvlan
        link add vx0 type vxlan id 1 dev e1 remote 10.0.1.2 dstport 4789
    """)
    lab.there.ip(f"""
        addr add 10.0.1.2/24 dev w1
        neigh add 10.0.1.1 lladdr {own(1)} dev w1
        link add vx0 up type vxlan id 1 remote 10.0.1.1 dstport 4789
    """)
    lab.ends[TUNNEL] = lab.stack.enter_context(frames.raw(lab.there, "vx0"))
    for n, name in ((BRIDGE, "br0"), (MACVLAN, "mv0"), (TUNNEL, "vx0")):
        lab.port(n, name)


def test_a_frame_of_an_unknown_vlan_is_dropped_and_an_untagged_one_is_offloaded(kinds):
    for n in kinds.ends.keys() & {BRIDGED_PEER, BRIDGE, MACVLAN, TUNNEL, TAP}:
        with kinds.expecting(1, 0):
            for tag in TAGS:
                os.write(kinds.ends[n], arriving(n, payload=b"tagged", tag=tag))
            kinds.cross(n)


def send_from_socket(lab, to, payload, segment=0):
    with lab.there.entered(), socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as sender:
        sender.bind((f"10.0.{SENDER}.2", frames.PORT))
        sender.setsockopt(socket.SOL_UDP, UDP_SEGMENT, segment)
        sender.sendto(payload, (f"10.0.{to}.2", frames.PORT))


def without_id(frame):
    """The sender chooses that, and it changes the header's checksum."""
    return frame[:18] + frame[20:24] + frame[26:]


def test_a_checksum_that_the_sender_left_unfinished_is_right_at_a_tap(kinds):
    with kinds.expecting(0, 1):
        send_from_socket(kinds, TAP, b"probe")
        assert without_id(frames.catch(kinds.ends[TAP], far(TAP))) == without_id(
            leaving(SENDER, TAP)
        )
    assert kinds.warns(f"from e{SENDER}", "unfinished checksum", "tx off")


def test_merged_segments_leave_one_by_one(kinds):
    forwarded = kinds.router.forwarded()
    send_from_socket(kinds, TAP, b"firstlater", segment=5)
    for payload in (b"first", b"later"):
        caught = frames.catch(kinds.ends[TAP], far(TAP))
        assert without_id(caught) == without_id(leaving(SENDER, TAP, payload))
    assert kinds.router.forwarded() == forwarded


def test_a_checksum_that_a_virtual_machine_left_unfinished_is_finished(kinds):
    frame = arriving(GUEST, TAP)
    pseudo_header = frame[26:34] + struct.pack("!HH", socket.IPPROTO_UDP, len(frame) - 34)
    unfinished = frame[:40] + struct.pack("!H", checksum(pseudo_header) ^ 0xFFFF) + frame[42:]
    with kinds.expecting(0, 1):
        os.write(kinds.ends[GUEST], struct.pack("=B5xHH", 1, 34, 6) + unfinished)
        assert frames.catch(kinds.ends[TAP], far(TAP)) == leaving(GUEST, TAP)


def test_a_finished_packet_of_any_length_is_offloaded_from_such_a_link(kinds):
    sizes = (*range(9), 247, 248, 249, 503, 1471, 1472)
    with kinds.expecting(len(sizes), 0):
        for size in sizes:
            kinds.cross(SENDER, TAP, bytes(n * 7 % 256 for n in range(size)))


def test_a_veth_passes_on_an_unfinished_checksum_as_linux_does(kinds):
    with kinds.expecting(*((0, 1) if kinds.mode == "native" else (1, 0))):
        send_from_socket(kinds, OUT, b"probe")
        assert frames.catch(kinds.ends[OUT], far(OUT))[42:] == b"probe"


def test_a_jumbo_frame_arrives_whether_or_not_the_way_out_takes_pieces(kinds):
    """A tap never does in native mode, and before Linux 6.3 nothing does."""
    for to in (OUT, TAP):
        kinds.cross(1, to, bytes(8972))
    with kinds.expecting(1, 0):
        kinds.cross(1, TAP, bytes(1472))
    assert kinds.warns("jumbo frames", f"tap{TAP}") == (kinds.mode != "generic")
    assert not any(port["lost"] for port in kinds.router.status()["ports"])


def test_a_way_out_that_loses_frames_is_punted_with_no_help_from_the_controller(lab):
    lab.start("--stale-after=0")
    lab.router.controller.send_signal(signal.SIGSTOP)
    lab.there.run(f"ethtool -K w{OUT} gro off")
    until(
        lambda: os.write(lab.ends[1], arriving(1)) and lab.here.kernel_forwarded(),
        "Linux to take over",
    )
    assert frames.catch(lab.ends[OUT], far(OUT)) == leaving(1)
    lab.there.run(f"ethtool -K w{OUT} gro on")
    lab.router.controller.send_signal(signal.SIGCONT)
    assert lab.warns(f"e{OUT} lost frames")
    ((cause, count),) = lab.shown(f"e{OUT}")["lost"].items()
    assert cause in ("unsupported", "no_queue")
    assert 0 < count <= 2
    assert lab.router.forwarded() == 0

    lab.here.ip(f"link set e{OUT} mtu 1400")
    assert not lab.warns("lost frames")
    with lab.expecting(1, 0):
        lab.cross(1)


def test_frames_that_find_the_queue_full_are_counted_for_their_own_namespace(lab):
    lab.tap(TAP)
    lab.here.ip(f"link set tap{TAP} txqueuelen 4")
    lab.start()
    with new_lab() as other:
        other.tap(TAP)
        other.start()
        for _ in range(10):
            os.write(lab.ends[1], arriving(1, TAP))
        until(lambda: lab.shown(f"tap{TAP}")["lost"] == {"queue_full": 6}, "six to be lost")
        assert other.shown(f"tap{TAP}")["lost"] == {}
    assert lab.warns(f"tap{TAP}", "queue is full")


def test_lost_frames_never_count_as_forwarded_and_the_count_never_falls(lab):
    lab.tap(TAP)
    lab.here.ip(f"link set tap{TAP} txqueuelen 4")
    lab.start()
    for _ in range(10):
        os.write(lab.ends[1], arriving(1, TAP))
    until(lambda: lab.shown(f"tap{TAP}")["lost"] == {"queue_full": 6}, "six to be lost")
    assert lab.router.status()["packets"]["forwarded"] == 4
    metrics = lab.router.api.request("GET", "/metrics")[1].decode()
    assert "fibmirror_forwarded_packets_total 4.0" in metrics.splitlines()

    repeated = [arriving(1, TAP)] * 50_000
    with ThreadPoolExecutor(1) as thread:
        flood = thread.submit(lambda: [os.write(lab.ends[1], frame) for frame in repeated])
        readings = [lab.router.forwarded()]
        while not flood.done():
            readings.append(lab.router.forwarded())
    assert readings == sorted(readings)
    assert lab.shown(f"tap{TAP}")["lost"] == {"queue_full": 6 + len(flood.result())}
    # A reading can catch one frame between its redirect and its loss. The next frame makes it up.
    lab.cross(1)
    assert lab.router.forwarded() == 5

    lab.router.stop_controller()
    lab.router.start()
    lab.here.ip(f"link del tap{TAP}")
    lab.router.wait()
    assert lab.router.forwarded() == 5


def test_a_port_that_moves_to_another_namespace_forwards_nothing_there(lab):
    lab.start("--stale-after=0")
    lab.cross(1)
    lab.router.stop_controller()
    index = lab.here.ip(f"link show e{OUT}").partition(":")[0]
    with Namespace() as elsewhere:
        elsewhere.ip(f"link add lure index {index} up type veth peer name bait index 99")
        elsewhere.act_as_wire("bait")
        lab.here.ip(f"link set e1 netns {elsewhere.path}")
        elsewhere.ip("link set bait up\nlink set e1 up")
        with frames.raw(elsewhere, "e1") as stack:
            os.write(lab.ends[1], arriving(1))
            assert frames.catch(stack, own(1)) == arriving(1)


def test_ports_may_be_absent_at_the_start_and_come_and_go(lab):
    lab.veth(3)
    lab.start()
    lab.router.stop_controller()
    lab.here.ip("link set e3 down\nlink set e3 name spare\nroute add blackhole 10.0.2.2")
    lab.router.start()
    assert lab.warns("port e3 does not exist")
    assert "xdp" not in lab.here.ip("link show spare")
    with lab.expecting(0, 0):
        os.write(lab.ends[1], arriving(1))
        until(lambda: lab.router.api.counters()["dropped"].get("blackhole"), "the drop")

    lab.here.ip("link del spare")
    for _ in range(10):
        lab.here.ip("link add e3 up type veth peer name w3\nlink set w3 up")
        lab.here.ip("link del e3")
    lab.veth(3)
    assert not lab.warns("e3")
    with lab.expecting(1, 0):
        lab.cross(1, 3)


@pytest.mark.long
def test_a_port_that_is_deleted_between_two_reads_does_not_end_the_controller(lab):
    """Only a few rounds in a hundred fall between the controller's reads."""
    lab.veth(3)
    lab.start()
    for _ in range(300):
        lab.here.ip("link del e3")
        lab.here.ip("link add e3 up type veth peer name w3\nlink set w3 up")
        assert lab.router.controller.poll() is None, lab.router.log()
    lab.here.ip("link del e3")
    assert lab.warns("port e3 does not exist")
    with lab.expecting(1, 0):
        lab.cross(1)


@pytest.mark.long
def test_a_bridge_can_replace_its_members_as_the_port_and_both_can_be_detached(lab):
    lab.veth(3, port=False)
    lab.here.ip("link add br0 type bridge mcast_snooping 0\nlink set e3 master br0")
    lab.ports["e3"] = "e3"
    lab.start()
    lab.port(3, "br0")
    for ports in (["br0"], ["br0", "e3"]):
        lab.router.stop_controller()
        lab.router.ports = {name: name for name in (f"e{OUT}", *ports)}
        lab.router.start()
        assert all(port["mode"] for port in lab.router.status()["ports"])
        with lab.expecting(1, 0):
            lab.cross(3)

    # What saw that the bridge's frames had no tag has ended with the controller.
    lab.router.stop_controller()
    kernel = lab.here.kernel_forwarded()
    os.write(lab.ends[3], arriving(3, payload=b"tagged", tag=TAGS[0]))
    lab.cross(3)
    assert lab.here.kernel_forwarded() == kernel + 1

    refused = lab.router.cli("detach", "--port=e3")
    assert (refused.returncode, len(refused.stderr.splitlines())) == (1, 1)
    assert lab.router.cli("detach").returncode == 0
    assert "xdp" not in lab.here.ip("link show")


@pytest.mark.guest("vlan", "vrf", "bond")
@pytest.mark.long
@pytest.mark.parametrize("mode", ["generic", "native"])
def test_a_tenants_frame_on_a_bond_stays_in_its_vrf(lab, mode):
    lab.veth(3, port=False)
    lab.here.ip("""
        link add bond0 type bond mode active-backup
        link set e3 down
        link set e3 master bond0
    """)
    lab.port(3, "bond0")
    lab.here.ip("""
        link add red up type vrf table 7
        link add bond0.30 link bond0 up master red type vlan id 30
        route add blackhole default table 7
    """)
    lab.start(f"--xdp-mode={mode}")
    assert lab.shown("bond0")["mode"] == mode
    with lab.expecting(1, 0):
        os.write(lab.ends[3], arriving(3, payload=b"tagged", tag=TAGS[0]))
        lab.cross(3)
    assert lab.router.api.counters()["dropped"]["blackhole"] == 1
    lab.router.stop_controller()
    assert lab.router.cli("detach", *lab.router.target_flags()).returncode == 0
    assert "xdp" not in lab.here.ip("link show")
