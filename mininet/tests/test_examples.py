"""Runs each example's lab.py, from a copy of its folder."""

import re
import shutil
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

from rig import bmv2
from rig.sealed import run_sealed

EXAMPLES = Path(__file__).parents[2] / "examples"

pytestmark = [
    pytest.mark.xdist_group("labs"),
    pytest.mark.skipif(not bmv2.installed(), reason=f"{bmv2.PROGRAM} is not installed"),
    pytest.mark.skipif(not shutil.which("p4c"), reason="p4c is not installed"),
]


@pytest.fixture
def example(labs, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))

    def run(name):
        folder = shutil.copytree(EXAMPLES / name, tmp_path / name)
        return run_sealed(sys.executable, folder / "lab.py").stdout

    return run


@pytest.mark.long
def test_the_acl_drops_only_while_it_has_the_entry(example):
    printed = example("acl")
    assert re.findall(r"^(With .*): 3 packets transmitted, (\d) received", printed, re.M) == [
        ("With an empty ACL", "3"),
        ("With h1 denied", "0"),
        ("With the entry deleted", "3"),
    ]
    assert "3 dropped" in printed
    assert int(re.search(r"(\d+) forwarded", printed)[1]) >= 12


@pytest.mark.long
def test_only_the_heavy_hitters_are_reported(example):
    assert example("heavy_hitters").splitlines() == [
        "h2 sends 20 packets to h3.",
        "h1 sends 150 packets to h3.",
        "Heavy hitter: 10.0.3.2",
        "Heavy hitter: 10.0.1.2",
    ]


@pytest.mark.long
def test_every_hop_of_the_fabric_reports_its_queue_and_the_slow_one_fills(example):
    printed = example("telemetry")
    # Only a data plane adds a record, so a probe that Linux forwarded would show a shorter path.
    assert re.findall(r"\d+ probes left by (.*)", printed) == [
        "leaf1-eth0 spine1-eth1 leaf2-eth2",
        "leaf1-eth1 spine2-eth1 leaf2-eth2",
    ]
    depths = dict(re.findall(r"The queue of (\S+) reached (\d+)", printed))
    assert len(depths) == 5 and int(depths["spine2-eth1"]) > 32
    assert ElementTree.parse("queues.svg").getroot().tag.endswith("svg")
