"""Tests `make ptf` as a researcher uses it, from a folder outside the checkout."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from fibmirror.errors import FibmirrorError
from rig import bmv2
from runner import collecting

ROOT = Path(__file__).parents[1]
NEEDS_BMV2 = pytest.mark.skipif(not bmv2.installed(), reason=f"{bmv2.PROGRAM} is not on PATH")
NEEDS_P4C = pytest.mark.skipif(not shutil.which("p4c"), reason="p4c is not on PATH")
PASSING = "from unittest import TestCase\nclass Passes(TestCase):\n    def runTest(self): pass\n"
ORDINARY = """
from ptf import testutils
from ptf.base_tests import BaseTest
from addresses import ROUTER, NEIGHBOUR

class Documented(BaseTest):
    def runTest(self):
        for n in (2, 3, 4):
            macs = {"eth_src": ROUTER.format(n), "eth_dst": NEIGHBOUR.format(n)}
            for build, ttl, field, addresses in (
                (testutils.simple_udp_packet, "ip_ttl", "ip_dst",
                    (f"10.0.{n}.2", f"198.18.{n}.9", f"10.0.{n}.1")),
                (testutils.simple_udpv6_packet, "ipv6_hlim", "ipv6_dst",
                    (f"2001:db8:a00:{n}02::", f"2001:db8:c612:{n}00::9", f"2001:db8:a00:{n}01::")),
            ):
                for to in addresses:
                    sent = build(eth_dst=ROUTER.format(1), **{field: to, ttl: 64})
                    testutils.send_packet(self, 1, sent)
                    if to == addresses[-1]:
                        testutils.verify_packet(self, sent, 11)
                    else:
                        testutils.verify_packet(self, build(**macs, **{field: to, ttl: 63}), n)

class Wrong(BaseTest):
    def runTest(self):
        self.fail("as it should")
"""
# Punts a packet if the one before it had the same TTL, or if the table says so.
STATEFUL = """
control Custom(in Headers hdr, inout Metadata meta) {
    register<bit<8>>(1) last;
    action punt() { meta.screened = Reason.NO_OFFLOAD; }
    table ports {
        key = { meta.flow.destination_port: exact @name("port"); }
        actions = { punt; NoAction; }
    }
    apply {
        bit<8> ttl;
        last.read(ttl, 0);
        if (meta.flow.is_ipv4 == 1) {
            last.write(0, hdr.ipv4.ttl);
            if (ttl == hdr.ipv4.ttl) { punt(); }
            ports.apply();
        }
    }
}
"""
TWICE = """
from fibmirror.pipeline.reasons import Reason
from harness.case import Case
from harness.names import V4
from harness.packets import Packet
from harness.steps import Send, WriteEntries

def to(port, ttl):
    return Packet("10.0.2.2", ports=(1, port), ttl=ttl)

class First(Case):
    families = (V4,)
    steps = (
        Send(to(8, 50), "eth2"),
        Send(to(7, 51), Reason.NO_OFFLOAD),
        WriteEntries(
            {"table_entries": [{"table": "ports", "match": {"port": 8}, "action_name": "punt"}]}
        ),
        Send(to(7, 52), "eth2"),
        Send(to(7, 52), Reason.NO_OFFLOAD),
        Send(to(8, 50), Reason.NO_OFFLOAD),
    )

class Second(First):
    pass
"""
PUNTS_ALL = """
control Custom(in Headers hdr, inout Metadata meta) {
    apply { meta.screened = Reason.NO_OFFLOAD; }
}
"""


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


@pytest.fixture
def folder(tmp_path):
    made = tmp_path / """it's "mine"; `x` é"""
    made.mkdir()
    return made


def make_ptf(folder, **variables):
    """Returns whether it succeeded, each test's result, and all that it printed."""
    words = ["make", "-s", "-C", ROOT, "--old-file=setup", "ptf", f"OUT={folder.parent / 'out'}"]
    words += [f"{name}={value}" for name, value in variables.items()]
    # The make that runs these tests would hand its own variables down.
    environment = {name: value for name, value in os.environ.items() if name != "MAKEFLAGS"}
    done = subprocess.run(
        words, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, env=environment
    )
    results = re.findall(r"^((?:own|suite)\.\S+).*?(ok|FAIL|ERROR)$", done.stdout, re.M | re.S)
    return done.returncode == 0, dict(results), done.stdout


