"""Reports each PTF case on each target as a test of its own. `-k NAME` runs only that case.

The selected cases of a target share one run of ptf, and so one router.
"""

import ast
import re
import subprocess
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

import pytest

from fibmirror.pipeline.reasons import Reason
from rig import bmv2
from runner import command

HERE = Path(__file__).parent
NEEDS_BMV2 = pytest.mark.skipif(not bmv2.installed(), reason=f"{bmv2.PROGRAM} is not installed")
TARGETS = {"xdp-native": [], "xdp-generic": [pytest.mark.long], "bmv2": [NEEDS_BMV2]}
# Found without ptf, which passes in silence over a class or a file that it cannot use.
CASES = [
    f"{path.stem}.{node.name}"
    for path in sorted(HERE.glob("cases/*.py"))
    for node in ast.parse(path.read_text()).body
    if isinstance(node, ast.ClassDef) and node.bases
]
# BMv2 takes as long over these as over all the others.
LONG_ON_BMV2 = {
    "policy_rules.EveryOrderOfTwoTablesWithSuppressionAndThrow",
    "tenants.ThousandTenantsWithHundredThousandRoutes",
    "vlans_and_vrfs.ThousandVrfsWithFourThousandVlans",
}


@dataclass
class PtfRun:
    log: Path
    output: str
    results: dict[str, ElementTree.Element]


def selected_cases(session, target):
    """A test that names no case is about the whole suite, less its long cases."""
    wanted = {
        item.callspec.params.get("case")
        for item in session.items
        if item.path == Path(__file__) and item.callspec.params["ptf_run"] == target
    }
    if None in wanted:
        wanted |= set(CASES) - (LONG_ON_BMV2 if target == "bmv2" else set())
    return [case for case in CASES if case in wanted]


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(target, marks=[*marks, pytest.mark.xdist_group(f"ptf-{target}")])
        for target, marks in TARGETS.items()
    ],
)
def ptf_run(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(f"ptf-{request.param}")
    words = [
        *command.ptf(HERE / "cases", request.param, folder / "ptf.log"),
        "--xunit",
        f"--xunit-dir={folder / 'results'}",
        *selected_cases(request.session, request.param),
    ]
    done = subprocess.run(words, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    results = {
        result.get("classname"): result
        for report in folder.glob("results/*.xml")
        for result in ElementTree.parse(report).iter("testcase")
    }
    if done.returncode and not any(map(problems, results.values())):
        pytest.fail(f"ptf failed outside any case:\n{done.stdout}", pytrace=False)
    return PtfRun(folder / "ptf.log", done.stdout, results)


def problems(result):
    return [each.text for each in result if each.tag in ("failure", "error")]


@pytest.mark.parametrize(
    "case",
    [
        pytest.param(each, marks=[pytest.mark.long("bmv2")] if each in LONG_ON_BMV2 else [])
        for each in CASES
    ],
)
def test_case(ptf_run, case):
    assert case in ptf_run.results, f"ptf did not run it:\n{ptf_run.output}"
    result = ptf_run.results[case]
    if found := problems(result):
        where = f"ptf's log and capture are in {ptf_run.log.parent}"
        pytest.fail("\n".join([*found, where]), pytrace=False)
    if (skipped := result.find("skipped")) is not None:
        pytest.skip(skipped.get("message"))


def test_suite_meets_every_reason(ptf_run):
    counted = set(re.findall(r"counted (\w+)$", ptf_run.log.read_text(), re.M))
    # Only the absence of a controller makes a packet stale. The harness has no nftables, so the
    # firewall's two reasons are left to the system tests and the generated rulesets.
    assert counted == {reason.label for reason in Reason} - {"stale", "filtered", "conntrack"}
