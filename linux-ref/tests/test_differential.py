"""The written cases and a short seeded soak, on each target.

What this kernel cannot hold runs in one guest, booted when the first such test asks for it.
"""

import json
import shlex
import sys

import pytest

from differential import casebook, needs, soak
from differential.pair import Subject
from differential.player import Player
from guest import image, machine
from rig import bmv2

TARGETS = ["xdp", "bmv2"] if bmv2.installed() else ["xdp"]
NATIVE_CHANGES = {"xdp": 2500, "bmv2": 500}
GUEST_CHANGES = 200
GUEST_SECONDS = 1500
SEED = 1

CASES = [(target, name) for target in ("xdp", "bmv2") for name in casebook.names(target)]
pytestmark = pytest.mark.timeout(GUEST_SECONDS + 300)


def require(target):
    if target not in TARGETS:
        pytest.skip(f"{bmv2.PROGRAM} is not on PATH")


@pytest.fixture(scope="module")
def players():
    """Routers are kept from case to case."""
    with Player(Subject("xdp")) as xdp, Player(Subject("bmv2")) as p4:
        yield {"xdp": xdp, "bmv2": p4}


@pytest.fixture(scope="module")
def guest_results(tmp_path_factory):
    """A folder with each target's results, and the output and status of a soak on XDP."""
    folder = tmp_path_factory.mktemp("guest")
    tester = [sys.executable, "-m", "differential"]
    jobs = []
    for target in TARGETS:
        if names := [name for name in casebook.names(target) if casebook.lacking(name)]:
            words = ["cases", f"--target={target}", f"--json={folder / target}", *names]
            jobs.append(shlex.join([*tester, *words]))
    if needs.GENERATED - needs.met():
        words = ["soak", f"--seed={SEED}", f"--changes={GUEST_CHANGES}", "--shrink-seconds=0"]
        output, status = (shlex.quote(str(folder / name)) for name in ("soak", "soak-status"))
        jobs[-1] += f"; {shlex.join([*tester, *words])} > {output} 2>&1; echo $? > {status}"
    # Each job keeps to one processor, because waking another emulated one is slow.
    pinned = (
        f"taskset -c $(({n} % $(nproc))) sh -c {shlex.quote(job)}" for n, job in enumerate(jobs)
    )
    script = " & ".join([*pinned, "wait"])
    if reason := image.obstacle():
        pytest.skip(reason)
    with (folder / "log").open("wb") as log:
        machine.run(["sh", "-c", script], shared=[folder], output=log, timeout=GUEST_SECONDS)
    return folder


@pytest.mark.parametrize(("target", "name"), CASES)
def test_written_case(target, name, players, request):
    require(target)
    if not casebook.lacking(name):
        players[target].play(casebook.load()[name], strict=True)
        return
    folder = request.getfixturevalue("guest_results")
    results = json.loads((folder / target).read_text()) if (folder / target).exists() else {}
    assert name in results, (folder / "log").read_text()
    if results[name].startswith(casebook.LACKS):
        pytest.skip(f"even in the guest, {results[name]}")
    assert results[name] == casebook.PASSED


@pytest.mark.parametrize("target", NATIVE_CHANGES)
def test_generated_changes_show_no_difference(target, tmp_path):
    require(target)
    changes, features = NATIVE_CHANGES[target], needs.GENERATED & needs.met()
    tally = soak.soak(soak.Options(Subject(target), SEED, changes, features, tmp_path, 120))
    assert tally.changes >= changes
    assert tally.offloaded > changes
    assert tally.verified > 0


def test_generated_changes_to_vrfs_and_vlans_show_no_difference(request):
    if not needs.GENERATED - needs.met():
        pytest.skip("this kernel has VRFs and VLANs, so the other generated runs had them")
    folder = request.getfixturevalue("guest_results")
    output = (folder / "soak").read_text()
    assert (folder / "soak-status").read_text() == "0\n", output
    assert "No difference" in output