@NEEDS_BMV2
@pytest.mark.long
def test_ordinary_tests_meet_the_documented_router_whatever_their_files_are_called(folder):
    macs = 'ROUTER, NEIGHBOUR = "02:f1:01:0{}:00:00", "02:f1:02:0{}:00:00"'
    others = dict.fromkeys(("random.py", "harness.py", "more/routing.py"), PASSING)
    write(folder, {"routing.py": ORDINARY, "addresses.py": macs, **others})
    before = set(folder.rglob("*"))
    passed, results, said = make_ptf(folder, TESTS=folder, CASES="own. routing.Prefix*Should")
    assert results == {
        "own.harness.Passes": "ok",
        "own.more.routing.Passes": "ok",
        "own.random.Passes": "ok",
        "own.routing.Documented": "ok",
        "own.routing.Wrong": "FAIL",
        "suite.routing.PrefixEndsWhereItShould": "ok",
    }, said
    assert not passed
    assert set(folder.rglob("*")) == before


@NEEDS_BMV2
@NEEDS_P4C
@pytest.mark.parametrize(
    "cases", ["own. routing.EachKind", pytest.param("", marks=pytest.mark.long)], ids=["few", "all"]
)
def test_the_acl_passes_its_own_tests_and_ours(folder, cases):
    shutil.copytree(ROOT / "examples/acl", folder, dirs_exist_ok=True)
    passed, results, said = make_ptf(
        folder, P4=folder, ENTRIES=folder / "entries.json", CASES=cases
    )
    assert passed, said
    assert set(results.values()) == {"ok"}
    assert results.keys() >= {
        "own.acl.EntryStopsTelnet",
        "own.acl.DeniedPacketDoesNotReachLinuxEither",
        "suite.routing.EachKindOfRouteHasItsReason",
    }
    assert len(results) == 3 if cases else len(results) > 100


@NEEDS_BMV2
@NEEDS_P4C
@pytest.mark.long
def test_p4_that_breaks_the_router_fails_our_cases_by_name(folder):
    write(folder, {"custom.p4": PUNTS_ALL, "ptf/mine.py": PASSING})
    passed, results, said = make_ptf(
        folder, P4=folder, CASES="own. routing.Prefix routing.Withdrawn"
    )
    assert results == {
        "own.mine.Passes": "ok",
        "suite.routing.PrefixEndsWhereItShould": "FAIL",
        "suite.routing.WithdrawnRouteUncoversTheNextBest": "FAIL",
    }, said
    assert not passed


@NEEDS_BMV2
@NEEDS_P4C
@pytest.mark.long
def test_each_test_starts_with_the_entries_file_and_clear_registers(folder):
    entries = {"table_entries": [{"table": "ports", "match": {"port": 7}, "action_name": "punt"}]}
    write(folder, {"custom.p4": STATEFUL, "ptf/twice.py": TWICE, "e.json": json.dumps(entries)})
    passed, results, said = make_ptf(folder, P4=folder, ENTRIES=folder / "e.json", CASES="own.")
    assert passed, said
    assert results == {"own.twice.First": "ok", "own.twice.Second": "ok"}


@pytest.mark.parametrize(
    ("files", "variables", "cause"),
    [
        ({}, {}, "there are no PTF tests in"),
        ({"a.py": PASSING}, {"ENTRIES": "/no/such.json"}, "there is no entries file /no/such.json"),
        pytest.param(
            {"a.py": PASSING, "b.py": "import absent"},
            {"CASES": "own.a."},
            "b.py, line 1: ModuleNotFoundError",
            marks=NEEDS_BMV2,
        ),
    ],
    ids=["no tests", "no entries file", "bad import"],
)
def test_a_mistake_ends_the_command_with_its_cause(folder, files, variables, cause):
    write(folder, files)
    passed, results, said = make_ptf(folder, TESTS=folder, **variables)
    assert (passed, results) == (False, {})
    assert cause in said
    assert "Traceback" not in said


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("def helper(): pass", "there are no PTF tests"),
        (PASSING + "Passes._disabled = True", "there are no PTF tests"),
        ("def broken(:", r"cannot import .*a\.py: SyntaxError"),
        ("\nraise SystemExit(0)", r"cannot import .*a\.py, line 2: SystemExit"),
        (PASSING.replace("runTest", "test_it"), "would not run test_it of Passes"),
        ("import abc\n" + PASSING.replace("(TestCase)", "(TestCase, abc.ABC)"), "its metaclass"),
    ],
)
def test_what_ptf_would_pass_over_is_an_error(folder, text, cause):
    write(folder, {"a.py": text, ".venv/b.py": PASSING})
    with pytest.raises(FibmirrorError, match=cause):
        collecting.tests(folder, "own")


def test_a_pattern_that_selects_nothing_is_an_error(folder):
    write(folder, {"a.py": PASSING})
    with pytest.raises(FibmirrorError, match="no test has Typo in its name"):
        collecting.matching(collecting.tests(folder, "own"), "Passes Typo")
