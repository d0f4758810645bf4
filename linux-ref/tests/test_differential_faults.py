"""Plants faults that the differential tester must catch."""

import shutil
import subprocess
from pathlib import Path

import pytest

from differential import needs, script, soak
from differential.divergence import Divergence
from differential.pair import Subject
from differential.plan import PORTS
from differential.player import Player
from differential.rulesets import soak as rulesets
from fibmirror.api.client import Client

PROJECT = Path(__file__).parents[2]
OBJECT = "controller/fibmirror/targets/xdp/fibmirror.bpf.o"


def faulty_xdp(folder, file, right, wrong):
    """The XDP program, built by the project's own Makefile from a copy with one edit."""
    shutil.copytree(PROJECT / "linux-ref/xdp", folder / "linux-ref/xdp")
    source = folder / "linux-ref/xdp" / file
    assert source.read_text().count(right) == 1, f"{file} has changed; plant the fault anew"
    source.write_text(source.read_text().replace(right, wrong))
    (folder / OBJECT).parent.mkdir(parents=True)
    build = ["make", "-f", PROJECT / "Makefile", "--old-file=packages", OBJECT]
    subprocess.run(build, cwd=folder, check=True, capture_output=True)
    return Subject("xdp", ("--xdp-object", str(folder / OBJECT)))


def shrunk_failure(subject, folder):
    options = soak.SoakOptions(subject, 1, 500, needs.GENERATED & needs.met(), folder / "failures")
    with pytest.raises(soak.Failed):
        soak.soak(options)
    (saved,) = options.failures.iterdir()
    return script.parse(saved.read_text())


def fault_in(subject, played):
    with Player(subject) as player, pytest.raises(Divergence) as caught:
        player.play(played)
    return caught.value


@pytest.mark.long
def test_a_missing_hop_limit_decrement_is_caught_and_shrunk_to_a_replayable_script(tmp_path):
    subject = faulty_xdp(tmp_path, "rewrite.h", "->hop_limit--;", "->hop_limit -= 0;")
    short = shrunk_failure(subject, tmp_path)
    assert len(short.steps) <= 4
    assert short.steps[-1].probe.family == 6
    assert fault_in(subject, short).kind == "frames"
    with Player(Subject("xdp")) as sound:
        sound.play(short)


@pytest.mark.long
def test_a_fault_that_does_not_recur_keeps_what_the_first_routers_said(tmp_path, monkeypatch):
    monkeypatch.setattr(soak, "shrink", lambda player, played, *_: (played, None))
    shrunk_failure(faulty_xdp(tmp_path, "rewrite.h", "ip->ttl--;", ""), tmp_path)
    (saved,) = (tmp_path / "failures").iterdir()
    assert "# Sent again on the same routers: frames: send" in saved.read_text()
    assert "# `verify` on the same routers: no difference." in saved.read_text()


@pytest.mark.long
def test_a_missing_ttl_decrement_is_caught_behind_multipath(tmp_path):
    subject = faulty_xdp(tmp_path, "rewrite.h", "ip->ttl--;", "")
    played = script.parse("""
        ip route add 198.18.0.0/16 nexthop via 10.0.1.2 nexthop via 10.0.2.2
        send e3 to=198.18.0.1
    """)
    assert fault_in(subject, played).kind == "frames"


def test_punting_everything_fails_though_every_packet_arrives(tmp_path):
    subject = Subject("xdp", tuple(f"--no-offload={port}" for port in PORTS))
    assert fault_in(subject, script.parse("send e3 to=10.0.1.2")).kind == "punted"
    assert fault_in(subject, script.parse("send e3 to=10.0.1.2 => dataplane e1")).kind == "who"


def test_forwarding_past_a_firewall_is_caught():
    played = script.parse("""
        iptables -A FORWARD -j DROP
        send e3 to=10.0.1.2
    """)
    assert fault_in(Subject("xdp", ("--bypass-netfilter",)), played).kind == "frames"


@pytest.fixture(scope="module")
def sound_player():
    with Player(Subject("xdp")) as player:
        yield player


@pytest.mark.parametrize(
    ("destination", "lie"),
    [
        ("198.18.0.1", {"verdict": "punt", "reason": "unresolved"}),
        ("198.18.0.1", {"dev": "e2"}),
        ("198.18.0.1", {"via": "10.0.1.3"}),
        ("198.18.0.1", {"mac": "02:00:00:00:00:99"}),
        ("198.19.0.1", {"verdict": "punt"}),
        ("10.0.3.1", {"verdict": "forward"}),
        ("10.0.3.1", {"reason": "no_route"}),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, dict) else value,
)
def test_a_wrong_answer_from_lookup_is_caught(sound_player, monkeypatch, destination, lie):
    def lying(*words, **more):
        answer = truthful(*words, **more)
        answer["data_plane"]["hops"][0].update(lie)
        return answer

    truthful = Client.lookup
    played = script.parse(f"""
        ip route add 198.18.0.0/16 via 10.0.1.2
        ip route add blackhole 198.19.0.0/16
        send e3 to={destination}
    """)
    sound_player.play(played)
    monkeypatch.setattr(Client, "lookup", lying)
    with pytest.raises(Divergence) as caught:
        sound_player.play(played)
    assert caught.value.kind == "lookup"


@pytest.mark.long
def test_a_data_plane_that_counts_another_reason_than_lookup_gives_is_caught(tmp_path):
    right = "count(REASON_COUNTS + reason);"
    subject = faulty_xdp(tmp_path, "fibmirror.bpf.c", right, "count(REASON_COUNTS + REASON_LOCAL);")
    assert fault_in(subject, script.parse("send e3 to=2001:db8::1")).kind == "lookup"


def test_a_case_that_is_wrong_about_linux_fails():
    played = script.parse("send e3 to=10.0.1.2 => either e2")
    assert fault_in(Subject(None), played).kind == "output"


@pytest.mark.long
def test_a_firewall_that_takes_one_port_for_the_other_is_caught(tmp_path):
    right = "key->destination_ports = words[1];"
    subject = faulty_xdp(tmp_path, "firewall.h", right, right.replace("1", "0"))
    with pytest.raises(Divergence) as caught:
        rulesets.run(subject, 1, range(50))
    assert caught.value.kind == "frames"
